#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/host_values.hpp>
#include <tessera/ops/detail/pieces.hpp>
#include <tessera/ops/expand.hpp>
#include <tessera/ops/index_select.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// Repeats each index in turn if `Interleaves`, and otherwise whole axes. Every rank repeats its own shard. If the
/// whole of a split axis is repeated, those copies are then dealt out to their places.
template <class S, bool Interleaves>
struct Repeat {
  static constexpr std::string_view name = Interleaves ? "repeat_interleave" : "repeat";
  static constexpr bool broadcasts = true;
  static constexpr int most_axes = (max_axes - 1) / 2;
  Dims times;  ///< By axis. At most `most_axes` are not 1, and at most one of those is split.

  static constexpr Signatures<1> signatures() { return linear_signatures(S::axes); }

  [[nodiscard]] Shape<S::axes> shape(const Shape<S::axes>& x) const {
    Shape<S::axes> y = x;
    for (int axis = 0; axis < S::axes; ++axis)
      require(times[axis] >= 0 && !__builtin_mul_overflow(x[axis], times[axis], &y[axis]), name, ": axis ", axis,
              " of ", x, " cannot be repeated ", times[axis], " times");
    return y;
  }

  void forward(const OpContext& /*context*/, S& y, const S& x) const {
    const int dealt = dealt_axis(x);
    S own = dealt >= 0 ? alike(y) : y;
    if (y.size() > 0) copy_into(window(own, x), window(x, x));
    if (dealt >= 0) pieces(dealt, y, x).move(*array_ptr_of(y), *array_ptr_of(own));
  }

  void backward(const OpContext& /*context*/, const S& dy, S& dx) const {
    const int dealt = dealt_axis(dx);
    const S own = dealt >= 0 ? alike(dy) : dy;
    if (dealt >= 0) pieces(dealt, dy, dx).inverse().move(*array_ptr_of(own), *array_ptr_of(dy));
    if (dy.size() == 0) return zero(dx);
    reduce_elements<ReduceOp::sum>(Identity{}, window(dx, dx), window(own, dx));
  }

  /// -1 if there is none.
  [[nodiscard]] int dealt_axis(const S& x) const {
    for (int axis = 0; axis < S::axes && !Interleaves; ++axis)
      if (times[axis] > 1 && array_ptr_of(x)->distribution().splitting(axis) != 0) return axis;
    return -1;
  }

  static S alike(const S& shard) { return S(make_array(array_ptr_of(shard)->layout)); }

  /// A shard that holds copies of `x`, as runs of memory with an axis between each two that counts the copies.
  template <class Copies>
  auto window(Copies& copies, const S& x) const {
    Dims shape{1};
    for (const int axis : S::Format::order) {
      const std::int64_t extent = x.shape()[axis];
      if (Interleaves) shape[shape.size() - 1] *= extent;
      if (times[axis] != 1) shape.push_back(copies.shape()[axis] / extent), shape.push_back(1);
      if (!Interleaves) shape[shape.size() - 1] *= extent;
    }
    return Strided<typename S::Device, decltype(copies.data())>(shape, {copies.data(), row_major_strides(shape)});
  }

  [[nodiscard]] Pieces pieces(int axis, const S& y, const S& x) const {
    const Boundaries cuts = array_ptr_of(x)->distribution().boundaries(axis);
    Pieces all(name, axis_bit(axis));
    Piece piece{Box::whole(y.global_shape()), Dims::filled(S::axes, 0)};
    for (std::size_t part = 1; part < cuts.size(); ++part) {
      piece.from.shape[axis] = cuts[part] - cuts[part - 1];
      for (std::int64_t copy = 0; copy < times[axis]; ++copy, piece.from.offset[axis] += piece.from.shape[axis]) {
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
  using Op = detail::Repeat<ShardOf<X>, false>;
  Op pass{kit::Dims::filled(X::axes, 1)};
  for (int axis = X::axes - 1, taken = 0; axis >= 0; --axis) {
    pass.times[axis] = std::exchange(shape[N - X::axes + axis], -1);
    if (pass.times[axis] != 1) ++taken;
    const bool is_dealt = pass.times[axis] != 1 && kit::axes_splitting(X::Sbp::value, axis_set(axis)) != 0;
    if (taken == 0 || (axis > 0 && taken < Op::most_axes && !is_dealt)) continue;
    copies = apply(std::exchange(pass, {kit::Dims::filled(X::axes, 1)}), copies);
    taken = 0;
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
  kit::Dims by_axis = kit::Dims::filled(X::axes, 1);
  by_axis[kit::axis_of<Axis, X::axes>] = times;
  return apply(detail::Repeat<ShardOf<X>, true>{by_axis}, x);
}

/// Slice i of `x` along `Axis` `times[i]` times in a row, as `index_select` gives them. `times` is an `int64_t` vector.
/// The host waits for it, and every rank of the world calls this.
template <int Axis, AnyTensor X, AnyTensor Times>
OpResult<detail::IndexSelectFor<X, Axis>, X, detail::WholeIndex<Times>> repeat_interleave(const X& x,
                                                                                          const Times& times) {
  static_assert(Times::axes == 1 && std::is_same_v<typename Times::Dtype, std::int64_t>,
                "repeat_interleave takes a number, or an int64_t vector with one for each slice. Use cast or flatten.");
  require(times.shape()[0] == x.shape()[Axis], "repeat_interleave: there are ", times.shape()[0], " counts for axis ",
          Axis, " of ", x.shape(), ". Give one for each slice");
  std::vector<std::int64_t> index;
  std::int64_t slice = 0;
  for (const std::int64_t count : detail::values_for_shape("repeat_interleave", times)) {
    require(count >= 0 && count < std::int64_t{1} << 40, "repeat_interleave: slice ", slice, " cannot be repeated ",
            count, " times");
    index.insert(index.end(), static_cast<std::size_t>(count), slice++);
  }
  using Index = detail::WholeIndex<Times>;
  const detail::Distribution where({std::ssize(index)}, detail::array_of(times).distribution().mesh,
                                   detail::sbp_of<Index>);
  return index_select<Axis>(x, detail::uploaded<Index>(where, index));
}

}  // namespace tessera
