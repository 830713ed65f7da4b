#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <tessera/core/half.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>

// Packs `BFloat16` factors as pairs of neighbours in depth, each in the bits of a `float`. Zeros fill the rest.

namespace tessera::detail::tiled {

/// The depth of `from` is its columns. Writes a row of `pairs` for each of its rows, `stride` apart.
inline void pack_pairs_along_rows(const Source<BFloat16>& from, Runs runs, std::int64_t pairs, float* to,
                                  std::int64_t stride) {
  constexpr std::size_t size = sizeof(BFloat16);
  if (runs.step != 1) runs = {1, 1, 1};
  for (std::int64_t i = 0; i < from.rows; ++i) {
    auto* const out = reinterpret_cast<std::byte*>(to + i * stride);
    for (std::int64_t k = 0, end = runs.first; k < from.columns; k = end, end += runs.length)
      std::memcpy(out + k * size, from.data + from.row_offsets[i] + from.column_offsets[k],
                  static_cast<std::size_t>(std::min(end, from.columns) - k) * size);
    std::memset(out + from.columns * size, 0, static_cast<std::size_t>(2 * pairs - from.columns) * size);
  }
}

/// The depth of `from` is its rows, and its columns are contiguous in fours if `dense`. Writes `pairs` rows of panels.
inline void pack_pairs_across_rows(const Source<BFloat16>& from, bool dense, std::int64_t pairs,
                                   const Panels<float>& to) {
  using Halves = Vector<std::uint16_t, 16>;
  for (std::int64_t k = 0; k < 2 * pairs; k += 2) {
    const bool has_first = k < from.rows, has_second = k + 1 < from.rows;
    const BFloat16* first = from.data + (has_first ? from.row_offsets[k] : 0);
    const BFloat16* second = from.data + (has_second ? from.row_offsets[k + 1] : 0);
    for (std::int64_t left = 0; left < from.columns; left += to.width) {
      float* out = to.data + to.offset(left) + k / 2 * to.width;
      const std::int64_t right = std::min(left + to.width, from.columns);
      std::int64_t j = left;
      for (; dense && has_second && j + quad <= right; j += quad, out += quad) {
        Halves low, high;
        load_four_halves(low, first + from.column_offsets[j]), load_four_halves(high, second + from.column_offsets[j]);
        store(out, reinterpret_cast<Quad<float>>(__builtin_shufflevector(low, high, 0, 8, 1, 9, 2, 10, 3, 11)));
      }
      for (; j < right; ++j, ++out) {
        const std::array pair{has_first ? first[from.column_offsets[j]] : BFloat16(0.F),
                              has_second ? second[from.column_offsets[j]] : BFloat16(0.F)};
        std::memcpy(out, pair.data(), sizeof(pair));
      }
    }
  }
}

}  // namespace tessera::detail::tiled
