#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

#include <tessera/device/cpu/runtime/thread_pool.hpp>

namespace tessera::detail::tiled {

/// How far a part of a product has come. Its work is a fixed list of pieces in stages, so the result is the same
/// whichever threads compute them.
struct alignas(128) Progress {
  std::atomic<std::int64_t> taken = 0;
  std::atomic<std::int64_t> finished = 0;
};

/// One thread's walk through the stages of a part. It takes pieces one at a time, and passes over those of others.
class Turns {
 public:
  explicit Turns(Progress& progress) : progress_(progress), piece_(take()) {}

  /// Moves on to a stage of `pieces`, and tells whether any is left for this thread.
  bool enter_stage(std::int64_t pieces) {
    stage_begin_ = stage_end_;
    stage_end_ += pieces;
    return has_piece();
  }

  /// A stage may add to what those before it have written.
  void await_earlier_stages() const {
    while (!spin_until([&] { return progress_.finished.load(std::memory_order_acquire) >= stage_begin_; }))
      std::this_thread::yield();
  }

  [[nodiscard]] bool has_piece() const { return piece_ < stage_end_; }
  [[nodiscard]] std::int64_t piece() const { return piece_ - stage_begin_; }

  void finish_piece() {
    progress_.finished.fetch_add(1, std::memory_order_release);
    piece_ = take();
  }

 private:
  std::int64_t take() { return progress_.taken.fetch_add(1, std::memory_order_relaxed); }

  Progress& progress_;
  std::int64_t piece_;
  std::int64_t stage_begin_ = 0;
  std::int64_t stage_end_ = 0;
};

}  // namespace tessera::detail::tiled
