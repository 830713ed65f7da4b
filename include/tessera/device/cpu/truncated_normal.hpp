#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/device/cpu/loop_nest.hpp>
#include <tessera/device/cpu/pack.hpp>
#include <tessera/device/truncated_normal.hpp>
#include <tessera/device/view.hpp>

namespace tessera::detail {

/// Works in blocks: the random bits, then the estimates in vector registers, then the few exact values of the tails.
template <>
struct TruncatedNormalSampler<Cpu> {
  template <FloatDtype T>
  static void fill(const Dims& shape, const View<T*>& out, const View<Counter>& positions, RandomDraw draw,
                   const TruncatedNormal& normal, Wide<T> least, Wide<T> greatest) {
    const bool estimates = !std::same_as<T, double> && normal.suits_float();
    LoopNest(shape, {&out.strides, &positions.strides}, 1)
        .run([&](const LoopNest::Offsets& at, const LoopNest::Offsets& steps, std::int64_t length) {
          Block block;
          T* to = out.first + at[0];
          for (std::int64_t done = 0; done < length; done += Block::size) {
            const auto count = static_cast<std::size_t>(std::min<std::int64_t>(Block::size, length - done));
            block.draw_bits(draw, positions.first[at[1] + done * steps[1]], steps[1], count);
            if (estimates) run_streaming<Block>(&block, normal);
            for (std::size_t i = 0; i < count; ++i) {
              const auto value = estimates && block.depths[i] < TruncatedNormal::bulk_depth
                                     ? block.values[i]
                                     : static_cast<Wide<T>>(normal.quantile(block.bits[i]));
              to[(done + static_cast<std::int64_t>(i)) * steps[0]] =
                  convert<T>(std::min(std::max(value, least), greatest));
            }
          }
        });
  }

 private:
  struct Block {
    static constexpr std::size_t size = 32;
    std::array<std::uint64_t, size> bits{};
    std::array<float, size> values;
    std::array<float, size> depths;

    /// Neighbouring positions share a round of the generator.
    void draw_bits(RandomDraw draw, std::int64_t position, std::int64_t step, std::size_t count) {
      for (std::size_t i = 0; i < count; ++i, position += step) {
        const PhiloxBlock pair = philox({static_cast<std::uint64_t>(position) / 2, draw.id}, draw.seed);
        bits[i] = position % 2 == 0 ? pair.low : pair.high;
        if (step != 1 || position % 2 != 0 || i + 1 == count) continue;
        bits[++i] = pair.high;
        ++position;
      }
    }

    /// Always the whole block, so that every element goes through the same instructions.
    template <int Bytes>
    [[gnu::always_inline]] static void run(Block* block, TruncatedNormal normal) {
      for (std::size_t i = 0; i < size; ++i) {
        const TruncatedNormal::Estimate estimate = normal.estimate(static_cast<std::uint32_t>(block->bits[i] >> 32U));
        block->values[i] = estimate.value;
        block->depths[i] = estimate.depth;
      }
    }
  };
};

}  // namespace tessera::detail
