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
#include <tessera/device/loops/lanes_trigonometry.hpp>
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
                       std::array<float, std::tuple_size_v<RandomBits>> radii, turns;
                       for (std::size_t i = 0; i < static_cast<std::size_t>(count); ++i) {
                         const std::uint64_t word = bits.at(static_cast<std::int64_t>(i));
                         radii[i] = radius_of<float>(word), turns[i] = turns_of<float>(word);
                       }
                       map_row(Vectorized<BoxMuller>{}, count, RowOperand<T*>{out.first + at[1], steps[1]},
                               RowOperand<const float*>{radii.data(), 1}, RowOperand<const float*>{turns.data(), 1});
                     });
    }
  }

 private:
  using Offsets = LoopNest::Offsets;
  using Bits = RowOperand<const std::uint64_t*>;

  struct BoxMuller {
    template <class L>
    [[gnu::always_inline]] L operator()(const L& radius, const L& turns) const {
      return sqrt(-2 * log(radius)) * cos(6.283185307179586F * turns);
    }
  };

  /// The positions are the first operand of `nest`.
  template <class Visit>
  static void for_each_block(const LoopNest& nest, RandomDraw draw, Counter positions, const Visit& visit) {
    nest.run([&](Offsets at, const Offsets& steps, std::int64_t length) {
      RandomBits bits;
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
