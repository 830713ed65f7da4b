#pragma once

#include <cstddef>
#include <iterator>
#include <map>
#include <new>
#include <set>
#include <utility>

#include <tessera/core/function_ref.hpp>

namespace tessera::detail {

/// Hands out blocks of some segments by best fit, and merges free neighbours. It never touches the memory.
class Arena {
 public:
  void add_segment(std::byte* start, std::size_t size) {
    segments_.emplace(start, size);
    add_free(start, size);
  }

  /// Null if no free block is large enough.
  std::byte* take(std::size_t size) {
    const auto fit = by_size_.lower_bound({size, nullptr});
    if (fit == by_size_.end()) return nullptr;
    const auto [found, start] = *fit;
    remove_free(free_.find(start));
    if (found > size) add_free(start + size, found - size);
    return start;
  }

  void give_back(std::byte* start, std::size_t size) noexcept {
    if (const auto next = free_.find(start + size); next != free_.end() && !segments_.contains(next->first)) {
      size += next->second;
      remove_free(next);
    }
    if (const auto next = free_.lower_bound(start); next != free_.begin() && !segments_.contains(start)) {
      if (const auto previous = std::prev(next); previous->first + previous->second == start) {
        start = previous->first;
        size += previous->second;
        remove_free(previous);
      }
    }
    try {
      add_free(start, size);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): unlisted, the block stays unused.
    }
  }

  /// Forgets each segment that is wholly free, and passes it to `dispose`.
  [[gnu::cold]] void drop_idle_segments(FunctionRef<void(std::byte*, std::size_t)> dispose) {
    for (auto segment = segments_.begin(); segment != segments_.end();) {
      const auto [start, size] = *segment;
      const auto block = free_.find(start);
      if (block == free_.end() || block->second != size) {
        ++segment;
        continue;
      }
      remove_free(block);
      segment = segments_.erase(segment);
      dispose(start, size);
    }
  }

  /// The size of each segment, by its start.
  [[nodiscard]] const std::map<std::byte*, std::size_t>& segments() const { return segments_; }

 private:
  using Blocks = std::map<std::byte*, std::size_t>;

  [[gnu::noinline]] void add_free(std::byte* start, std::size_t size) {
    free_.emplace(start, size);
    by_size_.emplace(size, start);
  }

  [[gnu::noinline]] void remove_free(Blocks::iterator block) {
    by_size_.erase({block->second, block->first});
    free_.erase(block);
  }

  Blocks segments_;
  Blocks free_;
  std::set<std::pair<std::size_t, std::byte*>> by_size_;
};

}  // namespace tessera::detail
