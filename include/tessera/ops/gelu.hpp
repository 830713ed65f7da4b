#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/device/loops/vector_math.hpp>
#include <tessera/ops/elementwise.hpp>

// GELU and SiLU are x times a gate, which rises from 0 to 1. A gate gives its value and slope for one number, and as
// `lanes` for a register.

namespace tessera {

/// `tanh` is PyTorch's `approximate="tanh"`, which GPT-2 was trained with.
enum class GeluForm : std::uint8_t { exact, tanh };

namespace detail {

struct LogisticGate {
  static constexpr std::string_view name = "silu";
  template <class T>
  TESSERA_HOST_DEVICE static void at(T& value, T& slope, T x) {
    value = 1 / (1 + std::exp(-x));
    slope = value * (1 - value);
  }
  template <class V>
  [[gnu::always_inline]] static void lanes(V& value, V& slope, const V& x) {
    logistic(value, slope, x);
  }
};

struct NormalGate {
  static constexpr std::string_view name = "gelu";
  template <class T>
  TESSERA_HOST_DEVICE static void at(T& value, T& slope, T x) {
    value = std::erfc(x * static_cast<T>(-0.7071067811865476)) / 2;
    slope = std::exp(x * x / -2) * static_cast<T>(0.3989422804014327);
  }
  template <class V>
  [[gnu::always_inline]] static void lanes(V& value, V& slope, const V& x) {
    normal_distribution(value, slope, x);
  }
};

/// (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2, which is the logistic function of twice the argument.
struct TanhGate {
  static constexpr std::string_view name = "gelu";
  static constexpr double linear = 1.5957691216057308;
  static constexpr double cubic = linear * 0.044715;
  template <class T>
  TESSERA_HOST_DEVICE static void at(T& value, T& slope, T x) {
    LogisticGate::at(value, slope, x * (static_cast<T>(linear) + static_cast<T>(cubic) * x * x));
    slope *= static_cast<T>(linear) + static_cast<T>(3 * cubic) * x * x;
  }
  template <class V>
  [[gnu::always_inline]] static void lanes(V& value, V& slope, const V& x) {
    const V square = x * x;
    logistic(value, slope, x * (static_cast<float>(linear) + static_cast<float>(cubic) * square));
    slope *= static_cast<float>(linear) + static_cast<float>(3 * cubic) * square;
  }
};

template <class Gate>
struct Gated : FloatFunction {
  static constexpr std::string_view name = Gate::name;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x) const {
    T value, slope;
    Gate::at(value, slope, x);
    return x * value;
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    T value, slope;
    Gate::at(value, slope, x);
    return dy * (value + x * slope);
  }
  template <class V>
  [[gnu::always_inline]] void lanes(V& y, const V& x) const {
    V value, slope;
    Gate::lanes(value, slope, x);
    y = x * value;
  }
  template <class V>
  [[gnu::always_inline]] void gradient_lanes(V& dx, const V& dy, const V& x) const {
    V value, slope;
    Gate::lanes(value, slope, x);
    dx = dy * (value + x * slope);
  }
};

template <GeluForm Form>
using Gelu = Gated<std::conditional_t<Form == GeluForm::tanh, TanhGate, NormalGate>>;
using Silu = Gated<LogisticGate>;

}  // namespace detail

/// `x` times the standard normal distribution function of `x`.
template <GeluForm Form = GeluForm::exact, AnyTensor X>
kit::UnaryResult<detail::Gelu<Form>, X> gelu(const X& x) {
  return kit::unary<detail::Gelu<Form>>(x);
}

/// `x * sigmoid(x)`.
template <AnyTensor X>
kit::UnaryResult<detail::Silu, X> silu(const X& x) {
  return kit::unary<detail::Silu>(x);
}

}  // namespace tessera
