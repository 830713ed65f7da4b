#pragma once

// The counting mode, as the doubles see it. While a thread has a `Ledger`, its work is counted and not run, and no
// device memory is touched. Tests use `Counting`, in counting.hpp.
//
// Kernels state nothing about their traffic, so they cannot understate it:
//
// - A kernel moves, whole and once, each block of the pool into which one of its arguments points. What it reads twice
//   within a launch is taken to come from the cache.
// - If earlier work has used all of those blocks, it must write in place, and the largest counts twice.
// - It reads and writes the blocks that an uploaded table names, as in an optimizer's launch, so those count twice.
// - A vendor's call or a copy moves the ranges that its double checks with `touches`.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace doubles {

struct Tally {
  std::int64_t launches = 0;  ///< Of kernels, fills and vendors' calls.
  std::int64_t copies = 0;
  std::size_t bytes = 0;  ///< Read from and written to device memory.
  std::size_t peak = 0;   ///< The most that was allocated at a launch or a copy.
};

class Ledger {
 public:
  /// `op` names what the thread is doing.
  explicit Ledger(std::function<std::string()> op);
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;
  ~Ledger();

  /// The calling thread's, or null.
  static Ledger* active();

  void allocated(const void* block, std::size_t bytes);
  void released(const void* block);

  void add_launch();
  /// The bytes of a kernel with these arguments, whose padding is clear.
  void add_kernel(const void* arguments, std::size_t bytes);
  void add_range(const void* data, std::size_t bytes);
  /// What comes from the host is searched for pointers.
  void add_copy(const void* to, const void* from, std::size_t bytes);

  std::map<std::string, Tally> by_op;
  int joining = 0;  ///< See `OneLaunch`.

 private:
  struct Block {
    std::size_t bytes;
    bool used = false;
    std::vector<std::uintptr_t> table{};
  };

  Tally& tally();
  Block* block_at(std::uintptr_t address);
  std::set<Block*> blocks_at(const std::vector<std::uintptr_t>& addresses);

  std::function<std::string()> op_;
  std::map<std::uintptr_t, Block> blocks_;
  std::set<std::uintptr_t> segments_;          ///< That blocks have come from.
  std::map<std::uintptr_t, Block> unpooled_;  ///< Any other allocation counts as one block.
  std::size_t in_use_ = 0;
};

/// For a double that queues many pieces of work where the real library launches once.
class OneLaunch {
 public:
  OneLaunch() { join(1); }
  OneLaunch(const OneLaunch&) = delete;
  OneLaunch& operator=(const OneLaunch&) = delete;
  ~OneLaunch() { join(0); }

 private:
  static void join(int state) {
    if (Ledger* ledger = Ledger::active()) ledger->joining = state;
  }
};

}  // namespace doubles
