#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <tessera/comm/placement.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/optim/early_updates.hpp>
#include <tessera/optim/gradient_factor.hpp>
#include <tessera/optim/group.hpp>
#include <tessera/optim/replayed_steps.hpp>
#include <tessera/optim/rule.hpp>
#include <tessera/optim/schedules.hpp>
#include <tessera/optim/state.hpp>
#include <tessera/parallel/agreement.hpp>
#include <tessera/parallel/micro_batches.hpp>
#include <tessera/parallel/overlap.hpp>
#include <tessera/parallel/pipeline/stages.hpp>
#include <tessera/parallel/reduce_gradients.hpp>
#include <tessera/parallel/split_state.hpp>
#include <tessera/parallel/zero3/plan.hpp>
#include <tessera/tensor/backward.hpp>

namespace tessera::optim {

/// Gives the scalar loss of micro-batch `i`.
template <class F>
concept MicroBatchLoss =
    AnyTensor<std::invoke_result_t<const F&, int>> && std::invoke_result_t<const F&, int>::axes == 0;

/// Trains parameters by an `UpdateRule`, ours or yours. `Sgd`, `Adam` and `AdamW` derive from it.
template <DevicePolicy D, UpdateRule Rule>
class Optimizer {
 public:
  using Options = Rule::Options;  ///< Such as `SgdOptions`.

  /// The parameters are group 0.
  explicit Optimizer(const Parameters<D>& parameters, const Options& options = {}) { add_group(parameters, options); }

  /// Adds parameters with options of their own. The constructor's are group 0.
  void add_group(const Parameters<D>& parameters, const Options& options) {
    for (const Group& group : groups_)
      for (const NamedTensor<D>& each : parameters)
        require(!group.parameters().contains(each), Rule::name, ": the parameter \"", each.name(),
                "\" is in two groups. Leave it out of one");
    detail::stay_eager("makes an optimizer, or adds a group");
    groups_.push_back(Group(parameters, options));
    detail::WeightPlan plan;
    for (const Group& group : groups_)
      for (const NamedTensor<D>& each : group.parameters()) plan.add(each.name(), *variable_of(each));
    set_16_bit_reduction(keeps_width_);
  }

  /// A group's options, which may be changed between steps.
  [[nodiscard]] Options& options(std::size_t group = 0) {
    detail::stay_eager("uses an optimizer's options. Do that between steps");
    return groups_[checked(group)].options;
  }

  /// From now on, each step's learning rates are the groups' times `schedule(steps())`.
  void set_schedule(Schedule schedule) {
    detail::stay_eager("calls set_schedule");
    schedule_ = std::move(schedule);
  }

  /// From now on, each step scales the gradients so that their global norm is at most `max_norm`. Unlike
  /// `clip_grad_norm_`, it knows of loss scaling and split state, and takes no pass of its own to scale.
  void set_max_grad_norm(double max_norm) { factor_.set_max_norm(max_norm); }

  /// From now on, this optimizer's `backward` and `minimize` scale the loss, so that small `Half` gradients survive. A
  /// step whose gradients have overflowed on any rank is skipped on all, and lowers the scale.
  void set_loss_scaling(const LossScalingOptions& options = {}) { factor_.set_scaling(options); }

  /// From now on, GPUs send the gradients of 16-bit parameters in 16 bits, where they would widen them to `float`. That
  /// halves the bytes, but a sum over more than two ranks is rounded after each addition. Call it on every rank.
  void set_16_bit_reduction(bool wanted = true) {
    detail::stay_eager("calls set_16_bit_reduction");
    keeps_width_ = wanted;
    for (const Group& group : groups_)
      for (const NamedTensor<D>& each : group.parameters())
        if (detail::Variable& parameter = *variable_of(each); std::exchange(parameter.keeps_width, wanted) != wanted)
          parameter.array->storage->count_outer_change();
  }

  /// The learning rate of a group's next step.
  [[nodiscard]] double lr(std::size_t group = 0) const {
    detail::stay_eager("reads an optimizer's lr(). Do that between steps");
    return lr_at(checked(group), steps_);
  }

  /// The steps taken so far, skipped ones too.
  [[nodiscard]] std::int64_t steps() const {
    detail::stay_eager("reads an optimizer's steps(). Do that between steps");
    return steps_;
  }

  /// The factor on the next loss: 1 without loss scaling. It waits for the device.
  [[nodiscard]] double loss_scale() const { return factor_.read("loss_scale", detail::StepNumber::scale); }
  /// Those whose gradients overflowed under loss scaling. It waits for the device.
  [[nodiscard]] std::int64_t skipped_steps() const {
    return static_cast<std::int64_t>(factor_.read("skipped_steps", detail::StepNumber::skipped));
  }
  /// Of the last step's gradients, unscaled and before clipping. It waits for the device.
  [[nodiscard]] double last_grad_norm() const {
    require(factor_.is_needed(), Rule::name, ": only clipping and loss scaling take the norm. Use optim::grad_norm");
    return factor_.read("last_grad_norm", detail::StepNumber::norm);
  }

  /// `backward(loss)`, times the loss scale.
  template <AnyTensor Loss>
  void backward(const Loss& loss) {
    static_assert(Loss::axes == 0, "An optimizer needs a scalar loss. Reduce it with sum or mean.");
    differentiate<Loss>(*variable_of(loss), nullptr);
  }

  /// The backward of the whole batch's loss, which it returns. `loss_of(i)` gives that of micro-batch `i`, and every
  /// rank calls it for each in order. Several stages work on different micro-batches at once, one forward, one
  /// backward.
  template <int N, MicroBatchLoss LossOf>
  std::invoke_result_t<const LossOf&, int> backward(const Stages<N>& stages, const MicroBatches& micro_batches,
                                                    const LossOf& loss_of) {
    return run_micro_batches(stages, micro_batches, loss_of, false);
  }
  /// The same on one stage.
  template <int N, MicroBatchLoss LossOf>
  std::invoke_result_t<const LossOf&, int> backward(const Placement<N>& placement, const MicroBatches& micro_batches,
                                                    const LossOf& loss_of) {
    return backward(Stages<N>(placement), micro_batches, loss_of);
  }

  /// Reduces the gradients that have added up since `zero_grad`, and updates the parameters. One that is frozen, or
  /// that no rank has used, is left alone, by weight decay too. Every rank calls it.
  void step() {
    step_after(nullptr, [] {});
  }

  /// Frees the gradients of all groups.
  void zero_grad() {
    if constexpr (D::asynchronous) Replayed::of(*this);
    for (const Group& group : groups_)
      for (const NamedTensor<D>& each : group.parameters())
        if (each.requires_grad()) variable_of(each)->node->gradient = nullptr;
    seeded_ = false;
  }

  /// `backward(loss)`, `step()`, `zero_grad()`. It is faster than those three calls: while backward still runs, GPUs
  /// and MPI ranks reduce gradients, and a lone `Cpu` rank updates parameters. So if backward throws, some parameters
  /// may have taken the step, and a rank cannot rejoin the others with `step()`.
  template <AnyTensor Loss>
  void minimize(const Loss& loss) {
    step_after(variable_of(loss)->node.get(), [&] { backward(loss); });
    zero_grad();
  }

  /// The same for micro-batches.
  template <int N, MicroBatchLoss LossOf>
  std::invoke_result_t<const LossOf&, int> minimize(const Stages<N>& stages, const MicroBatches& micro_batches,
                                                    const LossOf& loss_of) {
    const auto loss = run_micro_batches(stages, micro_batches, loss_of, true);
    zero_grad();
    return loss;
  }
  /// The same on one stage.
  template <int N, MicroBatchLoss LossOf>
  std::invoke_result_t<const LossOf&, int> minimize(const Placement<N>& placement, const MicroBatches& micro_batches,
                                                    const LossOf& loss_of) {
    return minimize(Stages<N>(placement), micro_batches, loss_of);
  }

  /// \cond
  friend detail::OptimizerState state_of(Optimizer& optimizer) {
    detail::OptimizerState all{{}, {{"steps", &optimizer.steps_}}};
    optimizer.factor_.list_state(all.numbers);
    for (std::size_t i = 0; i < optimizer.groups_.size(); ++i) {
      optimizer.groups_[i].list_state(detail::text("groups.", i), all);
      all.group_ends.push_back(all.tensors.size());
    }
    return all;
  }
  /// \endcond

 private:
  using Group = detail::ParameterGroup<D, Rule>;
  using Replayed = detail::ReplayedSteps<Optimizer>;
  friend Replayed;

  [[nodiscard]] double lr_at(std::size_t group, std::int64_t step) const {
    return groups_[group].options.lr * (schedule_ ? schedule_(step) : 1);
  }

  [[nodiscard]] std::size_t checked(std::size_t group) const {
    require(group < groups_.size(), Rule::name, ": no group ", group, " among ", groups_.size());
    return group;
  }

  template <class Loss>
  void differentiate(const detail::Variable& loss, const double* weight) {
    static_assert(std::same_as<typename Loss::Device, D>,
                  "The loss is on another device than the optimizer. Move it with to_device<D>(loss).");
    seeded_ = true;
    detail::backward_from(loss, factor_.template seed<typename Loss::Dtype>(loss.array->layout, weight), {});
  }

  template <int N, class LossOf, class Loss = std::invoke_result_t<const LossOf&, int>>
  Loss run_micro_batches(const Stages<N>& stages, const MicroBatches& batches, const LossOf& loss_of, bool steps) {
    const auto forward = [&](int i) -> detail::VariablePtr { return variable_of(loss_of(i)); };
    const auto backward = [&](const detail::Variable& loss, const double* weight, bool completes) {
      const auto run = [&] { differentiate<Loss>(loss, weight); };
      if (completes && std::exchange(steps, false)) return step_after(loss.node.get(), run);
      run();
    };
    const Loss whole(detail::MicroBatchRun<D, typename Loss::Dtype>(batches).run(stages, forward, backward));
    if (steps) step();
    return whole;
  }

  [[nodiscard]] detail::StepAgreement<> agreement() {
    detail::StepAgreement<> shared(Rule::name);
    factor_.add_options(shared);
    for (std::size_t g = 0; g < groups_.size(); ++g) {
      bool is_global = false;
      for (const NamedTensor<D>& each : groups_[g].parameters())
        is_global = shared.add_parameter(each.name(), *variable_of(each)->array) || is_global;
      if (!is_global) continue;
      shared.add_option("lr", lr_at(g, steps_), static_cast<int>(g));
      for (const NamedOption& option : Rule::describe(groups_[g].options))
        shared.add_option(option.name, detail::number_of(option), static_cast<int>(g));
    }
    return shared;
  }

  /// Runs `differentiate` and updates parameters meanwhile, but none where a factor depends on all the gradients.
  void update_early(const detail::Node* loss, detail::FunctionRef<void()> differentiate) {
    if (loss == nullptr || factor_.is_needed()) return differentiate();
    detail::EarlyUpdates early(loss);
    for (std::size_t g = 0; g < groups_.size(); ++g) {
      const Group& group = groups_[g];
      for (std::int64_t i = 0; i < group.size() && !group.splits_state(); ++i)
        if (detail::EarlyUpdates::suits(group.parameter(i))) early.add(group.parameter(i), g, i);
    }
    early.run(differentiate,
              [&](std::size_t g, std::int64_t i) { groups_[g].update(lr_at(g, steps_), nullptr, {i, i + 1}); });
  }

  /// `differentiate` runs the backward from `loss`, which is null if there is none.
  void step_after(const detail::Node* loss, detail::FunctionRef<void()> differentiate) {
    detail::List<const detail::Variable*> whole;
    detail::List<const detail::Variable*> split;
    for (const Group& group : groups_)
      detail::collect_trainable(group.parameters(), group.splits_state() ? split : whole);
    detail::List<const detail::Variable*> all = whole;
    for (const detail::Variable* each : split) all.push_back(each);
    detail::StepAgreement<> shared = agreement();
    const detail::Current<detail::RanksAlike> known(shared.alike);
    const detail::PendingStep step{loss, differentiate, whole, split};
    if constexpr (D::asynchronous) {
      shared.check_before_backward(writes_, loss, all);
      detail::reduce_during_backward(step, nullptr);
    } else if (const detail::Communicator* carrier = shared.between_processes()) {
      shared.check_before_backward(writes_, loss, all);
      detail::reduce_between_processes(step, carrier);
    } else {
      update_early(loss, differentiate);  // Threads have no link to wait for, so they gain nothing by reducing early.
    }
    const detail::ScopedEvent event("optimizer", Rule::name);
    for (const detail::Variable* each : all)
      require(!factor_.scales() || seeded_ || !each->node->gradient, Rule::name,
              ": these gradients lack the loss scale. Call optimizer.backward(loss), not backward(loss)");
    shared.check_after_backward(writes_, all);
    detail::reduce_gradients(whole);
    detail::reduce_gradients(split, &detail::divided_layout);
    const double* factor = factor_.decide(all, !split.empty());
    for (std::size_t i = 0; i < groups_.size(); ++i)
      groups_[i].update(lr_at(i, steps_), factor, {0, groups_[i].size()}, replayed_options(i));
    writes_ = shared.settled_writes();
    ++steps_;
  }

  /// See `BeginStep::replayed`. A step asks for each group's, in order.
  const void* replayed_options([[maybe_unused]] std::size_t group) {
    if constexpr (D::asynchronous) {
      if (Replayed* replayed = Replayed::of(*this)) return replayed->place_options(group);
    }
    return nullptr;
  }

  detail::Lifetime lifetime_;
  detail::List<Group> groups_;
  Schedule schedule_;
  detail::GradientFactor<D> factor_;
  std::int64_t steps_ = 0;
  std::int64_t writes_ = 0;  // To replicated parameters, up to the end of the last step.
  bool keeps_width_ = false;
  bool seeded_ = false;  // Whether the gradients come from this optimizer's `backward`.
};

}  // namespace tessera::optim
