#pragma once

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include <tessera/core/error.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/device/loops/vector.hpp>

// Tuned kernels are written once over the compiler's vector types, templated on the register width, and compiled under
// a `target` attribute for each instruction set. A plain -O2 build thus runs at the full speed of the machine it is on.

/// Stands for `always_inline` in the outer functions of a large kernel. GCC's `flatten` inlines those too, and then
/// optimises their code once, not again at each level. Clang's reaches only one level.
#if defined(__clang__) || defined(__NO_INLINE__)
#define TESSERA_FLATTENED [[gnu::always_inline]]
#else
#define TESSERA_FLATTENED
#endif

namespace tessera::detail {

/// Each has those before it. `baseline` is what every machine of the architecture has: SSE2 or NEON. The last two add
/// products of `BFloat16`.
enum class InstructionSet : std::uint8_t { baseline, avx2, avx512, avx512_bf16, amx };

inline constexpr std::array<std::string_view, 5> instruction_set_names{"baseline", "avx2", "avx512", "avx512_bf16",
                                                                       "amx"};

constexpr std::string_view to_string(InstructionSet set) {
  return instruction_set_names[static_cast<std::size_t>(set)];
}

/// Linux lets a process use AMX only once it has asked.
inline bool acquire_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned bf16_and_tiles = 1U << 22U | 1U << 24U;
  constexpr long request_permission = 0x1023, tile_data = 18;
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (d & bf16_and_tiles) == bf16_and_tiles &&
         syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
  return false;
#endif
}

/// The best set that the machine has, up to `cap`.
[[gnu::cold]] inline InstructionSet best_instruction_set([[maybe_unused]] InstructionSet cap = InstructionSet::amx) {
#ifdef __x86_64__
  using Set = InstructionSet;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Set::baseline;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512vl") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512bw"))
    return std::min(Set::avx2, cap);
  if (!__builtin_cpu_supports("avx512bf16")) return std::min(Set::avx512, cap);
  return cap == Set::amx && acquire_amx() ? Set::amx : std::min(Set::avx512_bf16, cap);
#else
  return InstructionSet::baseline;
#endif
}

/// The best set that the machine has, capped by the environment variable TESSERA_MAX_ISA.
[[gnu::cold]] inline InstructionSet default_instruction_set() {
  const char* cap = std::getenv("TESSERA_MAX_ISA");
  if (cap == nullptr || *cap == '\0') return best_instruction_set();
  for (std::size_t set = 0; set < instruction_set_names.size(); ++set)
    if (instruction_set_names[set] == cap) return best_instruction_set(static_cast<InstructionSet>(set));
  fail("TESSERA_MAX_ISA is \"", cap, "\". Set it to baseline, avx2, avx512, avx512_bf16 or amx");
}

/// The set that kernels use. Tests lower it, between kernels, to cover each one.
TESSERA_PROCESS_WIDE inline std::atomic<InstructionSet>& instruction_set() {
  static std::atomic<InstructionSet> set = default_instruction_set();
  return set;
}

/// Whether registers of `bytes` are the widest of any recent processor of this architecture. For others, a few percent
/// of speed are not worth what every program would spend on compiling them.
constexpr bool is_in_wide_use([[maybe_unused]] int bytes) {
#ifdef __x86_64__
  return bytes > 16;
#else
  return true;
#endif
}

template <class Kernel, class... Args>
[[gnu::flatten]] void run_baseline(const Args&... args) {
  Kernel::template run<16>(args...);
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
  const InstructionSet set = instruction_set().load(std::memory_order_relaxed);
  if (set >= InstructionSet::avx512) return run_avx512<Kernel>(args...);
  if (set == InstructionSet::avx2) return run_avx2<Kernel>(args...);
#endif
  run_baseline<Kernel>(args...);
}

/// The active instruction set, as a policy for code whose data layout depends on the register width. Tests put in
/// another, to cover widths that their machine lacks.
struct ActiveSimd {
  static std::int64_t bytes() {
    const InstructionSet set = instruction_set().load(std::memory_order_relaxed);
    return set >= InstructionSet::avx512 ? 64 : set == InstructionSet::avx2 ? 32 : 16;
  }

  template <class Kernel, class... Args>
  static void run(const Args&... args) {
    run_vectorized<Kernel>(args...);
  }
};

}  // namespace tessera::detail
