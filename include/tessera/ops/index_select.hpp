#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include <tessera/device/selection.hpp>
#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/indexing.hpp>
#include <tessera/ops/detail/sorting.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// The size of the slices of `x` along `axis`, if they are dense rows that the device's kernels can take, or else 0.
template <class D, class T, class F>
std::int64_t selected_width(const Shard<D, T, F>& x, const Shard<D, T, F>& y, int axis) {
  const std::int64_t width = x.strides()[axis];
  const bool rows = x.size() > 0 && y.size() > 0 && width * x.shape()[axis] == x.size() &&
                    y.strides()[axis] * y.shape()[axis] == y.size();
  return rows && SelectedRows<D>::suits(width, x.data(), y.data()) ? width : 0;
}

/// Each slice of `y` along `axis` is the one of `x` that the vector `index` names.
template <class D, class T, class F>
void pick_slices(Shard<D, T, F>& y, const Shard<D, T, F>& x, int axis, const std::int64_t* index) {
  if constexpr (SelectedRows<D>::exists && FloatDtype<T>) {
    const Range held{x.offset()[axis], x.offset()[axis] + x.shape()[axis]};
    if (const std::int64_t width = selected_width(x, y, axis); width > 0)
      return SelectedRows<D>::pick(x.data(), held, width, index, y.shape()[axis], y.data());
  }
  pick(y, x, axis, along<D>(axis, y.shape(), index));
}

/// Each slice of `dx` along `axis` is the sum of those of `dy` that `index` took from it.
template <class D, class T, class F, class Index>
void sum_selected(Shard<D, T, F>& dx, const Shard<D, T, F>& dy, int axis, const Index& index) {
  Index order = Index::empty(index.shape());
  sort_positions(order, index, 0, false);
  const SortedPicks picks{index.data(), order.data(), {order, 0}};
  Index starts = Index::empty({dx.shape()[axis] + 1});  // Of each slice's picks in `order`.
  map_elements(picks, starts, offsets<D>(starts.shape(), {0}), along<D>(0, starts.shape(), Counter{dx.offset()[axis]}));
  if constexpr (SelectedRows<D>::exists) {
    if (const std::int64_t width = selected_width(dx, dy, axis); width > 0)
      return SelectedRows<D>::sum(dy.data(), order.data(), starts.data(), dx.shape()[axis], width, dx.data());
  }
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
    pick_slices(y, x, Axis, index.data());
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
