#pragma once

#include <cstddef>

#include <tessera/autograd/variable.hpp>
#include <tessera/comm/confinement.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/parallel/pipeline/links.hpp>
#include <tessera/parallel/pipeline/stages.hpp>

namespace tessera::detail {

/// Orders the forwards and backwards of `count` micro-batches: one forward, one backward. A stage runs as many forwards
/// ahead as there are stages after it, and then alternates. So no more micro-batches are alive than there are stages.
template <int N>
void run_schedule(const Stages<N>& stages, int count, FunctionRef<VariablePtr(int)> forward,
                  FunctionRef<void(const Variable&, bool last)> backward) {
  const int stage = stages.stage_of(communicator_of(*mesh_of(stages.first()), "micro-batches").rank());
  require(current<StageLinks>() == nullptr, "micro-batches: a pipeline is running already. Nest no other in it");
  if (stages.size() == 1) {
    for (int i = 0; i < count; ++i) backward(*forward(i), i + 1 == count);
    return;
  }
  List<const Mesh*> meshes;
  for (const Placement<N>& each : stages) meshes.push_back(mesh_of(each).get());
  StageLinks links(meshes, stage);
  const Current<StageLinks> linked(links);
  Confinement confinement{stage >= 0 ? meshes[static_cast<std::size_t>(stage)] : nullptr};
  const Current<Confinement> confined(confinement);
  List<VariablePtr> losses;
  for (int ahead = 0, behind = -links.lead(); behind < count; ++ahead, ++behind) {
    if (ahead < count) {
      links.begin_forward(ahead);
      losses.push_back(forward(ahead));
    }
    if (behind < 0) continue;
    links.begin_backward(behind);
    VariablePtr& loss = losses[static_cast<std::size_t>(behind)];
    backward(*loss, behind + 1 == count);
    links.send_held();
    loss = nullptr;
  }
}

}  // namespace tessera::detail
