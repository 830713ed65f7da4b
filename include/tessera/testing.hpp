#pragma once

// Checks for ops of your own. They throw `Error`, so they suit any test framework, or none.

#include <tessera/testing/gradient_check.hpp>
#include <tessera/testing/samples.hpp>
#include <tessera/testing/sweep.hpp>
#include <tessera/testing/values.hpp>
