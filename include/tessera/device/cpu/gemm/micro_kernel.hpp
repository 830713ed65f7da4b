#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/simd.hpp>

namespace tessera::detail::tiled {

/// A tile of sums stays in registers: 6 rows of 2 vectors where there are 16 registers, and of 4 where there are 32.
inline constexpr std::int64_t tile_rows = 6;
constexpr std::int64_t tile_vectors(std::int64_t bytes) { return bytes == 64 ? 4 : 2; }

/// The width of the panels that the micro-kernel wants for a matrix of `columns`.
template <class T>
constexpr std::int64_t panel_width(std::int64_t bytes, std::int64_t columns) {
  const std::int64_t lanes = bytes / std::int64_t{sizeof(T)};
  return std::min(tile_vectors(bytes) * lanes, round_up(columns, std::max(lanes, quad)));
}

/// c = a x b, plus `c` itself if `accumulate`, or else plus `bias` unless that is null; `b` should fit the L2 cache.
/// a(i, k) is `a[a_rows[i] + a_columns[k]]`, and c(i, j) is `c[c_rows[i] + j]`.
template <class T>
struct Block {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t depth;
  const T* a;
  const std::int64_t* a_rows;
  const std::int64_t* a_columns;
  Panels<T> b;
  T* c;
  const std::int64_t* c_rows;
  const T* bias = nullptr;
  bool accumulate = false;
};

/// Computes a `Block`. A few rows of `a`, which stay in the L1 cache, meet each panel of `b` in turn.
struct MultiplyBlock {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(const Block<T>& block) {
    for (std::int64_t row = 0; row < block.rows;) {
      // Tiles of 6 and 4 rows cover any even count exactly.
      const std::int64_t left = block.rows - row;
      if (left <= 4 || left == 7 || left == 8) {
        multiply_rows<Bytes>(block, row, std::make_index_sequence<4>{});
        row += 4;
      } else {
        multiply_rows<Bytes>(block, row, std::make_index_sequence<tile_rows>{});
        row += tile_rows;
      }
    }
  }

 private:
  template <class T, std::size_t Rows>
  struct Tile {
    std::array<const T*, Rows> a;
    std::array<T*, Rows> c;
    const T* b;
    const T* bias;
    bool accumulate;
  };

  /// The micro-kernel. Sum I belongs to row I / Vectors and vector I % Vectors.
  template <int Bytes, class T, std::size_t Rows, std::size_t... I>
  [[gnu::always_inline]] static void multiply_tile(const Block<T>& block, const Tile<T, Rows>& tile,
                                                   std::index_sequence<I...> /*sums*/) {
    constexpr std::size_t vectors = sizeof...(I) / Rows;
    constexpr std::size_t lanes = Bytes / sizeof(T);
    Vector<T, Bytes> sums[sizeof...(I)] = {};  // NOLINT(*-avoid-c-arrays): std::array drops the vector attribute.
    Vector<T, Bytes> term;
    const T* b = tile.b;
    const std::int64_t width = block.b.width;
    const std::int64_t* const end = block.a_columns + block.depth;
    for (const std::int64_t* k = block.a_columns; k != end; ++k, b += width)
      ((load(term, b + I % vectors * lanes), sums[I] += term * tile.a[I / vectors][*k]), ...);
    if (tile.accumulate) {
      ((load(term, tile.c[I / vectors] + I % vectors * lanes), sums[I] += term), ...);
    } else if (tile.bias != nullptr) {
      ((load(term, tile.bias + I % vectors * lanes), sums[I] += term), ...);
    }
    (store(tile.c[I / vectors] + I % vectors * lanes, sums[I]), ...);
  }

  /// Rows past the end repeat the last one: they store the same values again.
  template <int Bytes, class T, std::size_t... R>
  [[gnu::always_inline]] static void multiply_rows(const Block<T>& block, std::int64_t first,
                                                   std::index_sequence<R...> /*rows*/) {
    constexpr std::size_t rows = sizeof...(R);
    constexpr std::int64_t lanes = Bytes / sizeof(T);
    constexpr std::int64_t widest = tile_vectors(Bytes) * lanes;
    const std::array<std::int64_t, rows> row{std::min(first + std::int64_t{R}, block.rows - 1)...};
    const std::array<const T*, rows> a{block.a + block.a_rows[row[R]]...};
    const std::array<T*, rows> c{block.c + block.c_rows[row[R]]...};
    std::array<T, rows * widest> spill;
    const T* panel = block.b.data;
    for (std::int64_t column = 0, lane = 0; column < block.columns;) {
      const std::int64_t left = block.columns - column;
      const std::int64_t width = left > widest - lanes ? widest : left > lanes ? 2 * lanes : lanes;
      Tile<T, rows> tile{
          a, {c[R] + column...}, panel + lane, block.bias ? block.bias + column : nullptr, block.accumulate};
      (__builtin_prefetch(tile.c[R] + std::min(left, width) - 1, 1), ...);
      if (left < width) tile = {a, {spill.data() + R * widest...}, tile.b, nullptr, false};
      if (width == widest) {
        multiply_tile<Bytes>(block, tile, std::make_index_sequence<rows * tile_vectors(Bytes)>{});
      } else if (width == lanes) {
        multiply_tile<Bytes>(block, tile, std::make_index_sequence<rows>{});
      } else if constexpr (widest > 2 * lanes) {
        multiply_tile<Bytes>(block, tile, std::make_index_sequence<rows * 2>{});
      }
      if (left < width) store_edge(block, {first, row.back() + 1}, column, spill.data(), widest);
      column += width;
      lane += width;
      if (lane == block.b.width) lane = 0, panel += block.b.stride;
    }
  }

  /// Finishes the columns from `column` on, which do not fill whole vectors, from sums with rows `stride` apart.
  template <class T>
  [[gnu::noinline]] static void store_edge(const Block<T>& block, Range rows, std::int64_t column, const T* sums,
                                           std::int64_t stride) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i, sums += stride) {
      T* c = block.c + block.c_rows[i];
      const T* addend = block.accumulate ? c : block.bias;
      for (std::int64_t j = column; j < block.columns; ++j) c[j] = sums[j - column] + (addend ? addend[j] : T{});
    }
  }
};

}  // namespace tessera::detail::tiled
