#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/indexing.hpp>
#include <tessera/ops/detail/scattering.hpp>
#include <tessera/ops/detail/sorting.hpp>
#include <tessera/ops/slice.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <class D, class T, class F, int Axis>
class Gather {
  using X = Shard<D, T, F>;
  using Index = Shard<D, std::int64_t, F>;

 public:
  static constexpr std::string_view name = "gather";

  /// Indices that an op has found need no check.
  explicit Gather(bool checks = true) : checks_(checks) {}

  static constexpr Signatures<2> signatures() { return picking_signatures<T>(F::axes, Axis, false); }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x, const Shape<F::axes>& index) const {
    for (int axis = 0; axis < F::axes; ++axis)
      require(axis == Axis || index[axis] == x[axis], "gather: the index ", index, " is longer than the input ", x,
              " along axis ", axis, ". It may be so only along axis ", Axis);
    return index;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x, const Index& index) {
    if (index.size() == 0) return;
    if (checks_) check_indices(name, index, Axis, x.global_shape());
    pick(y, x, Axis, index);
    index_ = index;
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Index& /*none*/) const {
    if (dy.size() > 0 && dy.shape()[Axis] > D::longest_loop) return sum_sorted(dy, dx);
    if constexpr (Narrow<T>) {
      auto sums = Shard<D, Wide<T>, F>::empty(dx.shape());
      add_up(dy, dx, sums);
      copy_into(dx, sums);
    } else {
      add_up(dy, dx, dx);
    }
  }

 private:
  void sum_sorted(const X& dy, X& dx) const {
    Index order = Index::empty(index_.shape());
    sort_positions(order, index_, Axis, false);
    Dims others = dy.strides();
    const SumPicks<T> kernel{dy.data(), std::exchange(others[Axis], 0), {index_.data(), order.data(), {order, Axis}}};
    map_elements(kernel, dx, offsets<D>(dx.shape(), others), dx.positions(axis_set(Axis)));
  }

  void add_up(const X& dy, const X& dx, Shard<D, Wide<T>, F>& sums) const {
    zero(sums);
    if (dy.size() > 0) scatter_in_order(PutStep<Wide<T>, T, true>{sums.data(), dy.data()}, dx, dy, index_, Axis);
  }

  bool checks_;
  Index index_;
};

template <class X, int Axis>
using GatherFor = Gather<typename X::Device, typename X::Dtype, typename X::Format, axis_of<Axis, X::axes>>;

/// `x` without what lies past `shape` along the axes other than `Kept`.
template <int Kept, int Axis = 0, class X>
X cropped(const X& x, const Dims& shape) {
  if constexpr (Axis == X::axes) {
    return x;
  } else if constexpr (Axis == Kept) {
    return cropped<Kept, Axis + 1>(x, shape);
  } else {
    return cropped<Kept, Axis + 1>(shape[Axis] < x.shape()[Axis] ? slice<Axis>(x, 0, shape[Axis]) : x, shape);
  }
}

}  // namespace detail

/// With `Axis` 1, `result[i][j] = x[i][index[i][j]]`. `index` is `int64_t`, has the result's shape, and is no longer
/// than `x` along the other axes. Indices are global.
template <int Axis, AnyTensor X, AnyTensor I>
OpResult<detail::GatherFor<X, Axis>, X, I> gather(const X& x, const I& index) {
  return apply(detail::GatherFor<X, Axis>{}, detail::cropped<kit::axis_of<Axis, X::axes>>(x, index.shape()), index);
}

}  // namespace tessera
