#pragma once

#include <algorithm>
#include <string_view>

#include <tessera/autograd/variable.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/parallel/pipeline/links.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera {
namespace detail {

/// The replicas of a `Broadcast` tensor that some of its ranks hold. In backward the other ranks' summands are zero, so
/// nothing is sent either way.
inline VariablePtr replicas_on(const MeshPtr& fewer, const Variable& x, std::string_view op) {
  const Array& whole = *x.array;
  const Layout layout = whole.layout.with({whole.shape(), fewer, MeshSbp{{}, fewer->axes()}});
  return record_unary(op, make_array(layout, fewer->has_self() ? whole.storage : nullptr), x,
                      [back = whole.layout.gradient()](const ArrayPtr& gradient) {
                        return gradient->distribution().has_self() ? make_array(back, gradient->storage)
                                                                   : zero_array(back);
                      });
}

inline VariablePtr move_to_stage(VariablePtr x, const MeshPtr& stage, const MeshSbp& sbp) {
  static constexpr std::string_view op = "to_stage";
  const Distribution from = x->array->distribution();
  if (from.mesh != stage) {
    const auto has_replica = [&](int rank) { return is_whole(from.sbp) && from.mesh->position_of(rank) >= 0; };
    if (!std::all_of(stage->ranks().begin(), stage->ranks().end(), has_replica)) {
      const Layout to = x->array->layout.with({from.shape, stage, sbp});
      StageLinks* links = current<StageLinks>();
      return links != nullptr ? links->cross(x, to) : convert_variable(x, to, op);
    }
    x = replicas_on(stage, *x, op);
  }
  return convert_variable(x, x->array->layout.with_sbp(sbp), op);
}

}  // namespace detail

/// `to_global<S>(x, stage)` for a model that may be a pipeline. It takes part in the schedule of micro-batches, and it
/// neither copies nor sends what lies there already: `x` on `stage`, or `Broadcast` on ranks that include the stage's.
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
