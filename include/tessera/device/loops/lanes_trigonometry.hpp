#pragma once

#include <cmath>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/lanes_exponential.hpp>

// The circular functions and their inverses on `Lanes`, within a few units of the last place.

namespace tessera::detail::math {

using std::sin, std::cos, std::tan, std::asin, std::acos, std::atan, std::atan2;

inline constexpr float quarter_turn = 1.57079633F;

/// An angle up to 8192 as whole quarter turns and a rest. Multiples of the first three parts of pi / 2 are exact.
template <int B>
struct Quadrant {
  Nearest<B> turns;
  Lanes<B> rest;

  [[gnu::always_inline]] explicit Quadrant(const Lanes<B>& x)
      : turns(x * 0.636619772F),
        rest(x - turns.value * 0x1.92p0F - turns.value * 0x1.fb4p-12F - turns.value * 0x1.444p-24F -
             turns.value * 0x1.68c234p-39F) {}

  /// The sine of the angle plus `more` quarter turns.
  [[nodiscard, gnu::always_inline]] Lanes<B> sine(int more) const {
    const Lanes<B> z = rest * rest;
    const Lanes<B> odd = rest + rest * z * series(z, 1.F / 362880, -1.F / 5040, 1.F / 120, -1.F / 6);
    const Lanes<B> even = series(z, -1.F / 3628800, 1.F / 40320, -1.F / 720, 1.F / 24, -0.5F, 1.F);
    const Lanes<B> size = where(Mask<B>(((turns.integer + more) & 1) == 1), even, odd);
    return where(Mask<B>(((turns.integer + more) & 2) == 2), -size, size);
  }
};

/// `y`, but `exact(x)` in the lanes whose angle is too large for a `Quadrant`.
template <int B>
[[gnu::always_inline]] inline Lanes<B> with_large_angles(Lanes<B> y, const Lanes<B>& x, float (*exact)(float)) {
  if (const Mask<B> large = abs(x) > 8192; large.any()) [[unlikely]] {
    Lanes<B> each = x;
    for (int lane = 0; lane < x.size; ++lane) each.raw[lane] = exact(each.raw[lane]);
    y = where(large, each, y);
  }
  return y;
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> sin(const Lanes<B>& x) {
  return with_large_angles(Quadrant<B>(x).sine(0), x, &::sinf);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> cos(const Lanes<B>& x) {
  return with_large_angles(Quadrant<B>(x).sine(1), x, &::cosf);
}

// The polynomials from here on interpolate at Chebyshev points.

template <int B>
[[gnu::always_inline]] inline Lanes<B> tan(const Lanes<B>& x) {
  const Quadrant<B> angle(x);
  const Lanes<B> z = angle.rest * angle.rest;
  const Lanes<B> y = angle.rest + angle.rest * z *
                                      series(z, 0.00386446243F, 0.00114929616F, 0.00998475498F, 0.0216146642F,
                                             0.0539952878F, 0.133332272F, 0.33333334F);
  return with_large_angles(where(Mask<B>((angle.turns.integer & 1) == 1), -1 / y, y), x, &::tanf);
}

/// asin(|x|) up to 1 / 2, and beyond that half of acos(|x|).
template <int B>
[[gnu::always_inline]] inline Lanes<B> short_arc(const Lanes<B>& x) {
  const Mask<B> steep = abs(x) > 0.5F;
  const Lanes<B> z = where(steep, 0.5F - 0.5F * abs(x), x * x), s = where(steep, sqrt(z), abs(x));
  return s + s * z * series(z, 0.0380850236F, 0.0265545422F, 0.0450013801F, 0.0749885507F, 0.166666724F);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> asin(const Lanes<B>& x) {
  const Lanes<B> arc = short_arc(x);
  return copysign(where(abs(x) > 0.5F, quarter_turn - 2 * arc, arc), x);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> acos(const Lanes<B>& x) {
  const Lanes<B> arc = short_arc(x);
  return where(abs(x) > 0.5F, where(x < 0, 2 * quarter_turn - 2 * arc, 2 * arc), quarter_turn - copysign(arc, x));
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> atan_of_fraction(const Lanes<B>& x) {
  const Lanes<B> z = x * x;
  return x + x * z *
                 series(z, -0.0023869973F, 0.0135077714F, -0.0358715388F, 0.0625016943F, -0.0865688042F, 0.110337641F,
                        -0.142785687F, 0.199997393F, -0.333333317F);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> atan(const Lanes<B>& x) {
  const Lanes<B> size = abs(x), arc = atan_of_fraction(where(size > 1, 1 / size, size));
  return copysign(where(size > 1, quarter_turn - arc, arc), x);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> atan2(const Lanes<B>& y, const Lanes<B>& x) {
  using L = Lanes<B>;
  const L rise = abs(y), run = abs(x);
  const Mask<B> steep = rise > run;
  const L slope = where(steep, run, rise) / where(steep, rise, run);
  const L arc = atan_of_fraction(where(rise == run, where(run == 0, L(0), L(1)), slope));
  const L angle = where(steep, quarter_turn - arc, arc);
  return copysign(where(copysign(L(1), x) < 0, 2 * quarter_turn - angle, angle), y);
}

}  // namespace tessera::detail::math
