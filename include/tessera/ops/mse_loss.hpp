#pragma once

#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/detail/pointwise_loss.hpp>
#include <tessera/ops/reduction.hpp>
#include <tessera/ops/unary.hpp>

namespace tessera {

/// The squared differences of two tensors of one shape.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor Y>
detail::ReducedLoss<R, kit::UnaryResult<detail::Square, kit::BinaryResult<detail::Sub, X, Y>>> mse_loss(
    const X& input, const Y& target) {
  detail::check_same_shape("mse_loss", input, target);
  return detail::reduce_loss<R>(square(input - target));
}

}  // namespace tessera
