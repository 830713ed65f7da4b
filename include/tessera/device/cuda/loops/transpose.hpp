#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/loops/plan.hpp>
#include <tessera/device/cuda/loops/walk.hpp>

// A copy whose source is dense along another axis than its target, as in a transpose or a change of format. A block
// reads a square tile along the one axis into shared memory, and writes it along the other.

namespace tessera::detail {

/// Copies look only at the size of an element.
template <std::size_t Bytes>
using ElementBits = std::conditional_t<
    Bytes == 1, std::uint8_t,
    std::conditional_t<Bytes == 2, std::uint16_t, std::conditional_t<Bytes == 4, std::uint32_t, std::uint64_t>>>;

/// The source is a matrix with dense rows, and the target has dense columns.
template <class T, int Width>
struct TransposeTiles {
  static constexpr int threads = 256;
  static constexpr int side = Width == 1 || sizeof(T) == 8 ? 32 : 64;
  static constexpr int packs = side / Width;  ///< Along a side.
  static constexpr int rounds = side * packs / threads;

  struct Shared {
    /// The padding spreads a column over the memory banks.
    std::array<std::array<T, side + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)>, side> tile;
  };

  T* to;
  const T* from;
  Walk tiles;  ///< Gives a tile's offsets in the target and the source, its first row and its first column.
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t row_step;     ///< In the source.
  std::int64_t column_step;  ///< In the target.

  TESSERA_DEVICE void operator()(ThreadBlock block, Shared& shared) const {
    Walk::Offsets at{};
    tiles.advance<4>(static_cast<std::uint32_t>(block.index()), at);
    const std::int64_t height = rows - at[2], width = columns - at[3];
    const int along = block.thread() % packs * Width;
    const auto line = [&](int round) { return block.thread() / packs + round * (threads / packs); };

    std::array<std::array<T, Width>, rounds> loaded{};
    TESSERA_UNROLL
    for (int round = 0; round < rounds; ++round)
      if (line(round) < height && along < width)
        loaded[round] = load_vector<Width>(from + at[1] + line(round) * row_step + along);
    TESSERA_UNROLL
    for (int round = 0; round < rounds; ++round) {
      TESSERA_UNROLL
      for (int lane = 0; lane < Width; ++lane) shared.tile[line(round)][along + lane] = loaded[round][lane];
    }
    block.sync();
    TESSERA_UNROLL
    for (int round = 0; round < rounds; ++round) {
      WidePack<T, Width> column;
      TESSERA_UNROLL
      for (int lane = 0; lane < Width; ++lane) column.lanes[lane] = shared.tile[along + lane][line(round)];
      if (line(round) < width && along < height) column.store(to + at[0] + line(round) * column_step + along);
    }
  }
};

/// `nest` has the rows first, and the columns at `across`.
template <class T, int Width>
void launch_tiles(const GpuLoops& nest, std::size_t across, T* to, const T* from) {
  constexpr std::int64_t side = TransposeTiles<T, Width>::side;
  const GpuLoop& rows = nest.loops[0];
  const GpuLoop& columns = nest.loops[across];
  GpuLoops tiles;
  tiles.add({ceil_div(rows.extent, side), {side, side * rows.steps[1], side, 0}});
  tiles.add({ceil_div(columns.extent, side), {side * columns.steps[0], side, 0, side}});
  for (std::size_t level = 1; level < nest.depth; ++level)
    if (level != across) tiles.add(nest.loops[level]);
  for_each_walkable(tiles, Walk::levels, [&](const GpuLoops& part) {
    launch_blocks({part.size()}, TransposeTiles<T, Width>{to + part.start[0], from + part.start[1], Walk(part),
                                                          rows.extent - part.start[2], columns.extent - part.start[3],
                                                          rows.steps[1], columns.steps[0]});
  });
}

/// Does nothing, and returns false, unless the copy transposes two axes that are long enough for tiles. `operands` are
/// the target and the source.
template <std::size_t Bytes>
[[gnu::noinline]] bool copy_by_tiles(const Dims& shape, std::span<const GpuOperand> operands, void* to,
                                     const void* from) {
  using T = ElementBits<Bytes>;
  constexpr std::int64_t shortest = 16;
  constexpr int width = vector_width<T>;
  if (shape.product() == 0) return false;
  const GpuLoops nest = merged_loops(shape, operands, 0);
  const GpuLoop& rows = nest.loops[0];
  std::size_t across = 0;
  for (std::size_t level = 1; level < nest.depth; ++level)
    if (nest.loops[level].steps[1] == 1 && nest.loops[level].extent >= shortest) across = level;
  if (across == 0 || rows.steps[0] != 1 || rows.steps[1] <= 1 || rows.extent < shortest) return false;

  bool packed = vector_aligned<width>(static_cast<T*>(to), static_cast<const T*>(from));
  for (std::size_t level = 0; level < nest.depth; ++level) {
    const GpuLoop& loop = nest.loops[level];
    packed = packed && (level == 0 ? loop.extent : loop.steps[0]) % width == 0 &&
             (level == across ? loop.extent : loop.steps[1]) % width == 0;
  }
  (packed ? launch_tiles<T, width> : launch_tiles<T, 1>)(nest, across, static_cast<T*>(to),
                                                         static_cast<const T*>(from));
  return true;
}

}  // namespace tessera::detail
