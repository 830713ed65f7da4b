#pragma once

#include <cmath>
#include <string_view>

#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/detail/pointwise_loss.hpp>
#include <tessera/ops/elementwise.hpp>
#include <tessera/ops/reduction.hpp>

namespace tessera {

/// For `smooth_l1_loss`.
struct SmoothL1Options {
  /// Where the loss turns from quadratic to linear. With 0 it is the L1 loss.
  double beta = 1;
};

namespace detail {

struct SmoothL1 : FloatFunction {
  static constexpr std::string_view name = "smooth_l1_loss";
  double beta = 1;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x) const {
    const auto knee = static_cast<T>(beta);
    return std::abs(x) < knee ? x * x / (2 * knee) : std::abs(x) - knee / 2;
  }
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    const auto knee = static_cast<T>(beta);
    if (x == 0) return 0;
    return x >= knee ? dy : (x <= -knee ? -dy : dy * x / knee);
  }
};

}  // namespace detail

/// For each difference d of two tensors of one shape, d² / (2 beta) within `beta` of 0, and |d| - beta / 2 beyond.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor Y>
detail::ReducedLoss<R, kit::UnaryResult<detail::SmoothL1, kit::BinaryResult<detail::Sub, X, Y>>> smooth_l1_loss(
    const X& input, const Y& target, const SmoothL1Options& options = {}) {
  detail::check_same_shape("smooth_l1_loss", input, target);
  require(options.beta >= 0, "smooth_l1_loss: beta is ", options.beta, ". Give 0 or more");
  return detail::reduce_loss<R>(kit::unary(input - target, detail::SmoothL1{{}, options.beta}));
}

}  // namespace tessera
