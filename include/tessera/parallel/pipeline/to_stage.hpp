#pragma once

#include <string_view>

#include <tessera/autograd/variable.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/op/stand_ins.hpp>
#include <tessera/parallel/pipeline/links.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera {
namespace detail {

/// Whether each rank of `stage` holds already what it would hold there under the same SBP: the tensor is whole, or
/// `Broadcast` across rows of which the stage has some.
inline bool has_replica_on(const Mesh& stage, const Distribution& from) {
  const Mesh& mesh = *from.mesh;
  const bool whole = is_whole(from.sbp);
  if (!whole && (!from.sbp[0].is_broadcast() || partial_axes(from.sbp) != 0 || mesh.axes() != stage.axes()))
    return false;
  for (int k = 1; k < stage.axes() && !whole; ++k)
    if (mesh.shape()[k] != stage.shape()[k]) return false;
  const auto row = static_cast<int>(whole ? 1 : stage.size() / stage.shape()[0]);
  for (int position = 0; position < stage.size(); ++position) {
    const int held = mesh.position_of(stage.rank_at(position));
    if (held < 0 || held % row != position % row) return false;
  }
  return true;
}

/// The replicas that some of a tensor's ranks hold. In backward the other ranks' summands are zero, so nothing is sent
/// either way.
inline VariablePtr replicas_on(const MeshPtr& fewer, const Variable& x, std::string_view op) {
  const Array& all = *x.array;
  Layout layout = all.layout;
  layout.distribution.mesh = fewer;
  layout.distribution.sbp.mesh_axes = fewer->axes();
  const auto backward = [back = all.layout.gradient(), source = x.node](const ArrayPtr& gradient) -> ArrayPtr {
    if (gradient->distribution().has_self()) return make_array(back, gradient->storage);
    return source->gradient ? nullptr : zero_array(back);
  };
  return record_unary(op, make_array(layout, fewer->has_self() ? all.storage : nullptr), x, backward);
}

inline VariablePtr move_to_stage(VariablePtr x, const MeshPtr& place, const MeshSbp& sbp) {
  static constexpr std::string_view op = "to_stage";
  StageLinks* links = current<StageLinks>();
  const auto original = [&](const MeshPtr& mesh) { return links != nullptr ? links->original(mesh) : mesh; };
  const MeshPtr stage = original(place);
  StandIns::replace_all({&x, 1});
  const Distribution from = x->array->distribution();
  if (original(from.mesh) != stage) {
    if (from.mesh->is_stand_in() || !has_replica_on(*stage, from)) {
      const Layout to = x->array->layout.with({from.shape, stage, sbp});
      return links != nullptr ? links->cross(x, to) : convert_variable(x, to, op);
    }
    x = replicas_on(stage, *x, op);
    StandIns::replace_all({&x, 1});
  }
  return convert_variable(x, x->array->layout.with_sbp(sbp), op);
}

}  // namespace detail

/// `to_global<S>(x, stage)` for a model that may be a pipeline. It takes part in the schedule of micro-batches, and it
/// neither copies nor sends what lies there already: `x` on `stage`, or `Broadcast` on ranks that include the stage's.
/// Any other parameter that stages share is fetched once for all of a step's micro-batches.
template <GlobalSbp S, GlobalTensor X>
detail::Moved<X, S> to_stage(const X& x, const PlacementFor<S>& stage) {
  return detail::Moved<X, S>(detail::move_to_stage(variable_of(x), mesh_of(stage), S::value));
}

/// With the SBP that `x` has.
template <GlobalTensor X>
X to_stage(const X& x, const PlacementFor<typename X::Sbp>& stage) {
  return X(detail::move_to_stage(variable_of(x), mesh_of(stage), detail::sbp_of<X>));
}

}  // namespace tessera
