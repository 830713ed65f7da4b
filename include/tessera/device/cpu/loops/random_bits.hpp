#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include <tessera/core/philox.hpp>
#include <tessera/device/cpu/simd.hpp>

namespace tessera::detail {

/// `RandomDraw::bits` of adjacent positions.
using RandomBits = std::array<std::uint64_t, 64>;

#ifdef __x86_64__
/// `philox`, with a block of the generator in each lane. Only the low half of a lane counts, which is the half that
/// the multiplication reads. No portable spelling gets that one instruction from g++, and it doubles the speed.
[[gnu::target("avx2")]] inline void draw_bits_avx2(RandomBits& bits, RandomDraw draw, std::uint64_t first_block) {
  using Words = Vector<std::uint64_t, 32>;
  using Halves = Vector<int, 32>;
  constexpr std::size_t registers = 8;
  std::array<std::array<Words, 4>, registers> states;
  for (std::size_t i = 0; i < registers; ++i) {
    const Words counters = Words{0, 1, 2, 3} + (first_block + 4 * i);
    states[i] = {counters, counters >> 32U, Words{} + draw.id, Words{} + (draw.id >> 32U)};
  }
  const auto first_factor = reinterpret_cast<Halves>(Words{} + 0xD2511F53U);
  const auto second_factor = reinterpret_cast<Halves>(Words{} + 0xCD9E8D57U);
  for (std::uint64_t round = 0; round < 10; ++round) {
    for (auto& [c0, c1, c2, c3] : states) {
      const auto first = reinterpret_cast<Words>(__builtin_ia32_pmuludq256(reinterpret_cast<Halves>(c0), first_factor));
      const auto second =
          reinterpret_cast<Words>(__builtin_ia32_pmuludq256(reinterpret_cast<Halves>(c2), second_factor));
      c0 = (second >> 32U) ^ c1 ^ (draw.seed + round * 0x9E3779B9U);
      c1 = second;
      c2 = (first >> 32U) ^ c3 ^ ((draw.seed >> 32U) + round * 0xBB67AE85U);
      c3 = first;
    }
  }
  for (std::size_t i = 0; i < registers; ++i) {
    const Words low = (states[i][0] & 0xffffffffU) | (states[i][1] << 32U);
    const Words high = (states[i][2] & 0xffffffffU) | (states[i][3] << 32U);
    store(&bits[8 * i], __builtin_shufflevector(low, high, 0, 4, 1, 5));
    store(&bits[8 * i + 4], __builtin_shufflevector(low, high, 2, 6, 3, 7));
  }
}
#endif

/// From position `first` on, which is even: two neighbours share a block of the generator.
inline void draw_bits(RandomBits& bits, RandomDraw draw, std::int64_t first) {
  const auto first_block = static_cast<std::uint64_t>(first / 2);
#ifdef __x86_64__
  if (instruction_set().load(std::memory_order_relaxed) >= InstructionSet::avx2)
    return draw_bits_avx2(bits, draw, first_block);
#endif
  for (std::size_t i = 0; i < bits.size() / 2; ++i) {
    const PhiloxBlock block = philox({first_block + i, draw.id}, draw.seed);
    bits[2 * i] = block.low;
    bits[2 * i + 1] = block.high;
  }
}

}  // namespace tessera::detail
