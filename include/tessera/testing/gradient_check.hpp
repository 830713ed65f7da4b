#pragma once

#include <concepts>
#include <cstddef>
#include <string>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/tensor/tensor.hpp>
#include <tessera/testing/computation.hpp>
#include <tessera/testing/difference.hpp>
#include <tessera/testing/run_trials.hpp>
#include <tessera/testing/values.hpp>

namespace tessera::testing {

/// What `check_gradients` compares, and how closely.
struct GradientCheckOptions {
  /// How far each element is moved, either way. Values must lie further than this from any kink.
  double step = 1e-6;
  /// The error allowed, relative to the larger of 1 and the finite difference.
  double tolerance = 1e-7;
  /// How many operands at the end are not checked, because they get no gradient: class weights, say.
  std::size_t constants = 0;
};

}  // namespace tessera::testing

namespace tessera::detail::checks {

/// The slope of `sum(result * upstream)` along each element of one operand.
inline Values central_differences(const Computation& computation, const Trial& exact, std::size_t operand,
                                  const Values& upstream, double step) {
  const Values& values = *exact.operands[operand].values;
  std::vector<Values> moved(2 * values.data.size(), values);
  std::vector<Trial> trials(moved.size(), {.operands = exact.operands, .backward = false});
  for (std::size_t j = 0; j < moved.size(); ++j) {
    moved[j].data[j / 2] += j % 2 == 0 ? step : -step;
    trials[j].operands[operand].values = &moved[j];
  }
  const std::vector<Outcome> results = run_trials(computation, Grid::for_operands(computation, 1), trials);
  Values slopes{values.shape, std::vector<double>(values.data.size())};
  for (std::size_t j = 0; j < slopes.data.size(); ++j)
    for (std::size_t k = 0; k < upstream.data.size(); ++k)
      slopes.data[j] +=
          upstream.data[k] * (results[2 * j][0]->data.at(k) - results[2 * j + 1][0]->data.at(k)) / (2 * step);
  return slopes;
}

inline void compare_with_differences(const Computation& computation, const std::vector<Values>& operands,
                                     const testing::GradientCheckOptions& options) {
  require(options.step > 0, ".step is ", options.step, ". Give a small positive number");
  const Trial exact = trial_of(computation, operands);
  const Outcome outcome = run_trials(computation, Grid::for_operands(computation, 1), {exact})[0];
  const Values upstream = upstream_for(outcome[0]->shape);

  bool checked = false;
  for (std::size_t i = 0; i + options.constants < operands.size(); ++i) {
    if (computation.operands[i].elements->dtype != DtypeId::float64 || exact.operands[i].updated) continue;
    require(outcome[i + 1].has_value(), "gradient ", i,
            " is missing. Write a backward, or count the operand among .constants");
    const Values slopes = central_differences(computation, exact, i, upstream, options.step);
    const std::string fault = difference(*outcome[i + 1], slopes, options.tolerance);
    require(fault.empty(), "gradient ", i, " against finite differences: ", fault, ". Check backward");
    checked = true;
  }
  require(checked,
          "no operand to check is double, and finite differences need its digits. Instantiate the op for double");
}

}  // namespace tessera::detail::checks

namespace tessera::testing {

/// Checks an op's backward against central finite differences of its forward, on one rank, for every `double` operand.
/// Throws an `Error` that names the operand and the first element that differs. `op` is as for `sweep`.
///
/// Forward runs twice for each element, so keep the operands small. Call it outside `launch`.
template <detail::checks::OpSource Op>
void check_gradients(const Op& op, const std::vector<Values>& operands, const GradientCheckOptions& options = {}) {
  using namespace detail::checks;
  constexpr auto floating = floating_results<typename detail::Typed<OpOf<Op>>::Result>;
  for (std::size_t i = 0; i < floating.size(); ++i) {
    if (!floating[i] && detail::Typed<OpOf<Op>>::Results::any_floating) continue;
    run_check("check_gradients", result_name<OpOf<Op>>(i),
              [&] { compare_with_differences(below_types(op, i), operands, options); });
  }
}

/// The same for any function of tensors of the types `X` and `Xs`:
///
///     check_gradients<X, W>([](const X& x, const W& w) { return tanh(matmul(x, w)); }, operands);
template <AnyTensor X, AnyTensor... Xs, std::invocable<X, Xs...> Function>
void check_gradients(const Function& function, const std::vector<Values>& operands,
                     const GradientCheckOptions& options = {}) {
  using namespace detail::checks;
  run_check("check_gradients", "a function",
            [&] { compare_with_differences(on<X, Xs...>(function), operands, options); });
}

}  // namespace tessera::testing
