#pragma once

#include <cmath>
#include <string_view>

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

}  // namespace tessera
