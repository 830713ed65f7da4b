#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>
#include <vector>

#include <tessera/device/cpu/gemm.hpp>

#include "support/eventually.hpp"
#include "support/tuned_kernels.hpp"

namespace tessera::test::device_gemm {

using detail::GemmShape;

template <class T>
std::vector<double> plain_product(const GemmShape& shape, const T* a, const T* b, const T* bias) {
  const auto [m, n, k, transpose_a, transpose_b] = shape;
  std::vector<double> c;
  for (std::int64_t i = 0; i < m; ++i) {
    for (std::int64_t j = 0; j < n; ++j) {
      double sum = bias != nullptr ? static_cast<double>(bias[j]) : 0;
      for (std::int64_t p = 0; p < k; ++p)
        sum += static_cast<double>(a[transpose_a ? p * m + i : i * k + p]) * b[transpose_b ? j * k + p : p * n + j];
      c.push_back(sum);
    }
  }
  return c;
}

/// All four transposes, with and without bias.
template <class T, class Simd = detail::ActiveSimd>
void check_product(std::int64_t m, std::int64_t n, std::int64_t k, double tolerance) {
  const std::vector<T> a = random_values<T>(m * k, 1);
  const std::vector<T> b = random_values<T>(k * n, 2);
  const std::vector<T> biases = random_values<T>(n, 3);
  for (int variant = 0; variant < 4; ++variant) {
    INFO(m, " x ", n, " x ", k, ", variant ", variant);
    const GemmShape shape{m, n, k, variant / 2 == 1, variant % 2 == 1};
    const T* bias = (variant + m) % 2 == 0 ? biases.data() : nullptr;
    check_kernel<T>(plain_product(shape, a.data(), b.data(), bias), tolerance,
                    [&](T* c) { detail::Gemm<Cpu>::run<T, Simd>(shape, a.data(), b.data(), bias, c); });
  }
}

template <class T, class Simd = detail::ActiveSimd>
void check_tile_edges(double tolerance) {
  for (const std::int64_t m : {1, 4, 5, 6, 7, 8, 9, 15})
    for (const std::int64_t n : {1, 3, 8, 9, 12, 16, 23, 32, 40, 48, 49, 64, 83, 112})
      check_product<T, Simd>(m, n, 7, tolerance);
}

/// More than one block, and a cut among threads, along each axis.
template <class T, class Simd = detail::ActiveSimd>
void check_blocks(double tolerance) {
  check_product<T, Simd>(301, 70, 45, tolerance);
  check_product<T, Simd>(3, 1100, 270, tolerance);
  check_product<T, Simd>(11, 1104, 70, tolerance);
  check_product<T, Simd>(37, 19, 1303, tolerance);
  check_product<T, Simd>(50, 51, 340, tolerance);
  check_product<T, Simd>(200, 330, 131, tolerance);  // Wide and deep enough to run out of lines to prefetch.
}

TEST_CASE("gemm matches plain loops at the edges of tiles and blocks") {
  on_each_cpu_setup([] {
    check_tile_edges<float>(2e-6);
    check_blocks<float>(2e-6);
    check_tile_edges<double>(1e-14);
    check_blocks<double>(1e-14);
  });
}

TEST_CASE("gemm matches plain loops with 64-byte tiles") {
  const detail::CpuRuntime runtime(2, false);
  check_tile_edges<float, EmulatedAvx512>(2e-6);
  check_blocks<float, EmulatedAvx512>(2e-6);
}

/// Holds the first block that a thread begins, until others have begun `awaited` blocks.
struct HeldUp : detail::ActiveSimd {
  static inline std::atomic<int> begun = 0;
  static inline int awaited = 0;
  static inline bool relieved = false;

  template <class Kernel, class... Args>
  static void run(const Args&... args) {
    if (begun++ == 0) relieved = eventually([] { return begun > awaited; });
    ActiveSimd::run<Kernel>(args...);
  }
};

TEST_CASE("a thread that has finished its half of a product joins the other, and no bit changes") {
  const detail::CpuRuntime runtime(2, false);
  const GemmShape shape{.m = 960, .n = 24, .k = 900};  // Each half has several pieces of rows, and stages in depth.
  const std::vector<float> a = random_values<float>(shape.m * shape.k, 1);
  const std::vector<float> b = random_values<float>(shape.k * shape.n, 2);
  HeldUp::awaited = 0;
  check_kernel<float>(plain_product<float>(shape, a.data(), b.data(), nullptr), 2e-6, [&](float* c) {
    HeldUp::begun = 0;
    detail::Gemm<Cpu>::run<float, HeldUp>(shape, a.data(), b.data(), nullptr, c);
    CHECK(HeldUp::relieved);
    HeldUp::awaited = HeldUp::begun / 2 + 2;  // For the second run: more than the other thread has of its own.
  });
}

template <class T, class Simd = detail::ActiveSimd>
void check_row_sums(std::int64_t m, std::int64_t n, std::int64_t k, double tolerance) {
  const std::vector<T> a = random_values<T>(m * k, 1);
  const std::vector<T> b = random_values<T>(k * n, 2);
  const std::vector<T> ones(static_cast<std::size_t>(k), T(1.F));
  for (const bool transposed : {true, false}) {
    INFO(m, " x ", n, " x ", k, ", transposed ", transposed);
    std::vector<double> expected = plain_product<T>({m, n, k, transposed}, a.data(), b.data(), nullptr);
    for (const double sum : plain_product<T>({m, 1, k, transposed}, a.data(), ones.data(), nullptr))
      expected.push_back(sum);
    check_kernel<T>(expected, tolerance, [&](T* c) {
      detail::Gemm<Cpu>::run_with_row_sums<T, Simd>({m, n, k, transposed}, a.data(), b.data(), c, c + m * n);
    });
  }
}

TEST_CASE("gemm sums the rows of its first factor once, however it is cut") {
  on_each_cpu_setup([] {
    check_row_sums<float>(1, 1, 1, 2e-6);
    check_row_sums<float>(7, 21, 0, 0);
    check_row_sums<float>(403, 70, 245, 2e-6);
    check_row_sums<float>(11, 2300, 70, 2e-6);
    check_row_sums<double>(37, 19, 1303, 1e-14);
    check_row_sums<Half>(9, 21, 3000, 0x1p-11);
  });
}

TEST_CASE("the sums of long rows do not drift") {
  constexpr std::int64_t depth = 1'000'000;
  const std::vector<float> tenths(depth, 0.1F);
  float product = 0, sum = 0;
  detail::Gemm<Cpu>::run_with_row_sums<float>({1, 1, depth, true}, tenths.data(), tenths.data(), &product, &sum);
  CHECK(sum == doctest::Approx(1e5).epsilon(2e-6));
}

TEST_CASE("gemm takes sizes of zero; with no depth it gives the bias") {
  check_product<float>(0, 5, 3, 0);
  check_product<float>(5, 0, 3, 0);
  check_product<float>(7, 21, 0, 0);
}

TEST_CASE("gemm of 16-bit types rounds only once") {
  check_product<Half>(9, 21, 3000, 0x1p-11);
  check_product<BFloat16>(9, 21, 3000, 0x1p-8);
}

TEST_CASE("gemm widens 16-bit factors at the edges of tiles and blocks") {
  on_each_cpu_setup([] {
    check_tile_edges<BFloat16>(0x1p-8);
    check_blocks<BFloat16>(0x1p-8);
    check_product<Half>(301, 70, 45, 0x1p-11);
    check_product<BFloat16>(30, 600, 20, 0x1p-8);
    check_product<BFloat16>(30, 21, 0, 0);
  });
  check_blocks<BFloat16, EmulatedAvx512>(0x1p-8);
}

TEST_CASE("gemm multiplies pairs of BFloat16, with odd depths and over several blocks along each axis") {
  with_each_pair_kernel([]<class Simd>(Simd) {
    check_product<BFloat16, Simd>(1, 16, 16, 0x1p-8);
    check_product<BFloat16, Simd>(30, 33, 47, 0x1p-8);
    check_product<BFloat16, Simd>(301, 19, 17, 0x1p-8);
    check_product<BFloat16, Simd>(33, 1170, 31, 0x1p-8);
    check_product<BFloat16, Simd>(35, 18, 1701, 0x1p-8);
    check_row_sums<BFloat16, Simd>(37, 19, 1703, 0x1p-8);
    check_row_sums<BFloat16, Simd>(5, 1170, 21, 0x1p-8);
  });
}

TEST_CASE("products of pairs take subnormal numbers for 0, and a NaN spoils only its own row") {
  with_each_pair_kernel([]<class Simd>(Simd) {
    const GemmShape shape{.m = 3, .n = 16, .k = 17};
    std::vector<BFloat16> a(3 * 17, 0.F), c(3 * 16);
    const std::vector<BFloat16> b(17 * 16, 0x1p100F);
    a[0] = 0x1p-130F, a[17] = std::numeric_limits<float>::quiet_NaN(), a[2 * 17 + 16] = 0x1p-100F;
    detail::Gemm<Cpu>::run<BFloat16, Simd>(shape, a.data(), b.data(), nullptr, c.data());
    CHECK(float{c[15]} == 0);
    CHECK(std::isnan(float{c[31]}));
    CHECK(float{c[47]} == 1);
  });
}

TEST_CASE("a product is cut evenly among many threads") {
  using detail::tiled::Extents;
  for (const int threads : {7, 16, 64}) {
    const detail::CpuRuntime runtime(threads, false);
    // ResNet-50's first and last layers at batch 1, a weight gradient, and a batch of small products.
    for (const Extents& sizes :
         {Extents{1, 3136, 64, 64}, {1, 49, 2048, 512}, {1, 64, 64, 50176}, {12, 256, 256, 64}}) {
      INFO(threads, " threads, ", sizes.groups, " x ", sizes.rows, " x ", sizes.columns, " x ", sizes.depth);
      const detail::tiled::Partition partition(sizes, {1, 4, 16, 16});
      REQUIRE(partition.count() <= threads);
      std::int64_t total = 0, largest = 0;
      for (std::int64_t i = 0; i < partition.count(); ++i) {
        const auto [groups, rows, columns, depth] = partition[i];
        const std::int64_t work = groups.size() * rows.size() * columns.size() * depth.size();
        total += work, largest = std::max(largest, work);
      }
      CHECK(total == sizes.groups * sizes.rows * sizes.columns * sizes.depth);
      CHECK(static_cast<double>(total) >= 0.85 * static_cast<double>(threads * largest));
    }
  }
}

TEST_CASE("gemm of a few rows matches plain loops, with sizes that fill no register and no run of columns") {
  on_each_cpu_setup([] {
    for (const std::int64_t m : {1, 2, 3, 4, 7}) {
      for (const auto& [n, k] : {std::pair{1, 16}, {5, 37}, {67, 1100}}) {
        check_product<float>(m, n, k, 2e-6);
        check_product<double>(m, n, k, 1e-14);
        check_product<Half>(m, n, k, 0x1p-11);
        check_product<BFloat16>(m, n, k, 0x1p-8);
      }
    }
  });
}

TEST_CASE("gemm stays accurate over a long sum of positive terms") {
  constexpr std::int64_t depth = 1 << 20;
  std::vector<float> a = random_values<float>(2 * depth, 1);
  for (float& value : a) value += 1;
  const GemmShape shape{.m = 2, .n = 2, .k = depth, .transpose_b = true};
  check_kernel<float>(plain_product<float>(shape, a.data(), a.data(), nullptr), 2e-5,
                      [&](float* c) { detail::Gemm<Cpu>::run<float>(shape, a.data(), a.data(), nullptr, c); });
}

}  // namespace tessera::test::device_gemm
