#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/optim/gradients.hpp>
#include <tessera/optim/split_state.hpp>
#include <tessera/optim/state.hpp>
#include <tessera/optim/update.hpp>

namespace tessera::detail {

/// Parameters that share options, with their state.
///
/// `Rule` supplies `Options` with `lr` and `split_state`, `check(options)`, `numbers(options)`, a `State` for each
/// parameter with an array for each of `state_names`, `state_layout<D>(index, layout of the values)`, and
/// `update<D>(options, shards)`. It sees shards only, so split state and masters come with any rule.
template <class D, class Rule>
class ParameterGroup {
 public:
  Rule::Options options;

  ParameterGroup(const Parameters<D>& parameters, const Rule::Options& given)
      : options(given), parameters_(parameters), slots_(parameters.size()) {
    Rule::check(options);
    require(parameters.size() > 0, Rule::name, ": no parameters. Name them in the module's describe()");
    for (const NamedTensor<D>& each : parameters) {
      require(each.requires_grad() || variable_of(each)->frozen, Rule::name, ": the parameter \"", each.name(),
              "\" collects no gradient, so it would never learn. Make it with nn::parameter(x), or freeze it");
      options.split_state = options.split_state || each.splits_state();
    }
    splits_state_ = options.split_state;
  }

  [[nodiscard]] const Parameters<D>& parameters() const { return parameters_; }
  [[nodiscard]] std::int64_t size() const { return std::ssize(slots_); }
  [[nodiscard]] const Variable& parameter(std::int64_t i) const { return *variable_of(parameters_.begin()[i]); }

  [[nodiscard]] bool splits_state() const {
    require(options.split_state == splits_state_, Rule::name,
            ": split_state cannot change. Make another optimizer, and carry the state over with a checkpoint");
    return splits_state_;
  }

  /// Updates those of the parameters `which` that have a gradient here. It is reduced, or with split state scattered.
  void update(double lr, const double* factor, Range which) {
    typename Rule::Options now = options;
    now.lr = lr;
    Rule::check(now);
    ParameterShards<typename Rule::State> shards;
    shards.factor = factor;
    List<Part> parts;
    for (std::int64_t i = which.begin; i < which.end; ++i) {
      const Array* gradient = gradient_here(parameter(i));
      if (gradient == nullptr) continue;
      const ArrayPtr& whole = parameter(i).array;
      whole->storage->mark_written();
      const ArrayPtr values = splits_state_ ? convert_array(whole, gradient->layout, "step") : whole;
      if (values != whole) parts.push_back({whole.get(), values});
      Slot& slot = slots_[static_cast<std::size_t>(i)];
      if (has_master(*whole) && !slot.master) slot.master = zero_array(wide_layout<D>(values->layout));
      shards.values.push_back(values.get());
      shards.gradients.push_back(gradient);
      shards.masters.push_back(slot.master.get());
      shards.states.push_back(&slot.state);
    }
    Rule::template update<D>(now, shards);
    for (auto& [whole, part] : parts) copy_shard(*whole, *convert_array(std::move(part), whole->layout, "step"));
  }

  void list_state(const std::string& name, OptimizerState& all) {
    for (const auto& [option, value] : Rule::numbers(options)) all.numbers.push_back({text(name, ".", option), value});
    for (std::int64_t i = 0; i < size(); ++i) {
      const Array& whole = *parameter(i).array;
      const Layout values = splits_state_ ? divided_layout(whole.layout) : whole.layout;
      Slot& slot = slots_[static_cast<std::size_t>(i)];
      for (std::size_t k = 0; k < Rule::state_names.size(); ++k)
        all.tensors.push_back(
            {Rule::state_names[k], &parameter(i), Rule::template state_layout<D>(k, values), &slot.state[k]});
      if (has_master(whole)) all.tensors.push_back({"master", &parameter(i), wide_layout<D>(values), &slot.master});
    }
  }

 private:
  struct Slot {
    Rule::State state;
    ArrayPtr master;
  };

  struct Part {
    const Array* whole;  ///< The parameter that it is a copy from.
    ArrayPtr values;
  };

  static bool has_master(const Array& values) { return values.elements().size < sizeof(float); }

  Parameters<D> parameters_;
  List<Slot> slots_;
  bool splits_state_ = false;
};

}  // namespace tessera::detail
