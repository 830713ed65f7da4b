// Means and variances of data whose size dwarfs its spread, and of data whose squares overflow.

#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <tessera/nn/module.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/batch_norm.hpp>
#include <tessera/ops/layer_norm.hpp>
#include <tessera/ops/pooling.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/tensor/backward.hpp>
#include <tessera/tensor/read.hpp>

#include "support/device.hpp"
#include "support/values.hpp"

namespace tessera::test::ops_far_from_zero {

template <int N, class T = float>
using Own = Tensor<Device, T, Contiguous<N>, Local>;

Values moved(Values values, double factor, double shift) {
  for (double& value : values.data) value = value * factor + shift;
  return values;
}

/// Checks `op` in `float` on `x * factor + shift`, which must be exact, against `op` in `double` on `x`.
template <int N, class Op>
void expect_unmoved(const Values& x, double factor, double shift, const Op& op) {
  const Values dy = sample(x.shape, 1);
  const auto far = nn::parameter(make_tensor<Own<N>>(moved(x, factor, shift)));
  const auto near = nn::parameter(make_tensor<Own<N, double>>(x));
  const auto got = op(far);
  const auto want = op(near);
  expect(compare(values_of(got), values_of(want), 1e-6));
  backward(sum(got * make_tensor<Own<N>>(dy)));
  backward(sum(want * make_tensor<Own<N, double>>(dy)));
  expect(compare(moved(values_of(far.grad()), factor, 0), values_of(near.grad()), 1e-6));
}

template <class X>
auto per_feature(const X& x) {
  return ones<Own<1, typename X::Dtype>>({x.shape()[1]});
}

constexpr auto layers = [](const auto& x) { return layer_norm(x, per_feature(x), {.eps = 0}); };
constexpr auto roots = [](const auto& x) { return rms_norm(x, per_feature(x), {.eps = 0}); };
constexpr auto batches = [](const auto& x) { return batch_norm(x, per_feature(x), per_feature(x), {.eps = 0}); };

TEST_CASE_TEMPLATE("constant data normalises to 0", T, float, double) {
  on_ranks(1, [](World&) {
    for (const double value : {432.17, -1e10 / 3, 3e38})
      for (const std::int64_t count : {3, 768, 5001}) {
        const std::vector<T> nothing(static_cast<std::size_t>(2 * count));
        const auto rows = full<Own<2, T>>({2, count}, value), columns = full<Own<2, T>>({count, 2}, value);
        expect(to_vector(layer_norm(rows, per_feature(rows))) == nothing);
        expect(to_vector(batch_norm(columns, per_feature(columns), zeros<Own<1, T>>({2}))) == nothing);
      }
  });
}

TEST_CASE("norms and their gradients do not depend on how far from zero the data lies") {
  on_ranks(1, [](World&) {
    for (const std::int64_t count : {13, 768, 20001}) {
      expect_unmoved<2>(integers({2, count}, -5, 5), 1, 1e7, layers);
      expect_unmoved<2>(integers({count, 4}, -5, 5), 1, 1e7, batches);
    }
  });
}

TEST_CASE("norms take data whose squares do not fit a float") {
  on_ranks(1, [](World&) {
    for (const double factor : {0x1p90, 0x1p-90}) {
      expect_unmoved<2>(integers({2, 77}, -5, 5), factor, 0, layers);
      expect_unmoved<2>(integers({2, 77}, -5, 5), factor, 0, roots);
    }
    expect_unmoved<2>(integers({77, 4}, -5, 5), 0x1p90, 0, batches);
  });
}

TEST_CASE("the root mean square of a wide row keeps its digits") {
  on_ranks(1, [](World&) {
    const auto x = full<Own<2>>({1, 1 << 17}, 432.17);
    expect(compare(values_of(roots(x)), values_of(ones<Own<2>>(x.shape())), 1e-6));
  });
}

TEST_CASE("the mean of equal values is that value") {
  on_ranks(1, [](World&) {
    for (const std::int64_t side : {7, 150}) {
      const auto x = full<Own<4>>({1, 12, side, side}, 432.17);
      expect(item(mean(x)) == 432.17F);
      expect(to_vector(global_avg_pool(x)) == std::vector(12, 432.17F));
      expect(to_vector(avg_pool2d(x, {.kernel_size = side})) == std::vector(12, 432.17F));
    }
  });
}

TEST_CASE("the gradient of many overlapping averages keeps its digits") {
  on_ranks(1, [](World&) {
    const auto x = nn::parameter(zeros<Own<3>>({1, 1, 1999}));
    backward(sum(avg_pool1d(x, {.kernel_size = 1000, .stride = 1}) * 432.17));
    expect(to_vector(x.grad())[999] == 432.17F);
  });
}

}  // namespace tessera::test::ops_far_from_zero
