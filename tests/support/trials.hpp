#pragma once

#include <vector>

#include <tessera/testing/computation.hpp>
#include <tessera/testing/trial.hpp>

#include "support/values.hpp"

// What <tessera/testing.hpp> stands on, for the tests that go below it. The tests of ops are built three times, so they
// see only its types, and trials.cpp compiles the rest once.

namespace tessera::test {

using detail::checks::apply_below_types;
using detail::checks::Computation;
using detail::checks::Grid;
using detail::checks::on;
using detail::checks::OperandType;
using detail::checks::Outcome;
using detail::checks::Trial;
using detail::checks::trial_of;
using detail::checks::Variables;

/// Runs all trials in one launch. Throws an `Error` that describes the trial if it fails or if replicas differ.
std::vector<Outcome> run_trials(const Computation& computation, const Grid& grid, const std::vector<Trial>& trials);

}  // namespace tessera::test
