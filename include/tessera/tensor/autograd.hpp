#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/tensor/array.hpp>
#include <tessera/tensor/read_log.hpp>
#include <tessera/tensor/redistribute.hpp>

namespace tessera {
namespace detail {

inline bool& recording_enabled() {
  static thread_local bool enabled = true;
  return enabled;
}

/// An op's way back: it turns the gradient of the op's result into its operands', and owns what was saved for that.
class Pullback {
 public:
  Pullback() = default;
  Pullback(const Pullback&) = delete;
  Pullback& operator=(const Pullback&) = delete;
  virtual ~Pullback() = default;

  /// Sets `operand_gradients[i]`, in the operand's gradient layout, for each operand that needs one.
  virtual void run(ArrayPtr gradient, std::span<ArrayPtr> operand_gradients) = 0;
};

struct Node;
using NodePtr = std::shared_ptr<Node>;

/// The origin of a tensor that requires a gradient: an op, or for a leaf the place where gradients add up.
struct Node {
  Node() = default;
  Node(std::string_view op, std::vector<NodePtr> operands, std::unique_ptr<Pullback> pullback)
      : op(op), operands(std::move(operands)), pullback(std::move(pullback)) {}
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Unlinks in a loop, since a long chain of destructors would overflow the stack.
  ~Node() {
    while (!operands.empty()) {
      const NodePtr last = std::move(operands.back());
      operands.pop_back();
      if (last.use_count() != 1) continue;
      for (NodePtr& next : last->operands) operands.push_back(std::move(next));
    }
  }

  [[nodiscard]] bool is_leaf() const { return op.empty(); }

  /// Adds to a leaf's gradient. The leaf owns its memory, so an optimizer may reduce and scale it in place.
  void accumulate(const ArrayPtr& addend, std::string_view origin) {
    if (gradient) {
      gradient = add_arrays(convert_array(std::move(gradient), addend->layout, origin), addend);
    } else {
      gradient = is_unique(addend) ? addend : copy_of(*addend);
    }
  }

  std::string_view op;
  std::vector<NodePtr> operands;       ///< Null for an operand that needs no gradient.
  std::unique_ptr<Pullback> pullback;  ///< Null for a leaf, and after backward has freed it.
  ArrayPtr gradient;                   ///< A leaf's. An optimizer that has reduced it leaves it in the leaf's own SBP.
  std::uint64_t sequence = next_sequence();

 private:
  static std::uint64_t next_sequence() {
    static thread_local std::uint64_t count = 0;
    return ++count;
  }
};

/// What a `Tensor` is a handle to.
struct Variable {
  ArrayPtr array;
  NodePtr node;  ///< Null unless the tensor requires a gradient.

  std::uint64_t version = 0;  ///< Of the memory, when `node` last described it.
  bool frozen = false;        ///< Whether it requires no gradient because the user said so.
  bool shares_leaf = false;   ///< Whether its memory is that of a leaf, as after `to_local` of a parameter.

  [[nodiscard]] bool is_recorded() const { return node && recording_enabled(); }
  [[nodiscard]] bool holds_leaf() const { return shares_leaf || (node && node->is_leaf()); }

  /// Handles with separate histories can share memory. Once one has changed it, the others' nodes no longer fit.
  void check_history(std::string_view op) const {
    require(!node || node->is_leaf() || version == array->storage->version(), op,
            ": this tensor was changed in place through another that shares its memory, so its gradient would be "
            "wrong. Change a clone(x) instead");
  }
};

using VariablePtr = std::shared_ptr<Variable>;

[[gnu::noinline]] inline VariablePtr make_variable(ArrayPtr array, NodePtr node = nullptr) {
  const std::uint64_t version = array->storage->version();
  return std::make_shared<Variable>(Variable{std::move(array), std::move(node), version});
}

inline void set_requires_grad(Variable& variable, bool wanted) {
  require(wanted || !variable.node || variable.node->is_leaf(),
          "set_requires_grad: this tensor is the result of an op. Use detach(x) to leave the graph");
  variable.frozen = !wanted;
  if (wanted != (variable.node != nullptr)) variable.node = wanted ? std::make_shared<Node>() : nullptr;
}

/// The result `array` of an op on one operand, whose gradient is `backward(gradient of the result)`.
template <class Backward>
VariablePtr record_unary(std::string_view op, ArrayPtr array, const Variable& operand, Backward backward) {
  struct Unary final : Pullback {
    explicit Unary(Backward function) : function(std::move(function)) {}
    void run(ArrayPtr gradient, std::span<ArrayPtr> out) override { out[0] = function(std::move(gradient)); }
    Backward function;
  };
  ReadLog::note(operand.array->storage);
  if (!operand.is_recorded()) return make_variable(std::move(array));
  operand.check_history(op);
  auto node =
      std::make_shared<Node>(op, std::vector<NodePtr>{operand.node}, std::make_unique<Unary>(std::move(backward)));
  VariablePtr result = make_variable(std::move(array), std::move(node));
  result->shares_leaf = result->array->storage == operand.array->storage && operand.holds_leaf();
  return result;
}

/// Converts differentiably: the backward of A to C is the conversion of gradient(C) to gradient(A).
[[gnu::noinline]] inline VariablePtr convert_variable(const VariablePtr& from, const Layout& to, std::string_view op) {
  if (from->array->layout.same_as(to)) return from;
  return record_unary(op, convert_array(from->array, to, op), *from,
                      [back = from->array->layout.gradient(), op](ArrayPtr gradient) {
                        return convert_array(std::move(gradient), back, op);
                      });
}

/// Thrown by a saved shard that an in-place op has changed. `run_backward` adds the op's name.
struct SpoiledValue : Error {
  SpoiledValue() : Error("a saved value was changed in place") {}
};

/// While one is a rank's `current`, backward tells it of each node that has run and delivered its gradients.
using BackwardHook = FunctionRef<void(const Node&)>;

/// Runs the nodes behind `root` in descending order of creation. That order is the same on all ranks, and so are the
/// collectives that it leads to.
inline void run_backward(const NodePtr& root, ArrayPtr seed, bool retain_graph) {
  struct Pending {
    NodePtr node;
    ArrayPtr gradient;
  };
  std::map<std::uint64_t, Pending, std::greater<>> queue;
  const auto deliver = [&](const NodePtr& node, ArrayPtr gradient) {
    if (node->is_leaf()) return node->accumulate(gradient, "backward");
    Pending& pending = queue.try_emplace(node->sequence, Pending{node, nullptr}).first->second;
    pending.gradient = pending.gradient ? add_arrays(pending.gradient, gradient) : std::move(gradient);
  };

  deliver(root, std::move(seed));
  while (!queue.empty()) {
    Pending next = std::move(queue.extract(queue.begin()).mapped());
    Node& node = *next.node;
    require(node.pullback != nullptr, "backward: an earlier backward has freed what ", node.op,
            " saved. Pass {.retain_graph = true} to the earlier one");
    std::vector<ArrayPtr> gradients(node.operands.size());
    try {
      const ScopedEvent event("backward", node.op);
      node.pullback->run(std::move(next.gradient), gradients);
    } catch (const SpoiledValue&) {
      fail("backward: a tensor that ", node.op,
           " saved has since been changed in place. Change it after backward, or change a clone(x)");
    }
    if (!retain_graph) node.pullback.reset();
    for (std::size_t i = 0; i < gradients.size(); ++i)
      if (node.operands[i]) deliver(node.operands[i], std::move(gradients[i]));
    if (const BackwardHook* hook = current<BackwardHook>()) (*hook)(node);
  }
}

}  // namespace detail

/// While one lives, this rank's ops record nothing for backward.
class [[nodiscard]] NoGrad {
 public:
  NoGrad() : was_enabled_(std::exchange(detail::recording_enabled(), false)) {}
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad() { detail::recording_enabled() = was_enabled_; }

 private:
  bool was_enabled_;
};

}  // namespace tessera
