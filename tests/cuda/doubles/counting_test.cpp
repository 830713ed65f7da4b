// The counting mode counts as ledger.hpp says.

#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>

#include <tessera/comm/launch.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/gemm.hpp>

#include <cuda/doubles/counting.hpp>

namespace tessera::test::doubles_counting {

using Floats = detail::Scratch<Cuda, float>;

constexpr std::int64_t count = std::int64_t{1} << 30;
constexpr std::size_t bytes = count * sizeof(float);

struct Copy {
  const float* from;
  float* to;
  void operator()(std::int64_t i) const { to[i] = from[i]; }
};

TEST_CASE("the counting mode counts a kernel's blocks, a table's, and a vendor's ranges, by op") {
  launch({.ranks = 1}, [](World&) {
    doubles::Counting counting;
    const Floats a(count), b(count);
    const doubles::Report report = counting.count([&] {
      const auto as = [](const char* op, const auto& body) {
        const detail::ScopedEvent event("op", op);
        body();
      };
      as("from the middle", [&] { Cuda::for_each(count / 2, Copy{a.data() + count / 2, b.data()}); });
      as("in place", [&] { Cuda::for_each(count, Copy{b.data(), b.data()}); });
      as("table", [&] {
        detail::List<detail::Job<Copy>> jobs;
        jobs.push_back({count, {a.data(), b.data()}});
        Cuda::for_each_of(jobs);
      });
      as("product", [&] {
        const Floats c(1 << 20);
        detail::Gemm<Cuda>::run<float>({1024, 1024, 512, false, false}, a.data(), b.data(), nullptr, c.data());
      });
    });
    CHECK(report.by_op.at("from the middle").bytes == 2 * bytes);
    CHECK(report.by_op.at("in place").bytes == 2 * bytes);
    CHECK(report.by_op.at("table").bytes / 1024 == 4 * bytes / 1024);
    CHECK(report.by_op.at("product").bytes == 8 << 20);
    CHECK(report.total.launches == 4);
    CHECK(report.total.copies == 1);
    CHECK(report.total.peak == 2 * bytes + (4 << 20));
  });
}

}  // namespace tessera::test::doubles_counting
