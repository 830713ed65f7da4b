#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/pieces.hpp>
#include <tessera/tensor/op.hpp>

// Ops that reorder elements along some axes. The result is cut as the operand is.

namespace tessera {
namespace detail {

template <class S, AxisSet Axes>
struct Roll {
  static constexpr std::string_view name = "roll";
  static constexpr AxisSet exchanges_across = Axes;
  Dims shifts;  ///< By axis.

  static constexpr Signatures<1> signatures() { return linear_signatures(S::axes); }
  static Shape<S::axes> shape(const Shape<S::axes>& x) { return x; }

  void forward(const OpContext& /*context*/, S& y, const S& x) const {
    pieces(x.global_shape()).move(*array_ptr_of(y), *array_ptr_of(x));
  }
  void backward(const OpContext& /*context*/, const S& dy, S& dx) const {
    pieces(dx.global_shape()).inverse().move(*array_ptr_of(dx), *array_ptr_of(dy));
  }

  /// One for each set of axes along which an element wraps around.
  [[nodiscard]] Pieces pieces(const Dims& shape) const {
    Pieces all(name, Axes);
    for (AxisSet wrapping = 0; wrapping <= Axes && shape.product() > 0; ++wrapping) {
      if ((wrapping & ~Axes) != 0) continue;
      Piece piece{Box::whole(shape), Dims::filled(S::axes, 0)};
      for (int axis = 0; axis < S::axes; ++axis) {
        const std::int64_t shift = (shifts[axis] % shape[axis] + shape[axis]) % shape[axis];
        const bool wraps = contains(wrapping, axis);
        piece.from.offset[axis] = wraps ? shape[axis] - shift : 0;
        piece.from.shape[axis] = wraps ? shift : shape[axis] - shift;
        piece.to[axis] = wraps ? 0 : shift;
      }
      all.add(piece);
    }
    return all;
  }
};

template <class S, AxisSet Axes>
struct Flip {
  static constexpr std::string_view name = "flip";
  static constexpr AxisSet exchanges_across = Axes;

  static constexpr Signatures<1> signatures() { return linear_signatures(S::axes); }
  static Shape<S::axes> shape(const Shape<S::axes>& x) { return x; }

  static void forward(const OpContext& /*context*/, S& y, const S& x) {
    Pieces whole(name, Axes);
    whole.add({Box::whole(x.global_shape()), Dims::filled(S::axes, 0), Axes});
    whole.move(*array_ptr_of(y), *array_ptr_of(x));
  }
  static void backward(const OpContext& context, const S& dy, S& dx) { forward(context, dx, dy); }
};

template <class X, int... Axes>
using RollFor = Roll<ShardOf<X>, axes_or_all<X::axes, Axes...>()>;
template <class X, int... Axes>
using FlipFor = Flip<ShardOf<X>, axes_or_all<X::axes, Axes...>()>;

}  // namespace detail

/// Moves each element `shifts` places along the named axes, as in `roll<0>(x, 1)` or `roll<1, 2>(x, {-3, -3})`. What
/// leaves at one end comes in at the other. Along a split axis, only the elements that change rank are sent.
template <int Axis, int... More, AnyTensor X>
OpResult<detail::RollFor<X, Axis, More...>, X> roll(const X& x, const Shape<1 + sizeof...(More)>& shifts) {
  kit::Dims by_axis = kit::Dims::filled(X::axes, 0);
  int i = 0;
  for (const int axis : {kit::axis_of<Axis, X::axes>, kit::axis_of<More, X::axes>...}) {
    by_axis[axis] = shifts[i++];
  }
  return apply(detail::RollFor<X, Axis, More...>{by_axis}, x);
}

/// Reverses the order along the named axes, or along all if none is named.
template <int... Axes, AnyTensor X>
OpResult<detail::FlipFor<X, Axes...>, X> flip(const X& x) {
  return apply(detail::FlipFor<X, Axes...>{}, x);
}

}  // namespace tessera
