#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <tessera/core/shape.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cpu/attention/rows.hpp>
#include <tessera/device/cpu/gemm/lookahead.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail::attention {

/// One thread's working memory, and its way through a head. Keys and values are packed once. Queries go in blocks,
/// whose scores stay in the cache from the product that makes them to those that use them.
template <class T>
class Head {
 public:
  explicit Head(const AttentionShape& shape)
      : shape_(shape),
        token_stride_(shape.strides(1)[2]),
        score_stride_(Panels::stride_for(shape.keys, 1)),
        steps_(multiples(std::max(shape.keys, shape.depth), 1)),
        tokens_(multiples(std::max(shape.keys, block_rows), token_stride_)),
        score_rows_(multiples(block_rows, score_stride_)),
        transposed_(panel_room(shape.depth, shape.keys)),
        straight_(panel_room(shape.keys, shape.depth)),
        transposed_values_(panel_room(shape.depth, shape.keys)),
        block_(panel_room(block_rows, shape.depth)),
        scores_((2 * block_rows + 1) * score_stride_) {}

  /// Operands point at the head's first token. `position` is that of its first weight.
  void forward(const AttentionOperands<const T>& x, T* y, std::int64_t position) {
    const Panels keys = pack(transposed_, x.key, shape_.keys, true);
    const Panels values = pack(straight_, x.value, shape_.keys, false);
    for (std::int64_t first = 0; first < shape_.queries; first += block_rows) {
      const ScoreRows<T> rows = rows_from(first, position, false);
      against_keys(rows, x.query, keys, rows.scores);
      run_streaming<WeighRows>(rows);
      mix_keys(rows, rows.scores, values, y);
    }
  }

  void backward(const AttentionOperands<const T>& x, const T* dy, const AttentionOperands<T>& dx,
                std::int64_t position) {
    const Panels keys = pack(transposed_, x.key, shape_.keys, true);
    const Panels straight_keys = pack(straight_, x.key, shape_.keys, false);
    const Panels values = pack(transposed_values_, x.value, shape_.keys, true);
    for (std::int64_t key = 0; key < shape_.keys; ++key)
      for (T* sums : std::array{dx.key, dx.value}) std::fill_n(sums + key * token_stride_, shape_.depth, T{});
    for (std::int64_t first = 0; first < shape_.queries; first += block_rows) {
      const ScoreRows<T> rows = rows_from(first, position, true);
      against_keys(rows, x.query, keys, rows.scores);
      against_keys(rows, dy, values, rows.gradients);
      run_streaming<WeighRows>(rows);
      mix_queries(rows, rows.scores, dy, dx.value);
      mix_queries(rows, rows.gradients, x.query, dx.key);
      mix_keys(rows, rows.gradients, straight_keys, dx.query);
    }
  }

 private:
  using Panels = tiled::Panels<const T>;
  using Offsets = std::vector<std::int64_t>;

  /// Whole tiles, and whole panels of keys up to AVX2. More rows would compute more scores that a causal mask hides.
  static constexpr std::int64_t block_rows = 8 * tiled::tile_rows;

  static Offsets multiples(std::int64_t count, std::int64_t stride) {
    Offsets offsets(static_cast<std::size_t>(count));
    tiled::Axis(count, stride).offsets({0, count}, offsets.data());
    return offsets;
  }

  [[nodiscard]] std::int64_t panel_room(std::int64_t rows, std::int64_t columns) const {
    return ceil_div(columns, width_) * Panels::stride_for(rows, width_);
  }

  [[nodiscard]] ScoreRows<T> rows_from(std::int64_t first, std::int64_t position, bool backward) const {
    T* second = scores_.data() + block_rows * score_stride_;
    return {&shape_,
            tiled::piece({0, shape_.queries}, first, block_rows),
            score_stride_,
            position,
            scores_.data(),
            backward ? second : nullptr,
            second + block_rows * score_stride_};
  }

  /// The rows of `count` tokens as the right-hand factor [count, depth] of a product, or as its transpose.
  Panels pack(const Scratch<Cpu, T>& room, const T* from, std::int64_t count, bool transpose) const {
    const tiled::Matrix<const T> matrix{from, {count, token_stride_}, {shape_.depth, 1}};
    tiled::Source<T> source{from, tokens_.data(), steps_.data(), count, shape_.depth};
    if (transpose) source = {from, steps_.data(), tokens_.data(), shape_.depth, count};
    const tiled::Panels<T> panels{room.data(), width_, Panels::stride_for(source.rows, width_)};
    tiled::pack(transpose ? matrix.transposed() : matrix, source, panels);
    return panels.read_only();
  }

  /// scores = the block's rows of `per_query`, times the transposed `per_key`.
  void against_keys(const ScoreRows<T>& rows, const T* per_query, const Panels& per_key, T* scores) {
    multiply({.rows = rows.queries.size(),
              .columns = shape_.keys_seen(rows.queries.end),
              .depth = shape_.depth,
              .a = per_query + rows.queries.begin * token_stride_,
              .a_rows = tokens_.data(),
              .a_columns = steps_.data(),
              .a_spacing = {1, shape_.depth},
              .b = per_key,
              .c = scores,
              .c_rows = score_rows_.data()});
  }

  /// The block's rows of `per_query` = `weights` times `per_key`.
  void mix_keys(const ScoreRows<T>& rows, const T* weights, const Panels& per_key, T* per_query) {
    multiply({.rows = rows.queries.size(),
              .columns = shape_.depth,
              .depth = shape_.keys_seen(rows.queries.end),
              .a = weights,
              .a_rows = score_rows_.data(),
              .a_columns = steps_.data(),
              .a_spacing = {1, shape_.keys},
              .b = per_key,
              .c = per_query + rows.queries.begin * token_stride_,
              .c_rows = tokens_.data()});
  }

  /// per_key += the transposed `weights` times the block's rows of `per_query`.
  void mix_queries(const ScoreRows<T>& rows, const T* weights, const T* per_query, T* per_key) {
    const Panels block = pack(block_, per_query + rows.queries.begin * token_stride_, rows.queries.size(), false);
    multiply({.rows = shape_.keys_seen(rows.queries.end),
              .columns = shape_.depth,
              .depth = rows.queries.size(),
              .a = weights,
              .a_rows = steps_.data(),
              .a_columns = score_rows_.data(),
              .a_spacing = {score_stride_, block_rows},
              .b = block,
              .c = per_key,
              .c_rows = tokens_.data(),
              .accumulate = true});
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

  const AttentionShape& shape_;
  std::int64_t width_ = tiled::panel_width<T>(ActiveSimd::bytes());
  std::int64_t token_stride_;
  std::int64_t score_stride_;
  Offsets steps_, tokens_, score_rows_;
  Scratch<Cpu, T> transposed_, straight_, transposed_values_, block_, scores_;
  tiled::Lookahead lookahead_{ActiveSimd::bytes()};
};

}  // namespace tessera::detail::attention
