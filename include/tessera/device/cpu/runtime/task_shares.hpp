#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>

namespace tessera::detail {

/// Deals tasks to threads. Each has a run of them, so it meets the data that the op before left in its cache. Cores
/// differ in speed from moment to moment, so one that has finished takes what its neighbours have not yet begun.
class TaskShares {
 public:
  explicit TaskShares(int threads) : shares_(static_cast<std::size_t>(threads)) {}

  void deal(std::int64_t tasks) {
    std::int64_t thread = 0;
    for (Share& share : shares_) {
      const Range mine = balanced_part({0, tasks}, std::ssize(shares_), thread++);
      share.next.store(mine.begin, std::memory_order_relaxed);
      share.end = mine.end;
    }
  }

  /// Calls `body(task, thread)` until none is left for `thread`, or for the `helped` threads after it.
  void work(int thread, int helped, FunctionRef<void(std::int64_t, int)> body) {
    const std::size_t visits = std::min(shares_.size(), static_cast<std::size_t>(helped) + 1);
    for (std::size_t i = 0; i < visits; ++i) {
      Share& share = shares_[(static_cast<std::size_t>(thread) + i) % shares_.size()];
      for (std::int64_t task = share.take(); task < share.end; task = share.take()) body(task, thread);
    }
  }

 private:
  struct alignas(128) Share {
    std::atomic<std::int64_t> next;
    std::int64_t end;

    std::int64_t take() { return next.fetch_add(1, std::memory_order_relaxed); }
  };

  List<Share> shares_;
};

}  // namespace tessera::detail
