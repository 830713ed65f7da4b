#pragma once

#include <string_view>

#include <tessera/op/implicit_communication.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera::detail {

constexpr MeshSbp summed(MeshSbp of) {
  for (int k = 0; k < of.mesh_axes; ++k)
    if (of[k].is_partial()) of[k] = sbp::broadcast;
  return of;
}

/// `x`, made `Broadcast` where it is a partial sum: once, for an op that is composed of several which read it.
template <AnyTensor X>
auto added_up([[maybe_unused]] std::string_view op, const X& x) {
  if constexpr (partial_axes(sbp_of<X>) == 0) {
    return x;
  } else {
    constexpr MeshSbp whole = summed(sbp_of<X>);
    const Layout to = array_of(x).layout.with_sbp(whole);
    check_conversion_allowed(op, 0, array_of(x).distribution(), to.distribution, false);
    return WithSbp<X, PolicyOf<encode(whole)>>(convert_variable(variable_of(x), to, op));
  }
}

/// The gradient of a result that an op has reduced across the splits of `axes`, which arrives as a partial sum.
template <class D, class T, class F>
Shard<D, Wide<T>, F> whole_gradient(const OpContext& context, const Shard<D, T, F>& dy, AxisSet axes) {
  auto total = Shard<D, Wide<T>, F>::empty(dy.shape());
  copy_into(total, dy);
  context.all_reduce(ReduceOp::sum, total, axes);
  return total;
}

}  // namespace tessera::detail
