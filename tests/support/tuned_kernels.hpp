#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cpu/gemm/pair_kernels.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/cpu/simd.hpp>

#include "support/pair_instructions.hpp"

namespace tessera::test {

/// The tile shapes of AVX-512 on any machine: the compiler builds 64-byte vectors from narrower ones.
struct EmulatedAvx512 {
  static inline detail::tiled::PairKernel pair_kernel = nullptr;

  static std::int64_t bytes() { return 64; }

  template <class Kernel, class... Args>
  static void run(const Args&... args) {
    Kernel::template run<64>(args...);
  }
};

/// Calls `body()` with each width of registers that the machine has, on 1, 2 and 6 threads.
template <class Body>
void on_each_cpu_setup(const Body& body) {
  using detail::InstructionSet;
  const InstructionSet before = detail::instruction_set();
  for (const int threads : {1, 2, 6}) {
    const detail::CpuRuntime runtime(threads, false);
    for (const InstructionSet set : {InstructionSet::baseline, InstructionSet::avx2, InstructionSet::avx512}) {
      if (set > detail::best_instruction_set()) continue;
      detail::instruction_set() = set;
      INFO(std::string(to_string(set)), " on ", threads, " threads");
      body();
    }
  }
  detail::instruction_set() = before;
}

/// Calls `body(simd)` with each way to multiply pairs of `BFloat16`, on 3 threads: emulated, and as far as the machine
/// has them, real.
template <class Body>
void with_each_pair_kernel(const Body& body) {
  using detail::InstructionSet;
  namespace tiled = detail::tiled;
  const detail::CpuRuntime runtime(3, false);
  const InstructionSet before = detail::instruction_set();
  for (const InstructionSet set : {InstructionSet::avx512_bf16, InstructionSet::amx}) {
    INFO(std::string(to_string(set)));
    EmulatedAvx512::pair_kernel = tiled::multiply_pairs_in_tiles<EmulatedAmx>;
    if (set == InstructionSet::avx512_bf16)
      EmulatedAvx512::pair_kernel =
          EmulatedAvx512::run<tiled::MultiplyPairsInVectors<EmulatedAvx512Bf16>, tiled::PairBlock>;
    body(EmulatedAvx512{});
    if (set > detail::best_instruction_set()) continue;
    INFO("not emulated");
    detail::instruction_set() = set;
    body(detail::ActiveSimd{});
  }
  detail::instruction_set() = before;
  EmulatedAvx512::pair_kernel = nullptr;
}

/// Values in [-1, 1).
template <class T>
std::vector<T> random_values(std::int64_t count, unsigned seed) {
  std::minstd_rand engine(seed);
  engine.discard(1);
  std::vector<T> values(static_cast<std::size_t>(count));
  for (T& value : values) value = static_cast<T>(static_cast<double>(engine()) * 0x1p-30 - 1);
  return values;
}

/// Checks what `kernel(T* out)` writes: within `tolerance` of `expected` in relative norm, the same bits in a second
/// run, and nothing beside it.
template <class T, class Kernel>
void check_kernel(const std::vector<double>& expected, double tolerance, const Kernel& kernel) {
  constexpr std::size_t margin = 64;
  const auto is_untouched = [](T value) { return std::isnan(detail::widen(value)); };
  std::vector<T> first(expected.size() + 2 * margin, static_cast<T>(std::numeric_limits<float>::quiet_NaN()));
  std::vector<T> second = first;
  kernel(first.data() + margin);
  kernel(second.data() + margin);
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double difference = detail::widen(first[margin + i]) - expected[i];
    error += difference * difference;
    norm += expected[i] * expected[i];
  }
  CHECK(std::sqrt(error) <= tolerance * std::sqrt(norm));
  CHECK(std::equal(first.begin() + margin, first.end() - margin, second.begin() + margin));
  CHECK(std::all_of(first.begin(), first.begin() + margin, is_untouched));
  CHECK(std::all_of(first.end() - margin, first.end(), is_untouched));
}

}  // namespace tessera::test
