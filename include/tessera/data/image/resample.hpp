#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <tessera/core/shape.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/image/lanes.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/simd.hpp>

// Antialiased resizing with Pillow's arithmetic: one axis at a time, in fixed point, with 8 bits between the passes.
// Equal levels matter because a later solarize or posterize turns a difference of one into a large one.

namespace tessera::detail {

/// The weights that resize one axis. Output i is a sum over `taps` inputs from `first[i]` on.
struct ResizeFilter {
  static constexpr int bits = 22;

  std::int64_t taps;
  std::vector<std::int64_t> first;
  std::vector<std::int32_t> weights;

  ResizeFilter(std::int64_t inputs, std::int64_t outputs, data::Interpolation interpolation) {
    const bool cubic = interpolation == data::Interpolation::bicubic;
    const double step = static_cast<double>(inputs) / static_cast<double>(outputs);
    const double stretch = std::max(step, 1.0);
    const double reach = (cubic ? 2 : 1) * stretch;
    const auto centre_of = [&](std::int64_t i) { return (static_cast<double>(i) + 0.5) * step; };
    const auto window_of = [&](std::int64_t i) {
      return Range{std::max<std::int64_t>(std::llround(centre_of(i) - reach), 0),
                   std::min<std::int64_t>(std::llround(centre_of(i) + reach), inputs)};
    };
    taps = 1;
    for (std::int64_t i = 0; i < outputs; ++i) taps = std::max(taps, window_of(i).size());
    weights.resize(static_cast<std::size_t>(outputs * taps));

    std::vector<double> exact;
    for (std::int64_t i = 0; i < outputs; ++i) {
      const Range window = window_of(i);
      exact.clear();
      double total = 0;
      for (std::int64_t x = window.begin; x < window.end; ++x) {
        const double distance = std::abs((static_cast<double>(x) - centre_of(i) + 0.5) * (1 / stretch));
        total += exact.emplace_back(cubic ? keys_cubic(distance) : std::max(1 - distance, 0.0));
      }
      first.push_back(std::min(window.begin, inputs - taps));
      std::int32_t* next = weights.data() + i * taps + (window.begin - first.back());
      for (const double weight : exact)
        *next++ = static_cast<std::int32_t>(weight / total * (1 << bits) + std::copysign(0.5, weight));
    }
  }

  static double keys_cubic(double x) {
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
  }
};

/// Makes each row of `to` from rows of `from`. In both, rows are `stride` pixels, a multiple of `pixel_block`.
struct FilterRows {
  template <int Bytes>
  [[gnu::always_inline]] static void run(const ResizeFilter& filter, const data::Pixel* from, data::Pixel* to,
                                         std::int64_t stride) {
    using Lanes = Vector<std::int32_t, Bytes>;
    const std::int64_t taps = filter.taps;
    const std::int32_t* weights = filter.weights.data();
    for (const std::int64_t first : filter.first) {
      for (std::int64_t x = 0; x < stride; x += Bytes / 4) {
        Lanes red = Lanes{} + (1 << (ResizeFilter::bits - 1)), green = red, blue = red;
        for (std::int64_t tap = 0; tap < taps; ++tap) {
          Lanes pixels, weight;
          load(pixels, words(from + (first + tap) * stride + x));
          fill_lanes(weight, weights[tap]);
          red += (pixels & 255) * weight;
          green += ((pixels >> 8) & 255) * weight;
          blue += ((pixels >> 16) & 255) * weight;
        }
        clamp_levels(red >>= ResizeFilter::bits);
        clamp_levels(green >>= ResizeFilter::bits);
        clamp_levels(blue >>= ResizeFilter::bits);
        store(words(to + x), red | (green << 8) | (blue << 16));
      }
      weights += taps;
      to += stride;
    }
  }
};

inline void resize_height(data::Image& image, std::int64_t height, data::Interpolation interpolation) {
  if (height == image.height()) return;
  data::Image result({height, image.width()}, image.channels());
  run_streaming<FilterRows>(ResizeFilter(image.height(), height, interpolation), image.row(0), result.row(0),
                            image.stride());
  image = std::move(result);
}

/// A strip of rows at a time is turned on its side, where its columns are rows for the same kernel.
inline void resize_width(data::Image& image, std::int64_t width, data::Interpolation interpolation) {
  if (width == image.width()) return;
  const ResizeFilter filter(image.width(), width, interpolation);
  data::Image result({image.height(), width}, image.channels());
  data::Image before({image.width(), pixel_block}), after({width, pixel_block});
  for (std::int64_t y = 0; y < image.height(); y += pixel_block) {
    transpose_pixels({pixel_block, image.width()}, image.row(y), image.stride(), before.row(0), pixel_block);
    run_streaming<FilterRows>(filter, before.row(0), after.row(0), pixel_block);
    transpose_pixels(after.size(), after.row(0), pixel_block, result.row(y), result.stride());
  }
  image = std::move(result);
}

inline void resample(data::Image& image, data::Size size, data::Interpolation interpolation) {
  // Widening a very tall image first would take a great deal of memory.
  if (image.height() > 100 * image.width() && size.height < image.height())
    resize_height(image, size.height, interpolation);
  resize_width(image, size.width, interpolation);
  resize_height(image, size.height, interpolation);
}

}  // namespace tessera::detail
