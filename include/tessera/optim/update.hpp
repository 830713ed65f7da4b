#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/jobs.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/loops/kernel_value.hpp>
#include <tessera/device/loops/wide_pack.hpp>
#include <tessera/device/streaming.hpp>
#include <tessera/optim/rule.hpp>

// The one pass over memory that every optimizer makes. A rule supplies only the arithmetic of one element.

namespace tessera::detail {

/// As a factor on the gradients: the step is skipped.
inline constexpr double skip_step = -1;

/// What a rank keeps for its part of a parameter. Each array is null until an update needs it.
template <std::size_t States>
struct ParameterState {
  std::array<ArrayPtr, States> arrays;
  ArrayPtr steps;   ///< A `double`. Each parameter counts its own, since one that is unused takes none.
  ArrayPtr master;  ///< For 16-bit values.
};

/// What one rank has of the parameters of a group that take a step, entry by entry.
template <std::size_t States>
struct ParameterShards {
  List<const Array*> values;
  List<const Array*> gradients;
  List<const ParameterState<States>*> states;
  const double* factor = nullptr;  ///< On all gradients, as a `KernelFactor`.
  const void* options = nullptr;   ///< See `BeginStep::replayed`.
};

/// Counts a parameter's step and makes its rule. Only the device knows whether the step is skipped.
template <class D, class Rule>
struct BeginStep {
  Rule::Options options;
  KernelFactor<D> factor;
  double* steps;  ///< Null for a rule that keeps no state.
  Rule* rule;
  const Rule::Options* replayed;  ///< In a recorded step, the options of each replay.

  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    const double step = steps != nullptr ? *steps + 1 : 1;
    if (steps != nullptr && !(factor.get() < 0)) *steps = step;
    const typename Rule::Options now = replayed != nullptr ? *replayed : options;
    *rule = Rule(now, static_cast<std::int64_t>(step));
  }

  void compare(const auto& note) const { note(factor, steps); }
};

template <class Rule>
concept HeavyRule = Rule::heavy;

/// A 16-bit value is the rounding of its `float` master, which collects steps too small for it. A master that does not
/// round to its value is stale, since the parameter is new or was written from outside, and starts again from the
/// value.
template <class D, class T, class Rule, std::size_t... State>
struct UpdateKernel {
  using W = Wide<T>;
  static constexpr std::size_t width = 16 / sizeof(T);
  static constexpr bool is_light = !HeavyRule<Rule> && !std::same_as<T, BFloat16>;
  T* values;
  const T* gradients;
  W* masters;
  std::array<W*, sizeof...(State)> state;
  KernelFactor<D> factor;
  KernelValue<D, Rule> rule;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    const auto scale = static_cast<W>(factor.get());
    if (D::asynchronous && scale < 0) return;
    W value = widen(values[i]);
    if constexpr (Narrow<T>) value = refined(value, masters[i]);
    value = rule.get()(value, scale * widen(gradients[i]), state[State][i]...);
    if constexpr (Narrow<T>) masters[i] = value;
    values[i] = convert<T>(value);
  }

  [[nodiscard]] bool is_aligned() const { return start_packs<width>(values, gradients, masters, state[State]...); }

  TESSERA_HOST_DEVICE void on_pack(std::int64_t pack) const {
    const auto scale = static_cast<W>(factor.get());
    if (scale < 0) return;
    const Rule own = rule.get();
    const WidePack<T, width> value = load_pack<width>(values, pack), gradient = load_pack<width>(gradients, pack);
    [[maybe_unused]] std::array<WidePack<W, width>, sizeof...(State)> kept{load_pack<width>(state[State], pack)...};
    WidePack<W, width> exact{};
    if constexpr (Narrow<T>) exact = load_pack<width>(masters, pack);
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < width; ++lane) {
      const W start = Narrow<T> ? refined(widen(value.lanes[lane]), exact.lanes[lane]) : widen(value.lanes[lane]);
      exact.lanes[lane] = own(start, scale * widen(gradient.lanes[lane]), kept[State].lanes[lane]...);
    }
    (store_pack(state[State], pack, kept[State].lanes), ...);
    if constexpr (Narrow<T>) store_pack(masters, pack, exact.lanes);
    store_pack(values, pack, exact.lanes);
  }

  [[gnu::always_inline]] TESSERA_HOST_DEVICE static W refined(W value, W master) {
    return widen(convert<T>(master)) == value ? master : value;
  }
};

/// Makes the rule of each of the shards.
template <class D, class Rule, std::size_t States>
void begin_steps(const typename Rule::Options& options, const ParameterShards<States>& shards, Rule* rules) {
  const KernelFactor<D> factor(shards.factor);
  List<Job<BeginStep<D, Rule>>> beginnings;
  for (std::size_t i = 0; i < shards.states.size(); ++i) {
    const ArrayPtr& steps = shards.states[i]->steps;
    beginnings.push_back({1,
                          {options, factor, steps ? static_cast<double*>(steps->data()) : nullptr, rules + i,
                           static_cast<const Rule::Options*>(shards.options)}});
  }
  D::for_each_of(beginnings);
}

/// Updates the shards by `Rule`, which gets the state arrays `State`.
template <class D, class Rule, std::size_t States, std::size_t... State>
  requires(!WholeTensorRule<Rule>)
void run_updates(const typename Rule::Options& options, const ParameterShards<States>& shards,
                 std::index_sequence<State...> /*used*/) {
  const KernelFactor<D> factor(shards.factor);
  if (!D::asynchronous && factor.get() < 0) return;
  const Scratch<D, Rule> rules(std::ssize(shards.states));
  begin_steps<D>(options, shards, rules.data());

  const auto job = [&]<class T>(T, std::size_t i) {
    using W = Wide<T>;
    [[maybe_unused]] const ParameterState<States>& own = *shards.states[i];
    return dense_job<D>(shards.values[i]->count(),
                        UpdateKernel<D, T, Rule, State...>{static_cast<T*>(shards.values[i]->data()),
                                                           static_cast<const T*>(shards.gradients[i]->data()),
                                                           Narrow<T> ? static_cast<W*>(own.master->data()) : nullptr,
                                                           {static_cast<W*>(own.arrays[State]->data())...},
                                                           factor,
                                                           KernelValue<D, Rule>(rules.data() + i)});
  };
  run_by_dtype<Streaming<D>>(shards.values, job);
}

}  // namespace tessera::detail
