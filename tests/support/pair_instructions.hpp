#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>

#include <tessera/core/error.hpp>
#include <tessera/device/cpu/gemm/pair_kernels.hpp>

// AVX512-BF16 and AMX on any machine, after the pseudocode of Intel's manual.

namespace tessera::test {

inline float flushed(float value) { return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.F, value) : value; }

/// `sum` plus the product of element `half` of two pairs.
inline float add_half(float sum, std::uint32_t a, std::uint32_t b, unsigned half) {
  const auto element = [&](std::uint32_t pair) { return flushed(std::bit_cast<float>(pair >> (16 * half) << 16U)); };
  return flushed(element(a) * element(b) + flushed(sum));  // The product is exact.
}

struct EmulatedAvx512Bf16 {
  using V = detail::Vector<float, 64>;
  using Pairs = std::array<std::uint32_t, 16>;

  static void broadcast(V& to, const float* pair) {
    Pairs pairs{};
    for (std::uint32_t& each : pairs) std::memcpy(&each, pair, sizeof(each));
    std::memcpy(&to, pairs.data(), sizeof(to));
  }

  static void add_products(V& sums, const V& a, const V& b) {
    Pairs left{}, right{};
    std::memcpy(left.data(), &a, sizeof(a));
    std::memcpy(right.data(), &b, sizeof(b));
    for (std::size_t i = 0; i < left.size(); ++i)
      sums[i] = add_half(add_half(sums[i], left[i], right[i], 1), left[i], right[i], 0);
  }
};

class EmulatedAmx {
 public:
  /// It reads the 64 bytes as the processor does, not by their names.
  static void configure(const detail::tiled::TileShapes& shapes) {
    const auto bytes = std::bit_cast<std::array<std::uint8_t, 64>>(shapes);
    std::array<std::uint8_t, 64> allowed{1};
    tiles().emplace();
    for (std::size_t i = 0; i < 8; ++i) {
      tiles()->at(i).row_bytes = allowed.at(16 + 2 * i) = bytes.at(16 + 2 * i);
      tiles()->at(i).rows = allowed.at(48 + i) = bytes.at(48 + i);
      require(tile(i).row_bytes <= 64 && tile(i).rows <= 16, "ldtilecfg: a tile is too large");
    }
    require(bytes == allowed, "ldtilecfg: the palette is not 1, or a reserved byte is set");
  }
  static void release() { tiles().reset(); }

  template <int Index>
  static void zero() {
    tile(Index).words = {};
  }

  template <int Index>
  static void load(const float* from, std::int64_t stride) {
    const auto* line = reinterpret_cast<const std::byte*>(from);
    for (std::size_t i = 0; i < tile(Index).rows; ++i, line += stride)
      std::memcpy(tile(Index).words[i].data(), line, tile(Index).row_bytes);
  }

  template <int Index>
  static void store(float* to, std::int64_t stride) {
    auto* line = reinterpret_cast<std::byte*>(to);
    for (std::size_t i = 0; i < tile(Index).rows; ++i, line += stride)
      std::memcpy(line, tile(Index).words[i].data(), tile(Index).row_bytes);
  }

  template <int Sums, int A, int B>
  static void add_products() {
    static_assert(Sums != A && Sums != B && A != B);
    multiply(tile(Sums), tile(A), tile(B));
  }

 private:
  struct Tile {
    std::size_t rows;
    std::size_t row_bytes;
    std::array<std::array<std::uint32_t, 16>, 16> words;
  };

  static std::optional<std::array<Tile, 8>>& tiles() {
    thread_local std::optional<std::array<Tile, 8>> all;
    return all;
  }
  static Tile& tile(std::size_t index) { return tiles().value().at(index); }

  static void multiply(Tile& c, const Tile& a, const Tile& b) {
    require(c.rows == a.rows && c.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows,
            "tdpbf16ps: the shapes differ");
    for (std::size_t m = 0; m < c.rows; ++m) {
      for (std::size_t n = 0; n < c.row_bytes / 4; ++n) {
        float even = 0, odd = 0;
        for (std::size_t k = 0; k < b.rows; ++k) {
          even = add_half(even, a.words[m][k], b.words[k][n], 0);
          odd = add_half(odd, a.words[m][k], b.words[k][n], 1);
        }
        c.words[m][n] =
            std::bit_cast<std::uint32_t>(flushed(std::bit_cast<float>(c.words[m][n]) + flushed(even + odd)));
      }
    }
  }
};

}  // namespace tessera::test
