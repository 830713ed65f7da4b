#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/block/properties.hpp>
#include <tessera/device/cuda/loops/plan.hpp>
#include <tessera/device/cuda/loops/walk.hpp>

// A block of a reduction takes a tile of neighbouring outputs, and deals the terms of each out to some of its threads
// in turn. Where that would leave the GPU idle or make long chains, several blocks share a tile, each with a slab of
// the terms. The order of the terms depends on shapes, strides and the GPU's size alone, so results repeat.

namespace tessera::detail {

struct ReductionPlan {
  static constexpr int most_threads = 256;
  static constexpr std::int64_t shortest_chain = 8;
  static constexpr std::int64_t longest_chain = 256;

  /// Some tiles, and some slabs of each. Both loops count packs along the row if `packed`.
  struct Launch {
    GpuLoops kept;
    GpuLoops reduced;
    Range tiles;
    Range slabs;
  };

  std::vector<Launch> launches;  ///< Nearly always one.
  GpuLoop row;
  bool packed;
  int lanes;                    ///< The outputs of one thread.
  int tile;                     ///< Threads with different outputs, a power of two.
  int shares;                   ///< Threads of a block with the same, likewise.
  std::int64_t slabs = 0;       ///< Of each tile.
  std::int64_t most_tiles = 0;  ///< Of a launch.

  /// The first operand is the output. The row is the densest axis of the least repeated input.
  [[gnu::noinline]] ReductionPlan(const Dims& shape, std::span<const GpuOperand> operands, std::int64_t width,
                                  const GpuProperties& gpu) {
    const auto bytes = [&](const GpuOperand& of) {
      auto total = static_cast<std::int64_t>(of.size);
      for (int axis = 0; axis < shape.size(); ++axis) total *= (*of.strides)[axis] != 0 ? shape[axis] : 1;
      return total;
    };
    const auto largest =
        std::max_element(operands.begin() + 1, operands.end(),
                         [&](const GpuOperand& a, const GpuOperand& b) { return bytes(a) < bytes(b); });
    GpuLoops nest = merged_loops(shape, operands, static_cast<std::size_t>(largest - operands.begin()));
    row = nest.loops[0];
    packed = row.extent % width == 0 && lies_in_packs(nest, operands, 1, width);
    lanes = packed && !reduces_row() ? static_cast<int>(width) : 1;
    if (packed) nest.loops[0] = row.grouped(width);
    GpuLoops kept;
    GpuLoops reduced;
    for (const GpuLoop& loop : nest.all()) (loop.steps[0] != 0 ? kept : reduced).add(loop);

    // Half of what the GPU could hold fits whatever registers the kernel needs, and is enough to keep its memory busy.
    const std::int64_t busy = gpu.resident_blocks(most_threads) * most_threads / 2;
    shape_blocks(kept.size(), shares_for(kept.size(), reduced.size(), busy));
    std::vector<Launch> parts;
    for_each_walkable(reduced, Walk::levels, [&](const GpuLoops& terms) {
      const std::int64_t own = std::max(shares_for(kept.size(), terms.size(), busy) / shares,
                                        ceil_div(terms.size(), shares * longest_chain));
      parts.push_back({{}, terms, {}, {slabs, slabs + own}});
      slabs += own;
    });
    for_each_walkable(kept, Walk::levels, [&](const GpuLoops& outputs) { add_launches(outputs, parts); });
  }

  [[nodiscard]] bool reduces_row() const { return row.steps[0] == 0; }

 private:
  [[nodiscard]] std::int64_t shares_for(std::int64_t outputs, std::int64_t terms, std::int64_t busy) const {
    if (terms <= 4 * shortest_chain) return 1;
    // Neighbouring threads must read neighbouring memory, so 8 at least share a reduced row.
    const std::int64_t wanted = std::max<std::int64_t>(busy / outputs, reduces_row() ? 8 : 1);
    return std::clamp(wanted, ceil_div(terms, longest_chain), ceil_div(terms, shortest_chain));
  }

  /// A tile along the row spans a cache line at least.
  void shape_blocks(std::int64_t outputs, std::int64_t wanted_shares) {
    const auto covering = [](std::int64_t count, int most) {
      return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::min<std::int64_t>(count, most))));
    };
    const int narrowest = reduces_row() ? 1 : covering(outputs, packed ? 8 : warp_size);
    shares = covering(wanted_shares, most_threads / narrowest);
    tile = std::max(covering(outputs, most_threads / shares), warp_size / shares);
  }

  /// A tile with several slabs needs a counter, from its first launch to its last.
  void add_launches(const GpuLoops& outputs, std::span<const Launch> parts) {
    const std::int64_t tiles = ceil_div(outputs.size(), tile);
    const std::int64_t at_once = slabs > 1 ? std::min(tiles, arrival_counter_count) : tiles;
    most_tiles = std::max(most_tiles, at_once);
    for (std::int64_t first = 0; first < tiles; first += at_once)
      for (const Launch& part : parts)
        launches.push_back({outputs, part.reduced, {first, std::min(first + at_once, tiles)}, part.slabs});
  }
};

}  // namespace tessera::detail
