#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera::detail {

/// While one is a rank's `current`, backward tells it of each node that has run and delivered its gradients.
using BackwardHook = FunctionRef<void(const Node&)>;
/// Likewise of each leaf that is about to get a gradient.
using LeafHook = FunctionRef<void(const NodePtr&)>;
/// Likewise of each gradient that one scalar passes to another, which it may overwrite.
using ScalarHook = FunctionRef<void(const Array&)>;

/// The nodes that a backward has reached and not yet run, each with its gradient so far. The newest is taken first.
class NodeQueue {
 public:
  struct Pending {
    NodePtr node;
    GradientSum gradient;
  };

  [[nodiscard]] bool empty() const { return pending_.empty(); }

  /// Adds `node` if it is new, and returns its gradient.
  [[gnu::noinline]] GradientSum& reach(const NodePtr& node) {
    return pending_.insert(Entries::value_type(~node->sequence, {node, nullptr})).first->second.gradient;
  }

  [[gnu::noinline]] Pending take() {
    Pending newest = std::move(pending_.begin()->second);
    pending_.erase(pending_.begin());
    return newest;
  }

 private:
  using Entries = std::map<std::uint64_t, Pending>;
  Entries pending_;  // By the complement of the sequence.
};

/// Runs the nodes behind `root` in descending order of creation. That order is the same on all ranks, and so are the
/// collectives that it leads to.
inline void run_backward(const NodePtr& root, ArrayPtr seed, bool retain_graph) {
  NodeQueue queue;
  const auto announce = [](const NodePtr& leaf) {
    if (const LeafHook* hook = current<LeafHook>()) (*hook)(leaf);
  };
  const auto deliver = [&](const NodePtr& node, ArrayPtr gradient) {
    if (!node->is_leaf()) return queue.reach(node).add(std::move(gradient));
    announce(node);
    node->accumulate(std::move(gradient));
  };
  const auto offer_sums = [&](const Node& node) {
    const unsigned added = node.pullback->added_gradients();
    for (std::size_t i = 0; added != 0 && i < node.operands.size(); ++i) {
      const NodePtr& operand = node.operands[i];
      if (!operand || !contains(added, static_cast<int>(i))) continue;
      if (operand->is_leaf()) {
        announce(operand);
        node.pullback->offer(i, operand->gradient, false);
      } else {
        node.pullback->offer(i, queue.reach(operand), operand->uses.load(std::memory_order_relaxed) == 2);
      }
    }
  };

  deliver(root, std::move(seed));
  while (!queue.empty()) {
    NodeQueue::Pending next = queue.take();
    Node& node = *next.node;
    require(node.pullback != nullptr, "backward: an earlier backward has freed what ", node.op,
            " saved. Pass {.retain_graph = true} to the earlier one");
    List<ArrayPtr> gradients(node.operands.size());
    try {
      const ScopedEvent event("backward", node.op);
      offer_sums(node);
      node.pullback->run(next.gradient.take(), gradients);
    } catch (const SpoiledValue&) {
      fail("backward: a tensor that ", node.op,
           " saved has since been changed in place. Change it after backward, or change a clone(x)");
    }
    if (!retain_graph) node.pullback.reset();
    const ScalarHook* on_scalar = node.is_scalar ? current<ScalarHook>() : nullptr;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      // Without a gradient, the pullback has handed it over by another way, and the operand must still run.
      if (node.operands[i] && !gradients[i] && !node.operands[i]->is_leaf()) queue.reach(node.operands[i]);
      if (!node.operands[i] || !gradients[i]) continue;
      if (on_scalar != nullptr && gradients[i]->shape().size() == 0) (*on_scalar)(*gradients[i]);
      deliver(node.operands[i], std::move(gradients[i]));
    }
    if (const BackwardHook* hook = current<BackwardHook>()) (*hook)(node);
  }
}

}  // namespace tessera::detail
