#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/device/cuda/runtime/status.hpp>
#include <tessera/device/memory/arena.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/process.hpp>

namespace tessera::detail {

enum class CudaMemory : std::uint8_t { device, pinned };

/// Learns where tensors lie in a pool's segments, which the driver cannot tell. See `current`.
struct TESSERA_VISIBLE PoolObserver {
  virtual ~PoolObserver() = default;
  virtual void allocated(const void* block, std::size_t bytes) = 0;
  virtual void released(const void* block) = 0;
};

/// A rank's cache of GPU or pinned memory: `cudaMalloc` and `cudaFree` are slow and wait for the GPU. Idle segments
/// are freed when it would otherwise hold twice its peak.
///
/// A released block is free at once, although kernels may still be due to use it: its next user's kernels come later
/// in the rank's one sequence. Whoever else uses a block, be it another stream or the host after a copy from pinned
/// memory, holds on to it until done; see `CudaRuntime::keep_until_done`.
class CudaPool : public Allocator {
 public:
  CudaPool(CudaMemory kind, int gpu) : kind_(kind), gpu_(gpu) {}
  ~CudaPool() override {
    for (const Arena* arena : {&small_, &large_})
      for (const Arena::Block& segment : arena->segments()) free_segment(segment.start, segment.size);
  }

  void* allocate(std::size_t bytes) override {
    const std::size_t size = block_size(bytes);
    const std::scoped_lock lock(mutex_);
    std::byte* block = arena_for(size).take(size);
    if (block == nullptr) block = grow(size);
    count_allocation(use_, size);
    recent_peak_ = std::max(recent_peak_, use_.in_use);
    if (PoolObserver* observer = current<PoolObserver>()) observer->allocated(block, size);
    return block;
  }

  void release(void* data, std::size_t bytes) noexcept override {
    if (process_.was_forked()) return;
    const std::size_t size = block_size(bytes);
    const std::scoped_lock lock(mutex_);
    use_.in_use -= size;
    if (PoolObserver* observer = current<PoolObserver>()) observer->released(data);
    arena_for(size).give_back(static_cast<std::byte*>(data), size);
  }

  /// Returns the memory that no tensor uses to the driver.
  void trim() {
    const std::scoped_lock lock(mutex_);
    drop_idle_segments();
  }

  /// While the sum of these is above 0, no segment is freed: graphs use memory that no tensor holds.
  void hold_segments(int change) {
    const std::scoped_lock lock(mutex_);
    holds_ += change;
  }

  /// The most that was in use since the last call.
  std::size_t take_recent_peak() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(recent_peak_, use_.in_use);
  }

  [[nodiscard]] int gpu() const { return gpu_; }

  [[nodiscard]] MemoryUse use() const {
    const std::scoped_lock lock(mutex_);
    return use_;
  }

 private:
  static constexpr std::size_t alignment = 256;  // What cuBLAS assumes of a workspace.
  static constexpr std::size_t largest_small = std::size_t{1} << 20U;
  static constexpr std::size_t page = std::size_t{1} << 21U;
  static constexpr std::size_t smallest_large_segment = 16 * page;

  static std::size_t block_size(std::size_t bytes) {
    return round_bytes_up(std::max<std::size_t>(bytes, 1), alignment);
  }

  /// Small blocks live long, and would keep large segments from merging.
  Arena& arena_for(std::size_t size) { return size <= largest_small ? small_ : large_; }

  std::byte* grow(std::size_t size) {
    const std::size_t least = round_bytes_up(size, page);
    if (room_to_grow(use_, size) < least) drop_idle_segments();
    arena_for(size).mark_outgrown_segments();
    const std::size_t usual = size <= largest_small ? page : smallest_large_segment;
    if (!add_segment(size, std::max(std::min(usual, room_to_grow(use_, size) / page * page), least))) {
      drop_idle_segments();
      if (!add_segment(size, least)) fail_out_of_memory(size);
    }
    return arena_for(size).take(size);
  }

  bool add_segment(std::size_t for_size, std::size_t size) {
    void* start = nullptr;
    const cudaError_t status =
        kind_ == CudaMemory::device ? cudaMalloc(&start, size) : cudaHostAlloc(&start, size, cudaHostAllocPortable);
    if (status == cudaErrorMemoryAllocation) {
      forget_cuda_error();
      return false;
    }
    check_cuda(status, call());
    arena_for(for_size).add_segment(static_cast<std::byte*>(start), size);
    use_.reserved += size;
    return true;
  }

  /// Both calls wait for the kernels that are under way.
  void free_segment(std::byte* start, std::size_t size) {
    ignore_cuda(kind_ == CudaMemory::device ? cudaFree(start) : cudaFreeHost(start));
    use_.reserved -= size;
  }

  void drop_idle_segments() {
    if (holds_ > 0) return;
    for (Arena* arena : {&small_, &large_})
      arena->drop_idle_segments([&](std::byte* start, std::size_t size) { free_segment(start, size); });
  }

  [[nodiscard]] const char* call() const { return kind_ == CudaMemory::device ? "cudaMalloc" : "cudaHostAlloc"; }

  [[noreturn]] void fail_out_of_memory(std::size_t size) const {
    fail(call(), ": out of memory ", kind_ == CudaMemory::device ? "on" : "on the host of", " GPU ", gpu_,
         ": asked for ", size, " bytes with ", use_.in_use, " in use and ", use_.reserved,
         " reserved. Use a smaller batch, or split the tensor over more GPUs");
  }

  CudaMemory kind_;
  int gpu_;
  OwningProcess process_;
  mutable std::mutex mutex_;  // A tensor may be dropped on another thread than the one that made it.
  Arena small_;
  Arena large_;
  MemoryUse use_;
  std::size_t recent_peak_ = 0;
  int holds_ = 0;
};

}  // namespace tessera::detail
