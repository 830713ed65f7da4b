#pragma once

#include <string_view>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/ops/detail/elementary_formulas.hpp>
#include <tessera/ops/elementwise.hpp>
#include <tessera/ops/fuse.hpp>

// The less common functions of <cmath>, element by element, for floating-point tensors.

namespace tessera {
namespace detail {

struct Atan2 : Branchless {
  static constexpr std::string_view name = "atan2";
  template <class T>
  TESSERA_FORMULA T operator()(const T& y, const T& x) const {
    return atan2(y, x);
  }
};

struct LogAddExp : Branchless {
  static constexpr std::string_view name = "logaddexp";
  template <class T>
  TESSERA_FORMULA T operator()(const T& a, const T& b) const {
    const T larger = maximum(a, b);
    return larger + where(isinf(larger), 0, softplus(-abs(a - b)));
  }
};

}  // namespace detail

///@{
/// 2 to the power `x`; `exp(x) - 1`, accurate near 0; and the logarithms to the bases 2 and 10.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Exp2>, X> exp2(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Exp2>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Expm1>, X> expm1(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Expm1>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Log2>, X> log2(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Log2>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Log10>, X> log10(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Log10>>(x);
}
///@}

///@{
/// The tangent and the inverse circular functions, in radians.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Tan>, X> tan(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Tan>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Asin>, X> asin(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Asin>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Acos>, X> acos(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Acos>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Atan>, X> atan(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Atan>>(x);
}
///@}

///@{
/// The hyperbolic functions and their inverses. `tanh` is among the activations.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Sinh>, X> sinh(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Sinh>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Cosh>, X> cosh(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Cosh>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Asinh>, X> asinh(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Asinh>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Acosh>, X> acosh(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Acosh>>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Atanh>, X> atanh(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Atanh>>(x);
}
///@}

/// `1 - erf(x)`, accurate where that is small.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Erfc>, X> erfc(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Erfc>>(x);
}

/// Rounds toward zero, and keeps the dtype. The gradient is 0.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Trunc>, X> trunc(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Trunc>>(x);
}

/// The angle of the point (`x`, `y`), from -pi to pi. The tensors broadcast.
template <AnyTensor Y, AnyTensor X>
detail::FuseResult<detail::Atan2, Y, X> atan2(const Y& y, const X& x) {
  return fuse(detail::Atan2{}, y, x);
}

/// `log(exp(a) + exp(b))`, which does not overflow. The tensors broadcast.
template <AnyTensor A, AnyTensor B>
detail::FuseResult<detail::LogAddExp, A, B> logaddexp(const A& a, const B& b) {
  return fuse(detail::LogAddExp{}, a, b);
}

}  // namespace tessera
