#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>

namespace tessera::detail::tiled {

/// Computes parts of a product in blocks that fit the caches. Each thread packs its own blocks of `b`, just before it
/// uses them, so they never leave its L2 cache and no thread waits for another.
template <class T, class Simd>
class Blocking {
 public:
  /// The elements of working memory that `multiply` needs.
  static constexpr std::int64_t workspace() { return 2 * b_elements + a_elements; }

  static void multiply(const Product<T>& product, const Part& part, T* workspace) {
    const std::int64_t width = panel_width<T>(Simd::bytes());
    const std::int64_t depth = piece_length(part.depth.size(), max_depth, cache_line<T>);
    const std::int64_t columns =
        piece_length(part.columns.size(), std::min(b_elements / depth, max_columns) / width * width, width);
    Blocking blocking(product, workspace, width, depth);
    for (std::int64_t j = part.columns.begin; j < part.columns.end; j += columns) {
      std::int64_t k = part.depth.begin;
      do {  // Once even for no depth: `c` is still to be written.
        blocking.multiply_block({part.groups, part.rows, piece(part.columns, j, columns), piece(part.depth, k, depth)},
                                k != part.depth.begin);
        k += depth;
      } while (k < part.depth.end);
    }
  }

 private:
  static constexpr std::int64_t max_rows = 16 * tile_rows;
  static constexpr std::int64_t max_columns = 1024;
  static constexpr std::int64_t max_depth = 256;
  static constexpr std::int64_t b_elements = (std::int64_t{1} << 18) / sizeof(T);
  static constexpr std::int64_t a_elements = max_rows / quad * Panels<T>::stride_for(max_depth, quad);

  Blocking(const Product<T>& product, T* workspace, std::int64_t width, std::int64_t depth)
      : product_(product),
        a_panels_{workspace, quad, Panels<T>::stride_for(depth, quad)},
        b_panels_{workspace + a_elements, width, Panels<T>::stride_for(depth, width)},
        // `a` is read in place unless each step in depth would touch another cache line, for little of it.
        packs_a_(std::abs(product.a.columns.step()) > 2 * cache_line<T> && product.a.rows.dense_in(quad)) {
    if (!packs_a_) return;
    for (std::int64_t i = 0; i < max_rows; ++i) packed_rows_.data()[i] = a_panels_.offset(i);
    Axis(depth, quad).offsets({0, depth}, packed_columns_.data());
  }

  void multiply_block(const Part& part, bool accumulate) {
    const auto& [a, b, c, bias, groups] = product_;
    const std::int64_t depth = part.depth.size();
    a.columns.offsets(part.depth, a_columns_.data());
    b.rows.offsets(part.depth, b_rows_.data());
    b.columns.offsets(part.columns, b_columns_.data());
    for (std::int64_t group = part.groups.begin; group < part.groups.end; ++group) {
      pack(b, {b.data + group * b.group_stride, b_rows_.data(), b_columns_.data(), depth, part.columns.size()},
           b_panels_);
      for (std::int64_t i = part.rows.begin; i < part.rows.end; i += max_rows) {
        const Range rows = piece(part.rows, i, max_rows);
        a.rows.offsets(rows, a_rows_.data());
        c.rows.offsets(rows, c_rows_.data());
        Block<T> block{.rows = rows.size(),
                       .columns = part.columns.size(),
                       .depth = depth,
                       .a = a.data + group * a.group_stride,
                       .a_rows = a_rows_.data(),
                       .a_columns = a_columns_.data(),
                       .b = b_panels_,
                       .c = c.data + group * c.group_stride + part.columns.begin,
                       .c_rows = c_rows_.data(),
                       .bias = bias ? bias + group * product_.columns() + part.columns.begin : nullptr,
                       .accumulate = accumulate};
        if (packs_a_) pack_a(block);
        Simd::template run<MultiplyBlock>(block);
      }
    }
  }

  void pack_a(Block<T>& block) {
    pack(product_.a.transposed(), {block.a, block.a_columns, block.a_rows, block.depth, block.rows}, a_panels_);
    block.a = a_panels_.data;
    block.a_rows = packed_rows_.data();
    block.a_columns = packed_columns_.data();
  }

  const Product<T>& product_;
  Panels<T> a_panels_;
  Panels<T> b_panels_;
  bool packs_a_;
  std::array<std::int64_t, max_rows> a_rows_, packed_rows_, c_rows_;
  std::array<std::int64_t, max_depth> a_columns_, packed_columns_, b_rows_;
  std::array<std::int64_t, max_columns> b_columns_;
};

}  // namespace tessera::detail::tiled
