#pragma once

#include <cstddef>
#include <utility>

#include <tessera/comm/confinement.hpp>
#include <tessera/comm/stages.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/tensor/autograd.hpp>
#include <tessera/tensor/stage_links.hpp>

namespace tessera::detail {

/// The losses of a step's micro-batches, and the order of their forwards and backwards.
class MicroBatches {
 public:
  template <int N>
  MicroBatches(const Stages<N>& stages, int count)
      : count_(count), stage_(stages.stage_of(communicator_of(*mesh_of(stages.first()), "micro-batches").rank())) {
    require(count >= 1, "micro-batches: there are ", count, ". Give 1 or more");
    for (const Placement<N>& stage : stages) stages_.push_back(mesh_of(stage).get());
  }

  /// One forward, one backward: a stage runs as many forwards ahead as there are stages after it, and then alternates.
  /// So no more micro-batches are alive than there are stages.
  void run(FunctionRef<VariablePtr(int)> forward, FunctionRef<void(const Variable&, bool last)> backward) {
    require(current<StageLinks>() == nullptr, "micro-batches: a pipeline is running already. Nest no other in it");
    if (stages_.size() == 1) {
      for (int i = 0; i < count_; ++i) backward(*losses_.push_back(forward(i)), i + 1 == count_);
      return;
    }
    StageLinks links(stages_, stage_);
    const Current<StageLinks> linked(links);
    Confinement confinement{stage_ >= 0 ? stages_[static_cast<std::size_t>(stage_)] : nullptr};
    const Current<Confinement> confined(confinement);
    for (int ahead = 0, behind = -links.lead(); behind < count_; ++ahead, ++behind) {
      if (ahead < count_) {
        links.begin_forward(ahead);
        losses_.push_back(forward(ahead));
      }
      if (behind < 0) continue;
      links.begin_backward(behind);
      VariablePtr& loss = losses_[static_cast<std::size_t>(behind)];
      backward(*loss, behind + 1 == count_);
      links.send_held();
      loss = make_variable(loss->array);
    }
  }

  /// Outside the autograd graph.
  [[nodiscard]] VariablePtr mean_loss() const {
    const ArrayPtr mean = make_array(losses_[0]->array->layout);
    List<const void*> terms;
    for (const VariablePtr& loss : losses_) {
      require(loss->array->layout.same_as(mean->layout),
              "micro-batches: their losses lie on different placements. Compute all on the last stage");
      terms.push_back(loss->array->data());
    }
    mean->elements().combine(ReduceOp::mean, mean->data(), terms, mean->count());
    return make_variable(mean);
  }

 private:
  int count_;
  int stage_;
  List<const Mesh*> stages_;
  List<VariablePtr> losses_;
};

}  // namespace tessera::detail
