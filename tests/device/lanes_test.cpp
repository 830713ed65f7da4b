#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include <tessera/core/function_ref.hpp>
#include <tessera/device/cpu/loops/rows.hpp>
#include <tessera/ops/detail/dual_functions.hpp>
#include <tessera/ops/detail/fused_kernels.hpp>
#include <tessera/ops/remainder.hpp>

// The formulas on registers of `float` against the same ones in `double`, over all magnitudes and each instruction set.

namespace tessera::test::device_lanes {

using namespace detail;

const std::vector<float>& arguments() {
  static const std::vector<float> all = [] {
    std::vector<float> list{0, -0.F, 1, -1, 0.5, 2, -2, 3, 88.5, 89.25, -100, INFINITY, -INFINITY, NAN};
    for (std::uint64_t bits = 1; bits < 1ULL << 32U; bits += 1000003)
      list.push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
    for (int i = -2000; i < 2000; ++i) list.push_back(static_cast<float>(i) * 0.00731F);
    return list;
  }();
  return all;
}

using Row = RowOperand<const float*>;

/// The first result that is off by more than `tolerance`, relative to the larger of itself and `floor`.
std::string miss_in_rows(FunctionRef<void(std::int64_t, RowOperand<float*>, Row, Row)> run,
                         FunctionRef<double(float, float)> exact, double tolerance, double floor) {
  const std::vector<float>& x = arguments();
  std::vector<float> y(x.size());
  std::string miss;
  const InstructionSet best = instruction_set();
  for (const InstructionSet set : {InstructionSet::baseline, best}) {
    instruction_set() = set;
    for (std::size_t other = 0; other < 16; ++other) {  // The special values in turn, then the neighbours.
      const std::int64_t step = other < 15 ? 0 : 1, count = std::ssize(x) - 16;
      run(count, {y.data(), 1}, {x.data(), 1}, {&x[other], step});
      for (std::int64_t i = 0; i < count && miss.empty(); ++i) {
        const float second = x[other + i * step];
        const double want = static_cast<float>(exact(x[i], second)), got = y[i];
        const bool near = std::isfinite(want) && std::abs(got - want) <= tolerance * std::max(std::abs(want), floor);
        if (!near && got != want && !(std::isnan(got) && std::isnan(want)))
          miss = text("at ", x[i], " and ", second, ": ", got, ", not ", want);
      }
    }
  }
  instruction_set() = best;
  return miss;
}

template <class Kernel>
std::string first_miss(const Kernel& kernel, FunctionRef<double(float, float)> exact, double tolerance,
                       double floor = 0) {
  return miss_in_rows([&](std::int64_t count, RowOperand<float*> y, Row a, Row b) { map_row(kernel, count, y, a, b); },
                      exact, tolerance, floor);
}

template <class Function>
struct Unbranched : Branchless, Function {};

template <class Function>
std::string fused_miss(Function function, double tolerance, double floor = std::numeric_limits<float>::min()) {
  const FusedValue<Unbranched<Function>> kernel{{{}, function}};
  return first_miss(kernel, [&](double a, double b) { return kernel(a, b); }, tolerance, floor);
}

#define CHECK_LANES(formula, ...)                                                                            \
  CHECK(fused_miss([]([[maybe_unused]] auto x, [[maybe_unused]] auto y) { return formula; }, __VA_ARGS__) == \
        std::string())

TEST_CASE("exponentials and logarithms on lanes") {
  CHECK_LANES(exp(x), 4e-7);
  CHECK_LANES(exp2(x), 4e-7);
  CHECK_LANES(expm1(x), 4e-7);
  CHECK_LANES(log(x), 4e-7);
  CHECK_LANES(log2(x), 4e-7);
  CHECK_LANES(log10(x), 4e-7);
  CHECK_LANES(log1p(x), 4e-7);
  CHECK_LANES(sinh(x), 4e-7);
  CHECK_LANES(cosh(x), 4e-7);
  CHECK_LANES(tanh(x), 4e-7);
  CHECK_LANES(asinh(x), 4e-7);
  CHECK_LANES(acosh(x), 4e-7);
  CHECK_LANES(atanh(x), 4e-7);
  CHECK_LANES(pow(x, y), 2e-5);
  CHECK_LANES(erf(x), 4e-7);
  CHECK_LANES(erfc(x), 2e-5, 1e-33);
}

TEST_CASE("circular functions on lanes") {
  CHECK_LANES(sin(x), 4e-7);
  CHECK_LANES(cos(x), 4e-7);
  CHECK_LANES(tan(x), 4e-7);
  CHECK_LANES(asin(x), 4e-7);
  CHECK_LANES(acos(x), 4e-7);
  CHECK_LANES(atan(x), 4e-7);
  CHECK_LANES(atan2(x, y), 4e-7);
}

TEST_CASE("activations on lanes") {  // They may flush a subnormal exponential to 0.
  CHECK_LANES(sigmoid(x), 4e-7, 1e-29);
  CHECK_LANES(softplus(x), 4e-7, 1e-29);
  CHECK_LANES(mish(x), 8e-7, 1e-29);
}

TEST_CASE("roundings, roots and remainders on lanes are exact") {
  CHECK_LANES(trunc(x), 0);
  CHECK_LANES(floor(x), 0);
  CHECK_LANES(sqrt(x), 0);
  CHECK(first_miss(Remainder<false>{}, [](float a, float b) { return std::fmod(a, b); }, 0) == std::string());
  CHECK(first_miss(Remainder<true>{}, Remainder<true>{}, 0) == std::string());
  CHECK(first_miss(FloorDivide{}, FloorDivide{}, 0) == std::string());
}

}  // namespace tessera::test::device_lanes
