// tests/samples/capture.cpp as it stands, with `Cuda` for `Cpu`.

#include <doctest/doctest.h>

#include <cmath>
#include <stdexcept>
#include <string>
#include <vector>

#include <tessera/cuda.hpp>

namespace tessera::test::cuda_capture_sample {

// NOLINTBEGIN(readability-identifier-naming, bugprone-suspicious-include)
#define Cpu Cuda
#define main \
  unused();  \
  void run_sample
#include "samples/capture.cpp"
#undef main
#undef Cpu
// NOLINTEND(readability-identifier-naming, bugprone-suspicious-include)

TEST_CASE("the sample of capture passes") { CHECK_NOTHROW(run_sample()); }

}  // namespace tessera::test::cuda_capture_sample
