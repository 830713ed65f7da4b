#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/loops/lines.hpp>
#include <tessera/device/selection.hpp>

namespace tessera::detail {

/// Keys and their positions in a block's shared memory. Both `size` and `kept` are powers of two.
template <class Key>
struct SortingNetwork {
  Key* keys;
  std::uint32_t* positions;
  std::uint32_t size;
  std::uint32_t kept;

  /// Leaves the least `kept` in front, in order. It is a bitonic sort in which a merge keeps no more than that many, so
  /// a few are found in time linear in the size.
  TESSERA_DEVICE void sort(ThreadBlock block) const {
    const auto first = static_cast<std::uint32_t>(block.thread()), step = static_cast<std::uint32_t>(block.threads());
    for (std::uint32_t run = 1; run < size; run *= 2) {
      const std::uint32_t merges = size / (2 * run), length = run < kept ? run : kept;
      block.sync();
      for (std::uint32_t i = first; i < merges * length; i += step) {
        const std::uint32_t slot = i & (length - 1), start = (i - slot) * (2 * run / length);
        order(start + slot, start + run + length - 1 - slot);
      }
      const std::uint32_t pairs = run < kept ? run : kept / 2;
      for (std::uint32_t gap = length / 2; gap > 0; gap /= 2) {
        block.sync();
        for (std::uint32_t i = first; i < merges * pairs; i += step) {
          const std::uint32_t pair = i & (pairs - 1);
          const std::uint32_t low = (i - pair) * (2 * run / pairs) + 2 * pair - (pair & (gap - 1));
          order(low, low + gap);
        }
      }
    }
    block.sync();
  }

  TESSERA_DEVICE void order(std::uint32_t low, std::uint32_t high) const {
    const Key a = keys[low], b = keys[high];
    const std::uint32_t at_a = positions[low], at_b = positions[high];
    if (a < b || (a == b && at_a < at_b)) return;
    keys[low] = b, positions[low] = at_b;
    keys[high] = a, positions[high] = at_a;
  }
};

/// A block sorts a run. If that is longer than the network, it feeds in a piece at a time behind the best so far.
template <class T>
struct SortRuns {
  using Key = SortKey<T>;
  static constexpr int threads = 512;

  const T* x;
  Lines from;
  std::int64_t* out;
  Lines to;
  std::int64_t k;
  std::int64_t run;
  std::uint32_t size;
  std::uint32_t kept;
  bool largest;

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    Key* keys = block.shared<Key>();
    const SortingNetwork<Key> network{keys, reinterpret_cast<std::uint32_t*>(keys + size), size, kept};
    for (std::int64_t job = block.index(); job < from.count * ceil_div(from.length, run); job += block.blocks())
      sort_run(block, network, job % from.count, job / from.count * run);
  }

  TESSERA_DEVICE void sort_run(ThreadBlock block, const SortingNetwork<Key>& network, std::int64_t line,
                               std::int64_t begin) const {
    const auto first = static_cast<std::uint32_t>(block.thread()), step = static_cast<std::uint32_t>(block.threads());
    const auto length = static_cast<std::uint32_t>(from.length - begin < run ? from.length - begin : run);
    const T* values = x + from.start(line) + begin * from.stride;
    for (std::uint32_t next = 0, held = 0; next < length; next += size - held, held = kept) {
      for (std::uint32_t slot = held + first; slot < size; slot += step) {
        const std::uint32_t position = next + slot - held;  // One past the end loses to every element.
        const Key flip = largest ? ~Key{0} : 0;
        network.keys[slot] = position < length ? sort_key(values[position * from.stride]) ^ flip : ~Key{0};
        network.positions[slot] = position;
      }
      network.sort(block);
    }
    std::int64_t* best = out + to.start(line) + begin * to.stride;
    for (std::uint32_t rank = first; rank < length && rank < k; rank += step)
      best[rank * to.stride] = begin + network.positions[rank];
    block.sync();
  }
};

template <>
struct SortedRuns<Cuda> {
  static constexpr bool exists = true;

  /// For a small `k` a run is the whole line, unless there are too few lines to keep the GPU busy.
  static std::int64_t run(const Lines& from, std::int64_t k) {
    if (k > largest_network / 2) return largest_network;
    const std::int64_t runs = ceil_div(gpu_properties().multiprocessors, from.count);
    return std::clamp<std::int64_t>(ceil_div(from.length, runs), 4 * largest_network, 1 << 30);
  }

  template <DtypePolicy T>
  static void sort(const T* x, const Lines& from, std::int64_t* out, const Lines& to, bool largest, std::int64_t k) {
    const auto covering = [](std::int64_t count) {
      return std::bit_ceil(static_cast<std::uint32_t>(std::min<std::int64_t>(count, std::int64_t{largest_network})));
    };
    const std::int64_t length = run(from, k);
    const std::uint32_t size = covering(from.length);
    const BlockGrid grid{std::min<std::int64_t>(from.count * ceil_div(from.length, length), 1 << 30),
                         std::max(static_cast<int>(size / 4), int{warp_size}),
                         size * (sizeof(SortKey<T>) + sizeof(std::uint32_t))};
    launch_blocks(grid, SortRuns<T>{x, from, out, to, k, length, size, covering(k), largest});
  }

 private:
  static constexpr std::int64_t largest_network = 2048;
};

}  // namespace tessera::detail
