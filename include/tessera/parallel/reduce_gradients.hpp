#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>

#include <tessera/autograd/variable.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/parallel/agreement.hpp>
#include <tessera/parallel/buckets/conversions.hpp>

// Data parallelism is no more than this file: a `Broadcast` parameter has a `PartialSum` gradient, and before anything
// reads it, it is all-reduced into the parameter's own SBP.

namespace tessera::detail {

inline constexpr std::string_view gradient_reduction = "the reduction of gradients";

/// Gives the layout in which a step wants the gradient of a parameter with the given one.
using ReducedLayout = Layout (*)(const Layout& parameter);

inline Layout own_layout(const Layout& parameter) { return parameter; }

/// The low bytes of this rank's count of global random draws, then their complements. The ranks' maximum of these
/// equals a rank's own only if all counts agree.
inline List<std::uint8_t> draw_count_flags() {
  const std::uint64_t draws = current<RankContext>()->global_draws;
  List<std::uint8_t> flags;
  for (const std::uint64_t bits : {draws, ~draws})
    for (unsigned shift = 0; shift < 32; shift += 8) flags.push_back(static_cast<std::uint8_t>(bits >> shift));
  return flags;
}

/// For each parameter, whether some rank has a gradient and some rank has none that is reduced already. Ranks can
/// differ in this when they work on `Local` tensors, and must still make the same calls.
template <class = OnDemand>
List<bool> agree_on_pending(const Mesh& mesh, std::span<const Variable* const> parameters) {
  const List<std::uint8_t> draws = draw_count_flags();
  List<std::uint8_t> flags = draws;
  Call call{Collective::metadata,
            "the reduction of gradients",
            &elements_of<Cpu, std::uint8_t>,
            {static_cast<std::int64_t>(parameters.size())},
            ReduceOp::max};
  for (const Variable* parameter : parameters) {
    const ArrayPtr& gradient = parameter->node->gradient.rounded();
    flags.push_back(gradient ? 1 : 0);
    flags.push_back(gradient && partial_axes(gradient->distribution().sbp) == 0 ? 0 : 1);
    call.layout = hash_combine(call.layout, parameter->array->shape().product());
  }
  agree_on_gradients(mesh, call, {flags.data(), flags.data(), std::ssize(flags)});
  require(std::memcmp(draws.data(), flags.data(), draws.size()) == 0, "step: this rank has made ",
          current<RankContext>()->global_draws,
          " random global tensors and another has not, so replicas would differ. Draw them on every rank, or draw "
          "Local ones");
  const std::uint8_t* pairs = flags.data() + draws.size();
  List<bool> pending(parameters.size());
  for (std::size_t i = 0; i < pending.size(); ++i) pending[i] = pairs[2 * i] != 0 && pairs[2 * i + 1] != 0;
  return pending;
}

/// Takes this rank's term of a parameter's gradient out of the parameter, zeros if it has none, to be reduced.
inline BucketItem take_partial_gradient(const Variable& parameter, ReducedLayout reduced) {
  const Layout partial = parameter.array->layout.gradient();
  ArrayPtr held = parameter.node->gradient.take();
  return {held ? convert_array(std::move(held), partial, "step") : zero_array(partial),
          reduced(parameter.array->layout), parameter.keeps_width};
}

template <class = OnDemand>
void reduce_on_mesh(const Mesh& mesh, std::span<const Variable* const> parameters, ReducedLayout reduced) {
  const List<bool> pending = agree_on_pending(mesh, parameters);
  List<BucketItem> items(parameters.size());
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Variable& parameter = *parameters[i];
    if (pending[i]) {
      items[i] = take_partial_gradient(parameter, reduced);
    } else if (parameter.node->gradient) {
      items[i] = {parameter.node->gradient.take(), reduced(parameter.array->layout)};
    }
  }
  List<ArrayPtr> results = convert_in_buckets(std::move(items), gradient_reduction);
  for (std::size_t i = 0; i < parameters.size(); ++i) parameters[i]->node->gradient = std::move(results[i]);
}

struct ParametersOnMesh {
  const Mesh* mesh;
  List<const Variable*> members;
};

/// The parameters on each mesh that has this rank, in an order that all ranks share.
template <class = OnDemand>
List<ParametersOnMesh> group_by_mesh(std::span<const Variable* const> parameters) {
  List<ParametersOnMesh> by_mesh;
  for (const Variable* parameter : parameters) {
    const Mesh* mesh = parameter->array->distribution().mesh.get();
    if (mesh == nullptr || !mesh->has_self()) continue;
    ParametersOnMesh* entry = by_mesh.begin();
    while (entry != by_mesh.end() && entry->mesh != mesh) ++entry;
    if (entry == by_mesh.end()) entry = &by_mesh.push_back({mesh, {}});
    entry->members.push_back(parameter);
  }
  return by_mesh;
}

/// Leaves each parameter's gradient in its `reduced` layout. A parameter that no rank has used keeps having none.
/// Calling it again reduces nothing twice.
template <class = OnDemand>
void reduce_gradients(std::span<const Variable* const> parameters, ReducedLayout reduced = &own_layout) {
  for (const auto& [mesh, members] : group_by_mesh(parameters)) reduce_on_mesh(*mesh, members, reduced);
}

/// Appends those that are not frozen.
template <class D>
void collect_trainable(const Parameters<D>& parameters, List<const Variable*>& trainable) {
  for (const NamedTensor<D>& each : parameters) {
    if (!each.requires_grad()) continue;
    require(variable_of(each)->node->is_leaf(), "the parameter \"", each.name(),
            "\" is the result of an op, so it collects no gradient. Make it with nn::parameter(x)");
    trainable.push_back(variable_of(each).get());
  }
}

/// This rank's share of a parameter's gradient, or null.
inline const Array* gradient_here(const Variable& parameter) {
  const bool holds = parameter.node && parameter.array->distribution().has_self();
  return holds ? parameter.node->gradient.rounded().get() : nullptr;
}

}  // namespace tessera::detail
