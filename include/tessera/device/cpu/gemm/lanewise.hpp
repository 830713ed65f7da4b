#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/gemm/progress.hpp>
#include <tessera/device/cpu/simd.hpp>

// A depthwise convolution is many products of one column each, whose groups lie side by side in memory. There is no
// tile to reuse, so each lane of a vector takes a group instead.

namespace tessera::detail::tiled {

template <class T>
bool is_lanewise(const Product<T>& product) {
  return product.groups > 1 && product.columns() == 1 && product.a.group_stride == 1 && product.c.group_stride == 1;
}

/// Computes a `Block` whose columns are groups, in one panel: c(i, j) sums `a[a_rows[i] + a_columns[k] + j] * b(k, j)`.
struct MultiplyLanes {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(const Block<T>& block) {
    for (std::int64_t row = 0; row < block.rows; row += tile_rows)
      multiply_rows<Bytes>(block, row, std::make_index_sequence<tile_rows>{});
  }

 private:
  template <int Bytes, class T, std::size_t... R>
  [[gnu::always_inline]] static void multiply_rows(const Block<T> block, std::int64_t first,
                                                   std::index_sequence<R...> rows) {
    constexpr std::int64_t lanes = Bytes / sizeof(T);
    const std::array row{std::min(first + std::int64_t{R}, block.rows - 1)...};
    const std::array a{opaque(block.a + block.a_rows[row[R]])...};
    const std::array c{opaque(block.c + block.c_rows[row[R]])...};
    std::int64_t column = 0;
    for (; column + lanes <= block.columns; column += lanes) multiply_tile<Vector<T, Bytes>>(block, a, c, column, rows);
    for (; column < block.columns; ++column) multiply_tile<Vector<T, sizeof(T)>>(block, a, c, column, rows);
  }

  template <class V, class T, std::size_t... R>
  [[gnu::always_inline]] static void multiply_tile(const Block<T>& block, const std::array<const T*, tile_rows>& a,
                                                   const std::array<T*, tile_rows>& c, std::int64_t column,
                                                   std::index_sequence<R...> /*rows*/) {
    V sums[sizeof...(R)] = {};  // NOLINT(*-avoid-c-arrays): std::array drops the vector attribute.
    V term, factor;
    for (std::int64_t k = 0; k < block.depth; ++k) {
      const std::int64_t offset = opaque(block.a_columns[k] + column);
      load(factor, block.b.data + k * block.b.width + column);
      ((load(term, a[R] + offset), sums[R] += term * factor), ...);
    }
    if (block.accumulate) {
      ((load(term, c[R] + column), sums[R] += term), ...);
    } else if (block.bias != nullptr) {
      load(term, block.bias + column);
      ((sums[R] += term), ...);
    }
    (store(c[R] + column, sums[R]), ...);
  }
};

/// Computes parts of a product that `is_lanewise`.
template <class T, class Simd>
class Lanewise {
 public:
  static constexpr std::int64_t workspace() { return max_depth * max_groups; }

  static void multiply(const Product<T>& product, const Part& part, T* workspace, Progress& /*unshared*/) {
    for (std::int64_t group = part.groups.begin; group < part.groups.end; group += max_groups) {
      std::int64_t k = part.depth.begin;
      do {  // Once even for no depth: `c` is still to be written.
        multiply_block(product, {piece(part.groups, group, max_groups), part.rows, {}, piece(part.depth, k, max_depth)},
                       product.accumulate || k != part.depth.begin, workspace);
        k += max_depth;
      } while (k < part.depth.end);
    }
  }

 private:
  static constexpr std::int64_t max_rows = 16 * tile_rows;
  static constexpr std::int64_t max_groups = 1024;
  static constexpr std::int64_t max_depth = 32;

  static void multiply_block(const Product<T>& product, const Part& part, bool accumulate, T* workspace) {
    std::array<std::int64_t, max_rows> a_rows, c_rows;
    std::array<std::int64_t, max_depth> a_columns, b_rows;
    std::array<std::int64_t, max_groups> b_columns;
    const Matrix<const T> b{product.b.data, product.b.rows, {product.groups, product.b.group_stride}};
    const Panels<T> panel{workspace, round_up(part.groups.size(), quad), 0};
    product.a.columns.offsets(part.depth, a_columns.data());
    b.rows.offsets(part.depth, b_rows.data());
    b.columns.offsets(part.groups, b_columns.data());
    pack(b, {b.data, b_rows.data(), b_columns.data(), part.depth.size(), part.groups.size()}, panel);
    for (std::int64_t i = part.rows.begin; i < part.rows.end; i += max_rows) {
      const Range rows = piece(part.rows, i, max_rows);
      product.a.rows.offsets(rows, a_rows.data());
      product.c.rows.offsets(rows, c_rows.data());
      Simd::template run<MultiplyLanes>(Block<T>{.rows = rows.size(),
                                                 .columns = part.groups.size(),
                                                 .depth = part.depth.size(),
                                                 .a = product.a.data + part.groups.begin,
                                                 .a_rows = a_rows.data(),
                                                 .a_columns = a_columns.data(),
                                                 .b = panel.read_only(),
                                                 .c = product.c.data + part.groups.begin,
                                                 .c_rows = c_rows.data(),
                                                 .bias = product.bias ? product.bias + part.groups.begin : nullptr,
                                                 .accumulate = accumulate});
    }
  }
};

}  // namespace tessera::detail::tiled
