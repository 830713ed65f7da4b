#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include <tessera/core/on_demand.hpp>

namespace tessera {
namespace optim {

/// One of a rule's options, with the name that it has in checkpoints and messages.
struct NamedOption {
  std::string_view name;                              ///< Such as "beta1".
  std::variant<double*, std::int64_t*, bool*> value;  ///< Points into the options.
};

/// What a rule's `gain` is told. It is of the global tensor, however that is split.
struct WholeParameter {
  std::int64_t rows;      ///< The extent of its first axis.
  std::int64_t columns;   ///< The elements of a row.
  double norm;            ///< The 2-norm of its values.
  double direction_norm;  ///< That of their directions, after any `transform`.
};

/// The arithmetic of an optimizer, for one element. `Optimizer<D, Rule>` adds groups, schedules, clipping, loss
/// scaling, masters, split state and checkpoints.
///
///     struct Options { double lr = ...; ... };                       // an aggregate
///     static constexpr std::string_view name;
///     static constexpr std::array state{"exp_avg", ...};             // kept for each element, and zero at first
///     static std::vector<NamedOption> describe(Options&);            // all but lr
///     TESSERA_HOST_DEVICE Rule(const Options&, std::int64_t step);   // a parameter's steps count from 1
///     template <class W>                                             // float or double
///     TESSERA_HOST_DEVICE W operator()(W value, W gradient, W&... state) const;   // returns the new value
///
/// The rule is made on the device, once for each parameter and step, from options whose `lr` includes the schedule.
///
/// It may add `static void check(const Options&)`, which throws for bad ones, and a `bool split_state` among the
/// options. With `static bool keeps_state(const Options&)`, it is called without any state where that gives false. With
/// `static constexpr bool heavy = true`, the `Cpu` compiles it for each instruction set.
///
/// A rule that looks at a whole parameter, as LAMB and Muon do, has these in place of that call:
///
///     template <class W> TESSERA_HOST_DEVICE W direction(W value, W gradient, W&... state) const;
///     template <class W> static void transform(Shard<D, W, Contiguous<2>>& directions);   // optional; gets them all
///     TESSERA_HOST_DEVICE double gain(const WholeParameter&) const;                       // multiplies each direction
///     template <class W> TESSERA_HOST_DEVICE W operator()(W value, W direction) const;    // returns the new value
template <class Rule>
concept UpdateRule = std::is_trivially_copyable_v<Rule> && requires(typename Rule::Options options) {
  { Rule::name } -> std::convertible_to<std::string_view>;
  { options.lr } -> std::same_as<double&>;
  { Rule::describe(options) } -> std::same_as<std::vector<NamedOption>>;
  Rule::state.size();
  Rule(options, std::int64_t{1});
};

}  // namespace optim

namespace detail {

template <class Rule>
concept WholeTensorRule = requires(const Rule& rule, const optim::WholeParameter& whole) { rule.gain(whole); };

template <class = OnDemand>
double number_of(const optim::NamedOption& option) {
  if (const auto* real = std::get_if<double*>(&option.value)) return **real;
  if (const auto* whole = std::get_if<std::int64_t*>(&option.value)) return static_cast<double>(**whole);
  return **std::get_if<bool*>(&option.value) ? 1 : 0;
}

}  // namespace detail
}  // namespace tessera
