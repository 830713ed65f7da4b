#pragma once

#include <cmath>
#include <numbers>
#include <string_view>

#include <tessera/ops/elementwise.hpp>

namespace tessera {
namespace detail {

struct Neg : Function {
  static constexpr std::string_view name = "neg";
  static constexpr bool subtracts = true;
  static constexpr Linearity linearity = Linearity::linear;
  static constexpr Reads reads = Reads::nothing;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return -x;
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy) const {
    return -dy;
  }
};

struct Abs : Function {
  static constexpr std::string_view name = "abs";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return x <= T{0} ? static_cast<T>(T{0} - x) : x;  // Also turns -0 into 0.
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return x > 0 ? dy : (x < 0 ? -dy : T{0});
  }
};

/// A function that is constant between its steps.
template <class Defaults>
struct Stepwise : Defaults {
  static constexpr Reads reads = Reads::nothing;
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T /*dy*/) const {
    return 0;
  }
};

struct Sign : Stepwise<Function> {
  static constexpr std::string_view name = "sign";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return static_cast<int>(x > T{0}) - static_cast<int>(x < T{0});
  }
};

struct Square : Function {
  static constexpr std::string_view name = "square";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return x * x;
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return 2 * x * dy;
  }
};

struct Sqrt : FloatFunction {
  static constexpr std::string_view name = "sqrt";
  static constexpr Reads reads = Reads::output;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::sqrt(x);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T y) const {
    return dy / (2 * y);
  }
};

struct Rsqrt : FloatFunction {
  static constexpr std::string_view name = "rsqrt";
  static constexpr Reads reads = Reads::output;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return 1 / std::sqrt(x);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T y) const {
    return -dy * y * y * y / 2;
  }
};

struct Reciprocal : FloatFunction {
  static constexpr std::string_view name = "reciprocal";
  static constexpr Reads reads = Reads::output;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return 1 / x;
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T y) const {
    return -dy * y * y;
  }
};

struct Exp : FloatFunction {
  static constexpr std::string_view name = "exp";
  static constexpr Reads reads = Reads::output;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::exp(x);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T y) const {
    return dy * y;
  }
};

struct Log : FloatFunction {
  static constexpr std::string_view name = "log";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::log(x);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return dy / x;
  }
};

struct Log1p : FloatFunction {
  static constexpr std::string_view name = "log1p";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::log1p(x);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return dy / (1 + x);
  }
};

struct Sin : FloatFunction {
  static constexpr std::string_view name = "sin";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::sin(x);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return dy * std::cos(x);
  }
};

struct Cos : FloatFunction {
  static constexpr std::string_view name = "cos";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::cos(x);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return -dy * std::sin(x);
  }
};

struct Erf : FloatFunction {
  static constexpr std::string_view name = "erf";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::erf(x);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return dy * static_cast<T>(2 * std::numbers::inv_sqrtpi) * std::exp(-x * x);
  }
};

struct Floor : Stepwise<FloatFunction> {
  static constexpr std::string_view name = "floor";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::floor(x);
  }
};

struct Ceil : Stepwise<FloatFunction> {
  static constexpr std::string_view name = "ceil";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::ceil(x);
  }
};

struct Round : Stepwise<FloatFunction> {
  static constexpr std::string_view name = "round";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::nearbyint(x);
  }
};

}  // namespace detail

///@{
/// Element by element, for integers too. The gradient of `sign` is 0, and so is that of `abs` at 0.
template <AnyTensor X>
kit::UnaryResult<detail::Neg, X> neg(const X& x) {
  return kit::unary<detail::Neg>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Abs, X> abs(const X& x) {
  return kit::unary<detail::Abs>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Sign, X> sign(const X& x) {
  return kit::unary<detail::Sign>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Square, X> square(const X& x) {
  return kit::unary<detail::Square>(x);
}
///@}

///@{
/// Element by element, for floating-point tensors. `rsqrt` is `1 / sqrt(x)`, and `log1p` is `log(1 + x)`.
template <AnyTensor X>
kit::UnaryResult<detail::Sqrt, X> sqrt(const X& x) {
  return kit::unary<detail::Sqrt>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Rsqrt, X> rsqrt(const X& x) {
  return kit::unary<detail::Rsqrt>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Reciprocal, X> reciprocal(const X& x) {
  return kit::unary<detail::Reciprocal>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Exp, X> exp(const X& x) {
  return kit::unary<detail::Exp>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Log, X> log(const X& x) {
  return kit::unary<detail::Log>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Log1p, X> log1p(const X& x) {
  return kit::unary<detail::Log1p>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Sin, X> sin(const X& x) {
  return kit::unary<detail::Sin>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Cos, X> cos(const X& x) {
  return kit::unary<detail::Cos>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Erf, X> erf(const X& x) {
  return kit::unary<detail::Erf>(x);
}
///@}

///@{
/// Rounds down or up, and keeps the floating-point dtype. The gradient is 0.
template <AnyTensor X>
kit::UnaryResult<detail::Floor, X> floor(const X& x) {
  return kit::unary<detail::Floor>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::Ceil, X> ceil(const X& x) {
  return kit::unary<detail::Ceil>(x);
}
///@}

/// Halves go to the even neighbour.
template <AnyTensor X>
kit::UnaryResult<detail::Round, X> round(const X& x) {
  return kit::unary<detail::Round>(x);
}

/// The same as `neg`.
template <AnyTensor X>
kit::UnaryResult<detail::Neg, X> operator-(const X& x) {
  return neg(x);
}

}  // namespace tessera
