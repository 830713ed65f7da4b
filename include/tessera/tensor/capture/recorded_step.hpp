#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/autograd/backward_order.hpp>
#include <tessera/autograd/undo_log.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/step_graph.hpp>
#include <tessera/tensor/capture/trace.hpp>

namespace tessera::detail {

using Variables = List<VariablePtr>;
/// A step below the types: from the tensors among its arguments to those of its result.
using ErasedStep = FunctionRef<Variables(std::span<const VariablePtr>)>;

/// Runs `step` under `trace`. Results lose a history that backward has used up, and with it what that holds.
template <class Trace>
Variables run_traced(Trace& trace, ErasedStep step, std::span<const VariablePtr> arguments) {
  const std::uint64_t undo_state = UndoLog::state();
  Variables results;
  trace.watch(arguments, [&] { results = step(arguments); });
  if (UndoLog::state() != undo_state) trace.stay_eager("changes what a skipped step would undo");
  for (VariablePtr& result : results) {
    const BackwardOrder history(result->node.get());
    bool is_usable = result->node != nullptr;
    for (std::int64_t left = history.size(); left > 0; --left) is_usable = is_usable && history.next(left)->pullback;
    if (is_usable) {
      trace.stay_eager(
          "returns a tensor that backward may still go through. Return detach(x), or call it under NoGrad");
    } else {
      result = make_variable(result->array);
    }
  }
  trace.close(results);
  return results;
}

/// A step's graph, and the places in which that expects its arguments and leaves its results.
template <class D>
class RecordedStep {
 public:
  /// Records `step` under `trace`, which reserves at most `number_bytes`, and then launches it. If the step throws,
  /// its work so far is done too, as it would be without a graph.
  Variables record(StepTrace<>& trace, std::size_t number_bytes, ErasedStep step,
                   std::span<const VariablePtr> arguments) {
    graph_ = std::make_unique<StepGraph<D>>();
    Variables results;
    try {
      results = record_and_launch(trace, number_bytes, step, arguments);
    } catch (...) {
      graph_->leaves_memory();
      throw;
    }
    if (graph_->leaves_memory()) trace.stay_eager("keeps an argument, or memory that it has allocated");
    return results;
  }

  [[nodiscard]] bool is_alive() const { return graph_->is_alive(); }

  /// Tensors for the results of a replay. Making them may cost the graph its life.
  [[nodiscard]] Variables new_results() const {
    Variables results;
    for (const Result& result : results_) results.push_back(make_variable(make_array(result.layout)));
    return results;
  }

  void replay(StepTrace<>& trace, std::span<const VariablePtr> arguments, const Variables& results) {
    const ScopedEvent event("graph", "replay");
    trace.fill_numbers();
    launch(trace, arguments, true);
    copy_results(results);
    UndoLog::repeat([&] { trace.advance(); });
  }

 private:
  struct Result {
    Layout layout;
    const void* data;
  };

  static std::size_t bytes_of(const Array& array) { return array.elements().bytes(array.count()); }

  Variables record_and_launch(StepTrace<>& trace, std::size_t number_bytes, ErasedStep step,
                              std::span<const VariablePtr> arguments) {
    std::shared_ptr<Storage> numbers;
    Variables inputs;
    Variables results;
    std::exception_ptr failure;
    try {
      numbers = make_storage(&D::allocator, number_bytes);
      trace.record_with(numbers_ = numbers->data(), number_bytes);
      for (const VariablePtr& argument : arguments)
        inputs_.push_back(inputs.push_back(make_variable(make_array(argument->array->layout)))->array->data());
      results = run_traced(trace, step, inputs);
    } catch (...) {
      failure = std::current_exception();
    }
    try {
      graph_->finish();
      if (numbers && inputs_.size() == arguments.size()) launch(trace, arguments, !failure);
    } catch (...) {
      if (!failure) throw;
    }
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i]->array->storage->version() == 0) continue;
      arguments[i]->array->mark_written();
      copy_shard(*arguments[i]->array, *inputs[i]->array);
    }
    if (failure) std::rethrow_exception(failure);
    if (!trace.objection().empty()) return results;
    for (const VariablePtr& result : results) results_.push_back({result->array->layout, result->array->data()});
    Variables copies = new_results();
    copy_results(copies);
    return copies;
  }

  void launch(const StepTrace<>& trace, std::span<const VariablePtr> arguments, bool whole) {
    List<DeviceCopy> copies;
    for (std::size_t i = 0; i < arguments.size(); ++i)
      copies.push_back({inputs_[i], arguments[i]->array->data(), bytes_of(*arguments[i]->array)});
    graph_->launch(std::move(copies), numbers_, trace.numbers(), whole);
  }

  void copy_results(const Variables& results) const {
    List<DeviceCopy> copies;
    for (std::size_t i = 0; i < results.size(); ++i)
      copies.push_back({results[i]->array->data(), results_[i].data, bytes_of(*results[i]->array)});
    StepGraph<D>::copy(copies);
  }

  std::unique_ptr<StepGraph<D>> graph_;
  void* numbers_ = nullptr;
  List<void*> inputs_;
  List<Result> results_;
};

}  // namespace tessera::detail
