#pragma once

#include <concepts>

#include <tessera/tensor/tensor.hpp>

// Calls in PyTorch's spelling, which would otherwise end in a list of candidates that do not match.

namespace tessera {

namespace detail {

template <class X>
X refuse_axis_argument(const X& x) {
  static_assert(!AnyTensor<X>,
                "An axis is a template argument, since the result's type depends on it. Write op<1>(x).");
  return x;
}

}  // namespace detail

/// \cond
template <AnyTensor X>
X sum(const X& x, std::integral auto /*axis*/, auto... /*keepdim*/) {
  return detail::refuse_axis_argument(x);
}

template <AnyTensor X>
X mean(const X& x, std::integral auto /*axis*/, auto... /*keepdim*/) {
  return detail::refuse_axis_argument(x);
}

template <AnyTensor X>
X argmax(const X& x, std::integral auto /*axis*/, auto... /*keepdim*/) {
  return detail::refuse_axis_argument(x);
}

template <AnyTensor X>
X softmax(const X& x, std::integral auto... /*axis*/) {
  return detail::refuse_axis_argument(x);
}

template <AnyTensor X>
X log_softmax(const X& x, std::integral auto... /*axis*/) {
  return detail::refuse_axis_argument(x);
}
/// \endcond

}  // namespace tessera
