#pragma once

#include <string_view>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/lanes_exponential.hpp>
#include <tessera/op/function.hpp>

// Activations with their gradients, for numbers and for `Lanes`. They serve as ops and inside `fuse`.

namespace tessera::detail::math {

template <Real T>
TESSERA_FORMULA T sigmoid(const T& x) {
  const T small = decay(x);
  return where(x < 0, small, T(1)) / (1 + small);
}

/// log(1 + exp(x)).
template <Real T>
TESSERA_FORMULA T softplus(const T& x) {
  return where(x > 0, x, T(0)) + log1p_of_fraction(decay(x));
}

/// A NaN stays.
template <Real T>
TESSERA_FORMULA T relu6(const T& x) {
  return where(x < 0, T(0), where(x > 6, T(6), x));
}

struct Softplus : FloatFunction {
  static constexpr std::string_view name = "softplus";
  double beta = 1;
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return softplus(x * T(beta)) * T(1 / beta);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy * sigmoid(x * T(beta));
  }
};

struct LogSigmoid : FloatFunction {
  static constexpr std::string_view name = "log_sigmoid";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return -softplus(-x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return dy * sigmoid(-x);
  }
};

struct Elu : FloatFunction {
  static constexpr std::string_view name = "elu";
  double alpha = 1;
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return where(x > 0, x, T(alpha) * expm1(x));
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return where(x > 0, dy, dy * (T(alpha) * decay(x)));
  }
};

struct Relu6 : FloatFunction {
  static constexpr std::string_view name = "relu6";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return relu6(x);
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return where(x <= 0 || x >= 6, T(0), dy);
  }
};

struct Hardsigmoid : FloatFunction {
  static constexpr std::string_view name = "hardsigmoid";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return relu6(x + 3) / 6;
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return where(x > -3 && x < 3, dy * T(1.0 / 6), T(0));
  }
};

struct Hardswish : FloatFunction {
  static constexpr std::string_view name = "hardswish";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return x * relu6(x + 3) / 6;
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    return where(x <= -3, T(0), where(x < 3, dy * (x * T(1.0 / 3) + T(0.5)), dy));
  }
};

/// Its gate tanh(softplus(x)) is part / (part + rest), both of which come from one exponential.
struct Mish : FloatFunction {
  static constexpr std::string_view name = "mish";
  template <class T>
  TESSERA_FORMULA static T gate_part(const T& x) {
    const T small = decay(x);
    return where(x < 0, small * (small + 2), 1 + 2 * small);
  }
  template <class T>
  TESSERA_FORMULA static T gate_rest(const T& x) {
    const T small = decay(x);
    return where(x < 0, T(2), 2 * small * small);
  }
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    const T part = gate_part(x);
    return x * (part / (part + gate_rest(x)));
  }
  template <class T>
  TESSERA_FORMULA T gradient(const T& dy, const T& x) const {
    const T part = gate_part(x), rest = gate_rest(x), whole = 1 / (part + rest), gate = part * whole;
    return dy * (gate + x * sigmoid(x) * (rest * whole) * (1 + gate));
  }
};

}  // namespace tessera::detail::math
