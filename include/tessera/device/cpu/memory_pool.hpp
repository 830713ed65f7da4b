#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <mutex>
#include <new>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/device/arena.hpp>
#include <tessera/device/storage.hpp>

namespace tessera {

/// The bytes that one rank's tensors and kernels take from its memory pool.
struct MemoryUse {
  std::size_t in_use = 0;
  std::size_t peak = 0;      ///< The largest `in_use` so far.
  std::size_t reserved = 0;  ///< What the pool holds of the system's memory, in use or not.
};

namespace detail {

/// A rank's host memory. Fresh pages cost a fault each, so freed blocks are kept: small ones in free lists by power of
/// two, large ones by best fit in segments of huge pages, where free neighbours merge.
class MemoryPool final : public Allocator {
 public:
  MemoryPool() = default;
  ~MemoryPool() override {
    for (const auto& [start, bytes] : arena_.segments()) munmap(start, bytes);
  }

  void* allocate(std::size_t bytes) override {
    const std::size_t size = block_size(bytes);
    const std::scoped_lock lock(mutex_);
    void* block = nullptr;
    if (size <= largest_small && small_list(size) != nullptr) {
      block = std::exchange(small_list(size), small_list(size)->next);
    } else {
      block = carve(size);
    }
    use_.in_use += size;
    use_.peak = std::max(use_.peak, use_.in_use);
    return block;
  }

  void release(void* data, std::size_t bytes) noexcept override {
    const std::size_t size = block_size(bytes);
    const std::scoped_lock lock(mutex_);
    use_.in_use -= size;
    if (size <= largest_small) {
      small_list(size) = new (data) Link{small_list(size)};
    } else {
      arena_.give_back(static_cast<std::byte*>(data), size);
    }
  }

  [[nodiscard]] MemoryUse use() const {
    const std::scoped_lock lock(mutex_);
    return use_;
  }

 private:
  struct Link {
    Link* next;
  };

  static constexpr std::size_t alignment = 64;
  static constexpr std::size_t largest_small = std::size_t{1} << 14U;
  static constexpr std::size_t huge_page = std::size_t{1} << 21U;
  static constexpr std::size_t smallest_segment = std::size_t{1} << 26U;

  static std::size_t block_size(std::size_t bytes) {
    if (bytes <= largest_small) return std::bit_ceil(std::max(bytes, alignment));
    return (bytes + alignment - 1) / alignment * alignment;
  }

  Link*& small_list(std::size_t size) { return small_[static_cast<std::size_t>(std::countr_zero(size))]; }

  std::byte* carve(std::size_t size) {
    if (std::byte* block = arena_.take(size)) return block;
    grow(size);
    return arena_.take(size);
  }

  /// Maps a segment that fits `size`. Idle segments are all too small, so they go back to the system first.
  void grow(std::size_t size) {
    arena_.drop_idle_segments([&](std::byte* start, std::size_t idle) {
      munmap(start, idle);
      use_.reserved -= idle;
    });
    const std::size_t bytes = std::max(smallest_segment, (size + huge_page - 1) / huge_page * huge_page);
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(mapped != MAP_FAILED, "out of memory: asked for ", size, " bytes with ", use_.in_use,
            " in use. Use a smaller batch, or split the tensor over more machines");
#ifdef MADV_HUGEPAGE
    madvise(mapped, bytes, MADV_HUGEPAGE);  // A hint: small pages work too.
#endif
    arena_.add_segment(static_cast<std::byte*>(mapped), bytes);
    use_.reserved += bytes;
  }

  mutable std::mutex mutex_;  // A tensor may be dropped on another thread than the one that made it.
  std::array<Link*, std::bit_width(largest_small)> small_{};
  Arena arena_;
  MemoryUse use_;
};

}  // namespace detail
}  // namespace tessera
