#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/memory/storage.hpp>

// Two sums for each channel, in one launch and one pass over memory.

namespace tessera::detail {

struct alignas(16) SumPair {
  double first;
  double second;

  TESSERA_HOST_DEVICE friend SumPair operator+(SumPair a, SumPair b) {
    return {a.first + b.first, a.second + b.second};
  }
};

/// The columns are cut into tiles, and the rows are dealt to slabs, a block's worth at a time. A block takes one slab
/// of one tile, and each of its threads a chain of packs down one column.
struct ChannelGrid {
  static constexpr int threads = 256;
  static constexpr int resident = 2;
  static constexpr std::int64_t longest_chain = 256;

  int tile_columns;  ///< A power of two.
  std::int64_t tiles;
  std::int64_t slabs;

  /// For at least one row and column. A tile has up to `widest` columns.
  ChannelGrid(std::int64_t rows, std::int64_t columns, int widest)
      : tile_columns(static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::min<std::int64_t>(columns, widest))))),
        tiles(ceil_div(columns, tile_columns)) {
    constexpr std::int64_t shortest_chain = 8;  // Keeps the slabs' sums small beside the data.
    const std::int64_t steps = ceil_div(rows, threads / tile_columns);
    const std::int64_t wave = std::int64_t{gpu_properties().multiprocessors} * resident;
    const std::int64_t fewest = ceil_div(steps, longest_chain);
    const std::int64_t whole_waves = round_up(fewest * tiles, wave) / tiles;
    slabs = std::min(whole_waves, ceil_div(steps, shortest_chain));
  }

  void compare(const auto& note) const { note(tile_columns, tiles, slabs); }
};

/// Calls `finish(channel, sums)`. Chains add in `Wide<T>`, and their totals in double. `Terms` has:
///
///     Loaded load(pack);                    // only reads memory, so that several loads can overlap
///     Chain start(packs, column, pack);     // an empty chain that begins at `pack`
///     chain.add(loaded);
///     SumPair total(chain, lane, channel);
template <class Terms, std::size_t Width, class Finish, class Packs>
struct SumChannelPairs {
  static constexpr int threads = ChannelGrid::threads;
  static constexpr int resident = ChannelGrid::resident;
  static constexpr int in_flight = 4;
  static constexpr int width = Width;

  struct Shared {
    std::array<SumPair, threads * Width> chains;
    std::array<SumPair, threads> totals;
  };

  Terms terms;
  Finish finish;
  Packs packs;
  ChannelGrid grid;
  std::int64_t first_tile;
  SumPair* partials;  ///< [tiles, slabs, a tile's channels]
  unsigned* counters;

  TESSERA_DEVICE void operator()(ThreadBlock block, Shared& shared) const {
    const int thread = block.thread();
    const auto tiles = static_cast<unsigned>(block.blocks()) / static_cast<unsigned>(grid.slabs);
    const std::int64_t slab = static_cast<unsigned>(block.index()) / tiles;
    const std::int64_t tile = block.index() - slab * tiles;
    const int spread = packs.across ? width : 1;  // The channels of a column.
    const int channels = grid.tile_columns * spread;

    sum_chain((first_tile + tile) * grid.tile_columns + thread % grid.tile_columns,
              slab * (threads / grid.tile_columns) + thread / grid.tile_columns, &shared.chains[thread * width]);
    block.sync();
    SumPair sums = fold(block, shared, shared.chains.data(), threads * width, channels);
    if (grid.slabs > 1) {
      SumPair* of_tile = partials + tile * grid.slabs * channels;
      if (thread < channels) of_tile[slab * channels + thread] = sums;
      if (!block.is_last(counters + tile, grid.slabs)) return;
      sums = fold(block, shared, of_tile, grid.slabs * channels, channels);
    }
    const std::int64_t channel = (first_tile + tile) * channels + thread;
    if (thread < channels && channel < packs.columns.value() * spread) finish(channel, sums);
  }

 private:
  /// Stores a total for each lane.
  TESSERA_DEVICE void sum_chain(std::int64_t column, std::int64_t row, SumPair* totals) const {
    const std::int64_t step = grid.slabs * (threads / grid.tile_columns);
    if (column >= packs.columns.value() || row >= packs.rows()) {
      TESSERA_UNROLL
      for (int lane = 0; lane < width; ++lane) totals[lane] = {};
      return;
    }
    auto chain = terms.start(packs, column, packs.at(row, column));
    TESSERA_ROLLED
    while (row + (in_flight - 1) * step < packs.rows()) {
      std::array<typename Terms::Loaded, in_flight> loaded;
      TESSERA_UNROLL
      for (int i = 0; i < in_flight; ++i, row += step) loaded[i] = terms.load(packs.at(row, column));
      TESSERA_UNROLL
      for (int i = 0; i < in_flight; ++i) chain.add(loaded[i]);
    }
    TESSERA_ROLLED
    for (; row < packs.rows(); row += step) chain.add(terms.load(packs.at(row, column)));
    TESSERA_UNROLL
    for (int lane = 0; lane < width; ++lane)
      totals[lane] = terms.total(chain, lane, packs.across ? column * width + lane : column);
  }

  /// Gives each thread below `channels` the sum of every `channels`-th of the values, from its own on.
  TESSERA_DEVICE static SumPair fold(ThreadBlock block, Shared& shared, const SumPair* values, std::int64_t count,
                                     int channels) {
    const int thread = block.thread();
    SumPair sum{};
    for (std::int64_t i = thread; i < count; i += threads) sum = sum + values[i];
    TESSERA_ROLLED
    for (int half = threads / 2; half >= channels; half /= 2) {
      if (thread >= half && thread < 2 * half) shared.totals[thread] = sum;
      block.sync();
      if (thread < half) sum = sum + shared.totals[thread + half];
    }
    return sum;
  }
};

/// For the `ChannelPacks` of some `T`. The order of the terms depends on the shape, `Width` and the kind of GPU
/// alone.
template <class T, std::size_t Width, class Packs, class Terms, class Finish>
void sum_channel_pairs(const Packs& packs, const Terms& terms, const Finish& finish) {
  constexpr int cache_line = std::min<int>(128 / (sizeof(T) * Width), warp_size);
  const ChannelGrid grid(packs.rows(), packs.columns.value(), packs.across ? cache_line : 1);
  const bool merges = grid.slabs > 1;
  const std::int64_t most_tiles = std::min(grid.tiles, merges ? arrival_counter_count : std::int64_t{1} << 30);
  const std::int64_t channels = packs.across ? grid.tile_columns * std::int64_t{Width} : 1;
  const Scratch<Cuda, SumPair> partials(merges ? most_tiles * grid.slabs * channels : 0);
  for (std::int64_t first = 0; first < grid.tiles; first += most_tiles)
    launch_blocks({std::min(most_tiles, grid.tiles - first) * grid.slabs},
                  SumChannelPairs<Terms, Width, Finish, Packs>{terms, finish, packs, grid, first, partials.data(),
                                                               merges ? arrival_counters() : nullptr});
}

}  // namespace tessera::detail
