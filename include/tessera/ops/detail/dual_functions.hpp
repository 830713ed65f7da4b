#pragma once

#include <cmath>
#include <cstddef>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/lanes_exponential.hpp>
#include <tessera/device/loops/lanes_trigonometry.hpp>
#include <tessera/ops/detail/activation_formulas.hpp>
#include <tessera/ops/detail/dual.hpp>
#include <tessera/ops/detail/elementary_formulas.hpp>

// What a fused function may call. Each has the name, the value and the gradient of the op on tensors.

namespace tessera::detail::dual {

/// Only the side that is chosen gives a gradient, even if the other is NaN.
template <class V, std::size_t... I, class A, class B>
TESSERA_FORMULA Dual<V, I...> where(const Condition<V, I...>& condition, const A& a, const B& b) {
  return Dual<V, I...>::either(condition, a, b);
}

template <AnyDual T>
TESSERA_FORMULA typename T::Holds isnan(const T& x) {
  return !(x <= INFINITY);
}
template <AnyDual T>
TESSERA_FORMULA typename T::Holds isinf(const T& x) {
  return {math::abs(x.value) == INFINITY};
}
template <AnyDual T>
TESSERA_FORMULA typename T::Holds isfinite(const T& x) {
  return {math::abs(x.value) < INFINITY};
}

template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA T maximum(const A& first, const B& second) {
  const T a = first, b = second;
  return where(a == b, a.chain(a.value, 0.5F, b, 0.5F), where(a > b || isnan(a), a, b));
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA T minimum(const A& a, const B& b) {
  return -maximum(-T(a), -T(b));
}
template <AnyDual T, class Low, class High>
TESSERA_FORMULA T clamp(const T& x, const Low& min, const High& max) {
  return where(x < min, min, where(x > max, max, x));
}

template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA T pow(const A& base, const B& exponent) {
  using V = decltype(T::value);
  const T a = base, b = exponent;
  const V y = math::pow(a.value, b.value);
  const T by_base = a.steeply(a.chain(y, math::where(b.value == 0, V(0), b.value * math::pow(a.value, b.value - 1))));
  return by_base.chain(y, 1, b, math::where(a.value == 0 && b.value >= 0, V(0), y * math::log(a.value)));
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA T atan2(const A& rise, const B& run) {
  using V = decltype(T::value);
  const T y = rise, x = run;
  const V square = x.value * x.value + y.value * y.value, inverse = math::where(square == 0, V(0), 1 / square);
  return y.chain(math::atan2(y.value, x.value), x.value * inverse, x, -y.value * inverse);
}

template <AnyDual T>
TESSERA_FORMULA T detach(const T& x) {
  return {x.value, {}};
}
template <AnyDual T>
TESSERA_FORMULA T sign(const T& x) {
  return where(x > 0, 1, where(x < 0, -1, 0));
}
template <AnyDual T>
TESSERA_FORMULA T abs(const T& x) {
  return x.chain(math::abs(x.value), sign(x).value);
}
template <AnyDual T>
TESSERA_FORMULA T square(const T& x) {
  return x * x;
}
template <AnyDual T>
TESSERA_FORMULA T reciprocal(const T& x) {
  return 1 / x;
}
template <AnyDual T>
TESSERA_FORMULA T floor(const T& x) {
  return {math::floor(x.value), {}};
}
template <AnyDual T>
TESSERA_FORMULA T ceil(const T& x) {
  return -floor(-x);
}
template <AnyDual T>
TESSERA_FORMULA T trunc(const T& x) {
  return {math::trunc(x.value), {}};
}
template <AnyDual T>
TESSERA_FORMULA T sqrt(const T& x) {
  const auto y = math::sqrt(x.value);
  return x.steeply(x.chain(y, 0.5F / y));
}
template <AnyDual T>
TESSERA_FORMULA T rsqrt(const T& x) {
  const auto y = 1 / math::sqrt(x.value);
  return x.chain(y, -0.5F * y * y * y);
}
template <AnyDual T>
TESSERA_FORMULA T exp(const T& x) {
  const auto y = math::exp(x.value);
  return x.chain(y, y);
}
template <AnyDual T>
TESSERA_FORMULA T log(const T& x) {
  return x.chain(math::log(x.value), 1 / x.value);
}
template <AnyDual T>
TESSERA_FORMULA T log1p(const T& x) {
  return x.chain(math::log1p(x.value), 1 / (1 + x.value));
}
template <AnyDual T>
TESSERA_FORMULA T sin(const T& x) {
  return x.chain(math::sin(x.value), math::cos(x.value));
}
template <AnyDual T>
TESSERA_FORMULA T cos(const T& x) {
  return x.chain(math::cos(x.value), -math::sin(x.value));
}
template <AnyDual T>
TESSERA_FORMULA T tanh(const T& x) {
  const auto y = math::tanh(x.value);
  return x.chain(y, 1 - y * y);
}
template <AnyDual T>
TESSERA_FORMULA T erf(const T& x) {
  return x.chain(math::erf(x.value), math::Erfc{}.gradient(decltype(T::value)(-1), x.value));
}
template <AnyDual T>
TESSERA_FORMULA T relu(const T& x) {
  return where(x <= 0, 0, x);
}
template <AnyDual T>
TESSERA_FORMULA T sigmoid(const T& x) {
  const auto y = math::sigmoid(x.value);
  return x.chain(y, y * (1 - y));
}
template <AnyDual T>
TESSERA_FORMULA T silu(const T& x) {
  return x * sigmoid(x);
}
template <AnyDual T>
TESSERA_FORMULA T gelu(const T& x) {
  return x * 0.5 * (x * -0.7071067811865476).through(math::Erfc{});
}
template <AnyDual T>
TESSERA_FORMULA T leaky_relu(const T& x, double negative_slope = 0.01) {
  return where(x > 0, x, x * negative_slope);
}
template <AnyDual T>
TESSERA_FORMULA T softplus(const T& x, double beta = 1) {
  return x.through(math::Softplus{{}, beta});
}
template <AnyDual T>
TESSERA_FORMULA T elu(const T& x, double alpha = 1) {
  return x.through(math::Elu{{}, alpha});
}

#define TESSERA_THROUGH(function, Formula)        \
  template <AnyDual T>                            \
  TESSERA_FORMULA T function(const T& x) {        \
    return x.steeply(x.through(math::Formula{})); \
  }
TESSERA_THROUGH(exp2, Exp2)
TESSERA_THROUGH(expm1, Expm1)
TESSERA_THROUGH(log2, Log2)
TESSERA_THROUGH(log10, Log10)
TESSERA_THROUGH(tan, Tan)
TESSERA_THROUGH(asin, Asin)
TESSERA_THROUGH(acos, Acos)
TESSERA_THROUGH(atan, Atan)
TESSERA_THROUGH(sinh, Sinh)
TESSERA_THROUGH(cosh, Cosh)
TESSERA_THROUGH(asinh, Asinh)
TESSERA_THROUGH(acosh, Acosh)
TESSERA_THROUGH(atanh, Atanh)
TESSERA_THROUGH(erfc, Erfc)
TESSERA_THROUGH(log_sigmoid, LogSigmoid)
TESSERA_THROUGH(relu6, Relu6)
TESSERA_THROUGH(hardsigmoid, Hardsigmoid)
TESSERA_THROUGH(hardswish, Hardswish)
TESSERA_THROUGH(mish, Mish)
#undef TESSERA_THROUGH

}  // namespace tessera::detail::dual
