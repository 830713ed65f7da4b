#pragma once

#include <cstddef>
#include <cstdint>

#include <tessera/autograd/backward_order.hpp>
#include <tessera/autograd/backward_pass.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera::detail {

/// Updates parameters during backward, each as soon as its gradient is complete. Both are then still in the cache, and
/// the next gradient reuses the memory. At small batches that spares a third of a step's trips to memory.
class EarlyUpdates {
 public:
  using Apply = FunctionRef<void(std::size_t group, std::int64_t index)>;

  explicit EarlyUpdates(const Node* loss) : loss_(loss) {}

  /// Whether `parameter` is large enough to gain, and its gradient needs nothing from another rank.
  static bool suits(const Variable& parameter) {
    const Array& array = *parameter.array;
    const Mesh* mesh = array.distribution().mesh.get();
    return parameter.node && (mesh == nullptr || mesh->size() == 1) &&
           array.elements().bytes(array.count()) >= least_bytes;
  }

  /// `group` and `index` are what `run` will call the parameter.
  void add(const Variable& parameter, std::size_t group, std::int64_t index) {
    if (order_.size() == 0) order_ = BackwardOrder(loss_);
    const std::int64_t left = order_.left_after(*parameter.node);
    const std::size_t place = updates_.partition_point([&](const Update& each) { return each.left <= left; });
    updates_.insert(place, {left, &parameter, group, index});
  }

  /// A parameter that was updated is left without a gradient, so the step passes it over.
  void run(FunctionRef<void()> backward, Apply apply) {
    // A recomputation may read any parameter again.
    if (updates_.empty() || order_.contains("recompute")) return backward();
    std::int64_t left = order_.size();
    const auto after_node = [&](const Node& node) {
      if (left > 0 && &node == order_.next(left)) update_complete(--left, apply);
    };
    BackwardHook hook(after_node);
    const Current<BackwardHook> listening(hook);
    backward();
  }

 private:
  static constexpr std::size_t least_bytes = std::size_t{1} << 16U;

  struct Update {
    std::int64_t left;  ///< The nodes that are left when the gradient is complete.
    const Variable* parameter;
    std::size_t group;
    std::int64_t index;
  };

  void update_complete(std::int64_t left, Apply apply) {
    std::size_t place = updates_.partition_point([&](const Update& each) { return each.left < left; });
    for (; place < updates_.size() && updates_[place].left == left; ++place) {
      const Update& update = updates_[place];
      if (!is_unique(update.parameter->array)) continue;  // A node that is still to run may have saved it.
      apply(update.group, update.index);
      update.parameter->node->gradient = nullptr;
    }
  }

  const Node* loss_;
  BackwardOrder order_;
  List<Update> updates_;  // By `left`.
};

}  // namespace tessera::detail
