#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/autograd/variable.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/parallel/pipeline/links.hpp>

// The schedule of stages with one chunk each: one forward, one backward.
//
// Every rank runs the whole model for each micro-batch and computes only its own stage, but stages order their forwards
// and backwards differently: each runs one forward further ahead than the next. Left alone, a stage would be sending
// an activation while the next sends it a gradient. So a stage holds that activation back until the gradient has come.
// Both ends of a link then make the same blocking exchanges in the same order, which needs no buffering from any
// transport.

namespace tessera::detail {

class AlternatingSchedule final : public StageLinks {
 public:
  AlternatingSchedule(PipelineShape shape, SharedWeights& shared) : StageLinks(std::move(shape), shared) {}

  /// A stage runs as many forwards ahead as there are stages after it, and then alternates. So no more micro-batches
  /// are alive than there are stages.
  void run(int count, FunctionRef<VariablePtr(int)> loss_of, FunctionRef<void(const Variable& loss)> backward) {
    List<VariablePtr> losses;
    for (int ahead = 0, behind = -lead(); behind < count; ++ahead, ++behind) {
      if (ahead < count) {
        set_forward(ahead);
        gradients_due_.push_back(0);
        losses.push_back(loss_of(ahead));
      }
      if (behind < 0) continue;
      const auto index = static_cast<std::size_t>(behind);
      set_forward(-1);
      if (gradients_due_[index] == 0) send_held();
      backward(*std::exchange(losses[index], nullptr));
      send_held();  // The loss need not depend on all that was sent.
    }
  }

 private:
  struct Held {
    ArrayPtr array;
    Layout to;
  };

  /// The forwards that this rank runs before the one that its first backward follows.
  [[nodiscard]] int lead() const { return shape().stage < 0 ? 0 : shape().stages - 1 - shape().stage; }

  void send_held() {
    for (const auto& [array, to] : std::exchange(held_, {})) exchange(array, to);
  }

  VariablePtr hand_on(int from_chunk, const VariablePtr& x, const Layout& to) override {
    const bool sends = from_chunk == shape().stage;
    const bool holds = sends && forward() >= lead();
    if (holds) held_.push_back({x->array, to});
    if (sends && x->is_recorded()) ++gradients_due_.back();
    const auto backward = [this, back = x->array->layout.gradient(), sends,
                           micro_batch = static_cast<std::size_t>(forward())](const ArrayPtr& gradient) {
      ArrayPtr returned = exchange(gradient, back);
      const bool runs = current<StageLinks>() == this && micro_batch < gradients_due_.size();
      if (sends && runs && --gradients_due_[micro_batch] == 0) send_held();
      return returned;
    };
    return record_unary(op, holds ? make_array(to) : exchange(x->array, to), *x, backward);
  }

  List<std::int64_t> gradients_due_;  // From the next stage, by micro-batch.
  List<Held> held_;
};

}  // namespace tessera::detail
