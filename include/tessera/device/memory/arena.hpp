#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <new>
#include <set>

#include <tessera/core/function_ref.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// How much a pool that must find `size` more bytes may grow, and still hold under twice its peak. It may always hold
/// 64 MiB, or small programs would return memory and take it again at every step.
inline std::size_t room_to_grow(const MemoryUse& use, std::size_t size) {
  const std::size_t most = std::max(2 * std::max(use.peak, use.in_use + size) - 1, std::size_t{1} << 26U);
  return most - std::min(most, use.reserved);
}

/// Hands out blocks of some segments by best fit, and merges free neighbours. It never touches the memory.
///
/// One small block that lives long keeps a whole segment from going back to the system. If tensors grow, best fit
/// alone puts such a block at the end of each new segment. So segments that were found outgrown are filled first.
class Arena {
 public:
  struct Block {
    std::byte* start;
    std::size_t size;
    mutable bool outgrown = false;  ///< Of its segment.

    [[nodiscard]] std::byte* end() const { return start + size; }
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
    auto fit = by_size_.lower_bound({nullptr, size, true});
    if (fit == by_size_.end() || !fit->outgrown) fit = by_size_.lower_bound({nullptr, size, false});
    if (fit == by_size_.end()) return nullptr;
    const Block found = *fit;
    remove_free(found);
    add_free({found.start + size, found.size - size, found.outgrown});
    return found.start;
  }

  void give_back(std::byte* start, std::size_t size) noexcept {
    const Block segment = segment_of(start);
    Block block{start, size, segment.outgrown};
    if (const auto next = free_.lower_bound(block);
        block.end() != segment.end() && next != free_.end() && next->start == block.end()) {
      block.size += next->size;
      remove_free(*next);
    }
    if (const auto place = free_.lower_bound(block);
        start != segment.start && place != free_.begin() && std::prev(place)->end() == start) {
      const auto previous = std::prev(place);
      block.start = previous->start;
      block.size += previous->size;
      remove_free(*previous);
    }
    try {
      add_free(block);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): unlisted, the block stays unused.
    }
  }

  /// For when `take` has failed: the segments that are mostly free, but not idle, count as outgrown from now on.
  [[gnu::cold]] void mark_outgrown_segments() {
    for (const Block& segment : segments_) {
      const auto first = free_.lower_bound(segment);
      const auto last = free_.lower_bound({segment.end(), 0});
      std::size_t unused = 0;
      for (auto block = first; block != last; ++block) unused += block->size;
      if (segment.outgrown || unused <= segment.size / 2 || unused == segment.size) continue;
      segment.outgrown = true;
      for (auto next = first; next != last;) {
        const Block block = *next++;
        remove_free(block);
        add_free({block.start, block.size, true});
      }
    }
  }

  /// Forgets each segment that is wholly free, and passes it to `dispose`.
  [[gnu::cold]] void drop_idle_segments(FunctionRef<void(std::byte*, std::size_t)> dispose) {
    for (auto next = segments_.begin(); next != segments_.end();) {
      const Block segment = *next++;
      const auto first = free_.lower_bound(segment);
      if (first == free_.end() || first->start != segment.start || first->size != segment.size) continue;
      remove_free(*first);
      erase(segments_, segment);
      dispose(segment.start, segment.size);
    }
  }

  /// Makes the whole pages of each free block, largest first, a segment of their own, until that has made `wanted`
  /// bytes idle. It is for memory that can be returned in pieces; segments start and end at multiples of `page`.
  [[gnu::cold]] void split_off_free_pages(std::size_t page, std::size_t wanted) {
    for (std::size_t idle = 0; idle < wanted && segments_.size() < most_segments;) {
      Block hole{nullptr, 0};
      Block pages = hole;
      for (const Block& block : free_) {
        const Block inner = pages_within(block, page);
        if (inner.size > pages.size && inner.size < segment_of(block.start).size) hole = block, pages = inner;
      }
      if (pages.size == 0) return;
      const Block segment = segment_of(hole.start);
      remove_free(hole);
      erase(segments_, segment);
      for (const Block& part : {before(segment, pages), pages, after(segment, pages)})
        if (part.size > 0) segments_.insert(part);
      for (const Block& part : {before(hole, pages), pages, after(hole, pages)}) add_free(part);
      idle += pages.size;
    }
  }

  [[nodiscard]] const Blocks& segments() const { return segments_; }

 private:
  /// Each is a mapping, and a process may have only some tens of thousands.
  static constexpr std::size_t most_segments = 2048;

  static bool starts_before(const Block& a, const Block& b) {
    return reinterpret_cast<std::uintptr_t>(a.start) < reinterpret_cast<std::uintptr_t>(b.start);
  }
  static bool is_smaller(const Block& a, const Block& b) {
    if (a.outgrown != b.outgrown) return a.outgrown;
    return a.size != b.size ? a.size < b.size : starts_before(a, b);
  }

  static Block before(const Block& whole, const Block& part) {
    return {whole.start, static_cast<std::size_t>(part.start - whole.start), whole.outgrown};
  }
  static Block after(const Block& whole, const Block& part) {
    return {part.end(), static_cast<std::size_t>(whole.end() - part.end()), whole.outgrown};
  }

  static Block pages_within(const Block& block, std::size_t page) {
    const std::size_t lead = std::min(-reinterpret_cast<std::uintptr_t>(block.start) % page, block.size);
    return {block.start + lead, (block.size - lead) / page * page, block.outgrown};
  }

  /// If the list of segments could not grow, a block may have none. It then merges with nothing before it.
  [[nodiscard, gnu::noinline]] Block segment_of(std::byte* start) const {
    auto place = segments_.lower_bound({start + 1, 0});
    return place != segments_.begin() ? *--place : Block{start, 0};
  }

  /// `block` must be among them.
  [[gnu::noinline]] static void erase(Blocks& blocks, Block block) { blocks.erase(blocks.lower_bound(block)); }

  [[gnu::noinline]] void add_free(Block block) {
    if (block.size == 0) return;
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
  Blocks by_size_{&is_smaller};  // The free blocks again, those of outgrown segments first.
};

}  // namespace tessera::detail
