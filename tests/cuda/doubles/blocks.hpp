#pragma once

// Kernels whose threads cooperate. A block's threads are fibers, and blocks run one after another.
//
// Each launch runs twice from the same memory: with blocks, warps and lanes in rising order and then in falling order,
// and with another poison in shared memory. A warp runs as far ahead of the others as barriers let it. If the two runs
// write different bytes, the kernel lacks a barrier or reads what nobody wrote.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace doubles {

/// The least that any GPU since Ampere gives a block.
inline constexpr std::size_t most_shared_bytes = 99 << 10;

struct Grid {
  unsigned blocks;
  unsigned threads;
  std::size_t shared_bytes;
};

/// What the runtime answers to a launch of `function`, before it runs.
cudaError_t check_launch(const cudaLaunchConfig_t& config, const void* function);

/// For use inside work. Calls `thread(arguments)` in each thread.
void run_grid(const Grid& grid, void (*thread)(const void*), const void* arguments);

/// Waits for the block, and tells whether `holds` in any thread. A barrier is known by the address of its call.
#ifdef __clang__
[[clang::noduplicate]]
#endif
bool block_barrier(bool holds);

enum class WarpCall : std::uint8_t { sync, ballot, shuffle, shuffle_xor };

/// Waits for the warp, and returns the `word` of each lane.
const unsigned* warp_exchange(WarpCall call, unsigned mask, unsigned word);

/// Whether `address` is outside shared memory.
bool is_global(const void* address);

/// A violation, which ends the launch, unless `holds`.
void assume(bool holds, const char* condition);

}  // namespace doubles
