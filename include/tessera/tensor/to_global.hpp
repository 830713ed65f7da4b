#pragma once

#include <cstdint>

#include <tessera/autograd/variable.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/sbp/conversion.hpp>
#include <tessera/sbp/sbp.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {
namespace detail {

template <class X, class S>
using Moved = Tensor<typename X::Device, typename X::Dtype, typename X::Format,
                     TracedLike<S, MovedFrom<typename X::Sbp>, typename X::Sbp>>;

}  // namespace detail

/// The same global tensor under SBP `S`; `x` itself if that is its SBP already. Every rank of the placement calls it.
template <SbpPolicy S, AnyTensor X>
WithSbp<X, S> to_global(const X& x) {
  static_assert(!detail::is_local_tensor<X>,
                "A Local tensor has no placement. Call to_global<Sbp>(x, world.placement()).");
  static_assert(!S::value.is_local(), "to_global gives a global tensor. Call to_local(x) for this rank's shard.");
  constexpr bool fits = !GlobalTensor<X> || !GlobalSbp<S> || S::value.mesh_axes == detail::sbp_of<X>.mesh_axes;
  static_assert(fits,
                "The SBP does not fit this tensor's mesh. Give one of Split, Broadcast and PartialSum for each mesh "
                "axis, or pass another placement.");
  return WithSbp<X, S>(
      detail::convert_variable(variable_of(x), detail::array_of(x).layout.with_sbp(S::value), "to_global",
                               &detail::conversion_for<detail::encode(detail::sbp_of<X>), detail::encode(S::value)>));
}

/// The same global tensor on `placement` under SBP `S`, with balanced boundaries, in new memory.
/// Every rank of both placements calls it.
template <SbpPolicy S, GlobalTensor X, int N>
detail::Moved<X, S> to_global(const X& x, const Placement<N>& placement) {
  const detail::Layout to = detail::array_of(x).layout.with(detail::spread<WithSbp<X, S>>(placement, x.shape()));
  // Whether `x` lies so already can depend on the number of ranks, which must not decide whether memory is shared.
  if (to.same_as(detail::array_of(x).layout)) return detail::Moved<X, S>(variable_of(clone(x)));
  return detail::Moved<X, S>(detail::convert_variable(variable_of(x), to, "to_global"));
}

/// The same global tensor, with a split of `Axis` balanced in whole runs of `multiple` indices: 3 heads of 64 on 2
/// ranks are 128 and 64. It is `x` itself if no boundary has to move. Every rank of the placement calls it.
template <int Axis, GlobalTensor X>
X keep_multiple(const X& x, std::int64_t multiple) {
  static_assert(detail::has_axis(Axis, X::axes),
                "keep_multiple<Axis> names an axis that this tensor lacks. Count from 0, or from -1 for the last.");
  detail::Layout to = detail::array_of(x).layout;
  to.distribution.keep_multiple("keep_multiple", detail::wrap_axis(Axis, X::axes), multiple);
  return X(detail::convert_variable(variable_of(x), to, "keep_multiple"));
}

}  // namespace tessera
