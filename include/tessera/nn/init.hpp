#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/core/philox.hpp>
#include <tessera/nn/skip_init.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>

// Initialisers overwrite a tensor outside autograd, send nothing, and give the same global tensor in any layout. Fans
// come from the global shape [outputs, inputs, kernel...].

namespace tessera {
namespace nn::init {

/// The range [a, b), under PyTorch's names.
struct UniformOptions {
  double a = 0;  ///< The lower bound.
  double b = 1;  ///< The upper bound, which is never drawn.
};

/// Standard normal by default.
struct NormalOptions {
  double mean = 0;  ///< Finite.
  double std = 1;   ///< The standard deviation, above 0.
};

/// Of a weight [outputs, inputs, kernel...]: its inputs or its outputs, times the size of its kernel.
enum class Fan : std::uint8_t { in, out };

/// For a standard deviation of gain / sqrt(fan).
struct KaimingOptions {
  /// The square root of 2 suits ReLU; for a leaky one with slope a, use sqrt(2 / (1 + a^2)).
  double gain = std::numbers::sqrt2;
  Fan mode = Fan::in;  ///< `in` keeps the variance of activations, and `out` that of gradients.
};

/// For a standard deviation of gain * sqrt(2 / (fan-in + fan-out)).
struct XavierOptions {
  double gain = 1;  ///< Above 0. 5 / 3 suits tanh.
};

}  // namespace nn::init

namespace detail {

/// The least value of `T` that is not below `bound`, and finite if there is such a one.
template <FloatDtype T>
Wide<T> least_from(double bound) {
  using Bits =
      std::conditional_t<sizeof(T) == 2, std::int16_t, std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>>;
  const T nearest = convert<T>(bound);
  const Wide<T> value = widen(nearest);
  if (value >= bound && std::isfinite(value)) return value;
  if (value > 0 && std::isinf(value)) return value;
  return widen(std::bit_cast<T>(static_cast<Bits>(std::bit_cast<Bits>(nearest) + (value < 0 ? -1 : 1))));
}

/// The values of `T` within two bounds, which rounding to nearest could otherwise cross.
template <FloatDtype T>
struct ValuesWithin {
  Wide<T> least;
  Wide<T> greatest;

  ValuesWithin(double low, double high) : least(least_from<T>(low)), greatest(-least_from<T>(-high)) {}

  [[nodiscard]] bool empty() const { return least > greatest; }

  void compare(const auto& note) const { note(least, greatest); }
};

/// Refuses a distribution whose values, from `low` to `high`, would overflow `T` or pile up at its ends.
template <class T>
void check_range_fits(std::string_view op, double low, double high) {
  require(std::isfinite(widen(convert<T>(low))) && std::isfinite(widen(convert<T>(high))), op, ": values from ", low,
          " to ", high, " do not fit ", dtype_name<T>(), ". Narrow the distribution, or widen the dtype");
}

inline double checked_gain(double gain) {
  require(gain > 0 && std::isfinite(gain), "init: the gain is ", gain, ". Give a finite one above 0");
  return gain;
}

template <class T>
struct UniformBetween {
  UniformKernel<Wide<T>> unit;
  Wide<T> low;
  Wide<T> high;
  ValuesWithin<T> kept;

  TESSERA_HOST_DEVICE Wide<T> operator()(std::int64_t position) const {
    const Wide<T> value = low + (high - low) * unit(position);
    return value < kept.least ? kept.least : (value > kept.greatest ? kept.greatest : value);
  }
};

template <class X, class Kernel>
X& overwrite(X& x, const Kernel& kernel) {
  if (begin_init(array_of(x))) generate<typename X::Device, typename X::Dtype>(array_of(x), kernel);
  return x;
}

/// At least 1, so that an empty weight has a finite scale.
template <class X>
double fan(const X& weight, nn::init::Fan mode) {
  static_assert(X::axes >= 2, "Fans need a weight [outputs, inputs, ...]. Use uniform_ or normal_ for a vector.");
  std::int64_t count = weight.shape()[mode == nn::init::Fan::in ? 1 : 0];
  for (int axis = 2; axis < X::axes; ++axis) count *= weight.shape()[axis];
  return count > 0 ? static_cast<double>(count) : 1;
}

template <class X>
double xavier_std(const X& weight, double gain) {
  return checked_gain(gain) * std::sqrt(2 / (fan(weight, nn::init::Fan::in) + fan(weight, nn::init::Fan::out)));
}

}  // namespace detail

namespace nn::init {

/// Like every initialiser, it overwrites `x` outside autograd, sends nothing, and returns `x`.
template <AnyTensor X, Number V>
X& constant_(X& x, V value) {
  const auto element = detail::scalar_as<typename X::Dtype>("constant_", value);
  detail::array_of(x).mark_written();
  detail::fill<typename X::Device, typename X::Dtype>(detail::array_of(x), element);
  return x;
}

/// On [a, b), also after rounding to the dtype.
template <AnyTensor X>
X& uniform_(X& x, const UniformOptions& options = {}) {
  using T = typename X::Dtype;
  static_assert(FloatDtype<T>, "Random tensors are floating-point. Draw floats, then use cast<T>(x).");
  const auto low = static_cast<Wide<T>>(options.a);
  const auto high = static_cast<Wide<T>>(options.b);
  require(options.a <= options.b && std::isfinite(high - low), "uniform_: the bounds are ", options.a, " and ",
          options.b, ". Give finite ones, the lower first");
  detail::check_range_fits<T>("uniform_", options.a, options.b);
  detail::ValuesWithin<T> kept(options.a, std::nextafter(options.b, options.a));
  if (kept.empty())
    std::swap(kept.least, kept.greatest);  // They lie between two neighbouring values, and the nearer one will do.
  return detail::overwrite(x, detail::UniformBetween<T>{{detail::next_draw(LocalTensor<X>)}, low, high, kept});
}

/// The values do not depend on the layout, the format or the device.
template <AnyTensor X>
X& normal_(X& x, const NormalOptions& options = {}) {
  using W = Wide<typename X::Dtype>;
  require(options.std > 0 && std::isfinite(options.std + options.mean), "normal_: the mean is ", options.mean,
          " and std is ", options.std, ". Give finite ones, and std above 0");
  detail::check_range_fits<typename X::Dtype>("normal_", options.mean - 6 * options.std,
                                              options.mean + 6 * options.std);
  return detail::overwrite(
      x, detail::NormalKernel<typename X::Dtype>{detail::next_draw(LocalTensor<X>), static_cast<W>(options.mean),
                                                 static_cast<W>(options.std)});
}

///@{
/// He et al. (2015), for a weight [outputs, inputs, kernel...]. The fan is that of the global shape.
template <AnyTensor X>
X& kaiming_normal_(X& weight, const KaimingOptions& options = {}) {
  return normal_(weight, {.std = detail::checked_gain(options.gain) / std::sqrt(detail::fan(weight, options.mode))});
}

template <AnyTensor X>
X& kaiming_uniform_(X& weight, const KaimingOptions& options = {}) {
  const double bound = detail::checked_gain(options.gain) * std::sqrt(3 / detail::fan(weight, options.mode));
  return uniform_(weight, {-bound, bound});
}
///@}

///@{
/// Glorot and Bengio (2010), for a weight [outputs, inputs, kernel...]. The fans are those of the global shape.
template <AnyTensor X>
X& xavier_normal_(X& weight, const XavierOptions& options = {}) {
  return normal_(weight, {.std = detail::xavier_std(weight, options.gain)});
}

template <AnyTensor X>
X& xavier_uniform_(X& weight, const XavierOptions& options = {}) {
  const double bound = std::numbers::sqrt3 * detail::xavier_std(weight, options.gain);
  return uniform_(weight, {-bound, bound});
}
///@}

}  // namespace nn::init
}  // namespace tessera
