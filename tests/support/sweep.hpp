#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <vector>

#include "support/trials.hpp"

// `testing::sweep`, with a `Verdict` for doctest.
//
//     CHECK(sweep(detail::Matmul<Device, double>{}, {sample({4, 3}), sample({3, 2}, 1)}));
//
// A composition names its operands' shard types and calls `apply_below_types` for each step:
//
//     CHECK(sweep<X, X>([](Variables x) { return apply_below_types(Square{}, apply_below_types(Sub{}, x[0], x[1])); },
//                       {a, b}));

namespace tessera::test {

Verdict sweep_computation(const Computation& computation, const std::vector<Values>& operands);

/// If set, a sweep tries only this many layouts on each mesh. The CUDA doubles are slow, and set it.
inline std::optional<std::size_t> sweep_limit;

template <class X, class... Xs>
Verdict sweep(detail::FunctionRef<detail::VariablePtr(Variables)> composition, const std::vector<Values>& operands) {
  static constexpr std::array types{detail::checks::operand_type<X>({}), detail::checks::operand_type<Xs>({})...};
  return sweep_computation({types, composition}, operands);
}

template <detail::checks::OpSource Op>
Verdict sweep(const Op& op, const std::vector<Values>& operands) {
  return sweep_computation(detail::checks::below_types(op), operands);
}

}  // namespace tessera::test
