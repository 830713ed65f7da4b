#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/device/cpu/loops/loop_nest.hpp>
#include <tessera/device/cpu/loops/random_bits.hpp>
#include <tessera/device/cpu/loops/rows.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/loops/lanes_exponential.hpp>
#include <tessera/device/random.hpp>

namespace tessera::detail {

/// Works in blocks of adjacent positions, whose bits come from vector registers.
template <>
struct RandomMaps<Cpu> {
  template <class Kernel, class T, class... In>
  static void of_bits(const Dims& shape, RandomDraw draw, const View<Counter>& positions, const Kernel& kernel,
                      const View<T*>& out, const View<In>&... in) {
    const LoopNest nest(shape, {&positions.strides, &out.strides, &in.strides...}, 0);
    for_each_block(nest, draw, positions.first,
                   [&](const Offsets& at, const Offsets& steps, Bits bits, std::int64_t count) {
                     [&]<std::size_t... I>(std::index_sequence<I...>) {
                       map_row(kernel, count, RowOperand<T*>{out.first + at[1], steps[1]}, bits,
                               RowOperand<In>{in.first + at[I + 2], steps[I + 2]}...);
                     }(std::index_sequence_for<In...>{});
                   });
  }

  template <class T>
  static void normal(const Dims& shape, RandomDraw draw, const View<Counter>& positions, const View<T*>& out) {
    if constexpr (std::same_as<T, double>) {
      Cpu::map(shape, NormalAt<T>{draw}, out, positions);
    } else {
      const LoopNest nest(shape, {&positions.strides, &out.strides}, 0);
      for_each_block(nest, draw, positions.first,
                     [&](const Offsets& at, const Offsets& steps, Bits bits, std::int64_t count) {
                       std::array<float, block_size> values;
                       run_streaming<BoxMuller>(values.data(), bits.first, count);
                       map_row(Identity{}, count, RowOperand<T*>{out.first + at[1], steps[1]},
                               RowOperand<const float*>{values.data(), 1});
                     });
    }
  }

 private:
  using Offsets = LoopNest::Offsets;
  using Bits = RowOperand<const std::uint64_t*>;

  static constexpr std::size_t block_size = std::tuple_size_v<RandomBits>;

  /// `RandomDraw::normal` in whole registers.
  struct BoxMuller {
    template <int Bytes>
    [[gnu::always_inline]] static void run(float* values, const std::uint64_t* bits, std::int64_t count) {
      using L = math::Lanes<Bytes>;
      using Words = Vector<std::uint32_t, Bytes>;
      for (std::int64_t i = 0; i < count; i += L::size) {
        Words first, second, low, high;
        load(first, reinterpret_cast<const std::uint32_t*>(bits + i));
        load(second, reinterpret_cast<const std::uint32_t*>(bits + i) + L::size);
        if constexpr (Bytes == 16) {
          low = __builtin_shufflevector(first, second, 0, 2, 4, 6),
          high = __builtin_shufflevector(first, second, 1, 3, 5, 7);
        } else {
          low = __builtin_shufflevector(first, second, 0, 2, 4, 6, 8, 10, 12, 14);
          high = __builtin_shufflevector(first, second, 1, 3, 5, 7, 9, 11, 13, 15);
        }
        const L radius =
            (as_lanes(high >> 16U) * 0x1p24F + as_lanes((high & 0xffffU) << 8U | low >> 24U) + 0.5F) * 0x1p-40F;
        // The cosine of the turns is the sine of this, which lies within a quarter turn of 0.
        const L x = (abs(as_lanes(low & 0xffffffU) * 0x1p-24F - 0.5F) - 0.25F) * 6.28318531F;
        const L sine = x * series(x * x, -1 / 39916800.F, 1.F / 362880, -1.F / 5040, 1.F / 120, -1.F / 6, 1.F);
        store(values + i, (sqrt(-2 * log(radius)) * sine).raw);
      }
    }

    template <class Words, class L = math::Lanes<sizeof(Words)>>
    [[gnu::always_inline]] static L as_lanes(const Words& words) {
      return L(__builtin_convertvector(reinterpret_cast<typename L::Bits>(words), typename L::Floats));
    }
  };

  /// The positions are the first operand of `nest`.
  template <class Visit>
  static void for_each_block(const LoopNest& nest, RandomDraw draw, Counter positions, const Visit& visit) {
    nest.run([&](Offsets at, const Offsets& steps, std::int64_t length) {
      struct {
        RandomBits bits{};
        std::array<std::uint64_t, 1> beyond{};  // A register may start at the second word.
      } block;
      RandomBits& bits = block.bits;
      for (std::int64_t count = 0; length > 0; length -= count) {
        const std::int64_t position = positions[at[0]];
        const bool in_bulk = steps[0] == 1 && length >= 16;
        const std::int64_t skipped = in_bulk ? position % 2 : 0;
        count = std::min(length, std::ssize(bits) - skipped);
        if (in_bulk) draw_bits(bits, draw, position - skipped);
        for (std::int64_t i = 0; !in_bulk && i < count; ++i)
          bits[static_cast<std::size_t>(i)] = draw.bits(position + i * steps[0]);
        visit(at, steps, Bits{bits.data() + skipped, 1}, count);
        for (std::size_t k = 0; k < at.size(); ++k) at[k] += count * steps[k];
      }
    });
  }
};

}  // namespace tessera::detail
