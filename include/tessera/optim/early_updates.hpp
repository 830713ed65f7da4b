#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <utility>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/optim/backward_order.hpp>
#include <tessera/tensor/autograd.hpp>

namespace tessera::detail {

/// Updates parameters during backward, each as soon as its gradient is complete. Both are then still in the cache, and
/// the next gradient reuses the memory. At small batches that spares a third of a step's trips to memory.
class EarlyUpdates {
 public:
  explicit EarlyUpdates(const Node* loss) : loss_(loss) {}

  /// Whether `parameter` is large enough to gain, and its gradient needs nothing from another rank.
  static bool suits(const Variable& parameter) {
    const Array& array = *parameter.array;
    const Mesh* mesh = array.distribution().mesh.get();
    return parameter.node && (mesh == nullptr || mesh->size() == 1) &&
           array.elements().bytes(array.count()) >= least_bytes;
  }

  void add(const Variable& parameter, std::function<void()> update) {
    if (order_.size() == 0) order_ = BackwardOrder(loss_);
    updates_.emplace(order_.left_after(*parameter.node), Update{&parameter, std::move(update)});
  }

  /// A parameter that was updated is left without a gradient, so the step passes it over.
  void run(FunctionRef<void()> backward) {
    // A recomputation may read any parameter again.
    if (updates_.empty() || order_.contains("recompute")) return backward();
    std::int64_t left = order_.size();
    const auto after_node = [&](const Node& node) {
      if (left > 0 && &node == order_.next(left)) update_complete(--left);
    };
    BackwardHook hook(after_node);
    const Current<BackwardHook> listening(hook);
    backward();
  }

 private:
  static constexpr std::size_t least_bytes = std::size_t{1} << 16U;

  struct Update {
    const Variable* parameter;
    std::function<void()> apply;
  };

  void update_complete(std::int64_t left) {
    for (auto [each, end] = updates_.equal_range(left); each != end; ++each) {
      const auto& [parameter, apply] = each->second;
      if (!is_unique(parameter->array)) continue;  // A node that is still to run may have saved it.
      apply();
      parameter->node->gradient = nullptr;
    }
  }

  const Node* loss_;
  BackwardOrder order_{nullptr};
  std::multimap<std::int64_t, Update> updates_;  // By the nodes that are left when the gradient is complete.
};

}  // namespace tessera::detail
