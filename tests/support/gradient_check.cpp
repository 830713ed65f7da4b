#include "support/gradient_check.hpp"

namespace tessera::test {

Verdict check_gradients(const Computation& computation, const std::vector<Values>& operands, std::size_t constants) {
  constexpr double step = 1e-6;
  const Grid alone = Grid::for_operands(computation, 1);
  const Trial exact = trial_of(computation, operands);
  const Outcome outcome = run_trials(computation, alone, {exact})[0];
  const std::vector<double> upstream = upstream_for(outcome[0]->shape).data;

  Verdict verdict{"no operand is double"};
  for (std::size_t i = 0; i + constants < operands.size(); ++i) {
    if (computation.operands[i].elements->dtype != "double") continue;
    std::vector<Values> moved(2 * operands[i].data.size(), operands[i]);
    std::vector<Trial> trials(moved.size(), {.operands = exact.operands, .backward = false});
    for (std::size_t j = 0; j < moved.size(); ++j) {
      moved[j].data[j / 2] += j % 2 == 0 ? step : -step;
      trials[j].operands[i].values = &moved[j];
    }
    const std::vector<Outcome> results = run_trials(computation, alone, trials);
    Values slopes{operands[i].shape, std::vector<double>(operands[i].data.size())};
    for (std::size_t j = 0; j < slopes.data.size(); ++j)
      for (std::size_t k = 0; k < upstream.size(); ++k)
        slopes.data[j] += upstream[k] * (results[2 * j][0]->data[k] - results[2 * j + 1][0]->data[k]) / (2 * step);
    verdict = outcome[i + 1] ? compare(*outcome[i + 1], slopes, 1e-7) : Verdict{"missing"};
    if (!verdict) return {detail::text("gradient ", i, " against finite differences: ", verdict.fault)};
  }
  return verdict;
}

}  // namespace tessera::test
