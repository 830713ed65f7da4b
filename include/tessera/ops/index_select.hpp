#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/indexing.hpp>
#include <tessera/ops/detail/sorting.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// Each slice of `dx` along `axis` is the sum of those of `dy` that `index` took from it.
template <class D, class T, class F, class Index>
void sum_selected(Shard<D, T, F>& dx, const Shard<D, T, F>& dy, int axis, const Index& index) {
  Index order = Index::empty(index.shape());
  sort_positions(order, index, 0, false);
  const SortedPicks picks{index.data(), order.data(), {order, 0}};
  Index starts = Index::empty({dx.shape()[axis] + 1});  // Of each slice's picks in `order`.
  map_elements(picks, starts, offsets<D>(starts.shape(), {0}), along<D>(0, starts.shape(), Counter{dx.offset()[axis]}));
  Dims others = dy.strides();
  const SumPicks<T> kernel{dy.data(), std::exchange(others[axis], 0), picks};
  map_elements(kernel, dx, offsets<D>(dx.shape(), others), along<D>(axis, dx.shape(), starts.data()),
               along<D>(axis, dx.shape(), starts.data() + 1));
}

template <class D, class T, class F, int Axis>
class IndexSelect {
  using X = Shard<D, T, F>;
  using Index = Shard<D, std::int64_t, Contiguous<1>>;

 public:
  static constexpr std::string_view name = "index_select";

  static constexpr Signatures<2> signatures() { return picking_signatures<T>(F::axes, Axis, true); }

  [[nodiscard]] Shape<F::axes> shape(Shape<F::axes> x, const Shape<1>& index) const {
    x[Axis] = index[0];
    return x;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x, const Index& index) {
    check_indices(name, index, Axis, x.global_shape());
    pick(y, x, Axis, along<D>(Axis, y.shape(), index.data()));
    index_ = index;
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Index& /*none*/) const {
    sum_selected(dx, dy, Axis, index_);
  }

 private:
  Index index_;
};

template <class X, int Axis>
using IndexSelectFor = IndexSelect<typename X::Device, typename X::Dtype, typename X::Format, axis_of<Axis, X::axes>>;

}  // namespace detail

/// The slices of `x` along `Axis` that the `int64_t` vector `index` names, in its order. Indices are global: if `Axis`
/// is split, the result is a partial sum and `x` stays where it is.
template <int Axis, AnyTensor X, AnyTensor I>
OpResult<detail::IndexSelectFor<X, Axis>, X, I> index_select(const X& x, const I& index) {
  return apply(detail::IndexSelectFor<X, Axis>{}, x, index);
}

}  // namespace tessera
