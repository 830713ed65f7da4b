#pragma once

#include <cmath>
#include <string_view>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/ops/detail/activation_formulas.hpp>
#include <tessera/ops/elementwise.hpp>

namespace tessera {
namespace detail {

struct Relu : Function {
  static constexpr std::string_view name = "relu";
  static constexpr Reads reads = Reads::output;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return x < T{0} ? T{0} : x;
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T y) const {
    return y <= 0 ? T{0} : dy;
  }
};

struct Sigmoid : FloatFunction {
  static constexpr std::string_view name = "sigmoid";
  static constexpr Reads reads = Reads::output;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return 1 / (1 + std::exp(-x));
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T y) const {
    return dy * y * (1 - y);
  }
};

struct Tanh : FloatFunction {
  static constexpr std::string_view name = "tanh";
  static constexpr Reads reads = Reads::output;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T x) const {
    return std::tanh(x);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T y) const {
    return dy * (1 - y * y);
  }
};

struct LeakyRelu : FloatFunction {
  static constexpr std::string_view name = "leaky_relu";
  double slope = 0;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x) const {
    return x > 0 ? x : x * static_cast<T>(slope);
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return x > 0 ? dy : dy * static_cast<T>(slope);
  }
};

}  // namespace detail

/// `max(x, 0)`. The gradient at 0 is 0.
template <AnyTensor X>
kit::UnaryResult<detail::Relu, X> relu(const X& x) {
  return kit::unary<detail::Relu>(x);
}

/// `1 / (1 + exp(-x))`.
template <AnyTensor X>
kit::UnaryResult<detail::Sigmoid, X> sigmoid(const X& x) {
  return kit::unary<detail::Sigmoid>(x);
}

/// The hyperbolic tangent of each element.
template <AnyTensor X>
kit::UnaryResult<detail::Tanh, X> tanh(const X& x) {
  return kit::unary<detail::Tanh>(x);
}

/// `relu` in `x`'s own memory.
template <AnyTensor X>
X& relu_(X& x) {
  return kit::unary_<detail::Relu>(x);
}

/// `x` where it is positive, and `negative_slope * x` elsewhere.
template <AnyTensor X>
kit::UnaryResult<detail::LeakyRelu, X> leaky_relu(const X& x, double negative_slope = 0.01) {
  return kit::unary(x, detail::LeakyRelu{{}, negative_slope});
}

/// `log(1 + exp(beta * x)) / beta`, where `beta` is 1 unless given. It does not overflow, so it needs no threshold.
template <AnyTensor X, Number... Beta>
  requires(sizeof...(Beta) <= 1)  // A pack, so that a program's own `softplus(x)` is preferred and not ambiguous.
kit::UnaryResult<detail::Vectorized<detail::math::Softplus>, X> softplus(const X& x, Beta... beta) {
  const double sharpness = (1.0 * ... * static_cast<double>(beta));
  require(std::isfinite(sharpness) && sharpness != 0, "softplus: beta is ", sharpness,
          ". Give a finite number other than 0");
  return kit::unary(x, detail::Vectorized<detail::math::Softplus>{{{}, sharpness}});
}

/// `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Elu>, X> elu(const X& x, double alpha = 1) {
  return kit::unary(x, detail::Vectorized<detail::math::Elu>{{{}, alpha}});
}

/// The logarithm of `sigmoid`, accurate even where that underflows.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::LogSigmoid>, X> log_sigmoid(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::LogSigmoid>>(x);
}

/// `x` moved into [0, 6]. The gradient at both ends is 0.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Relu6>, X> relu6(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Relu6>>(x);
}

/// `relu6(x + 3) / 6`.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Hardsigmoid>, X> hardsigmoid(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Hardsigmoid>>(x);
}

/// `x * hardsigmoid(x)`.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Hardswish>, X> hardswish(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Hardswish>>(x);
}

/// `x * tanh(softplus(x))`.
template <AnyTensor X>
kit::UnaryResult<detail::Vectorized<detail::math::Mish>, X> mish(const X& x) {
  return kit::unary<detail::Vectorized<detail::math::Mish>>(x);
}

}  // namespace tessera
