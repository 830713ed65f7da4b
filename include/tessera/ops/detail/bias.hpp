#pragma once

#include <string_view>
#include <type_traits>

#include <tessera/tensor/op.hpp>

// What `linear` and the convolutions share. Their bias is an optional last operand. Where the result is a partial sum,
// the bias stays `Broadcast`, and only the first summand takes it.

namespace tessera::detail {

template <class D, class T>
using BiasShard = Shard<D, T, Contiguous<1>>;

/// The shard type for each optional bias of an op on `X`.
template <class X, class Bias>
using BiasFor = std::conditional_t<true, BiasShard<typename X::Device, typename X::Dtype>, Bias>;

inline void check_bias(std::string_view op, const Shape<1>& bias, const Dims& weight) {
  require(bias[0] == weight[0], op, ": the bias is ", bias, ", but the weight ", weight, " has ", weight[0],
          " outputs");
}

/// The bias for this rank to add, or null.
template <class T, class... Bias>
const T* bias_to_add(const OpContext& context, const Bias&... bias) {
  return context.is_first_summand() ? data_or_null<T>(bias...) : nullptr;
}

/// Sums `dy` over all axes but `Axis`.
template <int Axis, class Y, class Bias>
void bias_gradient(const OpContext& context, const Y& dy, Bias& dbias) {
  if (!dbias) return;
  if (!context.is_first_summand()) return zero(dbias);
  reduce_elements<ReduceOp::sum>(Identity{}, dbias.view().unsqueeze(first_axes(Y::axes) & ~axis_set(Axis)), dy);
}

}  // namespace tessera::detail
