#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/loops/vector.hpp>

// Where the lines of a sparse factor are not zero. A line is a row of `a` or a column of `b`.

namespace tessera::detail::tiled::sparse {

/// With wider registers, what the kernel reads again and again would not fit the L1 cache.
inline constexpr int register_bytes = 32;
inline constexpr std::int64_t lanes = register_bytes / sizeof(float);
inline constexpr std::int64_t width = panel_width<float>(register_bytes);
using Floats = Vector<float, register_bytes>;
using Bits = Vector<std::uint32_t, register_bytes>;

/// The steps in depth that one word of bits covers.
inline constexpr std::int64_t segment = 64;

/// A bit for each step of a line in a block, set unless the value there is zero.
using Nonzeros = std::array<std::uint64_t, max_block_depth / segment>;

/// Fills `Nonzeros` for each row of `a`, whose segments are contiguous.
struct MarkRows {
  template <int Bytes>
  [[gnu::always_inline]] static void run(const Block<float>& block, Nonzeros* nonzeros) {
    if constexpr (Bytes == register_bytes) {
      for (std::int64_t i = 0; i < block.rows; ++i) {
        for (std::int64_t k = 0; k < block.depth; k += segment) {
          const float* values = block.a + block.a_rows[i] + block.a_columns[k];
          const std::int64_t count = std::min(segment, block.depth - k);
          std::uint64_t bits = 0;
          if (count == segment) {
            Bits low{}, high{};
            mark(low, values), mark(high, values + segment / 2);
            const Bits pairs = __builtin_shufflevector(low, high, 0, 8, 1, 9, 4, 12, 5, 13) |
                               __builtin_shufflevector(low, high, 2, 10, 3, 11, 6, 14, 7, 15);
            const Vector<std::uint32_t, Bytes / 2> half =
                __builtin_shufflevector(pairs, pairs, 0, 1, 2, 3) | __builtin_shufflevector(pairs, pairs, 4, 5, 6, 7);
            std::array<std::uint64_t, 2> words;
            std::memcpy(words.data(), &half, sizeof(words));
            bits = words[0] | words[1];
          } else {
            for (std::int64_t j = 0; j < count; ++j) bits |= std::uint64_t{values[j] != 0} << j;
          }
          nonzeros[i][static_cast<std::size_t>(k / segment)] = bits;
        }
      }
    }
  }

 private:
  [[gnu::always_inline]] static void mark(Bits& bits, const float* values) {
    const Bits first{1, 2, 4, 8, 16, 32, 64, 128};
    Floats a, b, c, d;
    load(a, values), load(b, values + lanes), load(c, values + 2 * lanes), load(d, values + 3 * lanes);
    bits = ((a != 0) & first) | ((b != 0) & first << 8U) | ((c != 0) & first << 16U) | ((d != 0) & first << 24U);
  }
};

/// Fills `Nonzeros` for each column of `b`, which fill whole panels.
struct MarkColumns {
  template <int Bytes>
  [[gnu::always_inline]] static void run(const Panels<const float>& b, std::int64_t depth, std::int64_t columns,
                                         Nonzeros* nonzeros) {
    if constexpr (Bytes == register_bytes) {
      for (std::int64_t j = 0; j < columns; j += width) {
        const float* panel = b.data + j / width * b.stride;
        for (std::int64_t k = 0; k < depth; k += segment) {
          std::array<std::uint32_t, width> low, high;
          mark(low.data(), panel, piece({0, depth}, k, segment / 2));
          mark(high.data(), panel, piece({0, depth}, k + segment / 2, segment / 2));
          for (std::int64_t i = 0; i < width; ++i)
            nonzeros[j + i][static_cast<std::size_t>(k / segment)] =
                std::uint64_t{high.data()[i]} << 32U | low.data()[i];
        }
      }
    }
  }

 private:
  [[gnu::always_inline]] static void mark(std::uint32_t* bits, const float* panel, Range steps) {
    Bits left{}, right{};
    for (std::int64_t k = steps.end; k-- > steps.begin;) {
      Floats a, b;
      load(a, panel + k * width), load(b, panel + k * width + lanes);
      left += left - reinterpret_cast<Bits>(a != 0), right += right - reinterpret_cast<Bits>(b != 0);
    }
    store(bits, left), store(bits + lanes, right);
  }
};

}  // namespace tessera::detail::tiled::sparse
