#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/pieces.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// Along a split `Axis` both operands keep their boundaries, and the source's elements go to the ranks that need them.
template <class X, class Source, int Axis>
struct CopySlice {
  static constexpr std::string_view name = "copy_slice_";
  static constexpr int shifted_axis = Axis;
  std::int64_t start;
  Dims window{};  ///< The source's shape, for backward.

  static constexpr Signatures<2> signatures() {
    return elementwise_signatures<2>({X::axes, X::axes})
        .add({sbp::split(Axis), sbp::broadcast}, sbp::split(Axis))
        .add({sbp::partial_sum, sbp::partial_sum}, sbp::partial_sum);
  }

  [[nodiscard]] Shape<X::axes> shape(const Shape<X::axes>& x, const Shape<X::axes>& source) const {
    for (int axis = 0; axis < X::axes; ++axis)
      require(axis == Axis || source[axis] == x[axis], name, ": the source ", source, " and the target ", x,
              " must agree except along axis ", Axis, ". Use expand for a source that should broadcast");
    require(start >= -x[Axis] && first(x) <= x[Axis] - source[Axis], name, ": ", source[Axis], " elements from ", start,
            " on do not fit axis ", Axis, " of ", x);
    return x;
  }

  static std::int64_t result_boundary(std::int64_t boundary) { return boundary; }

  void forward(const OpContext& /*context*/, X& y, const X& x, const Source& source) {
    if (y.data() != x.data()) copy_into(y, x);
    window = source.global_shape();
    pieces(y).move(*array_ptr_of(y), *array_ptr_of(source));
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Source& dsource) const {
    if (dsource) {
      zero(dsource);
      pieces(dy).inverse().move(*array_ptr_of(dsource), *array_ptr_of(dy));
    }
    if (!dx) return;
    copy_into(dx, dy);
    if (const auto lost = intersect(piece(dx).landing(), array_ptr_of(dx)->box))
      map_elements(Constant<Wide<typename X::Dtype>>{},
                   dx.view().narrow(Axis, lost->offset[Axis] - dx.offset()[Axis], lost->shape[Axis]));
  }

  [[nodiscard]] std::int64_t first(const Shape<X::axes>& x) const { return start < 0 ? start + x[Axis] : start; }

  [[nodiscard]] Piece piece(const X& target) const {
    Piece whole{Box::whole(window), Dims::filled(X::axes, 0)};
    whole.to[Axis] = first(target.global_shape());
    return whole;
  }

  [[nodiscard]] Pieces pieces(const X& target) const {
    Pieces one(name, axis_bit(Axis));
    one.add(piece(target));
    return one;
  }
};

template <class X, class Source, int Axis>
using CopySliceFor =
    CopySlice<ShardOf<X>,
              Shard<typename X::Device, typename X::Dtype, FormatIf<Source, X::axes == Source::axes, X::axes>>,
              axis_of<Axis, X::axes>>;

}  // namespace detail

/// Overwrites `x` with `source` along `Axis` from `start` on, which counts from the end if negative:
/// `copy_slice_<1>(x, 2, source)` is `x[:, 2:2 + n] = source`. Without gradients it touches nothing else of `x`.
template <int Axis, AnyTensor X, AnyTensor Source>
X& copy_slice_(X& x, std::int64_t start, const Source& source) {
  return apply_(detail::CopySliceFor<X, Source, Axis>{start}, x, source);
}

}  // namespace tessera
