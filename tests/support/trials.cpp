#include "support/trials.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>

namespace tessera::test {
namespace {

using detail::Dims;
using detail::text;

/// One rank's part of a tensor.
struct Part {
  Dims whole;
  Dims offset;
  Values values;
  bool local;
  std::int64_t holder;  ///< Ranks that differ only along broadcast mesh axes have the same.
};

using Parts = std::vector<std::optional<Part>>;

std::optional<Part> part_of(const detail::Array& array) {
  const detail::Distribution& where = array.distribution();
  if (!where.has_self()) return std::nullopt;
  const std::int64_t holder =
      where.mesh ? where.mesh->index_along(where.mesh->coordinate(), ~detail::broadcast_axes(where.sbp)) : 0;
  return Part{where.shape, array.box.offset, shard_values(array), !where.mesh, holder};
}

void add_box(Values& whole, const Part& part) {
  const Dims strides = detail::row_major_strides(whole.shape);
  const Dims& shape = part.values.shape;
  for (std::size_t i = 0; i < part.values.data.size(); ++i) {
    std::int64_t position = 0;
    auto rest = static_cast<std::int64_t>(i);
    for (int axis = shape.size() - 1; axis >= 0; rest /= shape[axis--])
      position += (part.offset[axis] + rest % shape[axis]) * strides[axis];
    whole.data.at(static_cast<std::size_t>(position)) += part.values.data[i];
  }
}

/// Puts tensor `index` of the ranks' parts together, without the library's collectives.
std::optional<Values> assemble(const std::vector<Parts>& by_rank, std::size_t index) {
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
      const Verdict same = compare(part.values, first->second->values);
      require(same.fault.empty(), "replicas of ", index == 0 ? "the result" : "a gradient", " differ: ", same.fault);
    }
  }
  return whole;
}

void make_ragged(detail::Distribution& where, std::mt19937_64& engine) {
  for (int axis = 0; axis < where.shape.size(); ++axis) {
    if (where.splitting(axis) == 0) continue;
    detail::Boundaries cuts = where.boundaries(axis);
    for (std::size_t i = 1; i + 1 < cuts.size(); ++i)
      cuts[i] = static_cast<std::int64_t>(engine() % static_cast<std::uint64_t>(where.shape[axis] + 1));
    std::sort(cuts.begin(), cuts.end());
    where.set_boundaries(axis, std::move(cuts));
  }
}

bool is_floating(const detail::Elements& elements) {
  return elements.dtype != "bool" && elements.dtype.find("int") == std::string_view::npos;
}

Parts run_on_rank(const Computation& computation, const Trial& trial, const std::shared_ptr<const detail::Mesh>& mesh,
                  int rank, std::uint64_t seed) {
  std::mt19937_64 engine(seed);
  const auto own_part = [&](Values values, const detail::Layout& layout) {
    if (!layout.distribution.mesh && !values.data.empty())
      std::rotate(values.data.begin(), values.data.begin() + (rank + trial.rotation) % std::ssize(values.data),
                  values.data.end());
    return scatter(values, layout, engine());
  };

  std::vector<detail::VariablePtr> operands;
  for (const Operand& operand : trial.operands) {
    const OperandType& type = operand.type;
    detail::Distribution where(operand.values->shape, type.sbp.is_local() ? nullptr : mesh, type.sbp);
    require(where.shape.size() == type.order->size(), where.shape, " does not have ", type.order->size(), " axes");
    if (operand.ragged) make_ragged(where, engine);
    operands.push_back(detail::make_variable(own_part(*operand.values, {type.elements, type.order, where})));
    detail::set_requires_grad(*operands.back(), trial.backward && !operand.frozen && is_floating(*type.elements));
  }

  const detail::VariablePtr result = computation.run(operands);
  Parts parts{part_of(*result->array)};
  if (result->node) {
    const Values upstream = trial.upstream != nullptr ? *trial.upstream : upstream_for(result->array->shape());
    detail::run_backward(result->node, own_part(upstream, result->array->layout.gradient()), false);
  }
  for (const detail::VariablePtr& operand : operands) {
    const detail::ArrayPtr gradient = operand->node ? operand->node->gradient : nullptr;
    require(!gradient || gradient->layout.same_as(operand->array->layout.gradient()), "a gradient has another layout");
    parts.push_back(gradient ? part_of(*gradient) : std::nullopt);
  }
  return parts;
}

}  // namespace

Grid Grid::of(const Dims& shape) {
  std::vector<int> ranks(static_cast<std::size_t>(shape.product()));
  std::iota(ranks.begin(), ranks.end(), 0);
  return {static_cast<int>(ranks.size()), shape, ranks};
}

Grid Grid::for_operands(const Computation& computation, int ranks) {
  for (const OperandType& type : computation.operands)
    if (!type.sbp.is_local()) return of(Dims::filled(type.sbp.mesh_axes, ranks));
  return of({1});
}

Trial trial_of(const Computation& computation, const std::vector<Values>& operands) {
  require(operands.size() == computation.operands.size(), "the function takes ", computation.operands.size(),
          " operands, not ", operands.size());
  Trial trial;
  for (std::size_t i = 0; i < operands.size(); ++i) trial.operands.push_back({&operands[i], computation.operands[i]});
  return trial;
}

Values upstream_for(const Dims& shape) { return sample(shape, 99); }

std::string describe(const Trial& trial, const Grid& grid) {
  std::string operands;
  for (const Operand& each : trial.operands)
    operands += text(each.values->shape, " ", each.type.elements->dtype, " ", each.type.sbp, " in order ",
                     *each.type.order, each.ragged ? " ragged" : "", each.frozen ? " frozen" : "", "; ");
  return text(operands, "on a ", grid.shape, " mesh among ", grid.world, " ranks");
}

std::vector<Outcome> run_trials(const Computation& computation, const Grid& grid, const std::vector<Trial>& trials) {
  const auto describing = [&](std::size_t trial, const auto& step) {
    try {
      step();
    } catch (const Error& error) {
      throw Error(text(describe(trials[trial], grid), ": ", error.what()));
    }
  };

  std::vector<std::vector<Parts>> parts(trials.size(), std::vector<Parts>(static_cast<std::size_t>(grid.world)));
  on_ranks(grid.world, [&](World& world) {
    const auto mesh = detail::communicator_of(*mesh_of(world.placement()), "trial").mesh(grid.shape, grid.ranks);
    const auto rank = static_cast<std::size_t>(world.rank());
    for (std::size_t i = 0; i < trials.size(); ++i)
      describing(i, [&] { parts[i][rank] = run_on_rank(computation, trials[i], mesh, world.rank(), i); });
  });

  std::vector<Outcome> outcomes(trials.size());
  for (std::size_t i = 0; i < trials.size(); ++i)
    for (std::size_t index = 0; index <= trials[i].operands.size(); ++index)
      describing(i, [&] { outcomes[i].push_back(assemble(parts[i], index)); });
  return outcomes;
}

}  // namespace tessera::test
