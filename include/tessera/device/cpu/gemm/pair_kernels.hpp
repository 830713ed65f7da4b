#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/simd.hpp>

// AVX512-BF16 and AMX multiply pairs of `BFloat16`, which are neighbours in depth, and add both products to a `float`.
// They take subnormal numbers for 0. A pair is moved about as the bits of a `float`.
//
// The instructions are policies, which tests replace with what Intel's manual says that they compute. They are written
// in assembly, since <immintrin.h> would add a second to every build.

namespace tessera::detail::tiled {

/// A kernel sums squares of so many rows and columns.
inline constexpr std::int64_t pair_tile = 32;
/// Its depth is a multiple of so many pairs.
inline constexpr std::int64_t pair_step = 16;

/// c = a x b, with all sizes padded as the constants above say. `a` and `c` are row-major, and the panels of `b` are
/// `pair_tile` wide.
struct PairBlock {
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t pairs;
  const float* a;
  std::int64_t a_stride;
  Panels<const float> b;
  float* c;
  std::int64_t c_stride;
};

using PairKernel = void (*)(const PairBlock&);

/// Keeps 8 rows of 2 vectors in registers.
template <class Instructions>
struct MultiplyPairsInVectors {
  template <int Bytes>
  [[gnu::always_inline]] static void run(const PairBlock block) {
    static_assert(2 * Bytes / sizeof(float) == pair_tile);
    for (std::int64_t i = 0; i < block.rows; i += 8)
      for (std::int64_t j = 0; j < block.columns; j += pair_tile)
        sum_tile<Bytes>(block, block.a + i * block.a_stride, block.b.data + j / pair_tile * block.b.stride,
                        block.c + i * block.c_stride + j, std::make_index_sequence<8>{});
  }

 private:
  template <int Bytes, std::size_t... R>
  [[gnu::always_inline]] static void sum_tile(const PairBlock& block, const float* a, const float* b, float* c,
                                              std::index_sequence<R...> /*rows*/) {
    // NOLINTNEXTLINE(*-avoid-c-arrays): std::array drops the vector attribute.
    Vector<float, Bytes> left[sizeof...(R)] = {}, right[sizeof...(R)] = {}, first, second;
    for (std::int64_t k = 0; k < block.pairs; ++k, ++a, b += pair_tile) {
      load(first, b), load(second, b + pair_tile / 2);
      (add_row(left[R], right[R], a + std::int64_t{R} * block.a_stride, first, second), ...);
    }
    ((store(c, left[R]), store(c + pair_tile / 2, right[R]), c += block.c_stride), ...);
  }

  template <class V>
  [[gnu::always_inline]] static void add_row(V& left, V& right, const float* a, const V& first, const V& second) {
    V pairs;
    Instructions::broadcast(pairs, a);
    Instructions::add_products(left, pairs, first);
    Instructions::add_products(right, pairs, second);
  }
};

/// What `ldtilecfg` reads: 8 tiles of 16 rows of 64 bytes.
struct alignas(64) TileShapes {
  std::uint8_t palette = 1;
  std::array<std::uint8_t, 15> zeros{};
  std::array<std::uint16_t, 16> row_bytes{64, 64, 64, 64, 64, 64, 64, 64};
  std::array<std::uint8_t, 16> rows{16, 16, 16, 16, 16, 16, 16, 16};
};

/// Tiles 0 to 3 are 2 x 2 squares of sums, 4 and 5 are of `a`, and 6 and 7 of `b`. Strides are in bytes.
template <class Tiles>
void multiply_pairs_in_tiles(const PairBlock& block) {
  constexpr std::int64_t half = pair_tile / 2, bytes = sizeof(float);
  static constexpr TileShapes shapes;
  Tiles::configure(shapes);
  for (std::int64_t i = 0; i < block.rows; i += pair_tile) {
    for (std::int64_t j = 0; j < block.columns; j += pair_tile) {
      const float* a = block.a + i * block.a_stride;
      const float* b = block.b.data + j / pair_tile * block.b.stride;
      Tiles::template zero<0>(), Tiles::template zero<1>(), Tiles::template zero<2>(), Tiles::template zero<3>();
      for (std::int64_t k = 0; k < block.pairs; k += pair_step) {
        Tiles::template load<4>(a + k, block.a_stride * bytes);
        Tiles::template load<6>(b + k * pair_tile, pair_tile * bytes);
        Tiles::template add_products<0, 4, 6>();
        Tiles::template load<7>(b + k * pair_tile + half, pair_tile * bytes);
        Tiles::template add_products<1, 4, 7>();
        Tiles::template load<5>(a + half * block.a_stride + k, block.a_stride * bytes);
        Tiles::template add_products<2, 5, 6>();
        Tiles::template add_products<3, 5, 7>();
      }
      float* const top = block.c + i * block.c_stride + j;
      float* const bottom = top + half * block.c_stride;
      Tiles::template store<0>(top, block.c_stride * bytes);
      Tiles::template store<1>(top + half, block.c_stride * bytes);
      Tiles::template store<2>(bottom, block.c_stride * bytes);
      Tiles::template store<3>(bottom + half, block.c_stride * bytes);
    }
  }
  Tiles::release();
}

#ifdef __x86_64__
struct Avx512Bf16 {
  using V = Vector<float, 64>;

  [[gnu::target("avx512f")]] static void broadcast(V& to, const float* pair) {
    asm("vbroadcastss {%1, %0|%0, %1}" : "=v"(to) : "m"(*pair));
  }
  [[gnu::target("avx512f")]] static void add_products(V& sums, const V& a, const V& b) {
    V result = sums;
    asm("vdpbf16ps {%2, %1, %0|%0, %1, %2}" : "+v"(result) : "v"(a), "v"(b));
    sums = result;
  }
};

struct Amx {
  static void configure(const TileShapes& shapes) { asm volatile("ldtilecfg {(%0)|[%0]}" : : "r"(&shapes) : "memory"); }
  static void release() { asm volatile("tilerelease"); }

  template <int Tile>
  static void zero() {
    asm volatile("tilezero {%%tmm%c0|tmm%c0}" : : "n"(Tile));
  }
  template <int Tile>
  static void load(const float* from, std::int64_t stride) {
    asm volatile("tileloadd {(%0,%1,1), %%tmm%c2|tmm%c2, [%0+%1*1]}" : : "r"(from), "r"(stride), "n"(Tile) : "memory");
  }
  template <int Tile>
  static void store(float* to, std::int64_t stride) {
    asm volatile("tilestored {%%tmm%c2, (%0,%1,1)|[%0+%1*1], tmm%c2}" : : "r"(to), "r"(stride), "n"(Tile) : "memory");
  }
  template <int Sums, int A, int B>
  static void add_products() {
    asm volatile("tdpbf16ps {%%tmm%c2, %%tmm%c1, %%tmm%c0|tmm%c0, tmm%c1, tmm%c2}" : : "n"(Sums), "n"(A), "n"(B));
  }
};
#endif

/// The kernel of the active instruction set, or null if that has no products of pairs.
template <class Simd>
PairKernel pair_kernel() {
  if constexpr (requires { Simd::pair_kernel; }) {
    return Simd::pair_kernel;
  } else {
#ifdef __x86_64__
    const InstructionSet set = instruction_set().load(std::memory_order_relaxed);
    if (set == InstructionSet::amx) return multiply_pairs_in_tiles<Amx>;
    if (set == InstructionSet::avx512_bf16) return run_avx512<MultiplyPairsInVectors<Avx512Bf16>, PairBlock>;
#endif
    return nullptr;
  }
}

}  // namespace tessera::detail::tiled
