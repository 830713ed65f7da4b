#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/pieces.hpp>
#include <tessera/ops/expand.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// Repeats along one axis: each index in turn if `Interleaves`, and otherwise the whole axis. Every rank repeats its
/// own shard. If the whole of a split axis is repeated, those copies then go to their places.
template <class S, bool Interleaves>
struct Repeat {
  static constexpr std::string_view name = Interleaves ? "repeat_interleave" : "repeat";
  static constexpr bool broadcasts = true;
  int axis;
  std::int64_t times;

  static constexpr Signatures<1> signatures() { return linear_signatures(S::axes); }

  [[nodiscard]] Shape<S::axes> shape(const Shape<S::axes>& x) const {
    Shape<S::axes> y = x;
    require(times >= 0 && !__builtin_mul_overflow(x[axis], times, &y[axis]), name, ": axis ", axis, " of ", x,
            " cannot be repeated ", times, " times");
    return y;
  }

  void forward(const OpContext& /*context*/, S& y, const S& x) const {
    S own = is_dealt(x) ? alike(y) : y;
    if (y.size() > 0) copy_into(window(own, x), window(x, x));
    if (is_dealt(x)) pieces(x).move(*array_ptr_of(y), *array_ptr_of(own));
  }

  void backward(const OpContext& /*context*/, const S& dy, S& dx) const {
    const S own = is_dealt(dx) ? alike(dy) : dy;
    if (is_dealt(dx)) pieces(dx).inverse().move(*array_ptr_of(own), *array_ptr_of(dy));
    if (dy.size() == 0) return zero(dx);
    reduce_elements<ReduceOp::sum>(Identity{}, window(dx, dx), window(own, dx));
  }

  [[nodiscard]] bool is_dealt(const S& x) const {
    return !Interleaves && times > 1 && array_ptr_of(x)->distribution().splitting(axis) != 0;
  }

  static S alike(const S& shard) { return S(make_array(array_ptr_of(shard)->layout)); }

  /// A shard that holds copies of `x`, as three axes of which the middle one counts those.
  template <class Copies>
  auto window(Copies& copies, const S& x) const {
    const std::int64_t run = x.strides()[axis] * (Interleaves ? 1 : x.shape()[axis]);
    const Dims shape{x.size() / run, copies.size() / x.size(), run};
    return Strided<typename S::Device, decltype(copies.data())>(shape, {copies.data(), row_major_strides(shape)});
  }

  [[nodiscard]] Pieces pieces(const S& x) const {
    const Boundaries cuts = array_ptr_of(x)->distribution().boundaries(axis);
    Pieces all(name, axis_bit(axis));
    Piece piece{Box::whole(x.global_shape()), Dims::filled(S::axes, 0)};
    for (std::size_t part = 1; part < cuts.size(); ++part) {
      piece.from.shape[axis] = cuts[part] - cuts[part - 1];
      for (std::int64_t copy = 0; copy < times; ++copy, piece.from.offset[axis] += piece.from.shape[axis]) {
        piece.to[axis] = copy * cuts.back() + cuts[part - 1];
        all.add(piece);
      }
    }
    return all;
  }
};

}  // namespace detail

///@{
/// `x` laid end to end `times[k]` times along each axis k, as in `repeat(x, {2, 1})`. Further numbers in front add
/// axes.
template <int N, AnyTensor X>
OpResult<detail::ExpandFor<X, N>, X> repeat(const X& x, const Shape<N>& times) {
  for (const std::int64_t count : times) require(count >= 0, "repeat: the counts ", times, " must not be negative");
  kit::Dims shape = times;
  X copies = x;
  for (int axis = X::axes - 1; axis >= 0; --axis) {
    std::int64_t& count = shape[N - X::axes + axis];
    if (count != 1) copies = apply(detail::Repeat<ShardOf<X>, false>{axis, count}, copies);
    count = -1;
  }
  if constexpr (N == X::axes) {
    return variable_of(copies) == variable_of(x) ? clone(x) : copies;
  } else {
    return apply(detail::ExpandFor<X, N>{shape}, copies);
  }
}

template <AnyTensor X, std::size_t N>
OpResult<detail::ExpandFor<X, N>, X> repeat(
    const X& x, const std::int64_t (&times)[N]) {  // NOLINT(modernize-avoid-c-arrays): it counts a braced list.
  return repeat(x, Shape<N>(std::to_array(times)));
}
///@}

/// Each slice of `x` along `Axis` `times` times in a row: 1, 2 becomes 1, 1, 2, 2. A split stays, and nothing is sent.
template <int Axis, AnyTensor X>
OpResult<detail::Repeat<ShardOf<X>, true>, X> repeat_interleave(const X& x, std::int64_t times) {
  return apply(detail::Repeat<ShardOf<X>, true>{kit::axis_of<Axis, X::axes>, times}, x);
}

}  // namespace tessera
