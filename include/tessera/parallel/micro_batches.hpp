#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/function_ref.hpp>
#include <tessera/parallel/micro_batches/gradients.hpp>
#include <tessera/parallel/micro_batches/weights.hpp>
#include <tessera/parallel/pipeline/alternating.hpp>
#include <tessera/parallel/pipeline/interleaved.hpp>
#include <tessera/parallel/pipeline/shared_weights.hpp>
#include <tessera/parallel/pipeline/stages.hpp>

namespace tessera {
namespace optim {

/// How a batch is cut: a plain number of micro-batches, or what `weighted` gives.
class MicroBatches {
 public:
  /// Each weighs as much as its loss has labels or samples, so that the step is that of the whole batch.
  template <std::integral Count>
  MicroBatches(Count count) : count_(static_cast<int>(count)) {
    require(count >= 1 && std::cmp_equal(count, count_), "micro-batches: there are ", count, ". Give 1 or more");
    if (count == 1) weights_ = {1};
  }

  [[nodiscard]] int count() const { return count_; }  ///< How many there are.
  /// Empty if the losses decide them.
  [[nodiscard]] const std::vector<double>& weights() const { return weights_; }

 private:
  friend MicroBatches weighted(std::vector<double> weights);

  int count_;
  std::vector<double> weights_;
};

/// One micro-batch for each weight. The loss is their losses' weighted mean, whatever those average over.
inline MicroBatches weighted(std::vector<double> weights) {
  double total = 0;
  for (const double weight : weights) total += weight >= 0 ? weight : NAN;
  require(total > 0 && std::isfinite(total), "weighted: the weights are ", detail::list_text(weights),
          ". Give finite ones of 0 or more, and not all 0");
  MicroBatches batches(weights.size());
  batches.weights_ = std::move(weights);
  return batches;
}

}  // namespace optim

namespace detail {

/// Runs a step's micro-batches, whose losses have the dtype `T`, and leaves the whole batch's gradients in the leaves.
template <class D, class T>
class MicroBatchRun {
 public:
  /// Runs backward from a loss, times a weight in the device's memory. `completes` says that the gradients are final
  /// afterwards, so that a step may overlap with it.
  using Backward = FunctionRef<void(const Variable& loss, const double* weight, bool completes)>;

  explicit MicroBatchRun(const optim::MicroBatches& batches)
      : batches_(batches), weights_(batches.count(), batches.weights()) {}

  /// Returns the whole batch's loss, outside the autograd graph.
  template <int N>
  VariablePtr run(const Stages<N>& stages, FunctionRef<VariablePtr(int)> forward, Backward backward) {
    ranks_ = mesh_of(stages.first());
    for (const Placement<N>& stage : stages) ranks_ = joined(ranks_, *mesh_of(stage), op);
    const Mesh& last_stage = *mesh_of(stages.last());
    try {
      run_schedule(stages, forward, backward);
      if (!complete_ && batches_.weights().empty()) correct_all(last_stage);
    } catch (...) {
      gradients_.merge();
      throw;
    }
    gradients_.merge();
    shared_.return_gradients();
    return make_variable(weights_.mean_loss());
  }

 private:
  static constexpr std::string_view op = "micro-batches";

  template <int N>
  void run_schedule(const Stages<N>& stages, FunctionRef<VariablePtr(int)> forward, Backward backward) {
    require(current<StageLinks>() == nullptr, "micro-batches: a pipeline is running already. Nest no other in it");
    const int count = batches_.count();
    const auto differentiate = [&](const Variable& loss) {
      weigh(loss, stages.size() == 1);
      run_backward(loss, true, backward);
    };
    if (stages.size() == 1) {
      for (int i = 0; i < count; ++i) differentiate(*forward(i));
      return;
    }
    PipelineShape shape{{}, stages.size(), stages.stage_of(communicator_of(*ranks_, op).rank())};
    for (const Placement<N>& chunk : stages.chunks()) shape.chunks.push_back(mesh_of(chunk));
    if (std::ssize(shape.chunks) == shape.stages)
      return AlternatingSchedule(std::move(shape), shared_).run(count, forward, differentiate);
    InterleavedSchedule<>(std::move(shape), shared_, count)
        .run({forward, [&](const Variable& loss) { weigh(loss, false); },
              [&](const Variable& root, bool is_loss) { run_backward(root, is_loss, backward); }});
  }

  /// Takes in the next micro-batch's loss.
  void weigh(const Variable& loss, bool one_stage) {
    const bool last = ++weighed_ == batches_.count();
    const MeshPtr& holders = loss.array->distribution().mesh;
    if (holders) ranks_ = joined(ranks_, *holders, op);
    const bool given = !batches_.weights().empty();
    // Only the ranks that hold the loss know its count. Others learn the correction at the end.
    const bool all_know = one_stage && (given || !holders || holders->size() == ranks_->size());
    weights_.template add<T>(loss, all_know);
    if (all_know && !given) {
      if (last) weights_.check(*ranks_, gradients_met_);
      scale(loss.array->count() > 0 ? weights_.correction() : nullptr);
    }
    complete_ = last && all_know;
    if (complete_) gradients_.merge();
  }

  /// `is_loss` says that `root` is the loss that was weighed last.
  void run_backward(const Variable& root, bool is_loss, Backward backward) {
    const auto clear = [&](const Array& gradient) {
      if (is_loss) weights_.clear_if_weightless(gradient);
    };
    ScalarHook hook(clear);
    const Current<ScalarHook> listening(hook);
    if (complete_ || !batches_.weights().empty()) return backward(root, weights_.seed(), complete_);
    const Traffic& traffic = communicator_of(*ranks_, op).traffic();
    const std::int64_t calls = traffic.calls();
    gradients_.collect([&] { backward(root, weights_.seed(), false); });
    gradients_met_ = gradients_met_ || traffic.calls() != calls;
  }

  void correct_all(const Mesh& last_stage) {
    const MeshPtr& mesh = weights_.mean_loss()->distribution().mesh;
    const MeshPtr holders = mesh ? mesh : communicator_of(last_stage, op).mesh(last_stage.shape(), last_stage.ranks());
    weights_.check(*holders, true);
    const auto layout = [](const MeshPtr& on) {
      return layout_of<D, double, Contiguous<0>>({{}, on, MeshSbp{{}, on->axes()}});
    };
    const ArrayPtr known = make_array(layout(holders));
    if (known->count() > 0) known->elements().copy({1}, {known->data(), {1}}, {weights_.correction(), {1}});
    const ArrayPtr shared = exchange_boxes(*known, layout(ranks_).distribution, Collective::metadata, op);
    scale(shared->count() > 0 ? static_cast<const double*>(shared->data()) : nullptr);
  }

  /// `correction` is null on a rank that does not know it.
  void scale(const double* correction) const {
    if (correction != nullptr) return gradients_.scale(correction);
    require(!gradients_.any_here(), "micro-batches: this rank has gradients, but is not among ", *ranks_,
            ". Pass a placement, or stages, with all the ranks of the model");
  }

  const optim::MicroBatches& batches_;
  MicroBatchWeights<D> weights_;
  StepGradients<D> gradients_;
  SharedWeights shared_;
  MeshPtr ranks_;  // Those of the stages and the loss.
  int weighed_ = 0;
  bool gradients_met_ = false;
  bool complete_ = false;
};

}  // namespace detail
}  // namespace tessera
