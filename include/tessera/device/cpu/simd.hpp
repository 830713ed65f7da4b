#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include <tessera/core/error.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/device/loops/vector.hpp>

// Tuned kernels are written once over the compiler's vector types, templated on the register width, and compiled under
// a `target` attribute for each instruction set. A plain -O2 build thus runs at the full speed of the machine it is on.

namespace tessera::detail {

/// `baseline` is what every machine of the architecture has: SSE2 or NEON.
enum class InstructionSet : std::uint8_t { baseline, avx2, avx512 };

constexpr std::string_view to_string(InstructionSet set) {
  return set == InstructionSet::avx512 ? "avx512" : set == InstructionSet::avx2 ? "avx2" : "baseline";
}

inline InstructionSet best_instruction_set() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
    return wide ? InstructionSet::avx512 : InstructionSet::avx2;
  }
#endif
  return InstructionSet::baseline;
}

/// The best set that the machine has, capped by the environment variable TESSERA_MAX_ISA.
inline InstructionSet default_instruction_set() {
  const char* cap = std::getenv("TESSERA_MAX_ISA");
  if (cap == nullptr || *cap == '\0') return best_instruction_set();
  for (const InstructionSet set : {InstructionSet::baseline, InstructionSet::avx2, InstructionSet::avx512})
    if (to_string(set) == cap) return std::min(set, best_instruction_set());
  fail("TESSERA_MAX_ISA is \"", cap, "\". Set it to baseline, avx2 or avx512");
}

/// The set that kernels use. Tests lower it, between kernels, to cover each one.
TESSERA_PROCESS_WIDE inline std::atomic<InstructionSet>& instruction_set() {
  static std::atomic<InstructionSet> set = default_instruction_set();
  return set;
}

#ifdef __x86_64__
template <class Kernel, class... Args>
[[gnu::target("avx512f,avx512vl,avx512dq,avx512bw,avx2,fma"), gnu::flatten]] void run_avx512(const Args&... args) {
  Kernel::template run<64>(args...);
}

template <class Kernel, class... Args>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_avx2(const Args&... args) {
  Kernel::template run<32>(args...);
}
#endif

/// Calls `Kernel::run<Bytes>(args...)`, compiled for the active instruction set with registers of `Bytes` bytes. Mark
/// `run`, and all that it calls with vectors, `always_inline`, so that they take on the target.
template <class Kernel, class... Args>
void run_vectorized(const Args&... args) {
#ifdef __x86_64__
  switch (instruction_set().load(std::memory_order_relaxed)) {
    case InstructionSet::avx512: return run_avx512<Kernel>(args...);
    case InstructionSet::avx2: return run_avx2<Kernel>(args...);
    case InstructionSet::baseline: break;
  }
#endif
  Kernel::template run<16>(args...);
}

/// The active instruction set, as a policy for code whose data layout depends on the register width. Tests put in
/// another, to cover widths that their machine lacks.
struct ActiveSimd {
  static std::int64_t bytes() {
    const InstructionSet set = instruction_set().load(std::memory_order_relaxed);
    return set == InstructionSet::avx512 ? 64 : set == InstructionSet::avx2 ? 32 : 16;
  }

  template <class Kernel, class... Args>
  static void run(const Args&... args) {
    run_vectorized<Kernel>(args...);
  }
};

}  // namespace tessera::detail
