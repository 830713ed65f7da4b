#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/array/redistribute.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/confinement.hpp>
#include <tessera/comm/mesh.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

// What crosses stages under the one-forward-one-backward schedule.
//
// Every rank runs the whole model for each micro-batch and computes only its own stage, but stages order their forwards
// and backwards differently: each runs one forward further ahead than the next. Left alone, a stage would be sending
// an activation while the next sends it a gradient. So a stage holds that activation back until the gradient has come.
// Both ends of a link then make the same blocking exchanges in the same order, which needs no buffering from any
// transport.

namespace tessera::detail {

/// One rank's links to its neighbouring stages, while a schedule runs.
class TESSERA_VISIBLE StageLinks {
 public:
  /// `stage` is this rank's, or -1.
  StageLinks(List<const Mesh*> stages, int stage) : stages_(std::move(stages)), stage_(stage) {}

  /// The forwards that this rank runs before the one that its first backward follows.
  [[nodiscard]] int lead() const { return stage_ < 0 ? 0 : static_cast<int>(stages_.size()) - 1 - stage_; }

  void begin_forward(int micro_batch) {
    forward_ = micro_batch;
    gradients_due_.push_back(0);
  }

  void begin_backward(int micro_batch) {
    forward_ = -1;
    if (gradients_due_[static_cast<std::size_t>(micro_batch)] == 0) send_held();
  }

  /// Also for the end of a backward, since the loss need not depend on all that was sent.
  void send_held() {
    for (const auto& [array, to] : std::exchange(held_, {})) exchange(array, to);
  }

  /// Takes a tensor to the next stage, differentiably.
  VariablePtr cross(const VariablePtr& x, const Layout& to) {
    const Mesh* from = x->array->distribution().mesh.get();
    require(forward_ >= 0, op, ": a backward cannot move tensors between stages. Call it outside recompute");
    require(follows(from, to.distribution.mesh.get()), op, ": among micro-batches a tensor moves from one stage to ",
            "the next, not from ", *from, " to ", *to.distribution.mesh,
            ". Hand it on stage by stage, or make it Broadcast on ranks that include the stage");
    const bool sends = from->has_self();
    const bool holds = sends && forward_ >= lead();
    if (holds) held_.push_back({x->array, to});
    if (sends && x->is_recorded()) ++gradients_due_.back();
    const auto backward = [back = x->array->layout.gradient(), sends,
                           micro_batch = static_cast<std::size_t>(forward_)](const ArrayPtr& gradient) {
      ArrayPtr returned = exchange(gradient, back);
      StageLinks* links = current<StageLinks>();
      if (sends && links != nullptr && --links->gradients_due_.at(micro_batch) == 0) links->send_held();
      return returned;
    };
    return record_unary(op, holds ? make_array(to) : exchange(x->array, to), *x, backward);
  }

 private:
  struct Held {
    ArrayPtr array;
    Layout to;
  };

  static constexpr std::string_view op = "to_stage";

  [[nodiscard]] bool follows(const Mesh* from, const Mesh* to) const {
    for (std::size_t stage = 1; stage < stages_.size(); ++stage)
      if (stages_[stage - 1] == from && stages_[stage] == to) return true;
    return false;
  }

  static ArrayPtr exchange(const ArrayPtr& array, const Layout& to) {
    Confinement none;
    const Current<Confinement> lifted(none);
    return convert_array(array, to, op);
  }

  List<const Mesh*> stages_;
  int stage_;
  int forward_ = -1;                         // The micro-batch whose forward is running.
  std::vector<std::int64_t> gradients_due_;  // From the next stage, by micro-batch.
  List<Held> held_;
};

}  // namespace tessera::detail
