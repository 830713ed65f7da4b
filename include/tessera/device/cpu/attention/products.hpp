#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/attention/rows.hpp>
#include <tessera/device/cpu/gemm/lookahead.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/simd.hpp>

namespace tessera::detail::attention {

/// The three kinds of product on a block of scores, for one thread. Tokens are dense rows of `depth` features.
template <class T>
class BlockProducts {
 public:
  using Panels = tiled::Panels<T>;

  /// Blocks of keys start at multiples of this, which are whole panels under every instruction set.
  static constexpr std::int64_t key_unit = 64;

  explicit BlockProducts(std::int64_t depth)
      : depth_(depth),
        steps_(multiples(std::max(block_keys, depth), 1)),
        tokens_(multiples(block_keys, depth)),
        score_rows_(multiples(block_keys, score_stride)) {}

  /// The elements that `count` tokens take as the right-hand factor [count, depth] of a product, or as its transpose.
  [[nodiscard]] std::int64_t room(std::int64_t count, bool transposed) const {
    return ceil_div(transposed ? count : depth_, width_) * panels(nullptr, count, transposed).stride;
  }

  [[nodiscard]] Panels panels(T* room, std::int64_t count, bool transposed) const {
    return {room, width_, Panels::stride_for(transposed ? depth_ : count, width_)};
  }

  /// Packs up to `block_keys` tokens as the rows `at` of a factor, or as its columns.
  void pack(const Panels& to, Range at, const T* from, bool transposed) const {
    const tiled::Matrix<const T> matrix{from, {at.size(), depth_}, {depth_, 1}};
    if (transposed) {
      tiled::pack(matrix.transposed(), {from, steps_.data(), tokens_.data(), depth_, at.size()},
                  Panels{to.data + to.offset(at.begin), width_, to.stride});
    } else {
      tiled::pack(matrix, {from, tokens_.data(), steps_.data(), at.size(), depth_},
                  Panels{to.data + at.begin * width_, width_, to.stride});
    }
  }

  /// scores = `per_query` times the transposed `per_key`, in whole registers.
  void against_keys(const ScoreRows<T>& rows, const T* per_query, const Panels& per_key, T* scores) {
    multiply({.rows = rows.count,
              .columns = round_up(rows.keys.size(), lanes_),
              .depth = depth_,
              .a = per_query,
              .a_rows = tokens_.data(),
              .a_columns = steps_.data(),
              .a_spacing = {1, depth_},
              .b = {per_key.data + per_key.offset(rows.keys.begin), width_, per_key.stride},
              .c = scores,
              .c_rows = score_rows_.data()});
  }

  /// per_query += `weights` times `per_key`.
  void mix_keys(const ScoreRows<T>& rows, const T* weights, const Panels& per_key, T* per_query) {
    multiply({.rows = rows.count,
              .columns = depth_,
              .depth = rows.keys.size(),
              .a = weights,
              .a_rows = score_rows_.data(),
              .a_columns = steps_.data(),
              .a_spacing = {1, block_keys},
              .b = {per_key.data + rows.keys.begin * width_, width_, per_key.stride},
              .c = per_query,
              .c_rows = tokens_.data(),
              .accumulate = true});
  }

  /// per_key += the transposed `weights` times `per_query`.
  void mix_queries(const ScoreRows<T>& rows, const T* weights, const Panels& per_query, T* per_key) {
    multiply({.rows = rows.keys.size(),
              .columns = depth_,
              .depth = rows.count,
              .a = weights,
              .a_rows = steps_.data(),
              .a_columns = score_rows_.data(),
              .a_spacing = {score_stride, block_keys},
              .b = per_query.read_only(),
              .c = per_key + rows.keys.begin * depth_,
              .c_rows = tokens_.data(),
              .accumulate = true});
  }

 private:
  using Offsets = std::vector<std::int64_t>;

  static Offsets multiples(std::int64_t count, std::int64_t stride) {
    Offsets offsets(static_cast<std::size_t>(count));
    tiled::Axis(count, stride).offsets({0, count}, offsets.data());
    return offsets;
  }

  /// A block of any depth.
  void multiply(tiled::Block<T> block) {
    for (std::int64_t left = block.depth; left > 0; left -= block.depth) {
      block.depth = std::min(left, tiled::max_block_depth);
      block.upcoming = lookahead_.take();
      ActiveSimd::run<tiled::MultiplyBlock>(block);
      block.a_columns += block.depth;
      block.b.data += block.depth * width_;
      block.accumulate = true;
    }
  }

  std::int64_t depth_;
  std::int64_t lanes_ = ActiveSimd::bytes() / std::int64_t{sizeof(T)};
  std::int64_t width_ = tiled::panel_width<T>(ActiveSimd::bytes());
  Offsets steps_, tokens_, score_rows_;
  tiled::Lookahead lookahead_{ActiveSimd::bytes()};
};

}  // namespace tessera::detail::attention
