#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>

#include <tessera/device/cuda/block/thread_block.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/runtime/status.hpp>

namespace tessera {

/// What a GPU has, for sizing grids.
struct GpuProperties {
  int multiprocessors;             ///< Each runs some blocks at once.
  int threads_per_multiprocessor;  ///< The most that one runs at once.
  std::size_t shared_bytes;        ///< The most for one block: its `Shared` and its `BlockGrid::shared_bytes`.
  int compute_capability;          ///< 90 for 9.0.

  /// The most blocks of `threads` that run at once. Fewer do if they need many registers or much shared memory.
  [[nodiscard]] std::int64_t resident_blocks(int threads) const {
    return std::int64_t{multiprocessors} * (threads_per_multiprocessor / threads);
  }
};

/// The number of `arrival_counters()`.
inline constexpr std::int64_t arrival_counter_count = 4096;

namespace detail {

struct KnownProperties : GpuProperties {
  KnownProperties() : GpuProperties{} {
    cudaDeviceProp all{};
    check_cuda(cudaGetDeviceProperties(&all, cuda_runtime().gpu()), "cudaGetDeviceProperties");
    multiprocessors = all.multiProcessorCount;
    threads_per_multiprocessor = all.maxThreadsPerMultiProcessor;
    shared_bytes = all.sharedMemPerBlockOptin - reserved_shared_bytes;
    compute_capability = 10 * all.major + all.minor;
  }
};

/// They are not from the pool, where they would keep a segment from ever going back to the driver.
struct ArrivalCounters {
  std::unique_ptr<void, void (*)(void*)> memory{nullptr, [](void* data) { ignore_cuda(cudaFree(data)); }};

  ArrivalCounters() {
    constexpr std::size_t bytes = arrival_counter_count * sizeof(unsigned);
    void* data = nullptr;
    check_cuda(cudaMalloc(&data, bytes), "cudaMalloc");
    memory.reset(data);
    check_cuda(cudaMemsetAsync(data, 0, bytes, cuda_runtime().stream()), "cudaMemsetAsync");
  }
};

}  // namespace detail

/// Those of the calling rank's GPU.
inline const GpuProperties& gpu_properties() { return detail::cuda_runtime().state<detail::KnownProperties>(); }

/// The rank's counters for `ThreadBlock::is_last`, in GPU memory. Every launch may use them all.
inline unsigned* arrival_counters() {
  return static_cast<unsigned*>(detail::cuda_runtime().state<detail::ArrivalCounters>().memory.get());
}

}  // namespace tessera
