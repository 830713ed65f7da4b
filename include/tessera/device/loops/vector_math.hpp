#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include <tessera/device/loops/vector.hpp>

// Functions of whole registers, which the C library offers only under -ffast-math. They pass NaN on.

namespace tessera::detail {

/// Horner's rule: `sum` starts as the highest coefficient.
template <class V, class... Coefficients>
[[gnu::always_inline]] inline void polynomial(V& sum, const V& x, float highest, Coefficients... lower) {
  sum = highest - V{};
  ((sum = sum * x + lower), ...);
}

/// exp(x) for x up to 0. In `float` it is within 2 units of the last place, and 0 below exp(-87).
template <class V>
[[gnu::always_inline]] inline void exp_nonpositive(V& y, const V& x) {
  if constexpr (sizeof(x[0]) == sizeof(double)) {
    std::array<double, sizeof(V) / sizeof(double)> values;  // Written lane by lane, `y` draws a false warning from g++.
    store(values.data(), x);
    for (double& value : values) value = std::exp(value);
    load(y, values.data());
  } else {
    // x = n log(2) + rest. A sum with 1.5 * 2^23 has n in its low bits; log(2) comes in two parts, the first exact.
    using Bits = Vector<std::uint32_t, sizeof(V)>;
    const Bits whole = reinterpret_cast<Bits>(x * 1.44269504F + 0x1.8p23F) - 0x4b400000U;
    const V n = __builtin_convertvector(reinterpret_cast<Vector<std::int32_t, sizeof(V)>>(whole), V);
    const V rest = (x - n * 0.693359375F) + n * 2.12194440e-4F;
    V series;
    polynomial(series, rest, 1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 0.5F, 1.F, 1.F);
    y = x < -87.F ? V{} : series * reinterpret_cast<V>((whole + 127U) << 23U);
  }
}

template <class V>
[[gnu::always_inline]] inline void magnitude_of(V& y, const V& x) {
  y = reinterpret_cast<V>(reinterpret_cast<Vector<std::int32_t, sizeof(V)>>(x) & 0x7fffffff);
}

/// 1 / (1 + exp(-x)) and its derivative, in `float`.
template <class V>
[[gnu::always_inline]] inline void logistic(V& value, V& slope, const V& x) {
  V small;
  magnitude_of(small, x);
  exp_nonpositive(small, -small);
  const V upper = 1.F / (1.F + small);
  const V lower = small * upper;
  value = x < 0.F ? lower : upper;
  slope = lower * upper;
}

/// The standard normal distribution function and its density, in `float`. The tail over exp(-x^2 / 2) is a minimax
/// polynomial in 1 / (1 + 0.3 |x|), with a relative error of 1.3e-7.
template <class V>
[[gnu::always_inline]] inline void normal_distribution(V& value, V& density, const V& x) {
  V t, bell, tail;
  magnitude_of(t, x);
  t = 1.F / (1.F + 0.3F * t);
  exp_nonpositive(bell, -0.5F * x * x);
  polynomial(tail, t, 0.036037462F, -0.158718389F, 0.208972754F, -0.0561033539F, 0.129847362F, 0.0995218667F,
             0.120817085F, 0.119625153F);
  tail *= t * bell;
  value = x < 0.F ? tail : 1.F - tail;
  density = 0.39894228F * bell;
}

}  // namespace tessera::detail
