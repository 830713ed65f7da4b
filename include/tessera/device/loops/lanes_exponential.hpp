#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>

#include <tessera/core/host_device.hpp>
#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/vector_math.hpp>

// Exponentials, logarithms and what is made of them, on `Lanes`. Each is within a few units of the last place unless
// it says otherwise, and treats infinities and NaN as its namesake in <cmath> does.

namespace tessera::detail::math {

using std::exp, std::exp2, std::expm1, std::log, std::log2, std::log10, std::log1p, std::pow, std::erf, std::erfc;
using std::sinh, std::cosh, std::tanh, std::asinh, std::acosh, std::atanh;

/// The polynomial in `x` with these coefficients, the highest first.
template <int B, class... Coefficients>
[[gnu::always_inline]] inline Lanes<B> series(const Lanes<B>& x, Coefficients... coefficients) {
  Lanes<B> sum = x;
  polynomial(sum.raw, x.raw, coefficients...);
  return sum;
}

/// The integer next to a number below 2^22. A sum with 1.5 * 2^23 has it in its low bits.
template <int B>
struct Nearest {
  Lanes<B> value;
  Vector<std::int32_t, B> integer;

  [[gnu::always_inline]] explicit Nearest(const Lanes<B>& x) : value(x + 0x1.8p23F) {
    integer = reinterpret_cast<decltype(integer)>(reinterpret_cast<Vector<std::uint32_t, B>>(value.raw) - 0x4b400000U);
    value = value - 0x1.8p23F;
  }
};

/// 2^n for n from -126 to 127.
template <class Bits>
[[gnu::always_inline]] inline Lanes<sizeof(Bits)> power_of_two(const Bits& n) {
  using L = Lanes<sizeof(Bits)>;
  return L(
      reinterpret_cast<typename L::Floats>((reinterpret_cast<Vector<std::uint32_t, sizeof(Bits)>>(n) + 127U) << 23U));
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> within(const Lanes<B>& x, float low, float high) {
  const Lanes<B> above(x.raw < low ? Lanes<B>(low).raw : x.raw);
  return Lanes<B>(above.raw > high ? Lanes<B>(high).raw : above.raw);
}

/// exp(x) - 1 within log(2) / 2 of 0.
template <int B>
[[gnu::always_inline]] inline Lanes<B> expm1_near_zero(const Lanes<B>& x) {
  return x + x * x * series(x, 1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F);
}

/// exp(x) as 2^n (1 + rest).
template <int B>
struct ExpParts {
  Nearest<B> n;
  Lanes<B> rest;

  [[gnu::always_inline]] explicit ExpParts(const Lanes<B>& x)
      : n(x * 1.44269504F), rest(expm1_near_zero((x - n.value * 0.693359375F) + n.value * 2.12194440e-4F)) {}
};

/// In two steps, which reach subnormal numbers and infinity.
template <int B, class Bits>
[[gnu::always_inline]] inline Lanes<B> times_power_of_two(const Lanes<B>& x, const Bits& n) {
  return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> exp(const Lanes<B>& x, int twos = 0) {
  const ExpParts<B> parts(within(x, -105, 90));
  return times_power_of_two(parts.rest + 1, parts.n.integer + twos);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> exp2(const Lanes<B>& x) {
  const Lanes<B> bounded = within(x, -152, 129);
  const Nearest<B> n(bounded);
  return times_power_of_two(expm1_near_zero((bounded - n.value) * 0.693147181F) + 1, n.integer);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> expm1(const Lanes<B>& x) {
  const ExpParts<B> parts(within(x, -20, 89));
  const Lanes<B> half = power_of_two(parts.n.integer - 1);
  return where(parts.n.value == 0, parts.rest, 2 * (half * parts.rest + (half - 0.5F)));
}

/// exp(-|x|), which may be 0 where that is subnormal.
template <std::floating_point T>
TESSERA_HOST_DEVICE T decay(T x) {
  return std::exp(-std::abs(x));
}
template <int B>
[[gnu::always_inline]] inline Lanes<B> decay(Lanes<B> x) {
  exp_nonpositive(x.raw, -abs(x).raw);
  return x;
}

/// log(x) times `scale`, where `two_high + two_low` is that of 2, and multiples of the first are exact.
template <int B>
[[gnu::always_inline]] inline Lanes<B> scaled_log(const Lanes<B>& x, float scale, float two_high, float two_low) {
  using L = Lanes<B>;
  const Mask<B> subnormal = x < 0x1p-126F;
  const auto bits = reinterpret_cast<typename L::Bits>(where(subnormal, x * 0x1p23F, x).raw) & INT32_MAX;
  const auto exponent = (bits - 0x3f3504f3) >> 23;  // What remains is from sqrt(1 / 2) to sqrt(2).
  const L f = L(reinterpret_cast<typename L::Floats>(bits - exponent * (1 << 23))) - 1;
  const L twos(__builtin_convertvector(exponent - (subnormal.bits & 23), typename L::Floats));
  const L s = f / (f + 2), z = s * s;  // log(1 + f) is 2 atanh(s).
  const L rest = f - s * (f - z * series(z, 2.F / 9, 2.F / 7, 2.F / 5, 2.F / 3));
  const L special = where(x == 0, L(-INFINITY), where(x < 0, L(NAN), x));
  return where(x > 0 && x < INFINITY, twos * two_high + (rest * scale + twos * two_low), special);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> log(const Lanes<B>& x) {
  return scaled_log(x, 1, 0.693359375F, -2.12194440e-4F);
}
template <int B>
[[gnu::always_inline]] inline Lanes<B> log2(const Lanes<B>& x) {
  return scaled_log(x, 1.44269504F, 1, -0.F);
}
template <int B>
[[gnu::always_inline]] inline Lanes<B> log10(const Lanes<B>& x) {
  return scaled_log(x, 0.434294482F, 0.30078125F, 2.48745664e-4F);
}

/// The second term makes up for the rounding of 1 + x.
template <int B>
[[gnu::always_inline]] inline Lanes<B> log1p(const Lanes<B>& x) {
  const Lanes<B> sum = x + 1;
  return log(sum) + where(sum > 0 && sum < INFINITY, (x - (sum - 1)) / sum, Lanes<B>(0));
}

/// `log1p` from 0 to 1.
template <std::floating_point T>
TESSERA_HOST_DEVICE T log1p_of_fraction(T x) {
  return std::log1p(x);
}
template <int B>
[[gnu::always_inline]] inline Lanes<B> log1p_of_fraction(const Lanes<B>& x) {
  const Lanes<B> s = x / (x + 2), z = s * s;
  return x - s * (x - z * series(z, 2.F / 13, 2.F / 11, 2.F / 9, 2.F / 7, 2.F / 5, 2.F / 3));
}

/// The error grows with the logarithm of the result, to 1e-5 at the ends of the range. Squares are exact.
template <int B>
[[gnu::always_inline]] inline Lanes<B> pow(const Lanes<B>& a, const Lanes<B>& b) {
  using L = Lanes<B>;
  const L size = where(b == 0 || abs(a) == 1, L(1), exp2(b * log2(abs(a))));
  const L of_whole = where(trunc(b / 2) == b / 2, size, copysign(size, a));
  return where(b == 2, a * a, where(trunc(b) == b, of_whole, where(a < 0 && a > -INFINITY, L(NAN), size)));
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> sinh(const Lanes<B>& x) {
  const Lanes<B> half = exp(abs(x), -1), z = x * x;
  const Lanes<B> near_zero = x + x * z * series(z, 1.F / 362880, 1.F / 5040, 1.F / 120, 1.F / 6);
  return where(z < 1, near_zero, copysign(half - 0.25F / half, x));
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> cosh(const Lanes<B>& x) {
  const Lanes<B> half = exp(abs(x), -1);
  return half + 0.25F / half;
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> tanh(const Lanes<B>& x) {
  const Lanes<B> below_one = expm1(-2 * abs(x));
  return copysign(below_one / (below_one + 2), x);
}

// Beyond 4096 these two are log(2 x), and squares could overflow.
template <int B>
[[gnu::always_inline]] inline Lanes<B> asinh(const Lanes<B>& x) {
  const Lanes<B> size = abs(x), z = x * x;
  const Mask<B> far = size > 4096;
  const Lanes<B> y = log1p(where(far, size - 1, size + z / (1 + sqrt(z + 1))));
  return copysign(where(far, y + 0.693147181F, y), x);
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> acosh(const Lanes<B>& x) {
  const Mask<B> far = x > 4096;
  const Lanes<B> y = log1p(where(far, x - 1, (x - 1) + sqrt((x - 1) * (x + 1))));
  return where(x < 1, Lanes<B>(NAN), where(far, y + 0.693147181F, y));
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> atanh(const Lanes<B>& x) {
  const Lanes<B> size = abs(x);
  return copysign(0.5F * log1p(2 * size / (1 - size)), x);
}

/// The relative error grows with the square of `x`, to 2e-5 where the result underflows.
template <int B>
[[gnu::always_inline]] inline Lanes<B> erfc(const Lanes<B>& x) {
  Lanes<B> tail = x, density = x;
  normal_distribution(tail.raw, density.raw, x.raw * -1.41421356F);
  return 2 * tail;
}

template <int B>
[[gnu::always_inline]] inline Lanes<B> erf(const Lanes<B>& x) {
  const Lanes<B> z = x * x;
  const Lanes<B> near_zero = x * 1.12837917F * series(z, -1.F / 1320, 1.F / 216, -1.F / 42, 0.1F, -1.F / 3, 1.F);
  return where(z < 0.25F, near_zero, copysign(1 - erfc(abs(x)), x));
}

}  // namespace tessera::detail::math
