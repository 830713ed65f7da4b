#pragma once

#include <algorithm>
#include <cmath>

#include <tessera/device/truncated_normal.hpp>
#include <tessera/nn/init.hpp>

namespace tessera::nn::init {

/// As in PyTorch, `a` and `b` are values, not multiples of `std`. Either may be infinite.
struct TruncNormalOptions {
  double mean = 0;  ///< Before truncation.
  double std = 1;   ///< Before truncation.
  double a = -2;    ///< The lower bound.
  double b = 2;     ///< The upper bound.
};

/// Draws from the normal distribution conditioned on lying in [a, b], in bounded time for any bounds. Values stay
/// within them after rounding to the tensor's dtype.
template <AnyTensor X>
X& trunc_normal_(X& x, const TruncNormalOptions& options = {}) {
  using T = typename X::Dtype;
  static_assert(FloatDtype<T>, "Random tensors are floating-point. Draw floats, then use cast<T>(x).");
  const auto [mean, std, a, b] = options;
  require(std > 0 && std::isfinite(std) && std::isfinite(mean), "trunc_normal_: the mean is ", mean, " and std is ",
          std, ". Give finite ones, and std above 0");
  require(a < b, "trunc_normal_: the bounds are ", a, " and ", b, ". Give two different ones, the lower first");
  const double mode = std::clamp(mean, a, b);
  detail::check_range_fits<T>("trunc_normal_", std::max(a, mode - 6 * std), std::min(b, mode + 6 * std));
  const detail::ValuesWithin<T> kept(a, b);
  require(!kept.empty(), "trunc_normal_: no ", detail::dtype_name<T>(), " lies between ", a, " and ", b,
          ". Widen the bounds, or the dtype");

  const detail::RandomDraw draw = detail::next_draw(LocalTensor<X>);
  const detail::Array& array = detail::array_of(x);
  if (!detail::begin_init(array) || !detail::takes_values(array)) return x;
  detail::TruncatedNormalSampler<typename X::Device>::template fill<T>(
      array.box.shape, {static_cast<T*>(array.data()), array.strides}, detail::positions_of(array), draw,
      {mean, std, a, b}, kept.least, kept.greatest);
  return x;
}

}  // namespace tessera::nn::init
