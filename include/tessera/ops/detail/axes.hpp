#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include <tessera/core/format.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/sbp/signatures.hpp>

// Axes as template arguments, and what reducing over some of them does to shapes, formats and signatures.

namespace tessera {

/// The type of `keepdim`.
struct KeepDim {};
/// Pass it to a reduction to keep the reduced axes, with extent 1.
inline constexpr KeepDim keepdim;

namespace detail {

template <int Axis, int Axes>
constexpr int checked_axis() {
  static_assert(has_axis(Axis, Axes), "This tensor has no such axis. Count from 0, or from -1 for the last one.");
  return has_axis(Axis, Axes) ? wrap_axis(Axis, Axes) : 0;
}

/// The named axes, or all if none is named.
template <int Axes, int... Named>
constexpr AxisSet axes_or_all() {
  constexpr AxisSet named = (0U | ... | axis_bit(checked_axis<Named, Axes>()));
  static_assert(std::popcount(named) == sizeof...(Named) || !(has_axis(Named, Axes) && ...),
                "An axis is named twice. Name each one once.");
  return sizeof...(Named) > 0 ? named : first_axes(Axes);
}

/// The format of `X` if `Fits`. Otherwise one with `Axes` axes, so that `apply` reports a wrong number of them.
template <class X, bool Fits, int Axes>
using FormatIf = std::conditional_t<Fits, typename X::Format, Contiguous<Axes>>;

}  // namespace detail

namespace kit {

/// `Axis` of a tensor with `Axes` axes, counted from the front. It does not compile if there is no such axis.
template <int Axis, int Axes>
inline constexpr int axis_of = detail::checked_axis<Axis, Axes>();

/// Reducing `Over` of a tensor in format `F`. The result keeps the format if it keeps the axes.
template <class F, AxisSet Over, bool Keep>
struct ReducedAxes {
  static constexpr AxisSet over = Over;                          ///< The axes that are reduced.
  static constexpr AxisSet dropped = Keep ? 0 : Over;            ///< Those that the result lacks.
  static constexpr int axes = F::axes - std::popcount(dropped);  ///< Of the result.
  using From = F;                                                ///< Of the operand.
  using Format = std::conditional_t<Keep, F, Contiguous<axes>>;  ///< Of the result.

  /// A split of a reduced axis gives `across`; any other passes through.
  static constexpr Signatures<1> signatures(AxisSbp across) {
    Signatures<1> list;
    for (int axis = 0; axis < F::axes; ++axis)
      list.add({sbp::split(axis)},
               contains(Over, axis) ? across : sbp::split(axis - std::popcount(dropped & first_axes(axis))));
    return list;
  }

  /// Of the result.
  static constexpr Shape<axes> shape(const Shape<F::axes>& x) {
    Dims result;
    for (int axis = 0; axis < F::axes; ++axis)
      if (!contains(dropped, axis)) result.push_back(contains(Over, axis) ? 1 : x[axis]);
    return result.as_shape<axes>();
  }

  /// How many elements go into each result.
  static constexpr std::int64_t terms(const Shape<F::axes>& x) {
    std::int64_t count = 1;
    for (int axis = 0; axis < F::axes; ++axis)
      if (contains(Over, axis)) count *= x[axis];
    return count;
  }

  /// A shard of the result's shape, lined up with the operand.
  template <class S>
  static auto aligned(S& shard) {
    return shard.view().unsqueeze(dropped);
  }
};

/// `ReducedAxes` for the `Named` axes of a tensor or shard `X`, or for all if none is named.
template <class X, bool Keep, int... Named>
using Reducing = ReducedAxes<typename X::Format, detail::axes_or_all<X::axes, Named...>(), Keep>;

/// Nothing, or `keepdim`.
template <class... Keep>
concept OptionalKeepDim = sizeof...(Keep) <= 1 && (std::is_same_v<Keep, KeepDim> && ...);

}  // namespace kit
}  // namespace tessera
