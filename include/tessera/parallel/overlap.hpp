#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include <tessera/autograd/backward_order.hpp>
#include <tessera/autograd/backward_pass.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/parallel/agreement.hpp>
#include <tessera/parallel/reduce_gradients.hpp>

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
  GradientOverlap(const Node* loss, std::span<const Variable* const> parameters) {
    for (const auto& [mesh, members] : group_by_mesh(parameters)) {
      List<const Variable*> replicated;
      std::size_t bytes = 0;
      for (const Variable* each : members)
        if (replicas(*each) > 1) bytes += share_of(*replicated.push_back(each));
      if (bytes <= first_bucket_bytes) continue;
      if (order_.size() == 0) order_ = BackwardOrder(loss);
      plan(*mesh, replicated);
    }
  }

  /// Afterwards the parameters of the started buckets have reduced gradients, as after `reduce_gradients`.
  void run(FunctionRef<void()> backward) {
    if (buckets_.empty()) return backward();
    std::int64_t left = order_.size();
    const auto after_node = [&](const Node& node) {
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
  struct Bucket {
    List<const Variable*> parameters;
    std::size_t bytes = 0;
    bool full = false;
    std::int64_t left = 0;  ///< It starts when that many nodes are left.
    List<ArrayPtr> gradients;
    std::shared_ptr<Request> request;
  };

  /// A parameter, and the nodes that are left when its gradient is complete.
  struct Completion {
    std::int64_t left;
    const Variable* parameter;
  };

  static AxisSet replica_axes(const Variable& parameter) { return broadcast_axes(parameter.array->distribution().sbp); }

  static std::int64_t replicas(const Variable& parameter) {
    return parameter.array->distribution().mesh->size_along(replica_axes(parameter));
  }

  /// The bytes of the mean shard, which all ranks reckon alike.
  static std::size_t share_of(const Variable& parameter) {
    const Array& array = *parameter.array;
    return array.elements().bytes(array.shape().product() / (array.distribution().mesh->size() / replicas(parameter)));
  }

  static void take_least(const Mesh& mesh, List<std::int64_t>& values) {
    const Call call{Collective::metadata,
                    "the planning of gradient buckets",
                    &elements_of<Cpu, std::int64_t>,
                    {std::ssize(values)},
                    ReduceOp::min};
    agree_on_gradients(mesh, call, {values.data(), values.data(), std::ssize(values)});
  }

  void plan(const Mesh& mesh, const List<const Variable*>& parameters) {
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

    List<Bucket> planned;
    std::size_t capacity = first_bucket_bytes;
    for (const auto& [place, parameter] : in_order) {
      Bucket& bucket = open_bucket(planned, *parameter);
      bucket.parameters.push_back(parameter);
      bucket.bytes += share_of(*parameter);
      bucket.left = std::min(place, common);
      if (bucket.bytes < capacity) continue;
      bucket.full = true;
      capacity = std::min(4 * capacity, GradientBucket::capacity);
    }
    for (Bucket& bucket : planned) {
      const std::size_t place =
          buckets_.partition_point([&](const Bucket& other) { return other.left >= bucket.left; });
      buckets_.insert(place, std::move(bucket));
    }
  }

  /// The one that is being filled with this parameter's dtype and replicas, or else a new one.
  static Bucket& open_bucket(List<Bucket>& planned, const Variable& parameter) {
    for (Bucket& bucket : planned) {
      const Variable& first = *bucket.parameters[0];
      if (!bucket.full && first.array->layout.elements == parameter.array->layout.elements &&
          replica_axes(first) == replica_axes(parameter))
        return bucket;
    }
    return planned.push_back({});
  }

  /// A parameter is without its gradient meanwhile, so nothing can touch what is being reduced.
  void start_buckets(std::int64_t left) {
    for (; started_ < buckets_.size() && buckets_[started_].left >= left; ++started_) {
      Bucket& bucket = buckets_[started_];
      GradientBucket call;
      for (const Variable* each : bucket.parameters)
        call.add(*bucket.gradients.push_back(take_partial_gradient(*each)));
      bucket.request = call.start();
    }
  }

  void finish() {
    for (std::size_t k = 0; k < buckets_.size(); ++k) {
      Bucket& bucket = buckets_[k];
      if (bucket.request) std::exchange(bucket.request, nullptr)->wait();
      for (std::size_t i = 0; i < bucket.gradients.size(); ++i) {
        const Variable& parameter = *bucket.parameters[i];
        ArrayPtr gradient = std::move(bucket.gradients[i]);
        if (k < started_) gradient = make_array(parameter.array->layout, gradient->storage);
        // A backward within a node may have brought more. The step will reduce that.
        if (ArrayPtr late = std::exchange(parameter.node->gradient, std::move(gradient)).take())
          parameter.node->accumulate(std::move(late));
      }
    }
  }

  BackwardOrder order_;
  List<Bucket> buckets_;  // In the order of their starts.
  std::size_t started_ = 0;
};

}  // namespace tessera::detail
