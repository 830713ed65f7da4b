#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <list>
#include <mutex>

#include <tessera/core/error.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/device/arena.hpp>
#include <tessera/device/cpu/memory_pool.hpp>
#include <tessera/device/cuda/status.hpp>
#include <tessera/device/cuda/stream.hpp>
#include <tessera/device/storage.hpp>

namespace tessera::detail {

enum class CudaMemory : std::uint8_t { device, pinned };

/// A rank's cache of GPU or pinned memory: `cudaMalloc` and `cudaFree` are slow and wait for the GPU.
///
/// A released block is free at once, although kernels may still be due to use it: its next user's kernels come later
/// in the same `ComputeStream`. Whoever else uses a block, be it another stream or the host after a copy from pinned
/// memory, holds on to it until done; see `CudaRuntime::keep_until_done`.
class CudaPool final : public Allocator {
 public:
  CudaPool(CudaMemory kind, int gpu, const ComputeStream& owner) : kind_(kind), gpu_(gpu), owner_(&owner) {}
  ~CudaPool() override {
    for (const Arena* arena : {&small_, &large_})
      for (const auto& [start, size] : arena->segments()) free_segment(start, size);
  }

  void* allocate(std::size_t bytes) override {
    const std::size_t size = block_size(bytes);
    const std::scoped_lock lock(mutex_);
    reclaim_lent(false);
    std::byte* block = arena_for(size).take(size);
    if (block == nullptr) block = grow(size);
    use_.in_use += size;
    use_.peak = std::max(use_.peak, use_.in_use);
    return block;
  }

  void release(void* data, std::size_t bytes) noexcept override {
    const std::size_t size = block_size(bytes);
    auto* block = static_cast<std::byte*>(data);
    const ComputeStream* user = current<ComputeStream>();
    const std::scoped_lock lock(mutex_);
    use_.in_use -= size;
    if (owner_ == nullptr || user == nullptr || user == owner_) return arena_for(size).give_back(block, size);
    try {
      lent_.push_back({block, size, CudaEvent(user->stream)});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the block stays out of use until the pool ends.
    }
  }

  /// Returns the memory that no tensor uses to the driver.
  void trim() {
    const std::scoped_lock lock(mutex_);
    drop_idle_segments();
  }

  /// The rank has ended, and the pool lives on only for the tensors that outlive it.
  void retire() {
    const std::scoped_lock lock(mutex_);
    owner_ = nullptr;
    drop_idle_segments();
  }

  [[nodiscard]] MemoryUse use() const {
    const std::scoped_lock lock(mutex_);
    return use_;
  }

 private:
  /// A block that another rank released, whose kernels may use it until `done`.
  struct Lent {
    std::byte* start;
    std::size_t size;
    CudaEvent done;
  };

  static constexpr std::size_t alignment = 256;  // What cuBLAS assumes of a workspace.
  static constexpr std::size_t largest_small = std::size_t{1} << 20U;
  static constexpr std::size_t page = std::size_t{1} << 21U;
  static constexpr std::size_t smallest_large_segment = 16 * page;

  static std::size_t rounded(std::size_t bytes, std::size_t unit) { return (bytes + unit - 1) / unit * unit; }
  static std::size_t block_size(std::size_t bytes) { return rounded(std::max<std::size_t>(bytes, 1), alignment); }

  /// Small blocks live long, and would keep large segments from merging.
  Arena& arena_for(std::size_t size) { return size <= largest_small ? small_ : large_; }

  std::byte* grow(std::size_t size) {
    if (!add_segment(size, size <= largest_small ? page : std::max(smallest_large_segment, rounded(size, page)))) {
      reclaim_lent(true);
      if (std::byte* block = arena_for(size).take(size)) return block;
      drop_idle_segments();
      if (!add_segment(size, rounded(size, page))) fail_out_of_memory(size);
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
    for (Arena* arena : {&small_, &large_})
      arena->drop_idle_segments([&](std::byte* start, std::size_t size) { free_segment(start, size); });
  }

  void reclaim_lent(bool wait) {
    for (auto lent = lent_.begin(); lent != lent_.end();) {
      if (wait) check_cuda(cudaEventSynchronize(lent->done.get()), "cudaEventSynchronize");
      if (!lent->done.done()) {
        ++lent;
        continue;
      }
      arena_for(lent->size).give_back(lent->start, lent->size);
      lent = lent_.erase(lent);
    }
  }

  [[nodiscard]] const char* call() const { return kind_ == CudaMemory::device ? "cudaMalloc" : "cudaHostAlloc"; }

  [[noreturn]] void fail_out_of_memory(std::size_t size) const {
    fail(call(), ": out of memory ", kind_ == CudaMemory::device ? "on" : "on the host of", " GPU ", gpu_,
         ": asked for ", size, " bytes with ", use_.in_use, " in use and ", use_.reserved,
         " reserved. Use a smaller batch, or split the tensor over more GPUs");
  }

  CudaMemory kind_;
  int gpu_;
  mutable std::mutex mutex_;  // A tensor may be dropped on another thread than the one that made it.
  const ComputeStream* owner_;
  Arena small_;
  Arena large_;
  std::list<Lent> lent_;
  MemoryUse use_;
};

}  // namespace tessera::detail
