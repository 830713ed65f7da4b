#pragma once

#include <cuda_runtime.h>
#include <device_launch_parameters.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <tessera/core/error.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/cuda/block/properties.hpp>
#include <tessera/device/cuda/block/thread_block.hpp>
#include <tessera/device/cuda/block/vectors.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/runtime/arguments.hpp>
#include <tessera/device/cuda/runtime/status.hpp>

namespace tessera {

/// A GPU kernel whose threads cooperate: a namespace-scope functor of plain bytes, with
///
/// - `static constexpr int threads`: those of a block, in whole warps and at most 1,024;
/// - `TESSERA_DEVICE void operator()(ThreadBlock block) const`, which each thread runs;
/// - optionally a `struct Shared`. Each block gets an uninitialised one, as a second argument `Shared&`;
/// - optionally `static constexpr int resident`: nvcc limits its registers so that this many blocks fit a
/// multiprocessor.
template <class Kernel>
concept BlockKernel = std::is_trivially_copyable_v<Kernel> && Kernel::threads > 0 && Kernel::threads <= 1024 &&
                      Kernel::threads % warp_size == 0;

/// The size of a launch of blocks.
struct BlockGrid {
  std::int64_t blocks = 1;       ///< Below 2^31. They run in any order, and with 0 nothing runs.
  int threads = 0;               ///< Of a block, in whole warps, if fewer than the kernel's `threads`.
  std::size_t shared_bytes = 0;  ///< For `ThreadBlock::shared`.
};

namespace detail {

template <class Kernel>
inline constexpr std::size_t static_shared_bytes = 0;
template <class Kernel>
  requires requires { typename Kernel::Shared; }
inline constexpr std::size_t static_shared_bytes<Kernel> = (sizeof(typename Kernel::Shared) + 15) / 16 * 16;

template <class Kernel>
inline constexpr int resident_blocks_of = 1;
template <class Kernel>
  requires requires { Kernel::resident; }
inline constexpr int resident_blocks_of<Kernel> = Kernel::resident;

/// As a grid constant, the kernel's members are read where they lie, even by a run-time index.
template <class Kernel>
__global__ void __launch_bounds__(Kernel::threads, resident_blocks_of<Kernel>)
    run_block(const __grid_constant__ Kernel kernel) {
  const ThreadBlock block(reserved_shared_bytes + static_shared_bytes<Kernel>);
  if constexpr (static_shared_bytes<Kernel> > 0) {
    static_assert(alignof(typename Kernel::Shared) <= 16, "Shared memory is aligned to 16 bytes. Ask for no more.");
    kernel(block, *reinterpret_cast<typename Kernel::Shared*>(shared_memory_at(reserved_shared_bytes)));
  } else {
    kernel(block);
  }
}

/// Checks `grid` for a kernel of up to `most_threads`, and lets its `function` have the shared memory.
[[gnu::noinline]] inline cudaLaunchConfig_t configure_blocks(const BlockGrid& grid, int most_threads,
                                                             std::size_t static_bytes, const void* function) {
  const int threads = grid.threads != 0 ? grid.threads : most_threads;
  require(grid.blocks > 0 && grid.blocks <= std::numeric_limits<int>::max(), "launch_blocks: ", grid.blocks,
          " blocks. Give 0 to 2^31 - 1, and let each loop over more work");
  require(threads > 0 && threads <= most_threads && threads % warp_size == 0, "launch_blocks: ", threads,
          " threads. Give a multiple of 32, up to the kernel's ", most_threads);
  const std::size_t most = gpu_properties().shared_bytes;
  require(static_bytes <= most && grid.shared_bytes <= most - static_bytes, "launch_blocks: ", static_bytes, " + ",
          grid.shared_bytes, " bytes of shared memory, but a block of this GPU has ", most, ". Use smaller tiles");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(static_cast<unsigned>(threads));
  config.dynamicSmemBytes = reserved_shared_bytes + static_bytes + grid.shared_bytes;
  config.stream = cuda_runtime().stream();
  // Ranks that share a GPU share this limit, so all set it to the same value.
  if (constexpr std::size_t unasked = 48 << 10; config.dynamicSmemBytes > unasked)
    check_cuda(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    static_cast<int>(reserved_shared_bytes + most)),
               "cudaFuncSetAttribute");
  return config;
}

}  // namespace detail

/// Starts `kernel` in each thread of `grid`, on the rank's stream.
template <BlockKernel Kernel>
void launch_blocks(const BlockGrid& grid, const Kernel& kernel) {
  static_assert(sizeof(Kernel) <= 4000, "A kernel's members take at most 4,000 bytes. Put tables in GPU memory.");
  if (grid.blocks == 0) return;
  detail::note_arguments(grid, kernel);
  void (*const function)(Kernel) = detail::run_block<Kernel>;
  const cudaLaunchConfig_t config = detail::configure_blocks(grid, Kernel::threads, detail::static_shared_bytes<Kernel>,
                                                             reinterpret_cast<const void*>(function));
  detail::check_cuda(cudaLaunchKernelEx(&config, function, kernel), "a kernel's launch");
}

}  // namespace tessera
