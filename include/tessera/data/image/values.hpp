#pragma once

#include <array>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <vector>

#include <tessera/core/dtype.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/data/image.hpp>
#include <tessera/device/cpu/loops/random_bits.hpp>

namespace tessera::detail {

/// At least `count` standard normal values, by Box-Muller. Unlike `RandomDraw::normal` it keeps both of each pair.
inline std::vector<float> normal_noise(RandomDraw draw, std::int64_t count) {
  std::vector<float> noise;
  RandomBits bits;
  noise.reserve(static_cast<std::size_t>(count) + 2 * bits.size());
  while (std::ssize(noise) < count) {
    draw_bits(bits, draw, std::ssize(noise) / 2);
    for (const std::uint64_t word : bits) {
      const float share = (static_cast<float>(static_cast<std::int64_t>(word >> 24U)) + 0.5F) * 0x1p-40F;
      const float radius = std::sqrt(-2 * std::log(share));
      const float angle =
          static_cast<float>(static_cast<std::int32_t>(word & 0xffffffU)) * 0x1p-23F * std::numbers::pi_v<float>;
      noise.push_back(radius * std::cos(angle));
      noise.push_back(radius * std::sin(angle));
    }
  }
  return noise;
}

template <class T>
void write_erasure(const Erasure& erasure, int channels, T* to, const Dims& strides) {
  const auto [top, left, size] = erasure.region;
  const std::int64_t count = size.height * size.width * channels;
  const std::vector<float> values =
      erasure.noise ? normal_noise(erasure.draw, count) : std::vector<float>(static_cast<std::size_t>(count));
  const float* next = values.data();
  for (std::int64_t y = top; y < top + size.height; ++y)
    for (std::int64_t x = left; x < left + size.width; ++x)
      for (int c = 0; c < channels; ++c) to[c * strides[0] + y * strides[1] + x * strides[2]] = convert<T>(*next++);
}

/// Writes the image as [C, H, W] with the given strides, normalised and erased. Integers get the levels themselves.
template <class T>
void write_values(const data::Image& image, T* to, const Dims& strides) {
  static_assert(!std::same_as<T, bool>, "An image does not fit in bool. Use uint8_t or float.");
  const Finish& finish = finish_of(image);
  require(FloatDtype<T> || finish.empty(), "a normalised or erased image does not fit in ", dtype_name<T>(),
          ". Use a floating-point tensor, or leave those transforms out");
  std::array<std::array<T, 256>, 3> tables;
  for (std::size_t c = 0; c < static_cast<std::size_t>(image.channels()); ++c) {
    for (std::size_t level = 0; level < 256; ++level) {
      const auto value = static_cast<float>(level);
      tables[c][level] = convert<T>(FloatDtype<T> ? (value / 255 - finish.mean[c]) / finish.std[c] : value);
    }
  }
  const std::int64_t width = image.width(), plane = strides[0], step = strides[2];
  for (std::int64_t y = 0; y < image.height(); ++y) {
    const data::Pixel* from = image.row(y);
    T* next = to + y * strides[1];
    if (image.channels() == 1) {
      for (std::int64_t x = 0; x < width; ++x) next[x * step] = tables[0][from[x][0]];
      continue;
    }
    for (std::int64_t x = 0; x < width; ++x, next += step) {
      const data::Pixel pixel = from[x];
      next[0] = tables[0][pixel[0]];
      next[plane] = tables[1][pixel[1]];
      next[2 * plane] = tables[2][pixel[2]];
    }
  }
  for (const Erasure& erasure : finish.erasures) write_erasure(erasure, image.channels(), to, strides);
}

}  // namespace tessera::detail
