#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/loops/loop_nest.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/random_bits.hpp>
#include <tessera/device/cpu/loops/rows.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/truncated_normal.hpp>

namespace tessera::detail {

/// Works in blocks of adjacent positions: the random bits and the estimates in vector registers, then the few exact
/// values of the tails.
template <>
struct TruncatedNormalSampler<Cpu> {
  template <FloatDtype T>
  static void fill(const Dims& shape, const View<T*>& out, const View<Counter>& positions, RandomDraw draw,
                   const TruncatedNormal& normal, Wide<T> least, Wide<T> greatest);

 private:
  template <class W>
  struct Block {
    static constexpr std::size_t size = std::tuple_size_v<RandomBits>;
    RandomBits bits;
    std::array<W, size> values;
    std::array<int, size> in_tail;
    int tails;

    /// Sets every `step`-th of the `wanted` values, and maybe others.
    void compute(const TruncatedNormal& normal, Range wanted, std::int64_t step) {
      const bool estimated = std::same_as<W, float> && normal.suits_float();
      if (estimated) run_streaming<Block>(this, normal);
      if (estimated && tails == 0) return;
      for (std::int64_t index = wanted.begin; index < wanted.end; index += step) {
        const auto i = static_cast<std::size_t>(index);
        if (!estimated || in_tail[i] != 0) values[i] = static_cast<W>(normal.quantile(bits[i]));
      }
    }

    /// Always the whole block, so that every element goes through the same instructions.
    template <int Bytes>
    [[gnu::always_inline]] static void run(Block* block, TruncatedNormal normal) {
      int tails = 0;
      for (std::size_t i = 0; i < size; ++i) {
        const TruncatedNormal::Estimate estimate = normal.estimate(static_cast<std::uint32_t>(block->bits[i] >> 32U));
        block->values[i] = estimate.value;
        block->in_tail[i] = estimate.depth < TruncatedNormal::bulk_depth ? 0 : 1;
        tails += block->in_tail[i];
      }
      block->tails = tails;
    }
  };
};

template <FloatDtype T>
void TruncatedNormalSampler<Cpu>::fill(const Dims& shape, const View<T*>& out, const View<Counter>& positions,
                                       RandomDraw draw, const TruncatedNormal& normal, Wide<T> least,
                                       Wide<T> greatest) {
  using W = Wide<T>;
  const auto keep_within = [=](W value) { return std::min(std::max(value, least), greatest); };
  const auto fill_row = [&](const LoopNest::Offsets& at, const LoopNest::Offsets& steps, std::int64_t length) {
    const std::int64_t step = std::max<std::int64_t>(steps[1], 1);
    Block<W> block;
    for (std::int64_t done = 0; done < length;) {
      const std::int64_t position = positions.first[at[1] + done * step];
      const std::int64_t skipped = position % 2;
      const std::int64_t count = std::min(length - done, ceil_div(std::ssize(block.bits) - skipped, step));
      draw_bits(block.bits, draw, position - skipped);
      block.compute(normal, {skipped, skipped + count * step}, step);
      map_row(keep_within, count, RowOperand<T*>{out.first + at[0] + done * steps[0], steps[0]},
              RowOperand<W*>{block.values.data() + skipped, step});
      done += count;
    }
  };
  LoopNest(shape, {&out.strides, &positions.strides}, 1).run(fill_row);
}

TESSERA_COMPILE_ONCE(TruncatedNormalSampler<Cpu>::fill)

}  // namespace tessera::detail
