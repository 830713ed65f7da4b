#pragma once

#include <concepts>

#include <tessera/sbp/traced.hpp>
#include <tessera/tensor/tensor.hpp>

// What a module needs in order to have a plan as a whole. See `plan_of`.

namespace tessera {
namespace detail {

template <class X>
using Reused = Tensor<typename X::Device, typename X::Dtype, typename X::Format,
                      TracedLike<PolicyOf<encode(sbp_of<X>)>, ListedElsewhere, typename X::Sbp>>;

}  // namespace detail

/// A `placeholder` for a tensor of type `X`, or an expression on placeholders that gives one.
template <class P, class X>
concept PlaceholderFor = AnyTensor<P> && AnyTensor<X> && detail::is_traced<typename P::Sbp> &&
                         std::same_as<Tensor<typename P::Device, typename P::Dtype, typename P::Format,
                                             detail::PolicyOf<detail::encode(detail::sbp_of<P>)>>,
                                      X>;

/// `x` itself. Types cannot tell a value that is used twice from one that is computed twice, so a plan lists its steps
/// at each use. Write `reuse(x)` at all uses but one, and it lists them once.
template <AnyTensor X>
detail::Reused<X> reuse(const X& x) {
  return detail::Reused<X>(variable_of(x));
}

}  // namespace tessera
