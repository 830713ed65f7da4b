#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include <tessera/data/image.hpp>
#include <tessera/data/image/lanes.hpp>
#include <tessera/device/cpu/pack.hpp>
#include <tessera/device/cpu/simd.hpp>

namespace tessera::detail {

/// The point (x, y) of the result is (xx x + xy y + x0, yx x + yy y + y0) of the source.
struct Affine {
  double xx = 1, xy = 0, x0 = 0;
  double yx = 0, yy = 1, y0 = 0;

  /// Anticlockwise, about the centre.
  static Affine rotation(double degrees, data::Size size) {
    const double cos = std::cos(degrees * std::numbers::pi / 180), sin = std::sin(degrees * std::numbers::pi / 180);
    const double x = static_cast<double>(size.width) / 2, y = static_cast<double>(size.height) / 2;
    return {cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y};
  }
};

/// Each output pixel weighs 4 x 4 inputs, one row of them to a register. As in Pillow's `transform`, there is no
/// antialiasing, the cubic is Keys's with a = -1, and levels are rounded down.
struct WarpPixels {
  using Floats = Vector<float, 16>;
  using Words = Vector<std::int32_t, 16>;
  using Polynomial = std::array<Floats, 4>;

  /// A copy with its outer pixels repeated twice on each side, so that no read needs a check.
  static data::Image bordered(const data::Image& image) {
    data::Image wider({image.height() + 4, image.width() + 4});
    for (std::int64_t y = 0; y < wider.height(); ++y) {
      const data::Pixel* from = image.row(std::clamp<std::int64_t>(y - 2, 0, image.height() - 1));
      data::Pixel* to = std::copy_n(from, image.width(), std::fill_n(wider.row(y), 2, from[0]));
      std::fill_n(to, 2, from[image.width() - 1]);
    }
    return wider;
  }

  [[gnu::always_inline]] static Floats weights_at(const Polynomial& terms, double fraction) {
    const auto d = static_cast<float>(fraction);
    return terms[0] + d * (terms[1] + d * (terms[2] + d * terms[3]));
  }

  [[gnu::always_inline]] static data::Pixel weigh(const data::Pixel* corner, std::int64_t stride, Floats across,
                                                  Floats down) {
    Floats red{}, green{}, blue{};
    const auto add_row = [&](int row) {
      Words pixels;
      load(pixels, words(corner + row * stride));
      red += __builtin_convertvector(pixels & 0xff, Floats) * down[row];
      green += __builtin_convertvector(pixels & 0xff00, Floats) * down[row];
      blue += __builtin_convertvector(pixels & 0xff0000, Floats) * down[row];
    };
    add_row(0), add_row(1), add_row(2), add_row(3);
    red *= across, green *= across, blue *= across;
    const Floats pairs =
        __builtin_shufflevector(red, green, 0, 1, 4, 5) + __builtin_shufflevector(red, green, 2, 3, 6, 7);
    blue += __builtin_shufflevector(blue, blue, 2, 3, 0, 1);
    const Floats sums =
        __builtin_shufflevector(pairs, blue, 0, 2, 4, 4) + __builtin_shufflevector(pairs, blue, 1, 3, 5, 5);
    // Weights sum to 1 only to rounding. The nudge keeps a flat area from dropping by a level.
    Words levels = __builtin_convertvector(sums * Floats{1, 0x1p-8F, 0x1p-16F, 0} + 0x1p-12F, Words);
    clamp_levels(levels);
    return std::bit_cast<data::Pixel>(levels[0] | (levels[1] << 8) | (levels[2] << 16));
  }

  template <int Bytes>
  [[gnu::always_inline]] static void run(data::Image* image, Affine map, data::Interpolation interpolation,
                                         data::Pixel fill) {
    const Polynomial terms =
        interpolation == data::Interpolation::bicubic
            ? Polynomial{Floats{0, 1, 0, 0}, Floats{-1, 0, 1, 0}, Floats{2, -2, 1, -1}, Floats{-1, 1, -1, 1}}
            : Polynomial{Floats{0, 1, 0, 0}, Floats{0, -1, 1, 0}, Floats{}, Floats{}};
    const data::Image source = bordered(*image);
    const data::Pixel* origin = source.row(0);
    const std::int64_t stride = source.stride();
    const auto width = static_cast<double>(image->width()), height = static_cast<double>(image->height());
    for (std::int64_t row = 0; row < image->height(); ++row) {
      const double y = static_cast<double>(row) + 0.5;
      data::Pixel* to = image->row(row);
      for (double x = 0.5; x < width; ++x, ++to) {
        const double from_x = map.xx * x + map.xy * y + map.x0, from_y = map.yx * x + map.yy * y + map.y0;
        if (from_x < 0 || from_x >= width || from_y < 0 || from_y >= height) {
          *to = fill;
          continue;
        }
        const double across = from_x + 0.5, down = from_y + 0.5;
        const auto left = static_cast<std::int64_t>(across), top = static_cast<std::int64_t>(down);
        *to = weigh(origin + top * stride + left, stride, weights_at(terms, across - static_cast<double>(left)),
                    weights_at(terms, down - static_cast<double>(top)));
      }
    }
  }
};

/// What comes from outside the image is `fill`.
inline void warp(data::Image& image, const Affine& map, data::Interpolation interpolation, data::Pixel fill) {
  if (image.channels() == 1) fill.fill(fill[0]);
  run_streaming<WarpPixels>(&image, map, interpolation, fill);
}

}  // namespace tessera::detail
