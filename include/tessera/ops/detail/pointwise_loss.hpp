#pragma once

#include <string_view>
#include <utility>

#include <tessera/ops/reduction.hpp>
#include <tessera/ops/sum.hpp>

// What the losses that compare two tensors element by element share.

namespace tessera::detail {

template <Reduction R, class X>
auto reduce_loss(const X& terms) {
  if constexpr (R == Reduction::mean) {
    return mean(terms);
  } else if constexpr (R == Reduction::sum) {
    return sum(terms);
  } else if constexpr (R == Reduction::batchmean) {
    return sum(mean<0>(terms));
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

}  // namespace tessera::detail
