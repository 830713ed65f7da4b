#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <tessera/core/event.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/optim/gradients.hpp>
#include <tessera/optim/overlap.hpp>
#include <tessera/optim/schedules.hpp>
#include <tessera/optim/state.hpp>
#include <tessera/tensor/backward.hpp>

namespace tessera::detail {

/// What one rank has of the parameters of a group that take a step, entry by entry.
template <class State>
struct ParameterShards {
  std::vector<const Array*> values;
  std::vector<const Array*> gradients;
  std::vector<State*> states;
};

/// What all optimizers share. `Rule` supplies `Options` with an `lr`, `check(options)`, `numbers(options)`, a `State`
/// for each parameter with an array for each of `state_names`, `state_layout<D>(index, parameter)`, and
/// `update<D>(options, shards)`, which makes one job of each of the `ParameterShards` for `run_by_dtype`.
template <class D, class Rule>
class Optimizer {
 public:
  using Options = Rule::Options;

  /// Adds parameters with options of their own. The constructor's are group 0.
  void add_group(const Parameters<D>& parameters, const Options& options) {
    Rule::check(options);
    require(parameters.size() > 0, Rule::name, ": no parameters. Name them in the module's describe()");
    for (const NamedTensor<D>& each : parameters)
      require(each.requires_grad() || variable_of(each)->frozen, Rule::name, ": the parameter \"", each.name(),
              "\" collects no gradient, so it would never learn. Make it with nn::parameter(x), or freeze it");
    for (const Group& group : groups_)
      for (const NamedTensor<D>& each : parameters)
        require(!group.parameters.contains(each), Rule::name, ": the parameter \"", each.name(),
                "\" is in two groups. Leave it out of one");
    groups_.push_back({parameters, options, std::vector<typename Rule::State>(parameters.size())});
  }

  /// A group's options, which may be changed between steps.
  [[nodiscard]] Options& options(std::size_t group = 0) { return groups_[checked(group)].options; }

  /// From now on, each step's learning rates are the groups' times `schedule(steps())`.
  void set_schedule(optim::Schedule schedule) { schedule_ = std::move(schedule); }

  /// The learning rate of a group's next step.
  [[nodiscard]] double lr(std::size_t group = 0) const {
    return groups_[checked(group)].options.lr * (schedule_ ? schedule_(steps_) : 1);
  }

  [[nodiscard]] std::int64_t steps() const { return steps_; }

  /// Reduces the gradients that have added up since `zero_grad`, and updates the parameters. One that is frozen, or
  /// that no rank has used, is left alone, by weight decay too. Every rank calls it.
  void step() {
    step_after(nullptr, [] {});
  }

  void zero_grad() {
    for (const Group& group : groups_) group.parameters.zero_grad();
  }

  /// `backward(loss)`, `step()`, `zero_grad()`. To accumulate, call `backward` on the earlier micro-batches' losses.
  /// On GPUs it is faster than those three calls: gradients are reduced while backward still runs.
  template <AnyTensor Loss>
  void minimize(const Loss& loss) {
    step_after(variable_of(loss)->node.get(), [&] { backward(loss); });
    zero_grad();
  }

  friend OptimizerState state_of(Optimizer& optimizer) {
    OptimizerState all{{}, {{"steps", &optimizer.steps_}}};
    for (std::size_t i = 0; i < optimizer.groups_.size(); ++i) {
      Group& group = optimizer.groups_[i];
      for (const auto& [name, value] : Rule::numbers(group.options))
        all.numbers.push_back({text("groups.", i, ".", name), value});
      auto state = group.states.begin();
      for (const NamedTensor<D>& each : group.parameters) {
        const Variable* parameter = variable_of(each).get();
        for (std::size_t k = 0; k < Rule::state_names.size(); ++k)
          all.tensors.push_back(
              {Rule::state_names[k], parameter, Rule::template state_layout<D>(k, *parameter->array), &(*state)[k]});
        ++state;
      }
    }
    return all;
  }

 protected:
  Optimizer(const Parameters<D>& parameters, const Options& options) { add_group(parameters, options); }

 private:
  struct Group {
    Parameters<D> parameters;
    Options options;
    std::vector<typename Rule::State> states;
  };

  [[nodiscard]] std::size_t checked(std::size_t group) const {
    require(group < groups_.size(), Rule::name, ": no group ", group, " among ", groups_.size());
    return group;
  }

  /// `differentiate` runs the backward from `loss`, which is null if there is none.
  void step_after(const Node* loss, FunctionRef<void()> differentiate) {
    std::vector<const Variable*> trainable;
    for (const Group& group : groups_) collect_trainable(group.parameters, trainable);
    if constexpr (std::same_as<D, Cpu>) {
      differentiate();  // No core is idle meanwhile.
    } else {
      GradientOverlap(loss, trainable).run(differentiate);
    }
    const ScopedEvent event("optimizer", Rule::name);
    reduce_gradients(trainable);
    for (std::size_t i = 0; i < groups_.size(); ++i) {
      Options now = groups_[i].options;
      now.lr = lr(i);
      Rule::check(now);
      update(groups_[i], now);
    }
    ++steps_;
  }

  static void update(Group& group, const Options& options) {
    ParameterShards<typename Rule::State> shards;
    auto state = group.states.begin();
    for (const NamedTensor<D>& each : group.parameters) {
      if (const Array* gradient = gradient_here(*variable_of(each))) {
        variable_of(each)->array->storage->mark_written();
        shards.values.push_back(variable_of(each)->array.get());
        shards.gradients.push_back(gradient);
        shards.states.push_back(&*state);
      }
      ++state;
    }
    Rule::template update<D>(options, shards);
  }

  std::vector<Group> groups_;
  optim::Schedule schedule_;
  std::int64_t steps_ = 0;
};

}  // namespace tessera::detail
