#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/loops/prefetch.hpp>

// Kernels for groups of `Size` channels, which lie in the lanes of a vector. Within a group, channel `in` meets channel
// `in ^ flip`, for each `flip` below `Size`. Each flip has sums of its own, so lanes hardly ever change places, and no
// value meets another group's.

namespace tessera::detail::tiled {

/// The most lanes that these kernels have.
inline constexpr std::int64_t lane_panel = 8;

/// to[lane] = from[lane ^ Flip].
template <std::size_t Flip, class V, std::size_t... Lane>
[[gnu::always_inline]] inline void flip_lanes(V& to, const V& from, std::index_sequence<Lane...> /*lanes*/) {
  if constexpr (Flip == 0) {
    to = from;
  } else {
    to = V{from[Lane ^ Flip]...};
  }
}

/// Calls `Kernel::columns<Lanes, Size>(block, channels)` for whole vectors, and then for the groups that are left.
template <class Kernel>
struct InLanes {
  template <int Bytes, class Block>
  [[gnu::always_inline]] static void run(const Block block, std::int64_t size) {
    constexpr int lanes = Bytes / sizeof(*block.c);
    if (size == 1) cover<lanes, 1>(block);
    if constexpr (lanes >= 4)
      if (size == 4) cover<lanes, 4>(block);
    if constexpr (lanes >= 8)
      if (size == 8) cover<lanes, 8>(block);
  }

 private:
  template <int Lanes, int Size, class Block>
  [[gnu::always_inline]] static void cover(const Block& block) {
    const std::int64_t whole = block.channels / Lanes * Lanes;
    Kernel::template columns<Lanes, Size>(block, {0, whole});
    if constexpr (Lanes > Size)
      if (whole < block.channels) Kernel::template columns<Size, Size>(block, {whole, block.channels});
  }
};

/// c(i, j ^ flip) sums `a[a_rows[i] + taps[k] + j] * weights(k + flip, j)`, over the flips and over the k that are
/// multiples of the size. The rest is as in a `Block`.
template <class T>
struct LaneBlock {
  std::int64_t rows;
  std::int64_t channels;
  std::int64_t depth;
  const T* a;
  const std::int64_t* a_rows;
  const std::int64_t* taps;
  Panels<const Wide<T>> weights;  ///< `lane_panel` wide.
  Wide<T>* c;
  const std::int64_t* c_rows;
  const Wide<T>* bias;
  bool accumulate;
  std::int64_t a_step;  ///< From a row to the next, but for some.
  std::int64_t c_step;
};

// NOLINTBEGIN(*-avoid-c-arrays): std::array drops the vector attribute.

struct CorrelateLanes {
  static constexpr std::int64_t rows_ahead = 2 * tile_rows;

  template <int Lanes, int Size, class T>
  [[gnu::always_inline]] static void columns(const LaneBlock<T>& block, Range channels) {
    constexpr std::size_t rows = Size == 1 ? tile_rows : tile_rows / 2;
    constexpr std::int64_t length = 512 / Size;  // The weights of so many channels stay in the L1 cache.
    for (std::int64_t j = channels.begin; j < channels.end; j += length)
      for (std::int64_t row = 0; row < block.rows; row += rows)
        sum_rows<Lanes, Size>(block, row, piece(channels, j, length), std::make_index_sequence<rows>{});
  }

 private:
  /// Rows past the end repeat the last one: they store the same values again.
  template <int Lanes, int Size, class T, std::size_t... R>
  [[gnu::always_inline]] static void sum_rows(const LaneBlock<T>& block, std::int64_t first, Range channels,
                                              std::index_sequence<R...> rows) {
    const std::array row{std::min(first + std::int64_t{R}, block.rows - 1)...};
    const std::array a{opaque(block.a + block.a_rows[row[R]])...};
    const std::array c{block.c + block.c_rows[row[R]]...};
    const std::int64_t furthest = block.depth > 0 ? std::max(block.taps[0], block.taps[block.depth - Size]) : 0;
    const std::int64_t a_ahead = furthest + rows_ahead * block.a_step;
    for (std::int64_t j = channels.begin; j < channels.end; j += Lanes) {
      Pack<Wide<T>, Lanes> totals[sizeof...(R)] = {}, term;
      if (j % cache_line<Wide<T>> == 0)
        ((prefetch(a[R], a_ahead + j), prefetch(c[R], rows_ahead * block.c_step + j)), ...);
      if constexpr (Size == 8) {
        add_flips<Lanes, Size>(totals, block, a, j, 4, rows);
        ((flip_lanes<4>(term, totals[R], std::make_index_sequence<Lanes>{}), totals[R] = term), ...);
        if (block.accumulate) ((load_wide<Lanes>(term, c[R] + j), totals[R] += term), ...);
        (store_narrow<Lanes>(c[R] + j, totals[R]), ...);  // No registers are left to keep them.
        ((totals[R] = Pack<Wide<T>, Lanes>{}), ...);
      }
      add_flips<Lanes, Size>(totals, block, a, j, 0, rows);
      if (Size == 8 || block.accumulate) ((load_wide<Lanes>(term, c[R] + j), totals[R] += term), ...);
      if (block.bias != nullptr) load_wide<Lanes>(term, block.bias + j), ((totals[R] += term), ...);
      (store_narrow<Lanes>(c[R] + j, totals[R]), ...);
    }
  }

  /// Writes the sums of up to four flips from `flip` on, which are left flipped by that.
  template <int Lanes, int Size, class V, class T, std::size_t... R>
  [[gnu::always_inline]] static void add_flips(V* totals, const LaneBlock<T>& block,
                                               const std::array<const T*, sizeof...(R)>& a, std::int64_t j,
                                               std::int64_t flip, std::index_sequence<R...> /*rows*/) {
    V x[sizeof...(R)], by_1[sizeof...(R)] = {}, by_2[sizeof...(R)] = {}, by_3[sizeof...(R)] = {}, factor;
    const Wide<T>* weight =
        block.weights.data + j / lane_panel * block.weights.stride + j % lane_panel + flip * lane_panel;
    for (std::int64_t k = 0; k < block.depth; k += Size, weight += Size * lane_panel) {
      const std::int64_t offset = opaque(block.taps[k] + j);
      (load_wide<Lanes>(x[R], a[R] + offset), ...);
      load_wide<Lanes>(factor, weight), (add_product(totals[R], x[R], factor), ...);
      if constexpr (Size > 1) {
        load(factor, weight + lane_panel), (add_product(by_1[R], x[R], factor), ...);
        load(factor, weight + 2 * lane_panel), (add_product(by_2[R], x[R], factor), ...);
        load(factor, weight + 3 * lane_panel), (add_product(by_3[R], x[R], factor), ...);
      }
    }
    if constexpr (Size > 1) {
      constexpr std::make_index_sequence<Lanes> lanes;
      ((flip_lanes<1>(factor, by_1[R], lanes), totals[R] += factor), ...);
      ((flip_lanes<2>(factor, by_2[R], lanes), totals[R] += factor), ...);
      ((flip_lanes<3>(factor, by_3[R], lanes), totals[R] += factor), ...);
    }
  }
};

/// `c[(k + flip) * stride + j]` gains `a[a_pixels[p] + taps[k] + j] * b[b_pixels[p] + (j ^ flip)]` for each pixel p,
/// where k is a multiple of the size, below `rows`.
template <class T>
struct LaneSums {
  std::int64_t pixels;
  std::int64_t channels;
  std::int64_t rows;
  const T* a;
  const std::int64_t* a_pixels;
  const std::int64_t* taps;
  const T* b;
  const std::int64_t* b_pixels;
  Wide<T>* c;
  std::int64_t stride;
  std::int64_t a_ahead;  ///< From a pixel to the same one of the next block, about.
  std::int64_t b_ahead;
};

struct SumLanes {
  template <int Lanes, int Size, class T>
  [[gnu::always_inline]] static void columns(const LaneSums<T>& block, Range channels) {
    constexpr std::size_t taps = Size == 1 ? 9 : 3;
    for (std::int64_t j = channels.begin; j < channels.end; j += Lanes) {
      for (std::int64_t k = 0; k < block.rows; k += std::int64_t{taps} * Size) {
        sum_taps<Lanes, Size, 0>(block, k, j, std::make_index_sequence<taps>{});
        if constexpr (Size == 8) sum_taps<Lanes, Size, 4>(block, k, j, std::make_index_sequence<taps>{});
      }
    }
  }

 private:
  /// Up to four flips from `Flip` on. Taps past the end repeat the last one, and are dropped.
  template <int Lanes, int Size, std::size_t Flip, class T, std::size_t... K>
  [[gnu::always_inline]] static void sum_taps(const LaneSums<T>& block, std::int64_t first, std::int64_t j,
                                              std::index_sequence<K...> /*taps*/) {
    using V = Pack<Wide<T>, Lanes>;
    constexpr std::size_t count = sizeof...(K);
    constexpr std::make_index_sequence<Lanes> lanes;
    const std::array a{
        opaque(block.a + block.taps[std::min(first + std::int64_t{K} * Size, block.rows - Size)] + j)...};
    V by_0[count] = {}, by_1[count] = {}, by_2[count] = {}, by_3[count] = {}, x[count], factor;
    for (std::int64_t p = 0; p < block.pixels; ++p) {
      if (Flip == 0)
        prefetch(a.back(), block.a_pixels[p] + block.a_ahead), prefetch(block.b, block.b_pixels[p] + j + block.b_ahead);
      load_wide<Lanes>(factor, block.b + block.b_pixels[p] + j);
      if constexpr (Size == 1) {
        ((load_wide<Lanes>(x[K], a[K] + block.a_pixels[p]), by_0[K] += x[K] * factor), ...);
      } else {
        (load_wide<Lanes>(x[K], a[K] + block.a_pixels[p]), ...);
        flip_lanes<Flip>(factor, factor, lanes), (add_product(by_0[K], x[K], factor), ...);
        flip_lanes<1>(factor, factor, lanes), (add_product(by_1[K], x[K], factor), ...);
        flip_lanes<3>(factor, factor, lanes), (add_product(by_2[K], x[K], factor), ...);
        flip_lanes<1>(factor, factor, lanes), (add_product(by_3[K], x[K], factor), ...);
      }
    }
    (add_to<Lanes>(block, first + std::int64_t{K} * Size, Flip, j, by_0[K]), ...);
    if constexpr (Size > 1) {
      (add_to<Lanes>(block, first + std::int64_t{K} * Size, Flip + 1, j, by_1[K]), ...);
      (add_to<Lanes>(block, first + std::int64_t{K} * Size, Flip + 2, j, by_2[K]), ...);
      (add_to<Lanes>(block, first + std::int64_t{K} * Size, Flip + 3, j, by_3[K]), ...);
    }
  }

  template <int Lanes, class T, class V>
  [[gnu::always_inline]] static void add_to(const LaneSums<T>& block, std::int64_t k, std::int64_t flip, std::int64_t j,
                                            const V& sum) {
    if (k >= block.rows) return;
    V before;
    Wide<T>* const c = block.c + (k + flip) * block.stride + j;
    load_wide<Lanes>(before, c), store_narrow<Lanes>(c, before + sum);
  }
};

// NOLINTEND(*-avoid-c-arrays)

}  // namespace tessera::detail::tiled
