#pragma once

#include <bit>
#include <cstdint>

#include <tessera/data/image.hpp>
#include <tessera/device/cpu/loops/transpose.hpp>
#include <tessera/device/cpu/simd.hpp>

// Image kernels hold a whole pixel in each 32-bit lane, and take its channels out with shifts.

namespace tessera::detail {

static_assert(std::endian::native == std::endian::little, "The image kernels need a little-endian machine.");

/// For `load` and `store` only, which may alias anything.
inline std::int32_t* words(data::Pixel* pixels) { return reinterpret_cast<std::int32_t*>(pixels); }
inline const std::int32_t* words(const data::Pixel* pixels) { return reinterpret_cast<const std::int32_t*>(pixels); }

/// Clamps each lane to a level, from 0 to 255.
template <class V>
[[gnu::always_inline]] inline void clamp_levels(V& lanes) {
  lanes = lanes > 0 ? lanes : 0;
  lanes = lanes < 255 ? lanes : 255;
}

/// It rounds `size` up to whole tiles of 4 x 4.
inline void transpose_pixels(data::Size size, const data::Pixel* from, std::int64_t from_stride, data::Pixel* to,
                             std::int64_t to_stride) {
  for (std::int64_t y = 0; y < size.height; y += 4)
    for (std::int64_t x = 0; x < size.width; x += 4)
      transpose_tile(words(from + y * from_stride + x), from_stride, words(to + x * to_stride + y), to_stride);
}

}  // namespace tessera::detail
