#include "support/trials.hpp"

#include <tessera/testing.hpp>

#include "support/gradient_check.hpp"
#include "support/sweep.hpp"

namespace tessera::test {

std::vector<Outcome> run_trials(const Computation& computation, const Grid& grid, const std::vector<Trial>& trials) {
  return detail::checks::run_trials(computation, grid, trials);
}

Verdict sweep_computation(const Computation& computation, const std::vector<Values>& operands) {
  return verdict_of([&] { detail::checks::Sweep(computation, operands, {.max_layouts = sweep_limit}).run(); });
}

Verdict check_gradients(const Computation& computation, const std::vector<Values>& operands, std::size_t constants) {
  return verdict_of([&] { detail::checks::compare_with_differences(computation, operands, {.constants = constants}); });
}

}  // namespace tessera::test
