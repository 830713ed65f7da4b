#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/simd.hpp>

// Packing moves 4 x 4 squares with the baseline instruction set: memory limits it, so wider registers gain little.
// It also widens 16-bit elements.

namespace tessera::detail::tiled {

inline constexpr std::int64_t quad = 4;

template <class T>
inline constexpr std::int64_t cache_line = 64 / sizeof(T);

/// A matrix cut into panels of `width` columns, each dense and row-major, so that a kernel reads it front to back.
template <class T>
struct Panels {
  T* data;
  std::int64_t width;
  std::int64_t stride;  ///< From one panel to the next.

  /// The spare line keeps the same row of all panels from falling into one cache set.
  static constexpr std::int64_t stride_for(std::int64_t rows, std::int64_t width) {
    return round_up(rows * width, 2 * cache_line<T>) + cache_line<T>;
  }

  /// For a whole matrix. An odd number of pages spreads the same rows of many panels over the L2 cache.
  static constexpr std::int64_t whole_stride(std::int64_t rows, std::int64_t width) {
    constexpr std::int64_t page = 4096 / sizeof(T);
    return ceil_div(rows * width, page) / 2 * 2 * page + page;
  }

  [[nodiscard]] Panels<const T> read_only() const { return {data, width, stride}; }
  [[nodiscard]] std::int64_t offset(std::int64_t column) const { return column / width * stride + column % width; }
};

/// A block of a `Matrix`, with its offsets worked out. It starts at a multiple of `quad` on both axes.
template <class T>
struct Source {
  const T* data;
  const std::int64_t* row_offsets;
  const std::int64_t* column_offsets;
  std::int64_t rows;
  std::int64_t columns;

  [[nodiscard]] Source transposed() const { return {data, column_offsets, row_offsets, columns, rows}; }
};

template <class T>
using Quad = Vector<T, quad * sizeof(T)>;

/// Packs the first `rows` x `columns`, both multiples of `quad`, of a source whose rows are contiguous.
template <class T>
void copy_squares(Source<T> from, std::int64_t rows, std::int64_t columns, Panels<Wide<T>> to) {
  constexpr std::int64_t rows_ahead = 2 * quad;
  for (std::int64_t i = 0; i < rows; i += quad) {
    const std::int64_t* row = from.row_offsets + i;
    const std::int64_t* ahead = i + rows_ahead < rows ? row + rows_ahead : row;
    const std::int64_t row0 = row[0], row1 = row[1], row2 = row[2], row3 = row[3];
    Wide<T>* panel = to.data + i * to.width;
    for (std::int64_t j = 0, lane = 0; j < columns; j += quad) {
      const T* in = from.data + from.column_offsets[j];
      __builtin_prefetch(in + ahead[static_cast<std::size_t>(j) / quad % quad]);
      Quad<Wide<T>> a, b, c, d;
      load_wide<quad>(a, in + row0), load_wide<quad>(b, in + row1), load_wide<quad>(c, in + row2),
          load_wide<quad>(d, in + row3);
      Wide<T>* out = panel + lane;
      store(out, a), store(out + to.width, b), store(out + 2 * to.width, c), store(out + 3 * to.width, d);
      lane += quad;
      if (lane == to.width) lane = 0, panel += to.stride;
    }
  }
}

/// Likewise for a source whose columns are contiguous.
template <class T>
void transpose_squares(Source<T> from, std::int64_t rows, std::int64_t columns, Panels<Wide<T>> to) {
  using V = Quad<Wide<T>>;
  for (std::int64_t j = 0; j < columns; j += quad) {
    const std::int64_t* column = from.column_offsets + j;
    const std::int64_t* ahead = j + quad < columns ? column + quad : column;
    const std::int64_t column0 = column[0], column1 = column[1], column2 = column[2], column3 = column[3];
    Wide<T>* out = to.data + to.offset(j);
    for (std::int64_t i = 0; i < rows; i += quad, out += quad * to.width) {
      const T* in = from.data + from.row_offsets[i];
      __builtin_prefetch(in + ahead[static_cast<std::size_t>(i) / quad % quad]);
      V a, b, c, d;
      load_wide<quad>(a, in + column0), load_wide<quad>(b, in + column1), load_wide<quad>(c, in + column2),
          load_wide<quad>(d, in + column3);
      const V ab01 = __builtin_shufflevector(a, b, 0, 4, 1, 5), ab23 = __builtin_shufflevector(a, b, 2, 6, 3, 7);
      const V cd01 = __builtin_shufflevector(c, d, 0, 4, 1, 5), cd23 = __builtin_shufflevector(c, d, 2, 6, 3, 7);
      store(out, __builtin_shufflevector(ab01, cd01, 0, 1, 4, 5));
      store(out + to.width, __builtin_shufflevector(ab01, cd01, 2, 3, 6, 7));
      store(out + 2 * to.width, __builtin_shufflevector(ab23, cd23, 0, 1, 4, 5));
      store(out + 3 * to.width, __builtin_shufflevector(ab23, cd23, 2, 3, 6, 7));
    }
  }
}

/// Copies `from`, a block of `matrix`, into panels whose width is a multiple of `quad`. Zeros fill the last panel.
template <class T>
[[gnu::noinline]] void pack(const Matrix<const T>& matrix, const Source<T>& from, const Panels<Wide<T>>& to) {
  const std::int64_t square_rows = from.rows / quad * quad;
  std::int64_t square_columns = from.columns / quad * quad;
  if (from.columns % to.width != 0)
    std::fill_n(to.data + from.columns / to.width * to.stride, from.rows * to.width, Wide<T>{});
  if (matrix.columns.dense_in(quad)) {
    copy_squares(from, square_rows, square_columns, to);
  } else if (matrix.rows.dense_in(quad)) {
    transpose_squares(from, square_rows, square_columns, to);
  } else {
    square_columns = 0;
  }
  for (std::int64_t j = square_rows == from.rows ? square_columns : 0; j < from.columns; ++j) {
    const T* in = from.data + from.column_offsets[j];
    Wide<T>* out = to.data + to.offset(j);
    for (std::int64_t i = j < square_columns ? square_rows : 0; i < from.rows; ++i)
      out[i * to.width] = widen(in[from.row_offsets[i]]);
  }
}

/// Widens `from` into rows that are `stride` apart. Its columns come in `runs`.
struct WidenRows {
  template <int Bytes, Narrow T>
  [[gnu::always_inline]] static void run(const Source<T> from, const Runs runs, float* to, std::int64_t stride) {
    constexpr std::int64_t lanes = Bytes / sizeof(float);
    for (std::int64_t i = 0; i < from.rows; ++i, to += stride) {
      for (std::int64_t k = 0, end = runs.first; k < from.columns; k = end, end += runs.length) {
        const T* in = from.data + from.row_offsets[i] + from.column_offsets[k];
        const std::int64_t count = std::min(end, from.columns) - k;
        if (runs.step == 1 && count >= lanes) {
          Vector<float, Bytes> wide;
          for (std::int64_t j = 0; j < count - lanes; j += lanes)
            load_wide<lanes>(wide, in + j), store(to + k + j, wide);
          load_wide<lanes>(wide, in + count - lanes), store(to + k + count - lanes, wide);
        } else {
          for (std::int64_t j = 0; j < count; ++j) to[k + j] = widen(in[j * runs.step]);
        }
      }
    }
  }
};

}  // namespace tessera::detail::tiled
