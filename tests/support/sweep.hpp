#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include <tessera/tensor/op.hpp>

#include "support/trials.hpp"

// Runs an op under every layout, and compares its result and gradients on all ranks with those on one device.
//
//     CHECK(sweep(detail::Matmul<Device, double>{}, {sample({4, 3}), sample({3, 2}, 1)}));
//
// On 1 to 4 ranks it tries every SBP for every operand, with balanced and with ragged boundaries, and `Local` beside
// `Broadcast`. On 2x2, 2x3 and 2x2x2 meshes and on part of a world it tries a seeded sample. Operands come in both
// formats, some are frozen, and partial sums are random summands. Extents of 2, 3 and 4 give even, uneven and empty
// shards. SBPs are chosen at run time by the function that the compiler uses, so no layout costs an instantiation.
//
// A composition names its operands' shard types and calls `apply_below_types` for each step:
//
//     CHECK(sweep<X, X>([](Variables x) { return apply_below_types(Square{}, apply_below_types(Sub{}, x[0], x[1])); },
//                       {a, b}));

namespace tessera::test {

/// `apply`, with the signature chosen at run time.
template <Operation Op, std::same_as<detail::VariablePtr>... Operands>
detail::VariablePtr apply_below_types(Op op, const Operands&... operands) {
  static constexpr auto signatures = Op::signatures();
  const auto choice =
      detail::choose(signatures, std::array<MeshSbp, sizeof...(Operands)>{operands->array->distribution().sbp...});
  return detail::Typed<Op>::run(op, {operands...}, {choice.operands, choice.result}, false);
}

/// `tolerance` is as for `compare`. The default suits `double`.
Verdict sweep_computation(const Computation& computation, const std::vector<Values>& operands, double tolerance);

/// If set, a sweep tries only this many layouts on each mesh. The CUDA doubles are slow, and set it.
inline std::optional<std::size_t> sweep_limit;

inline constexpr double sweep_tolerance = 1e-11;

template <class X, class... Xs>
Verdict sweep(detail::FunctionRef<detail::VariablePtr(Variables)> composition, const std::vector<Values>& operands,
              double tolerance = sweep_tolerance) {
  static constexpr std::array types{operand_type<X>({}), operand_type<Xs>({})...};
  return sweep_computation({types, composition}, operands, tolerance);
}

/// Calls `make_op()` on the rank, once for each trial.
template <std::invocable Factory>
Verdict sweep(const Factory& make_op, const std::vector<Values>& operands, double tolerance = sweep_tolerance) {
  using Shards = detail::Typed<decltype(make_op())>;
  return
      [&]<class Op, class Y, class... Xs, std::size_t... I>(detail::TypedOp<Op, Y, Xs...>, std::index_sequence<I...>) {
        return sweep<Xs...>([&](Variables x) { return apply_below_types(make_op(), x[I]...); }, operands, tolerance);
      }(Shards{}, std::make_index_sequence<Shards::arity>{});
}

/// Each trial runs a copy of `op`.
template <Operation Op>
Verdict sweep(const Op& op, const std::vector<Values>& operands, double tolerance = sweep_tolerance) {
  return sweep([&] { return op; }, operands, tolerance);
}

}  // namespace tessera::test
