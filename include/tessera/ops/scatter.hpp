#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/indexing.hpp>
#include <tessera/ops/detail/scattering.hpp>
#include <tessera/ops/gather.hpp>
#include <tessera/ops/index_select.hpp>
#include <tessera/tensor/op.hpp>

// The inverses of `gather` and `index_select`. Indices are `int64_t` and global. Values that go to one place are taken
// in the order of the index, on every device, so results repeat bit for bit.

namespace tessera {
namespace detail {

template <class X, int Axis, bool Adds, bool ByVector>
class Scatter {
  using Index =
      Shard<typename X::Device, std::int64_t, std::conditional_t<ByVector, Contiguous<1>, typename X::Format>>;

 public:
  static constexpr std::string_view name = ByVector ? "index_add" : (Adds ? "scatter_add" : "scatter");

  static constexpr Signatures<3> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    Signatures<3> list;
    for (int axis = 0; axis < X::axes; ++axis)
      if (axis != Axis) list.add({split(axis), ByVector ? broadcast : split(axis), split(axis)}, split(axis));
    list.add({split(Axis), broadcast, broadcast}, split(Axis));
    if (!Summable<typename X::Dtype>) return list;
    if (Adds) list.add({broadcast, split(ByVector ? 0 : Axis), split(Axis)}, partial_sum);
    return list.add({partial_sum, broadcast, partial_sum}, partial_sum);
  }

  static Shape<X::axes> shape(const Shape<X::axes>& x, const Shape<Index::axes>& index, const Shape<X::axes>& source) {
    Shape<X::axes> wanted = x;
    wanted[Axis] = index[ByVector ? 0 : Axis];
    require(ByVector || Dims(index) == wanted, name, ": the index ", index, " and the target ", x,
            " must agree except along axis ", Axis, ". Work on a slice of the target");
    require(source == wanted, name, ": the source is ", source, ", but the index ", index, " and the target ", x,
            " need ", wanted);
    return x;
  }

  void forward(const OpContext& context, X& y, const X& x, const Index& index, const X& source) {
    // In place, a bad index must be found before anything is written. With gradients, `x` is then a copy of `y`.
    const bool checks_first = y.data() == x.data() || context.needs_gradient();
    if (checks_first) check_indices(name, index, Axis, x.global_shape());
    const Distribution& result = array_ptr_of(y)->distribution();
    const AxisSet shared = partial_axes(result.sbp) & broadcast_axes(array_ptr_of(x)->distribution().sbp);
    counts_target_ = shared == 0 || result.mesh->is_first_along(shared);
    if (!counts_target_) {
      zero(y);
    } else if (y.data() != x.data()) {
      copy_into(y, x);
    }
    const bool all_held = scatter_into<Adds>(y, source, index, Axis);
    if (!checks_first && !all_held) check_indices(name, index, Axis, x.global_shape());
    index_ = index;
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Index& /*none*/, X& dsource) const {
    if constexpr (Adds) {
      if (dx) counts_target_ ? dx.share(dy) : zero(dx);
      if (!dsource) return;
      if constexpr (ByVector) {
        pick_slices(dsource, dy, Axis, index_.data());
      } else {
        pick(dsource, dy, Axis, index_);
      }
    } else {
      X kept = dx ? dx : X::empty(dy.shape()), taken = dsource ? dsource : X::empty(index_.shape());
      take_back(kept, taken, dy, index_, Axis);
    }
  }

 private:
  Index index_;
  bool counts_target_ = true;  // Of ranks that all hold the target and give summands, only the first does.
};

template <class X, int Axis, bool Adds, bool ByVector = false>
using ScatterFor = Scatter<ShardOf<X>, axis_of<Axis, X::axes>, Adds, ByVector>;

/// The source of a scatter by `index`: a tensor without what lies past the index, or a number in its shape.
template <class X, class I, class Source>
auto scattered(const I& index, const Source& source) {
  if constexpr (!AnyTensor<Source>) {
    using T = typename X::Dtype;
    return filled<WithDtype<I, T>>(array_of(index).distribution(), scalar_as<T>("scatter", source));
  } else if constexpr (Source::axes == I::axes) {
    return cropped<-1>(source, index.shape());
  } else {
    return source;
  }
}

template <class Source>
concept TensorOrNumber = AnyTensor<Source> || Number<Source>;

template <class X, int Axis, bool Adds, class I, class Source>
using ScatterResult = OpResult<ScatterFor<X, Axis, Adds>, X, I,
                               std::conditional_t<AnyTensor<Source>, Source, WithDtype<I, typename X::Dtype>>>;

}  // namespace detail

/// `x` with `result[i][index[i][j]] = source[i][j]`, for `Axis` 1. `index` has the shape of `x` but along `Axis`.
/// `source` is at least as large as `index`, or is a number. Of the values for one place the last wins, and it alone
/// gets a gradient.
template <int Axis, AnyTensor X, AnyTensor I, detail::TensorOrNumber Source>
detail::ScatterResult<X, Axis, false, I, Source> scatter(const X& x, const I& index, const Source& source) {
  return apply(detail::ScatterFor<X, Axis, false>{}, x, index, detail::scattered<X>(index, source));
}

/// Like `scatter`, with `+=`. If `x` is `Broadcast` and the others are split along `Axis`, nothing is sent and the
/// result is a partial sum.
template <int Axis, AnyTensor X, AnyTensor I, detail::TensorOrNumber Source>
detail::ScatterResult<X, Axis, true, I, Source> scatter_add(const X& x, const I& index, const Source& source) {
  return apply(detail::ScatterFor<X, Axis, true>{}, x, index, detail::scattered<X>(index, source));
}

/// `x` with slice i of `source` added to its slice `index[i]` along `Axis`. It is split as for `scatter_add`.
template <int Axis, AnyTensor X, AnyTensor I, AnyTensor Source>
OpResult<detail::ScatterFor<X, Axis, true, true>, X, I, Source> index_add(const X& x, const I& index,
                                                                          const Source& source) {
  return apply(detail::ScatterFor<X, Axis, true, true>{}, x, index, source);
}

/// `scatter` in place.
template <int Axis, AnyTensor X, AnyTensor I, detail::TensorOrNumber Source>
X& scatter_(X& x, const I& index, const Source& source) {
  return apply_(detail::ScatterFor<X, Axis, false>{}, x, detail::unaliased(index, x),
                detail::unaliased(detail::scattered<X>(index, source), x));
}

/// `scatter_add` in place.
template <int Axis, AnyTensor X, AnyTensor I, detail::TensorOrNumber Source>
X& scatter_add_(X& x, const I& index, const Source& source) {
  return apply_(detail::ScatterFor<X, Axis, true>{}, x, detail::unaliased(index, x),
                detail::unaliased(detail::scattered<X>(index, source), x));
}

/// `index_add` in place.
template <int Axis, AnyTensor X, AnyTensor I, AnyTensor Source>
X& index_add_(X& x, const I& index, const Source& source) {
  return apply_(detail::ScatterFor<X, Axis, true, true>{}, x, detail::unaliased(index, x),
                detail::unaliased(source, x));
}

}  // namespace tessera
