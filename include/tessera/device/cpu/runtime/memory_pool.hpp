#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <mutex>
#include <new>

#include <tessera/core/error.hpp>
#include <tessera/device/cpu/runtime/memory_limit.hpp>
#include <tessera/device/cpu/runtime/poison.hpp>
#include <tessera/device/memory/arena.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/process.hpp>

namespace tessera::detail {

inline constexpr const char* out_of_memory_remedy = ". Use a smaller batch, or split the tensor over more machines";

/// A rank's host memory. Fresh pages cost a fault each, so freed blocks are kept: small ones in free lists by power of
/// two, large ones by best fit in segments of huge pages, where free neighbours merge. It holds under twice its peak.
class MemoryPool final : public Allocator {
 public:
  MemoryPool() = default;
  ~MemoryPool() override {
    for (const Arena::Block& segment : arena_.segments()) unmap(segment.start, segment.size);
  }

  void* allocate(std::size_t bytes) override {
    const std::scoped_lock lock(mutex_);
    if (bytes > largest_block) fail_out_of_memory(bytes);
    const std::size_t size = block_size(bytes);
    void* block = size <= largest_small && small_list(size) != nullptr ? pop_small(size) : carve(size);
    set_poisoned(block, bytes, false);
    count_allocation(use_, size);
    return block;
  }

  void release(void* data, std::size_t bytes) noexcept override {
    const std::size_t size = block_size(bytes);
    const std::scoped_lock lock(mutex_);
    use_.in_use -= size;
    if (size <= largest_small) {
      set_poisoned(data, sizeof(Link), false);
      small_list(size) = new (data) Link{small_list(size)};
    } else {
      arena_.give_back(static_cast<std::byte*>(data), with_gap(size));
    }
    set_poisoned(data, size, true);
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
  static constexpr std::size_t largest_block = std::size_t{1} << 62U;  // Rounding it up cannot overflow.

  static std::size_t block_size(std::size_t bytes) {
    if (bytes <= largest_small) return std::bit_ceil(std::max(bytes, alignment));
    return round_bytes_up(bytes, alignment);
  }

  Link*& small_list(std::size_t size) { return small_[static_cast<std::size_t>(std::countr_zero(size))]; }

  std::byte* pop_small(std::size_t size) {
    Link* block = small_list(size);
    set_poisoned(block, sizeof(Link), false);
    small_list(size) = block->next;
    set_poisoned(block, sizeof(Link), true);
    return reinterpret_cast<std::byte*>(block);
  }

  /// Under AddressSanitizer, poisoned bytes lie between blocks, so that an overrun does not land in the next.
  static std::size_t with_gap(std::size_t size) { return under_address_sanitizer() ? size + alignment : size; }

  std::byte* carve(std::size_t size) {
    if (std::byte* block = arena_.take(with_gap(size))) return block;
    grow(size);
    return arena_.take(with_gap(size));
  }

  /// Maps a segment that fits `size`. Idle segments are all too small, so they go back to the system first.
  [[gnu::cold]] void grow(std::size_t size) {
    drop_idle_segments();
    arena_.mark_outgrown_segments();
    const std::size_t least = round_bytes_up(with_gap(size), huge_page);
    if (room_to_grow(use_, size) < least) shrink(least);
    const std::size_t room = room_to_grow(use_, size) / huge_page * huge_page;
    if (map(std::max(std::min(smallest_segment, room), least))) return;
    shrink(use_.reserved);
    if (!map(least)) fail_out_of_memory(size);
  }

  /// Returns `bytes` or more to the system, if so many are free, from between the blocks that are in use.
  [[gnu::cold]] void shrink(std::size_t bytes) {
    for (std::size_t size = alignment; size <= largest_small; size *= 2)
      while (small_list(size) != nullptr) arena_.give_back(pop_small(size), with_gap(size));
    arena_.split_off_free_pages(static_cast<std::size_t>(sysconf(_SC_PAGESIZE)), bytes);
    drop_idle_segments();
  }

  void drop_idle_segments() {
    arena_.drop_idle_segments([&](std::byte* start, std::size_t idle) { unmap(start, idle); });
  }

  [[gnu::cold]] bool map(std::size_t bytes) {
    if (bytes > memory_headroom()) return false;
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return false;
#ifdef MADV_HUGEPAGE
    madvise(start, bytes, MADV_HUGEPAGE);  // A hint: small pages work too.
#endif
    set_poisoned(start, bytes, true);
    arena_.add_segment(static_cast<std::byte*>(start), bytes);
    use_.reserved += bytes;
    return true;
  }

  void unmap(std::byte* start, std::size_t bytes) {
    set_poisoned(start, bytes, false);
    munmap(start, bytes);
    use_.reserved -= bytes;
  }

  [[noreturn]] void fail_out_of_memory(std::size_t size) const {
    fail("out of memory: asked for ", size, " bytes with ", use_.in_use, " in use", out_of_memory_remedy);
  }

  mutable ForkSafeMutex mutex_;  // A tensor may be dropped on another thread than the one that made it.
  std::array<Link*, std::bit_width(largest_small)> small_{};
  Arena arena_;
  MemoryUse use_;
};

}  // namespace tessera::detail
