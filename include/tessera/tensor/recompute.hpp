#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <set>
#include <span>
#include <type_traits>
#include <utility>

#include <tessera/autograd/backward_pass.hpp>
#include <tessera/autograd/loss_terms.hpp>
#include <tessera/autograd/read_log.hpp>
#include <tessera/autograd/update_log.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {
namespace detail {

/// A call, and the edges by which the ops that it recorded reach older nodes.
struct RecordedCall {
  struct Edge {
    NodePtr* operand;
    std::size_t source;  ///< Its index in `sources`.
  };

  std::uint64_t start = next_sequence();
  VariablePtr result;
  List<NodePtr> sources;  ///< The older nodes, in an order that the graph alone decides.
  List<Edge> edges;

  template <class = OnDemand>
  explicit RecordedCall(FunctionRef<VariablePtr()> call) {
    result = call();
    if (!result->node || result->node->sequence < start) return;
    List<Node*> open{result->node.get()};
    std::set<const Node*> seen;
    while (!open.empty()) {
      Node* node = open.back();
      open.pop_back();
      for (NodePtr& operand : node->operands) {
        if (!operand) continue;
        if (operand->sequence < start) {
          std::size_t index = 0;
          while (index < sources.size() && sources[index] != operand) ++index;
          if (index == sources.size()) sources.push_back(operand);
          edges.push_back({&operand, index});
        } else if (seen.insert(operand.get()).second) {
          open.push_back(operand.get());
        }
      }
    }
  }
};

/// Stands in the graph for all the ops of a call. Their parameters are its operands, so they get their gradients as
/// from any op.
template <class Function>
class Recomputation final : public Pullback {
 public:
  static VariablePtr run_forward(Function call, List<VariablePtr> inputs) {
    auto* recomputation = new Recomputation(std::move(call), std::move(inputs));
    PullbackPtr pullback(recomputation);
    const RecordedCall first = recomputation->call_first();
    if (first.sources.empty()) return first.result;
    for (const NodePtr& source : first.sources) recomputation->sources_.push_back(source->sequence);
    const NodePtr node =
        make_node("recompute", first.sources, std::move(pullback), first.result->array->distribution());
    node->reads_data = first.result->node->reads_data;
    recomputation->terms_ = Shared<const LossTerms>::make(*first.result->node, first.start);
    VariablePtr result = make_variable(first.result->array, node);
    result->shares_leaf = first.result->shares_leaf;
    return result;
  }

  void run(ArrayPtr gradient, std::span<ArrayPtr> operand_gradients) override {
    if (inputs_changed() || reads_.any_changed()) throw SpoiledValue();
    const UpdateLog::Rewind state(updates_);
    const RecordedCall again = replay();
    require(std::equal(again.sources.begin(), again.sources.end(), sources_.begin(), sources_.end(),
                       [](const NodePtr& source, std::uint64_t sequence) { return source->sequence == sequence; }) &&
                again.result->array->layout.gradient().same_as(gradient->layout),
            "recompute: the second call used other tensors than the first, or gave another shape. Let the function "
            "depend on nothing that changes before backward");
    List<NodePtr> stand_ins(sources_.size());
    for (NodePtr& leaf : stand_ins) leaf = make_node();
    for (const auto& [edge, source] : again.edges) *edge = stand_ins[source];
    run_backward(again.result->node, std::move(gradient), false);
    for (std::size_t i = 0; i < stand_ins.size(); ++i) operand_gradients[i] = stand_ins[i]->gradient.take();
  }

  [[nodiscard]] const LossTerms* inner_terms() const override { return terms_.get(); }

 private:
  Recomputation(Function call, List<VariablePtr> inputs) : call_(std::move(call)), inputs_(std::move(inputs)) {
    for (const VariablePtr& input : inputs_) versions_.push_back(input->array->storage->version());
    if (const RankContext* context = current<RankContext>()) context_ = *context;
    context_.recomputing = true;
  }

  [[nodiscard]] bool inputs_changed() const {
    for (std::size_t i = 0; i < inputs_.size(); ++i)
      if (inputs_[i]->array->storage->version() != versions_[i] && !updates_.has(*inputs_[i]->array)) return true;
    return false;
  }

  /// Notes what the call reads, such as parameters. What it writes itself, as batch norm does its count, may change
  /// again.
  [[nodiscard]] RecordedCall call_first() {
    ReadLog* enclosing = current<ReadLog>();
    const Current<ReadLog> noting(reads_);
    UpdateLog* enclosing_updates = current<UpdateLog>();
    const Current<UpdateLog> noting_updates(updates_);
    RecordedCall first(call_);
    if (enclosing_updates != nullptr) enclosing_updates->append(updates_);
    if (enclosing != nullptr) enclosing->append(reads_);
    reads_.keep_unchanged(*first.result->array->storage);
    for (const UpdateLog::Entry& entry : updates_.entries()) reads_.keep_unchanged(*entry.array->storage);
    return first;
  }

  /// Under a copy of the first call's context, so that it takes the same draws and the rank's counts stay as they are.
  [[nodiscard]] RecordedCall replay() const {
    RankContext context = context_;
    const Current<RankContext> rewound(context);
    const NoGrad restores_the_mode;
    recording_enabled() = true;
    return RecordedCall(call_);
  }

  Function call_;
  List<VariablePtr> inputs_;
  List<std::uint64_t> versions_;
  ReadLog reads_;
  UpdateLog updates_;
  RankContext context_;
  List<std::uint64_t> sources_;
  Shared<const LossTerms> terms_;
};

}  // namespace detail

/// `function(inputs...)`, without keeping what its ops save: backward calls it again, with the same random numbers.
/// `function` is copied, and what it refers to must stay as it is until then: backward throws if a tensor that it read
/// has been changed in place. State that an op updates, such as running statistics, is updated only once.
template <std::copy_constructible Function, AnyTensor... Xs>
  requires AnyTensor<std::invoke_result_t<const Function&, const Xs&...>>
std::invoke_result_t<const Function&, const Xs&...> recompute(Function function, const Xs&... inputs) {
  if (!detail::recording_enabled()) return std::as_const(function)(inputs...);
  auto call = [function = std::move(function), inputs...]() -> detail::VariablePtr {
    return variable_of(function(inputs...));
  };
  return std::invoke_result_t<const Function&, const Xs&...>(
      detail::Recomputation<decltype(call)>::run_forward(std::move(call), {variable_of(inputs)...}));
}

}  // namespace tessera
