#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/nn/parameters.hpp>
#include <tessera/optim/rule.hpp>
#include <tessera/optim/state.hpp>
#include <tessera/optim/update.hpp>
#include <tessera/optim/whole_update.hpp>
#include <tessera/parallel/buckets/conversions.hpp>
#include <tessera/parallel/reduce_gradients.hpp>
#include <tessera/parallel/split_state.hpp>

namespace tessera::detail {

/// Parameters that share options, with their state. The rule sees elements only, so split state and masters come with
/// any rule.
template <class D, optim::UpdateRule Rule>
class ParameterGroup {
 public:
  Rule::Options options;

  ParameterGroup(const Parameters<D>& parameters, const Rule::Options& given)
      : options(given), parameters_(parameters), states_(parameters.size()) {
    check(options);
    require(parameters.size() > 0, Rule::name, ": no parameters. Name them in the module's describe()");
    for (const NamedTensor<D>& each : parameters) {
      Variable& variable = *variable_of(each);
      require(variable.node || variable.frozen, Rule::name, ": the parameter \"", each.name(),
              "\" collects no gradient, so it would never learn. Make it with nn::parameter(x), or freeze it");
      variable.has_optimizer = true;
      if (variable.node) variable.node->has_optimizer = true;
      splits_state_ = splits_state_ || each.splits_state();
    }
    if constexpr (has_split_option) options.split_state = splits_state_ = splits_state_ || options.split_state;
  }

  [[nodiscard]] const Parameters<D>& parameters() const { return parameters_; }
  [[nodiscard]] std::int64_t size() const { return std::ssize(states_); }
  [[nodiscard]] const Variable& parameter(std::int64_t i) const { return *variable_of(parameters_.begin()[i]); }

  [[nodiscard]] bool splits_state() const {
    require(keeps_split_option(), Rule::name,
            ": split_state cannot change. Make another optimizer, and carry the state over with a checkpoint");
    return splits_state_;
  }

  [[nodiscard]] bool keeps_split_option() const {
    if constexpr (has_split_option) {
      return options.split_state == splits_state_;
    } else {
      return true;
    }
  }

  static bool keeps_state([[maybe_unused]] const Rule::Options& given) {
    if constexpr (may_keep_no_state) {
      return Rule::keeps_state(given);
    } else {
      return true;
    }
  }

  static void check(const Rule::Options& given) {
    if constexpr (requires { Rule::check(given); }) Rule::check(given);
    require(given.lr >= 0 && std::isfinite(given.lr), Rule::name, ": lr ", given.lr, " must be finite and 0 or more");
  }

  /// Updates those of the parameters `which` that have a gradient here. It is reduced, or with split state scattered.
  /// `replayed` is as in `BeginStep`.
  void update(double lr, const double* factor, Range which, const void* replayed = nullptr) {
    typename Rule::Options now = options;
    now.lr = lr;
    check(now);
    const bool stateful = keeps_state(now);
    ParameterShards<states> shards;
    shards.factor = factor;
    shards.options = replayed;
    List<BucketItem> parts;
    for (std::int64_t i = which.begin; i < which.end; ++i) {
      const Array* gradient = gradient_here(parameter(i));
      if (gradient == nullptr) continue;
      const ArrayPtr& whole = parameter(i).array;
      whole->mark_written();
      const ArrayPtr values = splits_state_ ? own_part(whole, *gradient) : whole;
      if (values != whole) parts.push_back({.array = values, .to = whole->layout, .into = whole});
      State& state = states_[static_cast<std::size_t>(i)];
      if (has_master(*whole) && !state.master) state.master = zero_array(wide_layout(values->layout));
      if (stateful) complete(state, values->layout);
      shards.values.push_back(values.get());
      shards.gradients.push_back(gradient);
      shards.states.push_back(&state);
    }
    if (stateful) {
      run_updates<D, Rule>(now, shards, std::make_index_sequence<states>());
    } else if constexpr (may_keep_no_state) {
      run_updates<D, Rule>(now, shards, std::index_sequence<>());
    }
    if (!parts.empty()) convert_in_buckets(std::move(parts), "step");
  }

  void list_state(const std::string& name, OptimizerState& all) {
    all.numbers.push_back({text(name, ".lr"), &options.lr});
    for (const auto& [option, value] : Rule::describe(options)) all.numbers.push_back({text(name, ".", option), value});
    for (std::int64_t i = 0; i < size(); ++i) {
      const Array& whole = *parameter(i).array;
      const Layout values = splits_state_ ? divided_layout(whole.layout) : whole.layout;
      State& state = states_[static_cast<std::size_t>(i)];
      for (std::size_t k = 0; k != states; ++k)
        all.tensors.push_back({Rule::state[k], &parameter(i), wide_layout(values), &state.arrays[k]});
      all.tensors.push_back({"step", &parameter(i), steps_layout(values), &state.steps});
      if (has_master(whole)) all.tensors.push_back({"master", &parameter(i), wide_layout(values), &state.master});
    }
  }

 private:
  static constexpr std::size_t states = Rule::state.size();
  static constexpr bool has_split_option = requires(Rule::Options given) { given.split_state; };
  static constexpr bool may_keep_no_state = requires(Rule::Options given) { Rule::keeps_state(given); };
  using State = ParameterState<states>;

  static bool has_master(const Array& values) { return values.elements().wide != nullptr; }

  /// What this rank updates of `whole`: the part whose `gradient` it has. The host does so where that lies, if it can.
  static ArrayPtr own_part(const ArrayPtr& whole, const Array& gradient) {
    if (D::asynchronous || gradient.distribution() == whole->distribution() || gradient.count() == 0 ||
        !whole->is_dense(gradient.box))
      return convert_array(whole, gradient.layout, "step");
    return make_array(whole->layout.with(gradient.distribution()),
                      std::make_shared<Storage>(whole->data_at(gradient.box)));
  }

  static Layout wide_layout(const Layout& values) {
    return values.elements->wide != nullptr ? values.with(*values.elements->wide) : values;
  }

  static Layout steps_layout(const Layout& values) {
    const Distribution& where = values.distribution;
    return layout_of<D, double, Contiguous<0>>({{}, where.mesh, MeshSbp{{}, where.sbp.mesh_axes}});
  }

  /// Makes what is missing, as any part may be after a load. Arrays without a count of steps have had at least one, and
  /// a count without arrays starts again.
  static void complete(State& state, const Layout& values) {
    double steps = 0;
    for (ArrayPtr& array : state.arrays) {
      if (array) steps = 1;
      if (!array) array = zero_array(wide_layout(values));
    }
    if (state.steps && (steps > 0 || states == 0)) return;
    state.steps = make_array(steps_layout(values));
    D::map({1}, Constant<double>{steps}, View<double*>{static_cast<double*>(state.steps->data()), {1}});
  }

  Parameters<D> parameters_;
  List<State> states_;
  bool splits_state_ = false;
};

}  // namespace tessera::detail
