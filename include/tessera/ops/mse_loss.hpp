#pragma once

#include <string_view>
#include <utility>

#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/reduction.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/ops/unary.hpp>

namespace tessera {
namespace detail {

template <Reduction R, class X>
auto reduce_loss(const X& terms) {
  if constexpr (R == Reduction::mean) {
    return mean(terms);
  } else if constexpr (R == Reduction::sum) {
    return sum(terms);
  } else {
    return terms;
  }
}

template <Reduction R, class X>
using ReducedLoss = decltype(reduce_loss<R>(std::declval<const X&>()));

/// Losses do not broadcast: [N] against [N, 1] is nearly always a mistake.
template <class X, class Y>
void check_same_shape(std::string_view op, const X& input, const Y& target) {
  require(Dims(input.shape()) == Dims(target.shape()), op, ": the input is ", input.shape(), " but the target is ",
          target.shape());
}

}  // namespace detail

/// The squared differences of two tensors of one shape.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor Y>
detail::ReducedLoss<R, detail::UnaryResult<detail::Square, detail::BinaryResult<detail::Sub, X, Y>>> mse_loss(
    const X& input, const Y& target) {
  detail::check_same_shape("mse_loss", input, target);
  return detail::reduce_loss<R>(square(input - target));
}

}  // namespace tessera
