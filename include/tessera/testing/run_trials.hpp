#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/autograd/backward_pass.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/launch.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/testing/difference.hpp>
#include <tessera/testing/samples.hpp>
#include <tessera/testing/shards.hpp>
#include <tessera/testing/trial.hpp>

// Runs a computation forward and backward on shards of given values, and puts the ranks' results together.

namespace tessera::detail::checks {

inline Values upstream_for(const Dims& shape) { return testing::sample(shape, 99); }

/// One rank's part of a tensor.
struct Part {
  Dims whole;
  Dims offset;
  Values values;
  bool local;
  std::int64_t holder;  ///< Ranks that differ only along broadcast mesh axes have the same.
  bool updated;         ///< Whether it is of an operand that was updated, and not of a gradient.
};

using Parts = std::vector<std::optional<Part>>;

inline std::optional<Part> part_of(const Array& array, bool updated = false) {
  const Distribution& where = array.distribution();
  if (!where.has_self()) return std::nullopt;
  const std::int64_t holder =
      where.mesh ? where.mesh->index_along(where.mesh->coordinate(), ~broadcast_axes(where.sbp)) : 0;
  return Part{where.shape, array.box.offset, shard_values(array), !where.mesh, holder, updated};
}

inline void add_box(Values& whole, const Part& part) {
  const Dims strides = row_major_strides(whole.shape);
  const Dims& shape = part.values.shape;
  for (std::size_t i = 0; i < part.values.data.size(); ++i) {
    std::int64_t position = 0;
    auto rest = static_cast<std::int64_t>(i);
    for (int axis = shape.size() - 1; axis >= 0; rest /= shape[axis--])
      position += (part.offset[axis] + rest % shape[axis]) * strides[axis];
    whole.data.at(static_cast<std::size_t>(position)) += part.values.data[i];
  }
}

/// Of entry `index` of an `Outcome`.
inline std::string entry_name(std::size_t index, bool updated) {
  return index == 0 ? "result" : text(updated ? "updated operand " : "gradient ", index - 1);
}

/// Puts tensor `index` of the ranks' parts together, without the library's collectives.
inline std::optional<Values> assemble(const std::vector<Parts>& by_rank, std::size_t index) {
  std::optional<Values> whole;
  std::map<std::int64_t, const Part*> holders;
  for (const Parts& parts : by_rank) {
    if (!parts[index]) continue;
    const Part& part = *parts[index];
    if (!whole)
      whole = {part.whole, std::vector<double>(static_cast<std::size_t>(part.local ? 0 : part.whole.product()))};
    require(part.whole == whole->shape, "ranks disagree on a shape: ", part.whole, " and ", whole->shape);
    if (part.local) {
      whole->data.insert(whole->data.end(), part.values.data.begin(), part.values.data.end());
    } else if (const auto [first, is_new] = holders.emplace(part.holder, &part); is_new) {
      add_box(*whole, part);
    } else {
      const std::string fault = difference(part.values, first->second->values, 0);
      require(fault.empty(), entry_name(index, part.updated),
              ": ranks that should hold the same shard do not: ", fault);
    }
  }
  return whole;
}

inline void make_ragged(Distribution& where, std::mt19937_64& engine) {
  for (int axis = 0; axis < where.shape.size(); ++axis) {
    if (where.splitting(axis) == 0) continue;
    Boundaries cuts = where.boundaries(axis);
    for (std::size_t i = 1; i + 1 < cuts.size(); ++i)
      cuts[i] = static_cast<std::int64_t>(engine() % static_cast<std::uint64_t>(where.shape[axis] + 1));
    std::sort(cuts.begin(), cuts.end());
    where.set_boundaries(axis, std::move(cuts));
  }
}

inline Parts run_on_rank(const Computation& computation, const Trial& trial, const MeshPtr& mesh, int rank,
                         std::uint64_t seed) {
  std::mt19937_64 engine(seed);
  const auto own_part = [&](Values values, const Layout& layout) {
    if (!layout.distribution.mesh && !values.data.empty())
      std::rotate(values.data.begin(), values.data.begin() + (rank + trial.rotation) % std::ssize(values.data),
                  values.data.end());
    return scatter(values, layout, engine());
  };

  std::vector<VariablePtr> operands;
  for (const Operand& operand : trial.operands) {
    const OperandType& type = operand.type;
    Distribution where(operand.values->shape, type.sbp.is_local() ? nullptr : mesh, type.sbp);
    require(where.shape.size() == type.order->size(), where.shape, " does not have ", type.order->size(), " axes");
    if (operand.ragged) make_ragged(where, engine);
    operands.push_back(make_variable(own_part(*operand.values, {type.elements, type.order, where})));
    set_requires_grad(*operands.back(),
                      trial.backward && !operand.frozen && !operand.updated && is_floating(type.elements->dtype));
  }

  const VariablePtr result = computation.run(operands);
  Parts parts{part_of(*result->array)};
  if (result->node) {
    const Values upstream = trial.upstream != nullptr ? *trial.upstream : upstream_for(result->array->shape());
    run_backward(result->node, own_part(upstream, result->array->layout.gradient()), false);
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const VariablePtr& operand = operands[i];
    if (trial.operands[i].updated) {
      parts.push_back(part_of(*operand->array, true));
      continue;
    }
    const ArrayPtr gradient = operand->node ? operand->node->gradient.value() : nullptr;
    require(!gradient || gradient->layout.same_as(operand->array->layout.gradient()), "a gradient has another layout");
    parts.push_back(gradient ? part_of(*gradient) : std::nullopt);
  }
  return parts;
}

inline std::string describe(const Trial& trial, const Grid& grid) {
  std::string operands;
  for (const Operand& each : trial.operands)
    operands += text(each.values->shape, " ", each.type.elements->dtype, " ", each.type.sbp, " in order ",
                     *each.type.order, each.ragged ? " ragged" : "", each.frozen ? " frozen" : "", "; ");
  return text(operands, "on a ", grid.shape, " mesh among ", grid.world, " ranks");
}

/// Runs `step`, and describes the trial before the message of an `Error`.
inline void describing(const Trial& trial, const Grid& grid, FunctionRef<void()> step) {
  try {
    step();
  } catch (const Error& error) {
    throw Error(text(describe(trial, grid), ": ", error.what()));
  }
}

/// Runs all trials in one launch, and gives each one's parts by rank.
inline std::vector<std::vector<Parts>> run_on_ranks(const Computation& computation, const Grid& grid,
                                                    const std::vector<Trial>& trials) {
  std::vector<std::vector<Parts>> parts(trials.size(), std::vector<Parts>(static_cast<std::size_t>(grid.world)));
  launch({.ranks = grid.world, .threads = 1, .timeout = 120}, [&](World& world) {
    const auto mesh = communicator_of(*mesh_of(world.placement()), "trial").mesh(grid.shape, grid.ranks);
    const auto rank = static_cast<std::size_t>(world.rank());
    for (std::size_t i = 0; i < trials.size(); ++i)
      describing(trials[i], grid, [&] { parts[i][rank] = run_on_rank(computation, trials[i], mesh, world.rank(), i); });
  });
  return parts;
}

/// Throws an `Error` that describes the trial if one fails or if replicas differ.
inline std::vector<Outcome> run_trials(const Computation& computation, const Grid& grid,
                                       const std::vector<Trial>& trials) {
  const std::vector<std::vector<Parts>> parts = run_on_ranks(computation, grid, trials);
  std::vector<Outcome> outcomes(trials.size());
  for (std::size_t i = 0; i < trials.size(); ++i)
    for (std::size_t index = 0; index <= trials[i].operands.size(); ++index)
      describing(trials[i], grid, [&] { outcomes[i].push_back(assemble(parts[i], index)); });
  return outcomes;
}

/// Runs `check`, and puts its name and its subject's before the message of an `Error`.
inline void run_check(std::string_view name, std::string_view subject, FunctionRef<void()> check) {
  try {
    check();
  } catch (const Error& error) {
    throw Error(text(name, " of ", subject, ": ", error.what()));
  }
}

}  // namespace tessera::detail::checks
