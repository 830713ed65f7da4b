#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>

#include <tessera/data/image.hpp>
#include <tessera/data/image/lanes.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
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

/// Each output pixel comes from 4 x 4 inputs. As in Pillow's `transform`, there is no antialiasing, the cubic is Keys's
/// with a = -1, and levels are rounded down. That takes `double`, and a form that is exact where the image is flat.
template <bool Cubic>
struct WarpPixels {
  using Reals = Vector<double, 32>;
  using Words = Vector<std::int32_t, 16>;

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

  /// g++ makes one instruction of this, and four of `__builtin_convertvector`.
  template <class V>
  [[gnu::always_inline]] static void to_reals(Reals& to, const V& from) {
    to = Reals{static_cast<double>(from[0]), static_cast<double>(from[1]), static_cast<double>(from[2]),
               static_cast<double>(from[3])};
  }

  /// The value at `fraction` of the way from `b` to `c`, in each lane.
  template <class V, class Fraction>
  [[gnu::always_inline]] static void interpolate(Reals& to, const V& a, const V& b, const V& c, const V& d,
                                                 const Fraction& fraction) {
    const V cubed = (b - a) + (d - c);
    Reals term;
    to_reals(to, Cubic ? cubed : c - b);
    if constexpr (Cubic) {
      to_reals(term, a - b - cubed);
      to = term + fraction * to;
      to_reals(term, c - a);
      to = term + fraction * to;
    }
    to_reals(term, b);
    to = term + fraction * to;
  }

  /// Four output pixels, while they are worked out: where their inputs start, and where among those they lie.
  struct Quad {
    std::array<const data::Pixel*, 4> corners;
    std::int64_t stride;
    Reals across;
    Reals down;

    /// The four columns of one pixel, each interpolated down to its height.
    template <int Shift>
    [[gnu::always_inline]] void columns(Reals& to, std::size_t pixel) const {
      Words a, b, c, d;
      load(a, words(corners[pixel]));
      load(b, words(corners[pixel] + stride));
      load(c, words(corners[pixel] + 2 * stride));
      load(d, words(corners[pixel] + 3 * stride));
      constexpr int mask = 0xff << Shift;
      interpolate<Words, double>(to, a & mask, b & mask, c & mask, d & mask, down[pixel]);
    }

    /// One channel of the four pixels, in its place in their words.
    template <int Shift>
    [[gnu::always_inline]] Words channel() const {
      Reals p, q, r, s, values;
      columns<Shift>(p, 0), columns<Shift>(q, 1), columns<Shift>(r, 2), columns<Shift>(s, 3);
      const Reals pq_even = __builtin_shufflevector(p, q, 0, 4, 2, 6),
                  pq_odd = __builtin_shufflevector(p, q, 1, 5, 3, 7);
      const Reals rs_even = __builtin_shufflevector(r, s, 0, 4, 2, 6),
                  rs_odd = __builtin_shufflevector(r, s, 1, 5, 3, 7);
      interpolate<Reals>(values, __builtin_shufflevector(pq_even, rs_even, 0, 1, 4, 5),
                         __builtin_shufflevector(pq_odd, rs_odd, 0, 1, 4, 5),
                         __builtin_shufflevector(pq_even, rs_even, 2, 3, 6, 7),
                         __builtin_shufflevector(pq_odd, rs_odd, 2, 3, 6, 7), across);
      Words levels = __builtin_convertvector(values, Words) >> Shift;
      clamp_levels(levels);
      return levels << Shift;
    }
  };

  /// Turns coordinates along an axis into the first of their four inputs in the bordered image, and fractions. Those
  /// outside the image get an input that is safe to read, and are struck from `inside`.
  [[gnu::always_inline]] static Words locate(Reals& coordinates, std::int64_t extent, Words& inside) {
    const auto within = (coordinates >= 0) & (coordinates < static_cast<double>(extent));
    inside &= __builtin_convertvector(within, Words);
    coordinates = within ? coordinates + 0.5 : 0;
    const Words first = __builtin_convertvector(coordinates, Words);
    Reals whole;
    to_reals(whole, first);
    coordinates -= whole;
    return first;
  }

  template <int Bytes>
  [[gnu::always_inline]] static void run(data::Image* image, Affine map, data::Pixel fill) {
    const data::Image source = bordered(*image);
    const auto [height, width] = image->size();
    // nvcc's front end aborts on shorter ways to start these vectors.
    const auto word = std::bit_cast<std::int32_t>(fill);
    const Words outside{word, word, word, word};
    Quad quad;
    quad.stride = source.stride();
    for (std::int64_t row = 0; row < height; ++row) {
      const double y = static_cast<double>(row) + 0.5;
      data::Pixel* to = image->row(row);
      Reals x{0.5, 1.5, 2.5, 3.5};
      for (std::int64_t column = 0; column < width; column += 4, x += 4) {
        quad.across = map.xx * x + map.xy * y + map.x0;
        quad.down = map.yx * x + map.yy * y + map.y0;
        Words inside{-1, -1, -1, -1}, pixels = outside;
        const Words left = locate(quad.across, width, inside), top = locate(quad.down, height, inside);
        if ((inside[0] | inside[1] | inside[2] | inside[3]) != 0) {
          const auto corner = [&](int i) { return source.row(top[i]) + left[i]; };
          quad.corners = {corner(0), corner(1), corner(2), corner(3)};
          const Words sampled = quad.template channel<0>() | quad.template channel<8>() | quad.template channel<16>();
          pixels = (sampled & inside) | (outside & ~inside);
        }
        store(words(to + column), pixels);
      }
    }
  }
};

/// What comes from outside the image is `fill`.
inline void warp(data::Image& image, const Affine& map, data::Interpolation interpolation, data::Pixel fill) {
  if (image.channels() == 1) fill.fill(fill[0]);
  if (interpolation == data::Interpolation::bicubic) return run_streaming<WarpPixels<true>>(&image, map, fill);
  run_streaming<WarpPixels<false>>(&image, map, fill);
}

}  // namespace tessera::detail
