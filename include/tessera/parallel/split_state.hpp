#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include <tessera/autograd/variable.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/parallel/reduce_gradients.hpp>

// ZeRO-1 is no more than this file: the all-reduce of a gradient is a reduce-scatter and an all-gather, and the update
// happens between the two.

namespace tessera::detail {

/// A parameter's layout with its replicas divided among their ranks. Each such mesh axis splits the tensor axis that
/// it divides most evenly, the outermost in memory among equals. With none left to split, as for a scalar, it stays.
inline Layout divided_layout(const Layout& parameter) {
  const Distribution& where = parameter.distribution;
  MeshSbp sbp = where.sbp;
  Dims longest = where.shape;  // Of the parts so far.
  for (int k = 0; k < sbp.mesh_axes; ++k) {
    const std::int64_t ranks = where.mesh->shape()[k];
    if (!sbp[k].is_broadcast() || ranks == 1) continue;
    double least = 1;
    for (const std::int64_t each : *parameter.order) {
      const int axis = static_cast<int>(each);
      if (where.splitting(axis) != 0 || longest[axis] == 0) continue;
      const double share = static_cast<double>(ceil_div(longest[axis], ranks)) / static_cast<double>(longest[axis]);
      if (share >= least) continue;
      least = share;
      sbp[k] = sbp::split(axis);
    }
    if (sbp[k].is_split()) longest[sbp[k].axis] = ceil_div(longest[sbp[k].axis], ranks);
  }
  return parameter.with_sbp(sbp);
}

/// As `reduce_gradients`, but it leaves each gradient in the parameter's `divided_layout`.
template <class = OnDemand>
void scatter_gradients(std::span<const Variable* const> parameters) {
  for (const auto& [mesh, members] : group_by_mesh(parameters)) {
    const List<bool> pending = agree_on_pending(*mesh, members);
    for (std::size_t i = 0; i < members.size(); ++i) {
      ArrayPtr& gradient = members[i]->node->gradient.rounded();
      if (pending[i]) gradient = take_partial_gradient(*members[i]);
      if (gradient) gradient = convert_array(std::move(gradient), divided_layout(members[i]->array->layout), "step");
    }
  }
}

}  // namespace tessera::detail
