#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/past_caches.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/memory/storage.hpp>

// Threaded, vectorised sweeps over [outer, channels, inner] data, in the order of memory. With `inner` of 1 the data is
// rows, and a register's lanes are adjacent channels; otherwise it is planes, and they share one channel.

namespace tessera::detail {

/// N adjacent elements, from `offset` on, the first of which is in `channel`.
template <int N, bool Planar>
struct ChannelLanes {
  static constexpr int size = N;

  std::int64_t offset;
  std::int64_t channel;
  bool past_caches = false;  ///< How `write` stores.

  template <class T>
  [[gnu::always_inline]] void read(Pack<Wide<T>, N>& to, const T* elements) const {
    load_wide<N>(to, elements + offset);
  }

  template <class T>
  [[gnu::always_inline]] void write(T* elements, const Pack<Wide<T>, N>& from) const {
    if constexpr (N > 1 && !Narrow<T>) {
      if (past_caches) return store_past_caches(elements + offset, from);
    }
    store_narrow<N>(elements + offset, from);
  }

  template <class W>
  [[gnu::always_inline]] void read_per_channel(Pack<W, N>& to, const W* values) const {
    if constexpr (Planar) {
      fill_lanes(to, values[channel]);
    } else {
      load_wide<N>(to, values + channel);
    }
  }
};

/// Lanes that also ask for the element at `upcoming` of whatever they read.
template <int N, bool Planar>
struct PrefetchingLanes : ChannelLanes<N, Planar> {
  std::int64_t upcoming = this->offset + prefetch_distance;

  template <class T>
  [[gnu::always_inline]] void read(Pack<Wide<T>, N>& to, const T* elements) const {
    prefetch(elements, upcoming);
    ChannelLanes<N, Planar>::read(to, elements);
  }
};

/// Threads share out rows, or the elements of planes, so that even a single plane keeps all of them busy.
struct ChannelWork {
  explicit ChannelWork(const ChannelShape& shape)
      : items(shape.inner == 1 ? shape.outer : shape.outer * shape.channels * shape.inner),
        grain(shape.inner == 1 ? ceil_div(least_elements, shape.channels) : least_elements) {}

  static constexpr std::int64_t least_elements = 1 << 13;
  std::int64_t items;
  std::int64_t grain;
};

template <class W>
struct MapChannels {
  template <int Bytes, class Op>
  [[gnu::always_inline]] static void run(ChannelShape shape, Range items, bool past_caches, Op op) {
    constexpr int n = Bytes / sizeof(W);
    if (shape.inner == 1) {
      for (std::int64_t row = items.begin; row < items.end; ++row) {
        const std::int64_t at = row * shape.channels;
        std::int64_t c = 0;
        for (; c + n <= shape.channels; c += n) op(PrefetchingLanes<n, false>{{at + c, c, past_caches}});
        for (; c < shape.channels; ++c) op(ChannelLanes<1, false>{at + c, c});
      }
      return;
    }
    std::int64_t plane = items.begin / shape.inner;
    std::int64_t c = plane % shape.channels;
    for (std::int64_t at = items.begin; at < items.end; c = c + 1 == shape.channels ? 0 : c + 1) {
      const std::int64_t end = std::min(items.end, ++plane * shape.inner);
      for (; at + n <= end; at += n) op(PrefetchingLanes<n, true>{{at, c, past_caches}});
      for (; at < end; ++at) op(ChannelLanes<1, true>{at, c});
    }
  }
};

/// Calls `op(lanes)` with `ChannelLanes` that cover every element once. `op` computes in W.
template <class W, class Op>
void map_channels(const ChannelShape& shape, const Op& op) {
  if (shape.channels == 0) return;
  const ChannelWork work(shape);
  // Lanes left over at the end of a run would put ordinary stores into the same cache lines.
  const bool past_caches = shape.outer * shape.channels * shape.inner * std::int64_t{sizeof(W)} >= uncached_bytes &&
                           (shape.inner == 1 ? shape.channels : shape.inner) % 8 == 0;
  parallel_for(work.items, work.grain, [&](Range items) {
    run_streaming<MapChannels<W>>(shape, items, past_caches, op);
    if (past_caches) finish_stores_past_caches();
  });
}

template <class W>
struct SumChannels {
  /// Adds the terms of `items` to `sums` and `products`, which have a value for each channel.
  template <int Bytes, class Op>
  [[gnu::always_inline]] static void run(ChannelShape shape, Range items, Op op, double* sums, double* products) {
    constexpr int n = Bytes / sizeof(W);
    const std::int64_t channels = shape.channels;
    if (shape.inner == 1) {
      for (std::int64_t row = items.begin; row < items.end; row += joint_rows) {
        const std::int64_t at = row * channels;
        const std::int64_t rows = std::min(joint_rows, items.end - row);
        std::int64_t c = 0;
        for (; c + 2 * n <= channels; c += 2 * n) add<n, false, 0, 1>(op, at + c, c, channels, rows, sums, products);
        for (; c + n <= channels; c += n) add<n, false, 0>(op, at + c, c, channels, rows, sums, products);
        for (; c < channels; ++c) add<1, false, 0>(op, at + c, c, channels, rows, sums, products);
      }
      return;
    }
    std::int64_t plane = items.begin / shape.inner;
    std::int64_t c = plane % channels;
    for (std::int64_t at = items.begin; at < items.end; c = c + 1 == channels ? 0 : c + 1) {
      const std::int64_t end = std::min(items.end, ++plane * shape.inner);
      const std::int64_t left = (end - at) % (2 * n);
      if (end - at > left) add<n, true, 0, 1>(op, at, c, 2 * n, (end - at) / (2 * n), sums, products);
      if (left > 0) add<1, true, 0>(op, end - left, c, 1, left, sums, products);
      at = end;
    }
  }

 private:
  /// Rows that are summed in registers, which spares the totals most of their trips through memory.
  static constexpr std::int64_t joint_rows = 4;

  /// Of `N` lanes of W, from `First` on, that fill one register as doubles.
  template <int N, std::size_t First>
  struct Totals {
    Pack<double, N> sum;
    Pack<double, N> product;

    // nvcc compiles an implicit constructor for the GPU too, and crashes on these types.
    [[gnu::always_inline]] Totals() { sum = product = Pack<double, N>{}; }

    template <class V>
    [[gnu::always_inline]] void add(const V& a, const V& b) {
      Totals terms;
      to_double(terms.sum, a, std::make_index_sequence<N>{});
      to_double(terms.product, b, std::make_index_sequence<N>{});
      sum += terms.sum;
      product += terms.sum * terms.product;
    }

    /// Spelled lane by lane, which g++ turns into one instruction; `__builtin_convertvector` takes it four.
    template <class V, std::size_t... Lane>
    [[gnu::always_inline]] static void to_double(Pack<double, N>& to, const V& from,
                                                 std::index_sequence<Lane...> /*lanes*/) {
      if constexpr (N == 1) {
        to = from;
      } else {
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // At -O1, g++ 12 takes filling the lanes for reading them.
#endif
        to = Pack<double, N>{from[First + Lane]...};
#pragma GCC diagnostic pop
      }
    }

    template <bool Planar>
    [[gnu::always_inline]] void add_to(double* sums, double* products) const {
      if constexpr (Planar) {
        *sums += sum_of_lanes<double>(sum), *products += sum_of_lanes<double>(product);
      } else {
        Pack<double, N> before;
        load_wide<N>(before, sums + First), store_narrow<N>(sums + First, before + sum);
        load_wide<N>(before, products + First), store_narrow<N>(products + First, before + product);
      }
    }
  };

  /// Those of a register of W, which takes two if that is `float`.
  template <int N>
  struct Chain {
    static constexpr bool is_halved = N > 1 && sizeof(W) < sizeof(double);
    static constexpr int lanes = is_halved ? N / 2 : N;
    Totals<lanes, 0> low;
    Totals<lanes, lanes> high;

    [[gnu::always_inline]] Chain() {}  // NOLINT(modernize-use-equals-default): as for `Totals`.

    template <class Op, class Lanes>
    [[gnu::always_inline]] void add(const Op& op, Lanes at) {
      Pack<W, N> a, b;
      op(at, a, b);
      low.add(a, b);
      if constexpr (is_halved) high.add(a, b);
    }

    template <bool Planar>
    [[gnu::always_inline]] void add_to(double* sums, double* products) const {
      low.template add_to<Planar>(sums, products);
      if constexpr (is_halved) high.template add_to<Planar>(sums, products);
    }
  };

  template <int N, bool Planar, int Index>
  [[gnu::always_inline]] static auto lanes(std::int64_t at, std::int64_t c, std::int64_t upcoming) {
    if constexpr (Index == 0 && N > 1) {
      return PrefetchingLanes<N, Planar>{{at, c}, upcoming};
    } else {
      return ChannelLanes<N, Planar>{at + Index * N, Planar ? c : c + Index * N};
    }
  }

  /// Takes `steps` steps of `stride` from `at`, each over adjacent registers that are independent chains of additions.
  template <int N, bool Planar, int... Index, class Op>
  [[gnu::always_inline]] static void add(const Op& op, std::int64_t at, std::int64_t c, std::int64_t stride,
                                         std::int64_t steps, double* sums, double* products) {
    Chain<N> chains[sizeof...(Index)];  // NOLINT(*-avoid-c-arrays): std::array has an implicit constructor.
    // Joint rows are read across, which the hardware's prefetcher follows badly. So the next are fetched in order.
    std::int64_t upcoming = at + prefetch_distance + (Planar ? 0 : joint_rows * stride + (joint_rows - 1) * c);
    for (; steps > 0; --steps, at += stride, upcoming += N * std::ssize(chains))
      (chains[Index].add(op, lanes<N, Planar, Index>(at, c, upcoming)), ...);
    (chains[Index].template add_to<Planar>(sums + c + (Planar ? 0 : Index * N),
                                           products + c + (Planar ? 0 : Index * N)),
     ...);
  }
};

/// Each channel's sums of a and of a * b, in double, where `op(lanes, a, b)` gives the terms in W. The order of the
/// additions depends only on the shape, the instruction set and the number of threads.
template <class W, class Op>
void sum_channels(const ChannelShape& shape, const Op& op, double* sums, double* products) {
  std::fill_n(sums, shape.channels, 0.0);
  std::fill_n(products, shape.channels, 0.0);
  if (shape.channels == 0 || shape.inner == 0) return;
  const ChannelWork work(shape);
  const std::int64_t threads = part_count(work.items, work.grain);
  // Several parts a thread let a fast one take another's. They are long, since each has totals to clear and to merge.
  const std::int64_t shortest = std::max<std::int64_t>(16 * work.grain, 256);
  const std::int64_t each = std::clamp<std::int64_t>(work.items / threads / shortest, 1, 32);
  const std::int64_t parts = threads * each;
  // Parts lie a page apart, so that no core prefetches what another is writing.
  const std::int64_t stride = round_up(2 * shape.channels, 512);
  const Scratch<Cpu, double> totals(parts * stride);
  parallel_tasks(parts, [&](std::int64_t task, int) {
    // A thread takes its parts last to first. The cache then holds the end of what the op before has written, and is
    // left holding the start of what the next sweep reads.
    const std::int64_t part = task / each * each + (each - 1 - task % each);
    double* mine = totals.data() + part * stride;
    std::fill_n(mine, 2 * shape.channels, 0.0);
    run_streaming<SumChannels<W>>(shape, balanced_part({0, work.items}, parts, part), op, mine, mine + shape.channels);
  });
  parallel_for(shape.channels, std::max<std::int64_t>((1 << 12) / parts, 16), [&](Range channels) {
    for (const double* part = totals.data(); part != totals.data() + parts * stride; part += stride) {
      for (std::int64_t c = channels.begin; c < channels.end; ++c) {
        sums[c] += part[c];
        products[c] += part[shape.channels + c];
      }
    }
  });
}

}  // namespace tessera::detail
