// The Cuda device's kernels that move dense data in tiles and packs, against the CPU's.

#include <doctest/doctest.h>

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include <tessera/array/jobs.hpp>
#include <tessera/optim/adam.hpp>
#include <tessera/optim/clip.hpp>

#include "cuda/buffers.hpp"

namespace tessera::test::cuda_dense {

using namespace cuda_buffers;
using detail::Dims, detail::View;

TEST_CASE_TEMPLATE("a copy that transposes equals the CPU's, in whole tiles and parts, in packs and without", T,
                   std::uint8_t, Half, float, double) {
  const Gpu gpu;
  struct Copy {
    Dims shape;
    Dims strides;  ///< Of the source.
    Index shift = 0;
  };
  for (const auto& [shape, strides, shift] : {Copy{{128, 64}, {1, 128}},
                                              {{80, 144}, {1, 80}},
                                              {{80, 144}, {1, 80}, 1},
                                              {{48, 16}, {1, 51}},
                                              {{3, 49, 70}, {49 * 70, 1, 49}},
                                              {{32, 3, 16}, {1, 32, 96}},
                                              {{2, 16, 2, 3, 2, 16}, {256, 1, 0, 1024, 512, 16}},
                                              {{5, 3, 40}, {120, 1, 3}},
                                              {{0, 32, 32}, {1024, 1, 32}}}) {
    INFO(shape, " by ", strides, ", shift ", shift);
    constexpr Index room = 12000;
    std::vector<T> x(room), want(room), got(room);
    for (Index i = 0; i < room; ++i) x[i] = static_cast<T>(i % 251);
    const detail::Scratch<Cuda, T> on_x(room), on_y(room);
    const Dims dense = detail::row_major_strides(shape);
    Cuda::upload({room}, View<T*>{on_x.data(), {1}}, View<const T*>{x.data(), {1}});
    Cuda::upload({room}, View<T*>{on_y.data(), {1}}, View<const T*>{got.data(), {1}});
    Cpu::map(shape, detail::Identity{}, View<T*>{want.data(), dense}, View<const T*>{x.data() + shift, strides});
    Cuda::map(shape, detail::Identity{}, View<T*>{on_y.data(), dense}, View<const T*>{on_x.data() + shift, strides});
    Cuda::download({room}, View<T*>{got.data(), {1}}, View<const T*>{on_y.data(), {1}});
    CHECK(mismatches(converted<double>(got), converted<double>(want)) == 0);
  }
}

template <class Job>
void run(const Job& job) {
  detail::List<Job> jobs;
  jobs.push_back(job);
  Cuda::for_each_of(jobs);
}

using Rule = detail::AdamRule<Cuda, true>;

struct MakeRule {
  Rule* rule;
  TESSERA_HOST_DEVICE void operator()(Index /*only*/) const { *rule = Rule({.lr = 0.01}, 3); }
};

TEST_CASE_TEMPLATE("an update in packs equals one by elements, at any length and alignment", T, float, BFloat16) {
  const Gpu gpu;
  const detail::Scratch<Cuda, Rule> rule(1);
  Cuda::for_each(1, MakeRule{rule.data()});
  for (const auto& [count, shift] : {std::pair<Index, Index>{2051, 0}, {64, 0}, {3, 0}, {67, 1}}) {
    for (const double scale : {0.5, detail::skip_step}) {
      INFO(count, " elements, shift ", shift, ", factor ", scale);
      const Doubles start = sixteenths(count, 1);
      Doubles exact = start, squares = sixteenths(count, 4);
      for (Index i = 0; i < count; ++i) exact[i] *= i % 3 == 0 ? 2 : 1 + 0x1p-12;  // Some masters are stale.
      for (double& value : squares) value *= value;
      const Buffer<double> factor{Doubles{scale}};
      const auto update = [&, count = count, shift = shift](bool in_packs) {
        const Buffer<T> values(start), gradients(sixteenths(count, 2), shift);
        const Buffer<float> masters(exact), average(sixteenths(count, 3)), square(squares);
        const detail::UpdateKernel<Cuda, T, Rule, 0, 1> kernel{values.data(),
                                                               gradients.data(),
                                                               masters.data(),
                                                               {average.data(), square.data()},
                                                               detail::KernelFactor<Cuda>(factor.data()),
                                                               detail::KernelValue<Cuda, Rule>(rule.data())};
        in_packs ? run(detail::dense_job<Cuda>(count, kernel)) : Cuda::for_each(count, kernel);
        return std::array{values.values(), masters.values(), average.values(), square.values()};
      };
      const auto got = update(true), want = update(false);
      for (std::size_t i = 0; i < got.size(); ++i) CHECK(mismatches(got[i], want[i], 1e-6) == 0);
      CHECK((got[0] == start) == (scale < 0));
    }
  }
}

TEST_CASE_TEMPLATE("gradients are summed and scaled whole, at any length and alignment", T, float, BFloat16) {
  const Gpu gpu;
  using Squares = detail::SumSquares<Cuda, T>;
  const Buffer<double> half{Doubles{0.5}};
  for (const auto& [count, shift] : {std::pair<Index, Index>{17003, 0}, {8192, 0}, {3, 0}, {9001, 1}}) {
    INFO(count, " elements, shift ", shift);
    Doubles values = sixteenths(count, 1);
    const Buffer<T> on_values(values, shift);
    const Buffer<double> sums(Squares::calls(count));
    run(detail::Job<Squares>{Squares::calls(count), {on_values.data(), count, sums.data()}});
    double left = 0;
    for (const double sum : sums.values()) left += sum;
    for (const double value : values) left -= value * value;
    CHECK(left == 0);
    run(detail::dense_job<Cuda>(
        count, detail::ScaleElements<Cuda, T>{on_values.data(), detail::KernelValue<Cuda, double>(half.data())}));
    for (double& value : values) value /= 2;
    CHECK(mismatches(on_values.values(), values) == 0);
  }
}

}  // namespace tessera::test::cuda_dense
