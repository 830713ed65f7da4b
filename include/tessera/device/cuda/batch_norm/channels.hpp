#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/loops/divisor.hpp>
#include <tessera/device/loops/wide_pack.hpp>

// How a GPU's threads meet the channels of dense data.

namespace tessera::detail {

/// The data as [outer, columns, inner] packs. A pack holds adjacent channels if they are innermost, and otherwise
/// adjacent values of one.
template <std::size_t Width>
struct ChannelPacks {
  bool across;
  std::int64_t outer;
  Divisor columns;
  Divisor inner;

  /// For a shape that is not empty.
  explicit ChannelPacks(const ChannelShape& shape)
      : across(shape.inner == 1),
        outer(shape.outer),
        columns(shape.channels / (across ? std::int64_t{Width} : 1)),
        inner(shape.inner / (across ? 1 : std::int64_t{Width})) {}

  /// The packs of a column.
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t rows() const { return outer * inner.value(); }
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t size() const { return rows() * columns.value(); }

  [[nodiscard]] TESSERA_DEVICE std::int64_t at(std::int64_t row, std::int64_t column) const {
    if (across) return row * columns.value() + column;
    const Divisor::Result line = inner.divide(row);
    return (line.quotient * columns.value() + column) * inner.value() + line.remainder;
  }

  [[nodiscard]] TESSERA_DEVICE std::int64_t column_of(std::int64_t pack) const {
    return columns.divide(across ? pack : inner.divide(pack).quotient).remainder;
  }

  /// What a table with an entry for each channel holds for the lanes of a column.
  template <class W>
  [[nodiscard]] TESSERA_DEVICE std::array<W, Width> look_up(const W* table, std::int64_t column) const {
    if (across) return load_pack<Width>(table, column).lanes;
    std::array<W, Width> values;
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) values[lane] = table[column];
    return values;
  }

  void compare(const auto& note) const { note(across, outer, columns, inner); }
};

/// Calls `pass.finish(block, pack, pass.load(pack), is_own)` for each pack, the last first: the pass before has left
/// the end of the data in the cache. Threads past the end take part with the last pack, which is not their own.
template <class Pass>
struct EachPack {
  static constexpr int threads = 256;
  static constexpr int resident = 3;
  static constexpr int in_flight = 2;

  Pass pass;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const std::int64_t first = (block.blocks() - 1 - block.index()) * threads * in_flight + block.thread();
    const std::int64_t last = pass.packs.size() - 1;
    const auto pack = [&](int i) { return first + i * threads < last ? first + i * threads : last; };
    std::array<typename Pass::Loaded, in_flight> loaded;
    TESSERA_UNROLL
    for (int i = 0; i < in_flight; ++i) loaded[i] = pass.load(pack(i));
    TESSERA_UNROLL
    for (int i = 0; i < in_flight; ++i) {
      const std::int64_t own = first + i * threads;
      if (own - block.lane() <= last) pass.finish(block, pack(i), loaded[i], own <= last);
    }
  }
};

template <class Pass>
void for_each_pack(const Pass& pass) {
  using Kernel = EachPack<Pass>;
  launch_blocks({ceil_div(pass.packs.size(), Kernel::threads * Kernel::in_flight)}, Kernel{pass});
}

}  // namespace tessera::detail
