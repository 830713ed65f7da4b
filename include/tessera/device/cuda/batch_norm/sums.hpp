#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/loops/packs.hpp>
#include <tessera/device/cuda/loops/reduce.hpp>
#include <tessera/device/loops/divisor.hpp>
#include <tessera/device/memory/storage.hpp>

// How a GPU's threads meet the channels of dense data, and how they make two sums for each in one pass.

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

  [[nodiscard]] std::int64_t size() const { return outer * columns.value() * inner.value(); }

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t column_of(std::int64_t pack) const {
    return columns.divide(across ? pack : inner.divide(pack).quotient).remainder;
  }

  /// What a table with an entry for each channel holds for the lanes of a column.
  template <class W>
  [[nodiscard]] TESSERA_HOST_DEVICE std::array<W, Width> look_up(const W* table, std::int64_t column) const {
    if (across) return load_pack<Width>(table, column).lanes;
    std::array<W, Width> values;
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) values[lane] = table[column];
    return values;
  }
};

struct alignas(16) SumPair {
  double first;
  double second;
};

/// The first stage: each thread sums a chain of packs of one column, and neighbours read neighbouring packs. Chains
/// run along `outer`, or along `inner` where that makes them longer. `Terms` has:
///
///     auto load(pack);                      // only reads memory, so that `in_flight` loads can overlap
///     auto start(packs, column, pack);      // an empty chain that begins at `pack`
///     chain.add(loaded);                    // in `Wide<T>`
///     SumPair total(chain, lane, channel);  // in double
template <class Terms, std::size_t Width>
struct SumChains {
  Terms terms;
  ChannelPacks<Width> packs;
  bool along_outer = true;
  std::int64_t outer_threads = packs.outer;
  Divisor inner_threads = packs.inner;
  Divisor stride{};             ///< Between the links of a chain, in positions along its axis.
  SumPair* partials = nullptr;  ///< [shares, channels]

  SumChains(const Terms& what, const ChannelShape& shape) : terms(what), packs(shape) {
    constexpr std::int64_t warp = 32;
    constexpr std::int64_t shortest = 16;  // Keeps the partials small beside the data.
    const std::int64_t length =
        std::clamp(packs.size() / ReductionPlan::busy_threads, shortest, std::int64_t{ReductionPlan::longest_chain});
    along_outer = packs.outer >= std::min(length, packs.inner.value() / warp);
    if (along_outer) {
      outer_threads = ceil_div(packs.outer, length);
      stride = Divisor(outer_threads);
    } else {
      stride = inner_threads = Divisor(round_up(ceil_div(packs.inner.value(), length), warp));
    }
  }

  [[nodiscard]] std::int64_t shares() const { return outer_threads * inner_threads.value(); }

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const auto [line, inner] = inner_threads.divide(thread);
    const auto [outer, column] = packs.columns.divide(line);
    const std::int64_t step = stride.value() * (along_outer ? packs.columns.value() * packs.inner.value() : 1);
    std::int64_t left =
        stride.divide((along_outer ? packs.outer - outer : packs.inner.value() - inner) - 1).quotient + 1;
    std::int64_t pack = line * packs.inner.value() + inner;

    auto chain = terms.start(packs, column, pack);
    TESSERA_ROLLED
    for (; left >= Terms::in_flight; left -= Terms::in_flight) {
      std::array<decltype(terms.load(0)), Terms::in_flight> loaded;
      TESSERA_UNROLL
      for (std::size_t i = 0; i < loaded.size(); ++i, pack += step) loaded[i] = terms.load(pack);
      TESSERA_UNROLL
      for (std::size_t i = 0; i < loaded.size(); ++i) chain.add(loaded[i]);
    }
    TESSERA_ROLLED
    for (; left > 0; --left, pack += step) chain.add(terms.load(pack));

    const std::int64_t slot = (outer * inner_threads.value() + inner) * packs.columns.value() + column;
    SumPair whole{};
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) {
      const auto spread = [&](std::int64_t index) { return index * std::int64_t{Width} + static_cast<int>(lane); };
      const SumPair part = terms.total(chain, lane, packs.across ? spread(column) : column);
      if (packs.across) partials[spread(slot)] = part;
      whole = {whole.first + part.first, whole.second + part.second};
    }
    if (!packs.across) partials[slot] = whole;
  }
};

/// The last stage: `finish(channel, sums)`.
template <class Finish>
struct FinishSums {
  const SumPair* partials;
  std::int64_t shares;
  std::int64_t channels;
  Finish finish;

  TESSERA_HOST_DEVICE void operator()(std::int64_t channel) const {
    SumPair sums{};
    for (std::int64_t share = 0; share < shares; ++share) {
      const SumPair part = partials[share * channels + channel];
      sums = {sums.first + part.first, sums.second + part.second};
    }
    finish(channel, sums);
  }
};

/// For a shape that is not empty. The order of the terms depends on the shape and `Width` alone.
template <std::size_t Width, class Terms, class Finish>
void sum_channel_pairs(const ChannelShape& shape, const Terms& terms, const Finish& finish) {
  constexpr std::int64_t fan_in = 32;
  SumChains<Terms, Width> chains(terms, shape);
  std::int64_t shares = chains.shares();
  const std::int64_t sums = 2 * shape.channels;
  const Scratch<Cuda, double> partials(shares * sums);
  chains.partials = reinterpret_cast<SumPair*>(partials.data());
  Cuda::for_each(shares * chains.packs.columns.value(), chains);
  while (shares > fan_in) {
    const std::int64_t fewer = ceil_div(shares, fan_in);
    Cuda::for_each(fewer * sums, MergePartials<ReduceOp::sum, double>{
                                     {nullptr, partials.data(), sums}, partials.data(), shares * sums, fewer * sums});
    shares = fewer;
  }
  Cuda::for_each(shape.channels, FinishSums<Finish>{chains.partials, shares, shape.channels, finish});
}

}  // namespace tessera::detail
