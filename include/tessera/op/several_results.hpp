#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shared.hpp>

// An op with several results is one node of the graph, with a small node after it for each result. Those are newer, so
// backward runs them first. Each sets its gradient aside and passes none on, and the op's node collects them.

namespace tessera::detail {

/// The gradients of an op's results, between their nodes and the op's.
class ResultGradients {
 public:
  explicit ResultGradients(std::span<const ArrayPtr> results) : arrived_(results.size()) {
    for (const ArrayPtr& result : results) layouts_.push_back(result->layout.gradient());
  }

  void set(std::size_t result, ArrayPtr gradient) { arrived_[result] = std::move(gradient); }

  /// Zeros for a result that the loss did not use, and null for one that is not floating-point.
  List<ArrayPtr> take() {
    List<ArrayPtr> all = std::exchange(arrived_, List<ArrayPtr>(layouts_.size()));
    for (std::size_t i = 0; i < all.size(); ++i)
      if (!all[i] && is_floating(layouts_[i].elements->dtype)) all[i] = zero_array(layouts_[i]);
    return all;
  }

 private:
  List<ArrayPtr> arrived_;
  List<Layout> layouts_;
};

class ResultPullback final : public Pullback {
 public:
  ResultPullback(Shared<ResultGradients> gradients, std::size_t result)
      : gradients_(std::move(gradients)), result_(result) {}

  void run(ArrayPtr gradient, std::span<ArrayPtr> /*none*/) override { gradients_->set(result_, std::move(gradient)); }

 private:
  Shared<ResultGradients> gradients_;
  std::size_t result_;
};

/// Result `index` of the op with the node `op`, which is null if no operand needs a gradient.
[[gnu::noinline]] inline VariablePtr record_one_result(const NodePtr& op, const Shared<ResultGradients>& gradients,
                                                       std::size_t index, const ArrayPtr& array) {
  if (!op || !is_floating(array->elements().dtype)) return make_variable(array);
  NodePtr node =
      make_node(op->op, List<NodePtr>(1, op), PullbackPtr(new ResultPullback(gradients, index)), array->distribution());
  node->is_linear = true;
  return make_variable(array, std::move(node));
}

}  // namespace tessera::detail
