#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <utility>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/runtime.hpp>

namespace tessera::detail {

/// The loops that visit every element of some strided operands, reordered and merged so that the innermost one is as
/// long and as dense as it can be. Compiled once; a kernel supplies only the innermost loop.
class LoopNest {
 public:
  static constexpr std::size_t max_operands = 6;
  using Offsets = std::array<std::int64_t, max_operands>;

  struct Loop {
    std::int64_t extent;
    Offsets steps;
  };

  /// Handles `count` elements. Operand i starts at `offsets[i]` and advances by `steps[i]`.
  using Row = FunctionRef<void(const Offsets& offsets, const Offsets& steps, std::int64_t count)>;

  /// Loops follow the memory order of operand `leader`, but for rows of up to `short_row` elements.
  [[gnu::noinline]] LoopNest(const Dims& shape, std::initializer_list<const Dims*> strides, std::size_t leader,
                             std::int64_t short_row = 15)
      : size_(shape.product()) {
    for (int axis = shape.size() - 1; axis >= 0; --axis) {
      if (shape[axis] == 1) continue;
      Loop loop{shape[axis], {}};
      std::size_t operand = 0;
      for (const Dims* each : strides) loop.steps[operand++] = (*each)[axis];
      std::size_t slot = depth_++;
      for (; slot > 0 && belongs_inside(loop.steps[leader], loops_[slot - 1].steps[leader]); --slot)
        loops_[slot] = loops_[slot - 1];
      loops_[slot] = loop;
    }
    if (depth_ == 0) loops_[depth_++] = {1, {}};
    merge_loops();
    // Rows of a few channels cost more to start than to run, so the pixels go innermost instead.
    if (depth_ > 1 && loops_[0].extent <= short_row && loops_[1].extent >= strip) std::swap(loops_[0], loops_[1]);
    if (const std::int64_t wanted = part_count(size_, grain); wanted > 1) {
      shared_ = shared_loop(wanted);
      parts_ = std::min(wanted, loops_[shared_].extent);
    }
  }

  /// Runs every row, on several threads if there is enough to do.
  [[gnu::noinline]] void run(Row row) const {
    if (size_ == 0) return;
    const std::int64_t count = tasks();
    if (count == 1) {
      run_part(0, 1, row);
    } else {
      parallel_tasks(count, [&](std::int64_t part, int) { run_part(part, count, row); });
    }
  }

  /// Innermost first.
  [[nodiscard]] std::span<const Loop> loops() const { return {loops_.data(), depth_}; }

  /// How many threads the work deserves. They share the iterations of one loop.
  [[nodiscard]] std::int64_t parts() const { return parts_; }

  /// Whether different parts touch the same elements of `operand`.
  [[nodiscard]] bool parts_overlap(std::size_t operand) const {
    return parts_ > 1 && loops_[shared_].steps[operand] == 0;
  }

  [[gnu::noinline]] void run_part(std::int64_t part, std::int64_t parts, Row row) const {
    if (size_ == 0) return;
    if (parts == 1 && depth_ == 1) return row({}, loops_[0].steps, size_);
    std::array<Range, max_axes> ranges{};
    for (std::size_t level = 0; level < depth_; ++level) ranges[level] = {0, loops_[level].extent};
    Range& shared = ranges[shared_];
    shared = balanced_part(shared, parts, part);
    if (shared.size() == 0) return;
    if (!transposes()) return descend(depth_ - 1, ranges, {}, row);
    // Strips keep the cache lines of the operand that runs across the rows alive until they are used up.
    const Range whole = ranges[0];
    for (std::int64_t begin = whole.begin; begin < whole.end; begin += strip) {
      ranges[0] = {begin, std::min(begin + strip, whole.end)};
      descend(depth_ - 1, ranges, {}, row);
    }
  }

 private:
  static constexpr std::int64_t grain = 1 << 14;
  static constexpr std::int64_t strip = 64;

  static bool belongs_inside(std::int64_t step, std::int64_t other) { return step != 0 && step < other; }

  /// More than `parts()` only where the cuts leave whole slabs of memory, so that rows and strips stay as long.
  [[nodiscard]] std::int64_t tasks() const {
    const bool slabs = parts_ > 1 && shared_ + 1 == depth_ && (shared_ > 1 || !transposes());
    return slabs ? std::min(task_count(size_, grain), loops_[shared_].extent) : parts_;
  }

  void merge_loops() {
    std::size_t kept = 0;
    for (std::size_t level = 1; level < depth_; ++level) {
      bool continues = true;
      for (std::size_t i = 0; i < max_operands; ++i)
        continues = continues && loops_[level].steps[i] == loops_[kept].steps[i] * loops_[kept].extent;
      if (continues) {
        loops_[kept].extent *= loops_[level].extent;
      } else {
        loops_[++kept] = loops_[level];
      }
    }
    depth_ = kept + 1;
  }

  [[nodiscard]] bool transposes() const {
    for (std::size_t i = 0; i < max_operands && depth_ > 1; ++i)
      if (loops_[0].steps[i] > 1 && loops_[1].steps[i] == 1) return true;
    return false;
  }

  /// The outermost loop that `parts` threads can share about evenly, or else the longest.
  [[nodiscard]] std::size_t shared_loop(std::int64_t parts) const {
    std::size_t longest = 0;
    for (std::size_t level = depth_; level-- > 0;) {
      if (loops_[level].extent % parts == 0 || loops_[level].extent >= 8 * parts) return level;
      if (loops_[level].extent > loops_[longest].extent) longest = level;
    }
    return longest;
  }

  [[gnu::noinline]] void descend(std::size_t level, const std::array<Range, max_axes>& ranges, Offsets offsets,
                                 Row row) const {
    const Offsets& steps = loops_[level].steps;
    for (std::size_t i = 0; i < max_operands; ++i) offsets[i] += ranges[level].begin * steps[i];
    if (level == 0) return row(offsets, steps, ranges[0].size());
    for (std::size_t i = 0; level == 1 && i < max_operands; ++i) offsets[i] += ranges[0].begin * loops_[0].steps[i];
    for (std::int64_t left = ranges[level].size(); left > 0; --left) {
      level == 1 ? row(offsets, loops_[0].steps, ranges[0].size()) : descend(level - 1, ranges, offsets, row);
      for (std::size_t i = 0; i < max_operands; ++i) offsets[i] += steps[i];
    }
  }

  std::array<Loop, max_axes> loops_;  // Innermost first.
  std::size_t depth_ = 0;
  std::int64_t size_;
  std::int64_t parts_ = 1;
  std::size_t shared_ = 0;  // The loop that is cut into parts.
};

}  // namespace tessera::detail
