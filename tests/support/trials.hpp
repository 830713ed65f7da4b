#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "support/values.hpp"

// What the sweep, the gradient check and the reference check stand on: running a function forward and backward on
// shards of given values, and putting the ranks' results together. It lies below the types and is compiled once.

namespace tessera::test {

using Variables = std::span<const detail::VariablePtr>;

/// A tensor type as a value.
struct OperandType {
  const detail::Elements* elements;
  const detail::Dims* order;
  MeshSbp sbp;
};

/// For a `Tensor` or a `Shard`.
template <class X>
constexpr OperandType operand_type(const MeshSbp& sbp) {
  return {&detail::elements_of<typename X::Device, typename X::Dtype>, &detail::order_of<typename X::Format>, sbp};
}

/// A borrowed function of tensors.
struct Computation {
  std::span<const OperandType> operands;
  detail::FunctionRef<detail::VariablePtr(Variables)> run;
};

template <class Function, AnyTensor... Xs>
struct TypedFunction {
  static constexpr std::array<OperandType, sizeof...(Xs)> types{operand_type<Xs>(Xs::Sbp::value)...};
  Function function;

  detail::VariablePtr operator()(Variables operands) const {
    return [&]<std::size_t... I>(std::index_sequence<I...>) -> detail::VariablePtr {
      return variable_of(function(Xs(operands[I])...));
    }(std::index_sequence_for<Xs...>{});
  }
  operator Computation() const { return {types, *this}; }
};

/// `function` on tensors of the types `Xs`, as a `Computation`.
template <AnyTensor... Xs, class Function>
TypedFunction<Function, Xs...> on(Function function) {
  return {function};
}

/// A world of `world` ranks, and the mesh in it that holds the operands.
struct Grid {
  int world;
  detail::Dims shape;
  std::vector<int> ranks;

  /// The whole world.
  static Grid of(const detail::Dims& shape);
  /// `ranks` along each mesh axis of the operands' types; one rank if all are `Local`.
  static Grid for_operands(const Computation& computation, int ranks);
};

struct Operand {
  const Values* values;
  OperandType type;
  bool ragged = false;  ///< Whether splits have seeded random boundaries.
  bool frozen = false;  ///< Whether a floating-point operand asks for no gradient.
};

struct Trial {
  std::vector<Operand> operands;
  /// The result's gradient, or null for `upstream_for(shape)`.
  const Values* upstream = nullptr;
  bool backward = true;
  /// Each rank rotates the values of `Local` tensors by its number plus this, so that the ranks' data differ.
  int rotation = 0;
};

/// The result, then each operand's gradient if it got one. The data of `Local` tensors follow each other in rank order.
using Outcome = std::vector<std::optional<Values>>;

/// The operands in the types that the computation names. It borrows `operands`.
Trial trial_of(const Computation& computation, const std::vector<Values>& operands);

Values upstream_for(const detail::Dims& shape);
std::string describe(const Trial& trial, const Grid& grid);

/// Runs all trials in one launch. Throws an `Error` that describes the trial if it fails or if replicas differ.
std::vector<Outcome> run_trials(const Computation& computation, const Grid& grid, const std::vector<Trial>& trials);

}  // namespace tessera::test
