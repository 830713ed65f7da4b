#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/cpu/simd.hpp>

namespace tessera::detail {

/// Transposes 4 x 4 elements in registers. The strides are those between rows.
template <class T>
[[gnu::always_inline]] inline void transpose_tile(const T* from, std::int64_t from_stride, T* to,
                                                  std::int64_t to_stride) {
  using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, T>;
  Vector<Bits, 4 * sizeof(T)> a, b, c, d;
  load(a, reinterpret_cast<const Bits*>(from));
  load(b, reinterpret_cast<const Bits*>(from + from_stride));
  load(c, reinterpret_cast<const Bits*>(from + 2 * from_stride));
  load(d, reinterpret_cast<const Bits*>(from + 3 * from_stride));
  const auto ab_left = __builtin_shufflevector(a, b, 0, 4, 1, 5), ab_right = __builtin_shufflevector(a, b, 2, 6, 3, 7);
  const auto cd_left = __builtin_shufflevector(c, d, 0, 4, 1, 5), cd_right = __builtin_shufflevector(c, d, 2, 6, 3, 7);
  store(reinterpret_cast<Bits*>(to), __builtin_shufflevector(ab_left, cd_left, 0, 1, 4, 5));
  store(reinterpret_cast<Bits*>(to + to_stride), __builtin_shufflevector(ab_left, cd_left, 2, 3, 6, 7));
  store(reinterpret_cast<Bits*>(to + 2 * to_stride), __builtin_shufflevector(ab_right, cd_right, 0, 1, 4, 5));
  store(reinterpret_cast<Bits*>(to + 3 * to_stride), __builtin_shufflevector(ab_right, cd_right, 2, 3, 6, 7));
}

/// Turns dense [batch, rows, columns] into [batch, columns, rows], in squares that fit the cache. Within one it takes
/// a band of rows at a time, so that it writes whole cache lines.
template <class T>
void transpose_matrices(std::int64_t batch, std::int64_t rows, std::int64_t columns, const T* from, T* to) {
  constexpr std::int64_t side = 256;
  constexpr std::int64_t band = 64;
  const std::int64_t down = ceil_div(rows, side);
  const std::int64_t across = ceil_div(columns, side);
  parallel_for(batch * down * across, ceil_div(1 << 14, rows * columns + 1), [=](Range squares) {
    for (std::int64_t square = squares.begin; square < squares.end; ++square) {
      const T* in = from + square / (down * across) * rows * columns;
      T* out = to + square / (down * across) * rows * columns;
      const std::int64_t top = square / across % down * side;
      const std::int64_t left = square % across * side;
      const std::int64_t right = std::min(left + side, columns);
      for (std::int64_t first = top; first < std::min(top + side, rows); first += band) {
        const std::int64_t last = std::min(first + band, rows);
        for (std::int64_t c = left; c < right; c += 4) {
          std::int64_t r = first;
          for (; r + 4 <= last && c + 4 <= right; r += 4)
            transpose_tile(in + r * columns + c, columns, out + c * rows + r, rows);
          for (; r < last; ++r)
            for (std::int64_t k = c; k < std::min(c + 4, right); ++k) out[k * rows + r] = in[r * columns + k];
        }
      }
    }
  });
}

}  // namespace tessera::detail
