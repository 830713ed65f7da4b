#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <set>

#include <tessera/core/function_ref.hpp>

namespace tessera::detail {

/// Hands out blocks of some segments by best fit, and merges free neighbours. It never touches the memory.
class Arena {
 public:
  struct Block {
    std::byte* start;
    std::size_t size;
  };
  /// One type for either order, so that one tree is compiled.
  using Blocks = std::set<Block, bool (*)(const Block&, const Block&)>;

  void add_segment(std::byte* start, std::size_t size) {
    const Block whole{start, size};
    segments_.insert(whole);
    add_free(whole);
  }

  /// Null if no free block is large enough.
  std::byte* take(std::size_t size) {
    const auto fit = by_size_.lower_bound({nullptr, size});
    if (fit == by_size_.end()) return nullptr;
    const Block found = *fit;
    remove_free(found);
    if (found.size > size) add_free({found.start + size, found.size - size});
    return found.start;
  }

  void give_back(std::byte* start, std::size_t size) noexcept {
    if (const std::size_t next = size_at(free_, start + size); next > 0 && size_at(segments_, start + size) == 0) {
      remove_free({start + size, next});
      size += next;
    }
    if (auto place = free_.lower_bound({start, 0}); place != free_.begin() && size_at(segments_, start) == 0) {
      if (const Block previous = *--place; previous.start + previous.size == start) {
        remove_free(previous);
        start = previous.start;
        size += previous.size;
      }
    }
    try {
      add_free({start, size});
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): unlisted, the block stays unused.
    }
  }

  /// Forgets each segment that is wholly free, and passes it to `dispose`.
  [[gnu::cold]] void drop_idle_segments(FunctionRef<void(std::byte*, std::size_t)> dispose) {
    for (auto next = segments_.begin(); next != segments_.end();) {
      const Block segment = *next++;
      if (size_at(free_, segment.start) != segment.size) continue;
      remove_free(segment);
      erase(segments_, segment);
      dispose(segment.start, segment.size);
    }
  }

  [[nodiscard]] const Blocks& segments() const { return segments_; }

 private:
  static bool starts_before(const Block& a, const Block& b) {
    return reinterpret_cast<std::uintptr_t>(a.start) < reinterpret_cast<std::uintptr_t>(b.start);
  }
  static bool is_smaller(const Block& a, const Block& b) {
    return a.size != b.size ? a.size < b.size : starts_before(a, b);
  }

  /// Of the block that begins at `start`, or 0.
  [[gnu::noinline]] static std::size_t size_at(const Blocks& blocks, std::byte* start) {
    const auto place = blocks.lower_bound({start, 0});
    return place != blocks.end() && place->start == start ? place->size : 0;
  }

  /// `block` must be among them.
  [[gnu::noinline]] static void erase(Blocks& blocks, Block block) { blocks.erase(blocks.lower_bound(block)); }

  [[gnu::noinline]] void add_free(Block block) {
    free_.insert(block);
    try {
      by_size_.insert(block);
    } catch (const std::bad_alloc&) {
      erase(free_, block);
      throw;
    }
  }

  void remove_free(Block block) {
    erase(by_size_, block);
    erase(free_, block);
  }

  Blocks segments_{&starts_before};
  Blocks free_{&starts_before};
  Blocks by_size_{&is_smaller};  // The free blocks again.
};

}  // namespace tessera::detail
