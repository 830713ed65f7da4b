#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <concepts>
#include <cstdint>

#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/loops/vector.hpp>

// The bits of a `MaskedGradient`, a register at a time. Its `offset` among the elements is a multiple of its lanes.

namespace tessera::detail {

template <class V>
concept Maskable = std::same_as<V, Vector<float, 16>> || std::same_as<V, Vector<float, 32>>;

/// A bit for each lane that a ReLU lets through, as it does NaN.
[[gnu::always_inline]] inline unsigned passing_lanes(const Vector<float, 16>& values) {
#ifdef __x86_64__
  return static_cast<unsigned>(_mm_movemask_ps(_mm_cmpnle_ps(values, _mm_setzero_ps())));
#else
  return sum_of_lanes<unsigned>(~(values <= 0) & Vector<std::int32_t, 16>{1, 2, 4, 8});
#endif
}

/// The first half of a byte comes before the second.
template <Maskable V>
[[gnu::always_inline]] inline void write_mask(std::uint8_t* mask, std::int64_t offset, const V& values) {
  unsigned bits = passing_lanes(__builtin_shufflevector(values, values, 0, 1, 2, 3));
  if constexpr (sizeof(V) == 32) {
    bits |= passing_lanes(__builtin_shufflevector(values, values, 4, 5, 6, 7)) << 4U;
  } else if (offset % 8 != 0) {
    bits = bits << 4U | mask[offset >> 3];
  }
  mask[offset >> 3] = static_cast<std::uint8_t>(bits);
}

/// Zeroes the lanes whose bits are not set.
template <Maskable V>
[[gnu::always_inline]] inline void apply_mask(const std::uint8_t* mask, std::int64_t offset, V& values) {
  using Bits = Vector<std::int32_t, sizeof(V)>;
  Bits byte;
  if constexpr (sizeof(V) == 32) {
    fill_lanes(byte, std::int32_t{mask[offset >> 3]});
    zero_where((byte & Bits{1, 2, 4, 8, 16, 32, 64, 128}) == 0, values);
  } else {
    fill_lanes(byte, std::int32_t{mask[offset >> 3]} >> offset % 8);
    zero_where((byte & Bits{1, 2, 4, 8}) == 0, values);
  }
}

}  // namespace tessera::detail
