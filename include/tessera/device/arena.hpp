#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>

namespace tessera::detail {

/// Hands out blocks of some segments by best fit, and merges free neighbours. It never touches the memory.
class Arena {
 public:
  struct Block {
    std::byte* start;
    std::size_t size;
  };

  void add_segment(std::byte* start, std::size_t size) {
    segments_.insert(place_by_start(segments_, start), {start, size});
    add_free({start, size});
  }

  /// Null if no free block is large enough.
  std::byte* take(std::size_t size) {
    const std::size_t fit = place_by_size({nullptr, size});
    if (fit == by_size_.size()) return nullptr;
    const Block found = by_size_[fit];
    remove_free(found);
    if (found.size > size) add_free({found.start + size, found.size - size});
    return found.start;
  }

  void give_back(std::byte* start, std::size_t size) noexcept {
    const std::size_t place = place_by_start(free_, start);
    if (const Block next = at(free_, start + size); next.size > 0 && !begins_segment(next.start)) {
      size += next.size;
      remove_free(next);
    }
    if (place > 0 && !begins_segment(start)) {
      if (const Block previous = free_[place - 1]; previous.start + previous.size == start) {
        start = previous.start;
        size += previous.size;
        remove_free(previous);
      }
    }
    try {
      add_free({start, size});
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): unlisted, the block stays unused.
    }
  }

  /// Forgets each segment that is wholly free, and passes it to `dispose`.
  [[gnu::cold]] void drop_idle_segments(FunctionRef<void(std::byte*, std::size_t)> dispose) {
    for (std::size_t i = 0; i < segments_.size();) {
      const Block segment = segments_[i];
      if (at(free_, segment.start).size != segment.size) {
        ++i;
        continue;
      }
      remove_free(segment);
      segments_.erase(i);
      dispose(segment.start, segment.size);
    }
  }

  [[nodiscard]] const List<Block>& segments() const { return segments_; }

 private:
  static std::uintptr_t address(const std::byte* start) { return reinterpret_cast<std::uintptr_t>(start); }

  [[gnu::noinline]] static std::size_t place_by_start(const List<Block>& blocks, const std::byte* start) {
    return blocks.partition_point([&](const Block& each) { return address(each.start) < address(start); });
  }

  [[nodiscard, gnu::noinline]] std::size_t place_by_size(Block block) const {
    return by_size_.partition_point([&](const Block& each) {
      return each.size != block.size ? each.size < block.size : address(each.start) < address(block.start);
    });
  }

  /// The block that begins at `start`, or an empty one.
  static Block at(const List<Block>& blocks, const std::byte* start) {
    const std::size_t place = place_by_start(blocks, start);
    return place < blocks.size() && blocks[place].start == start ? blocks[place] : Block{};
  }

  [[nodiscard]] bool begins_segment(const std::byte* start) const { return at(segments_, start).size > 0; }

  [[gnu::noinline]] void add_free(Block block) {
    const std::size_t place = place_by_start(free_, block.start);
    free_.insert(place, block);
    try {
      by_size_.insert(place_by_size(block), block);
    } catch (const std::bad_alloc&) {
      free_.erase(place);
      throw;
    }
  }

  [[gnu::noinline]] void remove_free(Block block) {
    by_size_.erase(place_by_size(block));
    free_.erase(place_by_start(free_, block.start));
  }

  // Sorted lists, since free neighbours merge and so are few.
  List<Block> segments_;  // By start.
  List<Block> free_;      // By start.
  List<Block> by_size_;   // The free blocks again, by size and then by start.
};

}  // namespace tessera::detail
