#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/reshaping.hpp>
#include <tessera/tensor/op.hpp>

// Ops that regroup axes. They follow the logical order whatever the operand's format, and give `Contiguous`. The result
// behaves as a copy, but a `Contiguous` operand's memory is copied only when one of the two is written.

namespace tessera {
namespace detail {

/// `extents`, with a -1 replaced by what is left of `count` elements.
inline Dims with_open_extent(std::string_view op, const Dims& extents, std::int64_t count) {
  Dims all = extents;
  int open = -1;
  for (int i = 0; i < all.size(); ++i) {
    if (all[i] >= 0) continue;
    require(all[i] == -1 && open < 0, op, ": the extents ", extents, " must not be negative, but for one -1");
    open = i;
    all[i] = 1;
  }
  check_shape(op, all);
  if (open >= 0) all[open] = all.product() > 0 ? count / all.product() : 0;
  return all;
}

/// Replaces `Old` axes from `Axis` on with `New` ones that hold as many elements. A split of the first of them stays a
/// split, at scaled boundaries.
template <class D, class T, int N, int Axis, int Old, int New>
class Regroup {
  using X = Shard<D, T, Contiguous<N>>;
  using Y = Shard<D, T, Contiguous<N - Old + New>>;

 public:
  static constexpr std::string_view name = Old == 0   ? "unsqueeze"
                                           : New == 0 ? "squeeze"
                                           : New == 1 ? "flatten"
                                                      : "unflatten";
  static constexpr bool reshapes = true;

  /// One of the `extents` may be -1, for whatever is left.
  explicit Regroup(const Shape<New>& extents) : extents_(extents) {}

  static constexpr Signatures<1> signatures() {
    Signatures<1> list;
    for (int axis = 0; axis < N; ++axis) {
      if (axis < Axis || (axis == Axis && Old > 0 && New > 0)) {
        list.add({sbp::split(axis)}, sbp::split(axis));
      } else if (axis >= Axis + Old) {
        list.add({sbp::split(axis)}, sbp::split(axis - Old + New));
      }
    }
    return list.add({sbp::partial_sum}, sbp::partial_sum);
  }

  [[nodiscard]] Shape<Y::axes> shape(const Dims& x) const {
    std::int64_t count = 1;
    for (int axis = Axis; axis < Axis + Old; ++axis) count *= x[axis];
    const Dims group = with_open_extent(name, extents_, count);
    require(group.product() == count, name, ": axis ", Axis, " of ", x, " cannot become ", extents_);
    Dims result;
    for (int axis = 0; axis < Axis; ++axis) result.push_back(x[axis]);
    for (const std::int64_t extent : group) result.push_back(extent);
    for (int axis = Axis + Old; axis < N; ++axis) result.push_back(x[axis]);
    return result.as_shape<Y::axes>();
  }

  void forward(const OpContext& /*context*/, Y& /*y*/, const X& /*x*/) const {}
  void backward(const OpContext& /*context*/, const Y& /*dy*/, X& /*dx*/) const {}

 private:
  Shape<New> extents_;
};

template <class X, int Axis, int Old, int New>
using RegroupFor = Regroup<typename X::Device, typename X::Dtype, X::axes, Axis, Old, New>;

template <class X, int First, int Last>
struct Flatten {
  static constexpr int first = axis_of<First, X::axes>;
  static constexpr int last = axis_of<Last, X::axes>;
  static_assert(first <= last, "flatten<First, Last> needs First at or before Last. Swap them.");
  using Op = RegroupFor<X, first, first <= last ? last - first + 1 : 1, 1>;
};

template <class X, int Axis, std::size_t N>
using Unflatten = RegroupFor<X, axis_of<Axis, X::axes>, 1, static_cast<int>(N)>;
template <class X, int Axis>
using Unsqueeze = RegroupFor<X, axis_of<Axis, X::axes + 1>, 0, 1>;
template <class X, int Axis>
using Squeeze = RegroupFor<X, axis_of<Axis, X::axes>, 1, 0>;

/// The rules of `reshape`. Whether a split survives depends on the extents, so `Reshaping` runs it in place of `apply`.
template <class D, class T, int N, int M>
struct Reshape {
  static constexpr std::string_view name = "reshape";
  Shape<M> extents;

  static constexpr Signatures<1> signatures() {
    Signatures<1> list;
    for (int axis = 0; axis < N && M > 0; ++axis) list.add({sbp::split(axis)}, sbp::split(reshaped_axis(axis, M)));
    return list.add({sbp::partial_sum}, sbp::partial_sum);
  }

  [[nodiscard]] Shape<M> shape(const Dims& x) const {
    const Dims all = with_open_extent(name, extents, x.product());
    require(all.product() == x.product(), "reshape: ", x, " has ", x.product(), " elements, and cannot become ",
            extents);
    return all.as_shape<M>();
  }

  static void forward(const OpContext&, Shard<D, T, Contiguous<M>>& y, const Shard<D, T, Contiguous<N>>& x);

  [[nodiscard]] VariablePtr run(const VariablePtr& x) const {
    const Distribution& from = x->array->distribution();
    const MeshSbp sbp = choose(signatures(), std::array{from.sbp}).results[0];
    return Reshaping<>::run(x, order_of<Contiguous<N>>,
                            layout_of<D, T, Contiguous<M>>({shape(from.shape), from.mesh, sbp}));
  }
};

template <class X, int M>
using ReshapeFor = Reshape<typename X::Device, typename X::Dtype, X::axes, M>;

}  // namespace detail

///@{
/// The same elements under another shape with `N` axes, as in `reshape<3>(x, {8, -1, 4})`. One extent may be -1, for
/// whatever is left. `Split<k>` stays `Split<k>`, or becomes a split of the last axis if there is no axis k. Nothing is
/// sent if each rank's elements form a shard of the result.
template <int N, AnyTensor X>
OpResult<detail::ReshapeFor<X, N>, X> reshape(const X& x, const Shape<N>& extents) {
  return OpResult<detail::ReshapeFor<X, N>, X>(detail::ReshapeFor<X, N>{extents}.run(variable_of(x)));
}

template <AnyTensor X, std::size_t N>
OpResult<detail::ReshapeFor<X, N>, X> reshape(
    const X& x, const std::int64_t (&extents)[N]) {  // NOLINT(modernize-avoid-c-arrays): it counts a braced list.
  return reshape(x, Shape<N>(std::to_array(extents)));
}
///@}

/// Merges the axes from `First` to `Last` into one.
template <int First = 0, int Last = -1, AnyTensor X>
OpResult<typename detail::Flatten<X, First, Last>::Op, X> flatten(const X& x) {
  return apply(typename detail::Flatten<X, First, Last>::Op(Shape<1>{-1}), x);
}

///@{
/// Cuts `Axis` into several, as in `unflatten<1>(x, {4, -1})`. One extent may be -1, for whatever is left.
template <int Axis, AnyTensor X, int N>
OpResult<detail::Unflatten<X, Axis, N>, X> unflatten(const X& x, const Shape<N>& extents) {
  return apply(detail::Unflatten<X, Axis, N>(extents), x);
}

template <int Axis, AnyTensor X, std::size_t N>
OpResult<detail::Unflatten<X, Axis, N>, X> unflatten(
    const X& x, const std::int64_t (&extents)[N]) {  // NOLINT(modernize-avoid-c-arrays): it counts a braced list.
  return unflatten<Axis>(x, Shape<N>(std::to_array(extents)));
}
///@}

/// Adds an axis of extent 1, which is `Axis` of the result.
template <int Axis, AnyTensor X>
OpResult<detail::Unsqueeze<X, Axis>, X> unsqueeze(const X& x) {
  return apply(detail::Unsqueeze<X, Axis>(Shape<1>{1}), x);
}

/// Drops `Axis`, whose extent must be 1.
template <int Axis, AnyTensor X>
OpResult<detail::Squeeze<X, Axis>, X> squeeze(const X& x) {
  return apply(detail::Squeeze<X, Axis>(Shape<0>{}), x);
}

}  // namespace tessera
