#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <span>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/loops/view.hpp>

// The host's side of a GPU's `map` and `reduce`, compiled once. It finds the loops that visit every element of some
// strided operands, and cuts them down to what a short kernel with 32-bit arithmetic can walk.

namespace tessera::detail {

inline constexpr std::size_t max_gpu_operands = 6;
using GpuOffsets = std::array<std::int64_t, max_gpu_operands>;

/// A `View` below the types.
struct GpuOperand {
  const Dims* strides;
  std::uintptr_t address = 0;
  std::size_t size = 0;  ///< Of an element; 0 for a `Counter`.

  template <class T>
  GpuOperand(const View<T*>& view)
      : strides(&view.strides), address(reinterpret_cast<std::uintptr_t>(view.first)), size(sizeof(T)) {}
  GpuOperand(const View<Counter>& view) : strides(&view.strides) {}
};

struct GpuLoop {
  std::int64_t extent = 1;
  GpuOffsets steps{};

  /// The loop that takes `count` of this one's steps at a time, as often as they fit.
  [[nodiscard]] GpuLoop grouped(std::int64_t count) const {
    GpuLoop coarse{extent / count, steps};
    for (std::int64_t& step : coarse.steps) step *= count;
    return coarse;
  }

  /// The largest of its extent and the distances that it covers in the operands.
  [[nodiscard]] std::int64_t reach() const {
    std::int64_t most = extent;
    for (const std::int64_t step : steps) most = std::max(most, std::abs(step) * (extent - 1));
    return most;
  }
};

/// Nested loops, innermost first. The first is the row.
struct GpuLoops {
  std::array<GpuLoop, max_axes + 1> loops{};
  std::size_t depth = 0;
  GpuOffsets start{};

  /// A loop of one iteration is left out.
  void add(const GpuLoop& loop) {
    if (loop.extent != 1) loops[depth++] = loop;
  }

  [[nodiscard]] std::span<const GpuLoop> all() const { return {loops.data(), depth}; }

  [[nodiscard]] std::int64_t size() const {
    std::int64_t product = 1;
    for (const GpuLoop& loop : all()) product *= loop.extent;
    return product;
  }

  /// With the loop at `level` cut down to `range`.
  [[nodiscard]] GpuLoops part(std::size_t level, Range range) const {
    GpuLoops cut{.start = start};
    for (std::size_t i = 0; i < max_gpu_operands; ++i) cut.start[i] += range.begin * loops[level].steps[i];
    for (std::size_t each = 0; each < depth; ++each)
      cut.add({each == level ? range.size() : loops[each].extent, loops[each].steps});
    return cut;
  }
};

/// The loops over `shape` in the memory order of operand `leader`, with neighbours merged where all operands allow.
[[gnu::noinline]] inline GpuLoops merged_loops(const Dims& shape, std::span<const GpuOperand> operands,
                                               std::size_t leader) {
  const auto order = [&](const GpuLoop& of) { return static_cast<std::uint64_t>(of.steps[leader] - 1); };  // 0 last.
  GpuLoops sorted;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    if (shape[axis] == 1) continue;
    GpuLoop loop{shape[axis], {}};
    for (std::size_t i = 0; i < operands.size(); ++i) loop.steps[i] = (*operands[i].strides)[axis];
    std::size_t slot = sorted.depth++;
    for (; slot > 0 && order(loop) < order(sorted.loops[slot - 1]); --slot) sorted.loops[slot] = sorted.loops[slot - 1];
    sorted.loops[slot] = loop;
  }
  GpuLoops merged;
  for (const GpuLoop& loop : sorted.all()) {
    GpuLoop& inner = merged.loops[std::max<std::size_t>(merged.depth, 1) - 1];
    if (merged.depth > 0 && inner.grouped(inner.extent).steps == loop.steps) {
      inner.extent *= loop.extent;
    } else {
      merged.add(loop);
    }
  }
  return merged;
}

/// Whether each operand from `first` on either repeats along the row, or lies there in aligned packs of `width`.
inline bool lies_in_packs(const GpuLoops& nest, std::span<const GpuOperand> operands, std::size_t first,
                          std::int64_t width) {
  if (width == 1 || nest.depth == 0) return false;
  for (std::size_t i = first; i < operands.size(); ++i) {
    const std::int64_t step = nest.loops[0].steps[i];
    if (step == 0) continue;
    if (step != 1 || operands[i].address % (operands[i].size * static_cast<std::size_t>(width)) != 0) return false;
    for (const GpuLoop& outer : nest.all().subspan(1))
      if (outer.steps[i] % width != 0) return false;
  }
  return true;
}

/// Visits parts of `nest` that have at most `levels` loops, whose size and reach are each below 2^30. Nearly always
/// that is `nest` itself.
[[gnu::noinline]] inline void for_each_walkable(const GpuLoops& nest, std::size_t levels,
                                                FunctionRef<void(const GpuLoops&)> visit) {
  constexpr std::int64_t limit = std::int64_t{1} << 30;
  const std::span<const GpuLoop> loops = nest.all();
  std::int64_t reach = 0;
  for (const GpuLoop& loop : loops) reach += loop.reach();
  if (nest.depth <= levels && nest.size() < limit && reach < limit) return visit(nest);
  const auto cut = nest.depth > levels
                       ? std::min_element(loops.begin() + 1, loops.end(),
                                          [](const GpuLoop& a, const GpuLoop& b) { return a.extent < b.extent; })
                       : std::max_element(loops.begin(), loops.end(),
                                          [](const GpuLoop& a, const GpuLoop& b) { return a.reach() < b.reach(); });
  for (const std::int64_t half : {0, 1})
    for_each_walkable(
        nest.part(static_cast<std::size_t>(cut - loops.begin()), balanced_part({0, cut->extent}, 2, half)), levels,
        visit);
}

}  // namespace tessera::detail
