#pragma once

#include <tessera/ops/topk.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `sort` and `argsort`.
struct SortOptions {
  bool descending = false;  ///< The largest first.
};

/// The `values` along `Axis` in order, and their `indices`, as `topk` of all gives them. The sort is stable, and a NaN
/// is larger than any number.
template <int Axis = -1, AnyTensor X>
Topk<detail::TopValues<X, Axis>> sort(const X& x, const SortOptions& options = {}) {
  return topk<Axis>(x, x.shape()[Axis], {.largest = options.descending});
}

/// The `indices` of `sort` alone.
template <int Axis = -1, AnyTensor X>
OpResult<detail::TopIndicesFor<X, Axis>, X> argsort(const X& x, const SortOptions& options = {}) {
  return apply(detail::TopIndicesFor<X, Axis>{x.shape()[Axis], options.descending}, x);
}

}  // namespace tessera
