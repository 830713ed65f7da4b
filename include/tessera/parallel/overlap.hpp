#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include <tessera/autograd/backward_order.hpp>
#include <tessera/autograd/backward_pass.hpp>
#include <tessera/autograd/late_gradients.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/parallel/agreement.hpp>
#include <tessera/parallel/buckets/conversions.hpp>
#include <tessera/parallel/reduce_gradients.hpp>
#include <tessera/parallel/split_state.hpp>

// Reducing gradients while the last backward before a step still runs.
//
// Backward has collectives of its own, so all ranks must start a bucket at the same place among them, although their
// graphs can differ where they work on `Local` tensors. A place is therefore named by the nodes that are left to run,
// and used only if those are the same ops on every rank. What finds no such place is left to the step.

namespace tessera::detail {

/// Buckets grow from this size, so that the links are busy early. A smaller model is reduced by the step.
inline std::size_t first_bucket_bytes = std::size_t{1} << 20U;

/// Plans the buckets with the other ranks, on the host, and starts each when its gradients are complete. A rank that
/// steps without a backward takes part with a null `loss`, and then nothing starts early.
template <class = OnDemand>
class GradientOverlap {
 public:
  explicit GradientOverlap(const Node* loss) : loss_(loss) {}

  /// `parameters` and `reduced` are as for `reduce_gradients`.
  void add(std::span<const Variable* const> parameters, ReducedLayout reduced) {
    for (const auto& [mesh, members] : group_by_mesh(parameters)) {
      List<const Variable*> replicated;
      std::size_t bytes = 0;
      for (const Variable* each : members)
        if (replicas(*each) > 1) bytes += mean_shard_bytes(replicated.push_back(each)->array->layout);
      if (bytes <= first_bucket_bytes) continue;
      if (order_.size() == 0) order_ = BackwardOrder(loss_);
      plan(*mesh, replicated, reduced);
    }
  }

  /// Afterwards the parameters of the started buckets have reduced gradients, as after `reduce_gradients`. It polls
  /// `carrier` after each node, unless that is null.
  void run(FunctionRef<void()> backward, const Communicator* carrier) {
    if (batches_.empty()) return backward();
    std::int64_t left = order_.size();
    const auto after_node = [&](const Node& node) {
      if (carrier != nullptr) carrier->poll();
      if (left > 0 && &node == order_.next(left)) start_buckets(--left);  // Others are of a backward within a node.
    };
    try {
      BackwardHook hook(after_node);
      const Current<BackwardHook> listening(hook);
      start_buckets(left);
      backward();
    } catch (...) {
      finish();
      throw;
    }
    finish();
  }

 private:
  /// Gradients that start together.
  struct Batch {
    ReducedLayout reduced;
    List<const Variable*> parameters{};
    std::int64_t left = 0;  ///< It starts when that many nodes are left.
    BucketedConversions<> conversions{};
  };

  /// A parameter, and the nodes that are left when its gradient is complete.
  struct Completion {
    std::int64_t left;
    const Variable* parameter;
  };

  static std::int64_t replicas(const Variable& parameter) {
    const Distribution& where = parameter.array->distribution();
    return where.mesh->size_along(broadcast_axes(where.sbp));
  }

  static void take_least(const Mesh& mesh, List<std::int64_t>& values) {
    const Call call{Collective::metadata,
                    "the planning of gradient buckets",
                    &elements_of<Cpu, std::int64_t>,
                    {std::ssize(values)},
                    ReduceOp::min};
    agree_on_gradients(mesh, call, {values.data(), values.data(), std::ssize(values)});
  }

  void plan(const Mesh& mesh, const List<const Variable*>& parameters, ReducedLayout reduced) {
    List<std::int64_t> left;
    left.reserve(parameters.size() + 1);
    for (const Variable* each : parameters) left.push_back(order_.left_after(*each->node));
    left.push_back(order_.size());
    take_least(mesh, left);
    List<Completion> in_order;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const std::int64_t place = std::min(left[i], left.back());
      if (left[i] == BackwardOrder::unreached || place == 0) continue;
      const auto is_earlier = [&](const Completion& other) { return other.left >= place; };
      in_order.insert(in_order.partition_point(is_earlier), {place, parameters[i]});
    }
    if (in_order.empty()) return;

    const List<std::int64_t> hashes = order_.tails();
    List<std::int64_t> tails;  // Each with its complement: the least of both tell whether all ranks agree.
    for (const Completion& each : in_order) {
      const std::int64_t tail = hashes[static_cast<std::size_t>(each.left)];
      tails.push_back(tail);
      tails.push_back(~tail);
    }
    take_least(mesh, tails);
    std::int64_t common = 0;
    for (std::size_t i = 0; i < in_order.size(); ++i)
      if (tails[2 * i] == ~tails[2 * i + 1]) common = std::max(common, in_order[i].left);
    if (common == 0) return;

    Batch batch{reduced};
    std::size_t bytes = 0;
    std::size_t capacity = first_bucket_bytes;
    for (const Completion& each : in_order) {
      bytes += mean_shard_bytes(batch.parameters.push_back(each.parameter)->array->layout);
      if (bytes < capacity && &each != &in_order.back()) continue;
      batch.left = std::min(each.left, common);
      const std::size_t place = batches_.partition_point([&](const Batch& other) { return other.left >= batch.left; });
      batches_.insert(place, std::exchange(batch, {reduced}));
      bytes = 0;
      capacity = std::min(4 * capacity, bucket_capacity);
    }
  }

  /// A parameter is without its gradient meanwhile, so nothing can touch what is being reduced.
  void start_buckets(std::int64_t left) {
    for (; started_ < batches_.size() && batches_[started_].left >= left; ++started_) {
      Batch& batch = batches_[started_];
      List<BucketItem> items;
      for (const Variable* each : batch.parameters) {
        // ZeRO-3 may still have its gradient.
        if (const WholeBackward* backward = current<WholeBackward>(); backward != nullptr && each->bucket)
          backward->deliver();
        items.push_back(take_partial_gradient(*each, batch.reduced));
      }
      batch.conversions = {std::move(items), gradient_reduction};
      batch.conversions.start();
    }
  }

  void finish() {
    for (std::size_t k = 0; k < started_; ++k) {
      const Variable* const* parameter = batches_[k].parameters.begin();
      for (ArrayPtr& gradient : batches_[k].conversions.finish()) {
        Node& leaf = *(*parameter++)->node;
        // A backward within a node may have brought more. The step will reduce that.
        if (ArrayPtr late = std::exchange(leaf.gradient, std::move(gradient)).take()) leaf.accumulate(std::move(late));
      }
    }
  }

  const Node* loss_;
  BackwardOrder order_;
  List<Batch> batches_;  // In the order of their starts.
  std::size_t started_ = 0;
};

/// An optimizer's step, before its backward.
struct PendingStep {
  using Trainable = std::span<const Variable* const>;

  const Node* loss;
  FunctionRef<void()> backward;
  Trainable whole;  ///< Parameters whose gradients every replica needs in full,
  Trainable split;  ///< and those of which each updates a share.
};

/// Runs the step's backward. A device's links work by themselves, but the host's only while `carrier` is polled.
template <class Tag = OnDemand>
void reduce_during_backward(const PendingStep& step, const Communicator* carrier) {
  GradientOverlap<Tag> overlap(step.loss);
  overlap.add(step.whole, &own_layout);
  overlap.add(step.split, &divided_layout);
  overlap.run(step.backward, carrier);
}

/// That function, for `Cpu` ranks that are processes. `<tessera/mpi.hpp>`, without which there are none, sets it before
/// `main`. So other programs do not compile it.
TESSERA_PROCESS_WIDE inline void (*reduce_between_processes)(const PendingStep&, const Communicator*) = nullptr;

}  // namespace tessera::detail
