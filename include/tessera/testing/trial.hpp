#pragma once

#include <cstddef>
#include <numeric>
#include <optional>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/testing/computation.hpp>
#include <tessera/testing/values.hpp>

// One run of a computation, forward and backward: on which ranks, with which operands, and what came of it.

namespace tessera::detail::checks {

using testing::Values;

/// A world of `world` ranks, and the mesh in it that holds the operands.
struct Grid {
  int world;
  Dims shape;
  std::vector<int> ranks;

  /// The whole world.
  static Grid of(const Dims& shape) {
    std::vector<int> ranks(static_cast<std::size_t>(shape.product()));
    std::iota(ranks.begin(), ranks.end(), 0);
    return {static_cast<int>(ranks.size()), shape, ranks};
  }

  /// `ranks` along each mesh axis of the operands' types; one rank if all are `Local`.
  static Grid for_operands(const Computation& computation, int ranks) {
    for (const OperandType& type : computation.operands)
      if (!type.sbp.is_local()) return of(Dims::filled(type.sbp.mesh_axes, ranks));
    return of({1});
  }
};

struct Operand {
  const Values* values;
  OperandType type;
  bool ragged = false;   ///< Whether splits have seeded random boundaries.
  bool frozen = false;   ///< Whether a floating-point operand asks for no gradient.
  bool updated = false;  ///< Whether the computation writes it.
};

struct Trial {
  std::vector<Operand> operands;
  /// The result's gradient, or null for `upstream_for(shape)`.
  const Values* upstream = nullptr;
  bool backward = true;
  /// Each rank rotates the values of `Local` tensors by its number plus this, so that the ranks' data differ.
  int rotation = 0;
};

/// The result, then each operand's gradient if it got one, or its new values if it was updated. The data of `Local`
/// tensors follow each other in rank order.
using Outcome = std::vector<std::optional<Values>>;

/// The operands in the types that the computation names. It borrows `operands`.
inline Trial trial_of(const Computation& computation, const std::vector<Values>& operands) {
  require(operands.size() == computation.operands.size(), "the function takes ", computation.operands.size(),
          " operands, not ", operands.size());
  Trial trial;
  for (std::size_t i = 0; i < operands.size(); ++i)
    trial.operands.push_back({.values = &operands[i],
                              .type = computation.operands[i],
                              .updated = contains(computation.updated, static_cast<int>(i))});
  return trial;
}

}  // namespace tessera::detail::checks
