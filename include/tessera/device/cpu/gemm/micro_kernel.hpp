#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/lookahead.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/simd.hpp>

namespace tessera::detail::tiled {

/// A tile of sums stays in registers: 6 rows of 2 vectors where there are 16 registers, and of 4 where there are 32.
inline constexpr std::int64_t tile_rows = 6;
constexpr std::int64_t tile_vectors(std::int64_t bytes) { return bytes == 64 ? 4 : 2; }

/// The width of a tile, and of the panels that the micro-kernel reads.
template <class T>
constexpr std::int64_t panel_width(std::int64_t bytes) {
  return tile_vectors(bytes) * bytes / std::int64_t{sizeof(T)};
}

/// What a block may take of the L2 cache: half of the smaller ones in use.
template <class T>
inline constexpr std::int64_t cached_elements = std::int64_t{256} * 1024 / sizeof(T);

/// Deeper blocks would push their rows of `a` out of the L1 cache.
inline constexpr std::int64_t max_block_depth = 256;

/// The steps in depth of one turn of the micro-kernel's unrolled loop.
inline constexpr std::int64_t turn_steps = 4;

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
  Spacing a_spacing{};  ///< Of `a_columns`.
  Panels<const T> b;    ///< Rows are `b.width` apart, and tiles `b.stride`: this also fits a row-major matrix.
  T* c;
  const std::int64_t* c_rows;
  const T* bias = nullptr;
  bool accumulate = false;
  CacheLines upcoming{};  ///< Always from a `Lookahead`, even if empty: the kernel writes to its headroom.

  [[nodiscard]] bool allows_turns(std::int64_t tile_width) const {
    return b.width == tile_width && a_spacing.run >= 2 * turn_steps;
  }
};

/// Hides how `value` was computed, so that it gets a register of its own and is not added up again at each use.
template <class T>
[[gnu::always_inline]] inline T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

template <class V>
[[gnu::always_inline]] inline void add_product(V& sum, const V& left, const V& right) {
  sum += left * right;
#ifndef __clang__
  // Few registers are spare. With the factors still in use, GCC leaves each sum in its own and spills none.
  if constexpr (sizeof(V) >= 32) asm volatile("" : : "X"(sum), "X"(left), "X"(right));
#endif
}

/// The micro-kernel: `Rows` rows of `a` times `Vectors` vectors of a panel of `b`, summed in registers.
template <class T, int Bytes, std::size_t Rows, std::size_t Vectors, class = std::make_index_sequence<Rows * Vectors>>
class Tile;

/// Sum I belongs to row I / Vectors and vector I % Vectors.
template <class T, int Bytes, std::size_t Rows, std::size_t Vectors, std::size_t... I>
class Tile<T, Bytes, Rows, Vectors, std::index_sequence<I...>> {
 public:
  TESSERA_FLATTENED Tile(const Block<T>& block, const std::array<const T*, Rows>& a, const T* b, CacheLines& upcoming) {
    const bool in_turns = unrolls && block.allows_turns(width);
    std::int64_t k = 0;
    if constexpr (Vectors == 1 && Bytes == 32 && sizeof(T) == 4)
      if (block.a_spacing.step == 1 && block.a_spacing.run % 2 == 0) take_pairs(block, a, k, b);
    while (k < block.depth) {
      const std::int64_t end = in_turns ? std::min(k + block.a_spacing.run, block.depth) : block.depth;
      if constexpr (unrolls) {
        if (in_turns) {
          const std::int64_t turns = (end - k) / turn_steps;
          const std::int64_t fetching = std::min(turns, upcoming.size());
          std::int64_t offset = block.a_columns[k];
          take_turns<true>(fetching, a, offset, block.a_spacing.step, b, upcoming);
          take_turns<false>(turns - fetching, a, offset, block.a_spacing.step, b, upcoming);
          k += turns * turn_steps;
        }
      }
      for (; k < end; ++k, b += block.b.width) step(a, block.a_columns[k], b);
    }
  }

  TESSERA_FLATTENED void finish(const Block<T>& block, const std::array<T*, Rows>& c, std::int64_t column) {
    Vector<T, Bytes> term;
    if (block.accumulate) {
      ((load(term, c[I / Vectors] + column + I % Vectors * lanes), sums_[I] += term), ...);
    } else if (block.bias != nullptr) {
      ((load(term, block.bias + column + I % Vectors * lanes), sums_[I] += term), ...);
    }
    store_to(c, column);
  }

  TESSERA_FLATTENED void store_to(const std::array<T*, Rows>& c, std::int64_t column) const {
    (store(c[I / Vectors] + column + I % Vectors * lanes, sums_[I]), ...);
  }

 private:
  static constexpr std::size_t lanes = Bytes / sizeof(T);
  static constexpr std::int64_t width = panel_width<T>(Bytes);
  static constexpr bool unrolls = Vectors == tile_vectors(Bytes) && is_in_wide_use(Bytes);

  /// A full tile comes close to the limit of instructions a cycle. So it takes several steps a turn, and counts its way
  /// through `a`, where looking up each offset would cost 5%.
  template <bool Fetches>
  TESSERA_FLATTENED void take_turns(std::int64_t turns, const std::array<const T*, Rows>& a, std::int64_t& k,
                                    std::int64_t stride, const T*& b, CacheLines& upcoming) {
    for (const T* const end = opaque(b + turns * turn_steps * width); b != end; b += turn_steps * width) {
      if constexpr (Fetches) upcoming.fetch<Bytes>();
      step(a, k, b), k = opaque(k + stride);
      step(a, k, b + width), k = opaque(k + stride);
      step(a, k, b + 2 * width), k = opaque(k + stride);
      step(a, k, b + 3 * width), k = opaque(k + stride);
    }
  }

  /// A narrow tile is bound by its loads, one for each product. So it loads two steps of a row at once, and sums them
  /// in neighbouring lanes.
  TESSERA_FLATTENED void take_pairs(const Block<T>& block, const std::array<const T*, Rows>& a, std::int64_t& k,
                                    const T*& b) {
    Vector<T, Bytes> others[Rows] = {}, first, second;  // NOLINT(*-avoid-c-arrays): as for `sums_`.
    for (const std::int64_t stride = block.b.width; k + 2 <= block.depth; k += 2, b += 2 * stride) {
      load(first, b), load(second, b + stride);
      const Vector<T, Bytes> low = __builtin_shufflevector(first, second, 0, 8, 1, 9, 4, 12, 5, 13);
      const Vector<T, Bytes> high = __builtin_shufflevector(first, second, 2, 10, 3, 11, 6, 14, 7, 15);
      (add_pair(sums_[I], others[I], a[I] + block.a_columns[k], low, high), ...);
    }
    (add_neighbours(sums_[I], others[I]), ...);
  }

  template <class V>
  [[gnu::always_inline]] static void add_pair(V& low_sum, V& high_sum, const T* a, const V& low, const V& high) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, a, sizeof(bits));
    auto pair = reinterpret_cast<V>(bits - Vector<std::uint64_t, Bytes>{});
    low_sum += pair * low, high_sum += pair * high;
  }

  [[gnu::always_inline]] static void add_neighbours(Vector<T, Bytes>& low, const Vector<T, Bytes>& high) {
    low = __builtin_shufflevector(low, high, 0, 2, 8, 10, 4, 6, 12, 14) +
          __builtin_shufflevector(low, high, 1, 3, 9, 11, 5, 7, 13, 15);
  }

  TESSERA_FLATTENED void step(const std::array<const T*, Rows>& a, std::int64_t k, const T* b) {
    (add_term(sums_[I], a[I / Vectors][k], b + I % Vectors * lanes), ...);
  }

  [[gnu::always_inline]] static void add_term(Vector<T, Bytes>& sum, T a, const T* b) {
    const Vector<T, Bytes> left = a - Vector<T, Bytes>{};  // Subtracting 0 is exact, so this is a plain broadcast.
    Vector<T, Bytes> right;
    load(right, b);
    add_product(sum, left, right);
  }

  Vector<T, Bytes> sums_[sizeof...(I)] = {};  // NOLINT(*-avoid-c-arrays): std::array drops the vector attribute.
};

/// Computes a `Block`. A few rows of `a`, which stay in the L1 cache, meet each panel of `b` in turn.
struct MultiplyBlock {
  template <int Bytes, class T>
  TESSERA_FLATTENED static void run(const Block<T>& block) {
    static_assert(2 * tile_rows <= Lookahead::headroom);
    CacheLines upcoming = block.upcoming;
    for (std::int64_t row = 0; row < block.rows;) {
      // Tiles of 6 and 4 rows cover any even count exactly.
      const std::int64_t left = block.rows - row;
      if (left <= 4 || left == 7 || left == 8) {
        multiply_rows<Bytes>(block, row, upcoming, std::make_index_sequence<4>{});
        row += 4;
      } else {
        multiply_rows<Bytes>(block, row, upcoming, std::make_index_sequence<tile_rows>{});
        row += tile_rows;
      }
    }
  }

 private:
  template <int Bytes, class T, std::size_t... R>
  TESSERA_FLATTENED static void multiply_rows(const Block<T>& block, std::int64_t first, CacheLines& upcoming,
                                              std::index_sequence<R...> /*rows*/) {
    constexpr std::size_t rows = sizeof...(R);
    constexpr std::int64_t lanes = Bytes / sizeof(T);
    constexpr std::int64_t width = panel_width<T>(Bytes);
    // Rows past the end repeat the last one: they store the same values again.
    const std::array row{(rows == tile_rows && R + 1 < rows ? first + std::int64_t{R}
                                                            : std::min(first + std::int64_t{R}, block.rows - 1))...};
    const std::array a{opaque(block.a + block.a_rows[row[R]])...};
    const std::array c{opaque(block.c + block.c_rows[row[R]])...};
    const T* b = block.b.data;
    std::int64_t column = 0;
    for (; column + width <= block.columns; column += width, b += block.b.stride) {
      if (Bytes == 64 && has_spare_turns(block, first, width, upcoming)) {
        ((upcoming.push_front(c[R] + column + width / 2), upcoming.push_front(c[R] + column)), ...);
      } else {
        for (std::int64_t last = width - 1; last >= 0; last -= cache_line<T>)
          (__builtin_prefetch(c[R] + column + last, 1), ...);
      }
      Tile<T, Bytes, rows, tile_vectors(Bytes)>(block, a, b, upcoming).finish(block, c, column);
    }
    if constexpr (width > 2 * lanes) {
      if (column + 2 * lanes <= block.columns) {
        Tile<T, Bytes, rows, 2>(block, a, b, upcoming).finish(block, c, column);
        column += 2 * lanes, b += 2 * lanes;
      }
    }
    for (; column < block.columns; column += lanes, b += lanes) {
      if constexpr (Bytes == 64) {
        if (column + lanes / 2 == block.columns)  // As in a layer of 8 channels.
          return Tile<T, Bytes / 2, rows, 1>(block, a, b, upcoming).finish(block, c, column);
      }
      Tile<T, Bytes, rows, 1> tile(block, a, b, upcoming);
      if (column + lanes <= block.columns) {
        tile.finish(block, c, column);
      } else {
        std::array<T, rows * lanes> sums;
        tile.store_to({sums.data() + R * lanes...}, 0);
        finish_edge(block, {first, row.back() + 1}, column, sums.data(), lanes);
      }
    }
  }

  /// Whether the tiles from row `first` on can fetch their part of `c` in turns. A wide tile has so many lines of it
  /// that asking for all at once holds up its loads.
  template <class T>
  [[gnu::always_inline]] static bool has_spare_turns(const Block<T>& block, std::int64_t first, std::int64_t width,
                                                     const CacheLines& upcoming) {
    const std::int64_t products = (block.rows - first) * block.columns * block.depth;
    return block.allows_turns(width) && block.depth >= 2 * turn_steps * Lookahead::headroom &&
           2 * upcoming.size() * tile_rows * width * turn_steps < products;
  }

  /// Finishes the columns from `column` on, which do not fill a vector, from sums with rows `stride` apart.
  template <class T>
  [[gnu::noinline]] static void finish_edge(const Block<T>& block, Range rows, std::int64_t column, const T* sums,
                                            std::int64_t stride) {
    for (std::int64_t i = rows.begin; i < rows.end; ++i, sums += stride) {
      T* c = block.c + block.c_rows[i];
      const T* addend = block.accumulate ? c : block.bias;
      for (std::int64_t j = column; j < block.columns; ++j) c[j] = sums[j - column] + (addend ? addend[j] : T{});
    }
  }
};

}  // namespace tessera::detail::tiled
