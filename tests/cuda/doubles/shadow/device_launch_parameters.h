#pragma once

// Stands in front of CUDA's header of this name, and adds what nvcc has built in: a thread's indices, barriers,
// exchanges and the launch itself. See ../blocks.hpp.

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <typeinfo>

#include <cuda/doubles/blocks.hpp>
#include <cuda/doubles/runtime.hpp>

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __grid_constant__
#define __grid_constant__
#define __builtin_assume(...) ::doubles::assume(__VA_ARGS__, #__VA_ARGS__)

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

[[gnu::always_inline]] inline void __syncthreads() { doubles::block_barrier(false); }
[[gnu::always_inline]] inline int __syncthreads_or(int holds) { return doubles::block_barrier(holds != 0); }
inline void __syncwarp(unsigned mask = ~0U) { doubles::warp_exchange(doubles::WarpCall::sync, mask, 0); }
inline void __threadfence() {}

inline unsigned __isGlobal(const void* address) { return doubles::is_global(address); }
inline void __stwb(uint4* to, uint4 word) { *to = word; }

inline unsigned __shfl_sync(unsigned mask, unsigned word, int from) {
  return doubles::warp_exchange(doubles::WarpCall::shuffle, mask, word)[from & 31];
}

inline unsigned __shfl_xor_sync(unsigned mask, unsigned word, int flip) {
  return doubles::warp_exchange(doubles::WarpCall::shuffle_xor, mask, word)[(threadIdx.x ^ flip) & 31];
}

inline unsigned __ballot_sync(unsigned mask, int holds) {
  const unsigned* words = doubles::warp_exchange(doubles::WarpCall::ballot, mask, holds != 0);
  unsigned bits = 0;
  for (unsigned lane = 0; lane < 32; ++lane) bits |= words[lane] << lane;
  return bits;
}

inline unsigned atomicAdd(unsigned* counter, unsigned amount) { return (*counter += amount) - amount; }

inline unsigned atomicInc(unsigned* counter, unsigned limit) {
  const unsigned old = *counter;
  *counter = old >= limit ? 0 : old + 1;
  return old;
}

namespace doubles {

template <class Kernel>
struct GridLaunch {
  Grid grid;
  Kernel kernel;

  /// It is not among the arguments, where an address of the host's would be spoiled.
  static inline void (*function)(Kernel) = nullptr;

  static void run(const void* self, std::int64_t) {
    const auto& launch = *static_cast<const GridLaunch*>(self);
    run_grid(launch.grid, [](const void* kernel) { function(*static_cast<const Kernel*>(kernel)); }, &launch.kernel);
  }
};

}  // namespace doubles

/// More special than the template of <cuda_runtime.h>, which forgets the argument's type and size.
template <class Kernel>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*function)(Kernel), const Kernel& kernel) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096 &&
                alignof(Kernel) <= alignof(std::max_align_t));
  using Launch = doubles::GridLaunch<Kernel>;
  [[maybe_unused]] static const auto known = Launch::function = function;
  const cudaError_t status = doubles::check_launch(*config, reinterpret_cast<const void*>(function));
  if (status != cudaSuccess) return status;
  Launch launch{{config->gridDim.x, config->blockDim.x, config->dynamicSmemBytes}, kernel};
  doubles::clear_padding(launch);
  return doubles::launch(config->stream, typeid(Kernel), &launch, sizeof(launch), 1, Launch::run);
}
// NOLINTEND(readability-identifier-naming)
