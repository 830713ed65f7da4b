#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/autograd/gradient_sum.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/core/shared.hpp>

namespace tessera::detail {

class LossTerms;

/// An op's way back: it turns the gradient of the op's result into its operands', and owns what was saved for that.
class Pullback {
 public:
  Pullback() = default;
  Pullback(const Pullback&) = delete;
  Pullback& operator=(const Pullback&) = delete;
  virtual ~Pullback() = default;

  /// Sets `operand_gradients[i]`, in the operand's gradient layout, for each operand that needs one.
  virtual void run(ArrayPtr gradient, std::span<ArrayPtr> operand_gradients) = 0;

  /// For one that can add to the gradients that these operands have so far, which saves a pass over memory.
  [[nodiscard]] virtual unsigned added_gradients() const { return 0; }
  /// Offers one of those for the next `run`, which leaves the operand's gradient null if it adds to `sum`. `is_last`
  /// says that no term will follow.
  virtual void offer(std::size_t /*operand*/, GradientSum& /*sum*/, bool /*is_last*/) {}

  /// For one that stands for several ops: the means among them.
  [[nodiscard]] virtual const LossTerms* inner_terms() const { return nullptr; }
};

/// Make one as `PullbackPtr(new Derived(...))`: each type of `std::unique_ptr` is slow to compile.
using PullbackPtr = std::unique_ptr<Pullback>;

/// One count for all threads, since a graph may span them.
TESSERA_PROCESS_WIDE inline std::atomic<std::uint64_t>& creation_count() {
  static std::atomic<std::uint64_t> count = 0;
  return count;
}

/// Larger than the numbers of all that was made before.
inline std::uint64_t next_sequence() { return creation_count().fetch_add(1, std::memory_order_relaxed) + 1; }

/// What a mean has divided its sum by: a number that follows from shapes, or a `double` scalar that a kernel measured.
struct MeanCount {
  double known = 1;
  ArrayPtr measured;
};

struct Node;
using NodePtr = Shared<Node>;

/// The origin of a tensor that requires a gradient: an op, or for a leaf the place where gradients add up.
struct Node {
  Node() = default;
  /// `result` is how the op's result lies.
  Node(std::string_view op, List<NodePtr> sources, PullbackPtr pullback, const Distribution& result)
      : op(op),
        operands(std::move(sources)),
        pullback(std::move(pullback)),
        is_scalar(result.shape.size() == 0),
        is_local(!result.mesh) {
    for (const NodePtr& operand : operands) {
      reads_data = reads_data || !operand || operand->reads_data;
      if (operand && !operand->is_leaf()) operand->uses.fetch_add(1, std::memory_order_relaxed);
    }
  }
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;

  /// Operands and pullbacks own older nodes, and a long chain of destructors would overflow the stack. So the outermost
  /// destructor drops in a loop what the others hand to it.
  [[gnu::noinline]] ~Node() {
    if (is_leaf()) return;
    List<Owned> outermost;
    List<Owned>& queue = current<List<Owned>>() != nullptr ? *current<List<Owned>>() : outermost;
    queue.push_back({std::move(operands), std::move(pullback)});
    const Current<List<Owned>> collecting(queue);
    while (!outermost.empty()) {
      const Owned last = std::move(outermost.back());
      outermost.pop_back();
    }
  }

  [[nodiscard]] bool is_leaf() const { return op.empty(); }

  /// Adds to a leaf's gradient. The leaf owns its memory, so an optimizer may reduce and scale it in place.
  [[gnu::noinline]] void accumulate(ArrayPtr addend) {
    if (left_out && !has_optimizer) fail(*left_out);
    gradient.add(std::move(addend));
    gradient.unshare();
  }

  std::string_view op;
  List<NodePtr> operands;  ///< Null for an operand that needs no gradient.
  PullbackPtr pullback;    ///< Null for a leaf, and after backward has freed it.
  std::uint64_t sequence = next_sequence();
  std::atomic<std::int64_t> uses =
      0;  ///< How often an op's result has been an operand: the most terms of its gradient.

  // Of a leaf.
  GradientSum gradient;                ///< An optimizer that has reduced it leaves it in the leaf's own SBP.
  Shared<const std::string> left_out;  ///< The error to report, if a module holds the leaf and does not name it.
  bool has_optimizer = false;

  // What `LossTerms` reads of an op.
  bool is_scalar = false;
  bool is_local = false;
  bool is_linear = false;   ///< Whether the result is linear in the operands that need a gradient.
  bool reads_data = false;  ///< Whether a tensor that needs no gradient went into the result.
  Shared<const MeanCount> count;

 private:
  struct Owned {
    List<NodePtr> operands;
    PullbackPtr pullback;
  };
};

/// A leaf.
[[gnu::noinline]] inline NodePtr make_node() { return NodePtr::make(); }

[[gnu::noinline]] inline NodePtr make_node(std::string_view op, List<NodePtr> operands, PullbackPtr pullback,
                                           const Distribution& result) {
  return NodePtr::make(op, std::move(operands), std::move(pullback), result);
}

}  // namespace tessera::detail
