// Products that skip the zeros of one factor.

#include <doctest/doctest.h>

#ifdef __x86_64__
#include <pmmintrin.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <tessera/device/cpu/gemm.hpp>

#include "support/tuned_kernels.hpp"

namespace tessera::test::device_sparsity {

using detail::GemmShape;
using Floats = std::vector<float>;
namespace sparse = detail::tiled::sparse;

/// Counts the strips in which zeros are skipped, on one thread.
struct Counted : detail::ActiveSimd {
  static inline std::int64_t strips = 0;

  template <class Kernel, class... Args>
  static void run(const Args&... args) {
    ActiveSimd::run<Kernel>(args...);
    (count(args), ...);
  }

  static void count(std::int64_t* done) { strips += *done / sparse::strip; }
  static void count(const auto& /*other*/) {}
};

/// A layer's forward, whose sparse factor is `a`, or with `transpose_a` its weight gradient, where that is `b`.
struct Problem {
  GemmShape shape;
  Floats a = random_values<float>(shape.m * shape.k, 1);
  Floats b = random_values<float>(shape.k * shape.n, 2);
  Floats bias = random_values<float>(shape.n, 3);

  [[nodiscard]] std::int64_t lines() const { return shape.transpose_a ? shape.n : shape.m; }

  float& in_line(std::int64_t line, std::int64_t k) {
    return shape.transpose_a ? b.data()[k * shape.n + line] : a.data()[line * shape.k + k];
  }
  float& in_other(std::int64_t other, std::int64_t k) {
    return shape.transpose_a ? a.data()[k * shape.m + other] : b.data()[k * shape.n + other];
  }

  void rectify(std::int64_t line) {
    for (std::int64_t k = 0; k < shape.k; ++k) in_line(line, k) = std::max(in_line(line, k), 0.F);
  }
  void rectify() {
    for (std::int64_t line = 0; line < lines(); ++line) rectify(line);
  }

  template <class Simd = detail::ActiveSimd>
  [[nodiscard]] Floats product() const {
    Floats c(static_cast<std::size_t>(shape.m * shape.n));
    detail::Gemm<Cpu>::run<float, Simd>(shape, a.data(), b.data(), bias.data(), c.data());
    return c;
  }

  [[nodiscard]] std::int64_t sparse_strips() const {
    Counted::strips = 0;
    const Floats counted = product<Counted>(), plain = product();
    CHECK(results_of(counted, 1) == results_of(plain, 1));
    return Counted::strips;
  }

  /// What `line` gives in `c`. NaN becomes a number, so that it compares equal.
  [[nodiscard]] Floats results_of(const Floats& c, std::int64_t line) const {
    Floats results;
    for (std::int64_t i = 0; i < (shape.transpose_a ? shape.m : shape.n); ++i) {
      const float value = c.data()[shape.transpose_a ? i * shape.n + line : line * shape.n + i];
      results.push_back(std::isnan(value) ? 1e30F : value);
    }
    return results;
  }

  /// Each line is sparse twice: among sparse ones, and as one of a few among dense ones.
  void check_against_dense() const {
    Problem all = *this;
    all.rectify();
    const Floats skipping = all.product();
    constexpr std::int64_t share = 7;
    for (std::int64_t first = 0; first < share; ++first) {
      Problem few = *this;
      for (std::int64_t line = first; line < lines(); line += share) few.rectify(line);
      const Floats dense = few.product();
      std::int64_t wrong = 0;
      for (std::int64_t line = first; line < lines(); line += share)
        wrong += results_of(skipping, line) == results_of(dense, line) ? 0 : 1;
      CHECK(wrong == 0);
    }
  }
};

TEST_CASE("with AVX2, a factor's zeros are skipped if they are many") {
  if (detail::best_instruction_set() < detail::InstructionSet::avx2) return;
  const detail::CpuRuntime runtime(1, false);
  const detail::InstructionSet before = detail::instruction_set().exchange(detail::InstructionSet::avx2);
  for (const GemmShape& shape : {GemmShape{48, 200, 100}, {200, 48, 100, true}}) {
    Problem problem{shape};
    CHECK(problem.sparse_strips() == 0);
    for (std::int64_t line = 0; line < problem.lines(); line += 7) problem.rectify(line);
    CHECK(problem.sparse_strips() == 0);
    problem.rectify();
    CHECK(problem.sparse_strips() == 3);
    problem.in_other(130, 70) = std::numeric_limits<float>::infinity();
    CHECK(problem.sparse_strips() == 2);
  }
  detail::instruction_set() = before;
}

#ifdef __x86_64__
TEST_CASE("a thread that takes subnormal numbers for 0 cuts a product as the others do") {
  on_each_cpu_setup([] {
    if (detail::thread_count() > 1) return;
    Problem problem{{200, 48, 100, true}};
    std::replace_if(problem.b.begin(), problem.b.end(), [](float value) { return value < 0; }, 1e-40F);
    _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_ON);
    CHECK(problem.sparse_strips() == 0);
    _MM_SET_DENORMALS_ZERO_MODE(_MM_DENORMALS_ZERO_OFF);
  });
}
#endif

TEST_CASE("skipping zeros changes no result, at the edges of strips, segments and blocks") {
  on_each_cpu_setup([] {
    for (const GemmShape& shape :
         {GemmShape{25, 64, 64}, {203, 341, 301}, {64, 48, 65, true}, {150, 272, 301, true}, {128, 1104, 70, true}}) {
      INFO(shape.m, " x ", shape.n, " x ", shape.k);
      Problem{shape}.check_against_dense();
    }
  });
}

TEST_CASE("zero times an infinity or a NaN is still NaN, and one in the sparse factor is not skipped") {
  using Limits = std::numeric_limits<float>;
  on_each_cpu_setup([] {
    for (const GemmShape& shape : {GemmShape{160, 192, 200}, {192, 160, 200, true}}) {
      for (const float value : {Limits::infinity(), Limits::quiet_NaN()}) {
        Problem in_dense{shape}, in_sparse{shape};
        in_dense.in_other(70, 3) = in_dense.in_other(191, 199) = value;
        in_dense.check_against_dense();
        for (const std::int64_t line : {0, 5, 128}) in_sparse.in_line(line, 150) = value;
        in_sparse.check_against_dense();
      }
    }
  });
}

TEST_CASE("the sums of rows stay right where the zeros of the other factor are skipped") {
  on_each_cpu_setup([] {
    Problem problem{{150, 48, 301, true}};
    const auto row_sums = [&] {
      Floats c(150 * 48), sums(150);
      detail::Gemm<Cpu>::run_with_row_sums<float>(problem.shape, problem.a.data(), problem.b.data(), c.data(),
                                                  sums.data());
      return sums;
    };
    const Floats dense = row_sums();
    problem.rectify();
    CHECK(row_sums() == dense);
  });
}

}  // namespace tessera::test::device_sparsity
