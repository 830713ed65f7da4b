#pragma once

#include <tessera/sbp/route.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera::detail {

/// How a tensor goes from one SBP to another, and how its gradient comes back. The compiler makes one for each operand
/// of an op and for each `to_global`. The run time follows that value, and `plan_of` reads it.
struct Conversion {
  Route forward;
  Route backward;
};

constexpr Conversion conversion_between(const MeshSbp& from, const MeshSbp& to) {
  return {find_route(from, to), find_route(gradient_of(to), gradient_of(from))};
}

/// The mesh axes along which converting a weight from `from` to `to` gathers it for the sake of a split `batch`.
constexpr AxisSet gathered_for_batch(const MeshSbp& from, const MeshSbp& to, const MeshSbp& batch) {
  return axes_splitting(from, ~AxisSet{0}) & broadcast_axes(to) & axes_splitting(batch, axis_bit(0));
}

/// By the codes of the two SBPs, so that a program holds each conversion once.
template <int From, int To>
inline constexpr Conversion conversion_for = conversion_between(PolicyOf<From>::value, PolicyOf<To>::value);

}  // namespace tessera::detail
