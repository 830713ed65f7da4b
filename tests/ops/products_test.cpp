#include <doctest/doctest.h>

#include <cstdint>
#include <string>

#include <tessera/ops/convolution.hpp>
#include <tessera/ops/linear.hpp>
#include <tessera/ops/matmul.hpp>
#include <tessera/ops/pooling.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_products {

using Rows = Of<2, S0>;
using Columns = Of<2, S1>;
using Shared = Of<2, B>;
using Bias = Of<1, B>;
using Images = LastOf<4, S0>;
using Filters = LastOf<4, B>;

const Reference& torch() { return reference("products"); }

/// With a split batch in one format, with split filters in the other, and under every layout.
void check_convolution(const std::string& name, const ConvOptions<2>& options) {
  INFO(name);
  const auto convolve = [&](auto x, auto weight, auto bias) { return conv2d(x, weight, bias, options); };
  CHECK(check_dtypes<Images, Filters, Bias>(torch(), name, convolve));
  CHECK(torch().check(name, on<Of<4, B>, Of<4, S0>, Of<1, S0>>(convolve)));
  CHECK(sweep(detail::ConvFor<2, Images, Bias>(options), torch().operands(name)));
}

template <class Op, class Options, class Pool>
void check_pooling(const std::string& name, const Options& options, Pool pool) {
  INFO(name);
  const auto with_options = [&](auto x) { return pool(x, options); };
  CHECK(check_dtypes<Images>(torch(), name, with_options));
  CHECK(torch().check(name, on<Of<4, S2>>(with_options)));
  CHECK(sweep(Op(options), torch().operands(name)));
  CHECK(sweep(Op(options), {sample({0, 2, 5, 4})}));
}

TEST_CASE("matmul") {
  static_assert(Same<decltype(matmul(an<2, S0>, an<2, B>)), Of<2, S0>>);
  static_assert(Same<decltype(matmul(an<2, S0>, an<2, S0>)), Of<2, S0>>);
  static_assert(Same<decltype(matmul(an<2, S0>, an<2, S1>)), Of<2, S0>>);
  static_assert(Same<decltype(matmul(an<2, B>, an<2, S1>)), Of<2, S1>>);
  static_assert(Same<decltype(matmul(an<2, S1>, an<2, S0>)), Of<2, P>>);
  static_assert(Same<decltype(matmul(an<2, S1>, an<2, B>)), Of<2, P>>);
  static_assert(Same<decltype(matmul(an<2, P>, an<2, B>)), Of<2, P>>);
  static_assert(Same<decltype(matmul(an<2, B>, an<2, P>)), Of<2, P>>);
  static_assert(Same<decltype(matmul(an<2, B>, an<2, B>)), Of<2, B>>);
  static_assert(Same<decltype(matmul(an<2, Local>, an<2, B>)), Of<2, Local>>);
  static_assert(Same<decltype(matmul(an<2, Nd<S0, B>>, an<2, Nd<B, S1>>)), Of<2, Nd<S0, S1>>>);
  const auto multiply = [](auto a, auto b) { return matmul(a, b); };
  CHECK(check_dtypes<Columns, Rows>(torch(), "matmul", multiply));
  CHECK(check_double<Rows, Shared>(torch(), "matmul", multiply));
  CHECK(check_double<Rows, Shared>(torch(), "matmul_no_terms", multiply));
  for (const auto& [m, k, n] : {std::array{4, 3, 2}, {1, 9, 1}, {0, 3, 2}, {4, 0, 2}, {4, 3, 0}})
    CHECK(sweep(detail::Matmul<Device, double>{}, {sample({m, k}), sample({k, n}, 1)}));
  CHECK(fails_with("matmul: inner sizes differ: [64, 32] x [16, 8] (rank", 2, [](World& world) {
    matmul(zeros<Rows>(world.placement(), {64, 32}), zeros<Shared>(world.placement(), {16, 8}));
  }));
}

TEST_CASE("linear") {
  static_assert(Same<decltype(linear(an<3, S1>, an<2, B>, an<1, B>)), Of<3, S1>>);
  static_assert(Same<decltype(linear(an<2, S0>, an<2, S0>, an<1, S0>)), Of<2, S0>>);
  static_assert(Same<decltype(linear(an<3, B>, an<2, S0>, an<1, S0>)), Of<3, S2>>);
  static_assert(Same<decltype(linear(an<3, S2>, an<2, S1>, an<1, B>)), Of<3, P>>);
  static_assert(Same<decltype(linear(a_last<3, P>, an<2, B>)), Of<3, P>>);
  const auto affine = [](auto x, auto weight, auto... bias) { return linear(x, weight, bias...); };
  CHECK(check_dtypes<Of<3, S2>, Columns, Bias>(torch(), "linear", affine));
  CHECK(check_double<LastOf<3, S0>, Shared, Bias>(torch(), "linear", affine));
  CHECK(check_double<LastOf<3, S0>, Shared, Bias>(torch(), "linear_no_rows", affine));
  CHECK(check_double<Of<1, B>, Rows>(torch(), "linear_vector", affine));
  using Op = detail::LinearFor<Of<3, B>, Bias>;
  CHECK(sweep(Op{}, torch().operands("linear")));
  CHECK(sweep(Op{}, {sample({3, 2, 0}), sample({3, 0}), sample({3})}));
  CHECK(sweep(detail::LinearFor<Of<1, B>>{}, torch().operands("linear_vector")));

  const auto refuses = [](const std::string& message, const Shape<2>& weight, std::int64_t outputs) {
    return fails_with(message, 2, [&](World& world) {
      const auto all = world.placement();
      linear(zeros<Of<3, S0>>(all, {2, 2, 4}), zeros<Shared>(all, weight), zeros<Bias>(all, {outputs}));
    });
  };
  CHECK(refuses("linear: the input [2, 2, 4] has 4 features, but the weight [4, 3] takes 3", {4, 3}, 4));
  CHECK(refuses("linear: the bias is [4], but the weight [3, 4] has 3 outputs", {3, 4}, 4));
}

TEST_CASE("conv2d") {
  static_assert(Same<decltype(conv2d(a_last<4, S0>, an<4, B>, an<1, B>)), LastOf<4, S0>>);
  static_assert(Same<decltype(conv2d(an<4, S0>, a_last<4, S0>)), Of<4, S0>>);
  static_assert(Same<decltype(conv2d(an<4, B>, an<4, S0>, an<1, S0>)), Of<4, S1>>);
  static_assert(Same<decltype(conv2d(an<4, S2>, an<4, B>)), Of<4, S2>>);
  static_assert(Same<decltype(conv2d(an<4, P>, an<4, B>, an<1, B>)), Of<4, P>>);
  static_assert(Same<decltype(conv2d(an<4, Local>, an<4, B>)), Of<4, Local>>);
  check_convolution("conv", {.padding = 1});
  check_convolution("conv_strided", {.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 2}});
  check_convolution("conv_grouped", {.groups = 2});
  check_convolution("conv_depthwise", {.stride = 2, .padding = 1, .groups = 3});
  check_convolution("conv_no_images", {.padding = 1});
  CHECK(check_double<Images, Filters>(torch(), "conv_plain", [](auto x, auto weight) { return conv2d(x, weight); }));
  CHECK(sweep(detail::ConvFor<2, Images>({}), torch().operands("conv_plain")));
}

TEST_CASE("conv2d refuses shapes and options that do not fit") {
  const auto refuses = [](const std::string& message, const Shape<4>& weight, const ConvOptions<2>& options = {}) {
    return fails_with("conv2d: " + message, 2, [&](World& world) {
      const auto all = world.placement();
      conv2d(zeros<Images>(all, {2, 4, 5, 5}), zeros<Filters>(all, weight), zeros<Bias>(all, {6}), options);
    });
  };
  CHECK(refuses("the input [2, 4, 5, 5] has 4 channels, but the weight [6, 3, 3, 3] takes 3", {6, 3, 3, 3}));
  CHECK(refuses("the weight [6, 1, 3, 3] has 6 outputs, which do not form 4 groups", {6, 1, 3, 3}, {.groups = 4}));
  CHECK(refuses("the bias is [6], but the weight [5, 4, 3, 3] has 5 outputs", {5, 4, 3, 3}));
  CHECK(refuses("the kernel [3, 3] with dilation [3, 3] does not fit", {6, 4, 3, 3}, {.dilation = 3}));
  CHECK(refuses("kernel [3, 3], stride [0, 0]", {6, 4, 3, 3}, {.stride = 0}));
}

TEST_CASE("max_pool2d") {
  static_assert(Same<decltype(max_pool2d(a_last<4, S1>)), LastOf<4, S1>>);
  static_assert(Same<decltype(max_pool2d(an<4, S2>)), Of<4, S2>>);
  static_assert(Same<decltype(max_pool2d(an<4, P>)), Of<4, B>>);
  using Op = detail::MaxPool<Device, double, 2>;
  using Options = MaxPoolOptions<2>;
  const auto pool = [](auto x, const Options& options) { return max_pool2d(x, options); };
  check_pooling<Op>("max_pool", Options{}, pool);
  check_pooling<Op>("max_pool_overlapping", Options{.kernel_size = 3, .stride = 2, .padding = 1}, pool);
  check_pooling<Op>("max_pool_ceil",
                    Options{.stride = {2, 3}, .padding = {0, 1}, .dilation = {1, 2}, .ceil_mode = true}, pool);
  CHECK(torch().check("max_pool_ties", on<Images>([](auto x) { return max_pool2d(x); })));
  CHECK(fails_with("max_pool2d: padding [2, 2] is over half the kernel [2, 2]", 2,
                   [](World& world) { max_pool2d(zeros<Images>(world.placement(), {2, 1, 4, 4}), {.padding = 2}); }));
}

TEST_CASE("avg_pool2d") {
  static_assert(Same<decltype(avg_pool2d(a_last<4, S0>)), LastOf<4, S0>>);
  static_assert(Same<decltype(avg_pool2d(an<4, P>)), Of<4, P>>);
  using Op = detail::AvgPool<Device, double, 2>;
  using Options = AvgPoolOptions<2>;
  const auto pool = [](auto x, const Options& options) { return avg_pool2d(x, options); };
  check_pooling<Op>("avg_pool", Options{}, pool);
  check_pooling<Op>("avg_pool_ceil", Options{.kernel_size = 3, .stride = 2, .padding = 1, .ceil_mode = true}, pool);
  check_pooling<Op>(
      "avg_pool_inside",
      Options{.kernel_size = {2, 3}, .stride = 2, .padding = 1, .ceil_mode = true, .count_include_pad = false}, pool);
  CHECK(
      fails_with("avg_pool2d: the kernel [5, 5] with dilation [1, 1] does not fit the input [2, 1, 4, 4]", 2,
                 [](World& world) { avg_pool2d(zeros<Images>(world.placement(), {2, 1, 4, 4}), {.kernel_size = 5}); }));
}

TEST_CASE_TEMPLATE("16-bit products and averages accumulate in float", T, Half, BFloat16) {
  on_ranks(1, [](World& world) {
    // Adding 1 changes no Half from 2048 on and no BFloat16 from 256 on.
    const auto all = world.placement();
    const auto row = ones<InDtype<Columns, T>>(all, {1, 4096});
    const auto image = ones<InDtype<Images, T>>(all, {1, 1, 64, 64});
    expect(values_of(matmul(row, ones<InDtype<Rows, T>>(all, {4096, 1}))).data[0] == 4096);
    expect(values_of(linear(ones<Of<3, S2, T>>(all, {1, 1, 4096}), row, zeros<InDtype<Bias, T>>(all, {1}))).data[0] ==
           4096);
    expect(values_of(conv2d(image, image, zeros<InDtype<Bias, T>>(all, {1}))).data[0] == 4096);
    expect(values_of(avg_pool2d(image, {.kernel_size = 64})).data[0] == 1);
  });
}

TEST_CASE("data and tensor parallel products send nothing, forward or backward") {
  on_ranks(2, [](World& world) {
    const Values square = sample({4, 4});
    const auto images = leaf<Images>(world, sample({4, 2, 4, 4}));
    const auto filters = leaf<Filters>(world, sample({4, 2, 3, 3}));
    const Traffic traffic = traffic_of(world, [&] {
      backward_ones(matmul(leaf<Rows>(world, square), leaf<Shared>(world, square)));
      backward_ones(
          matmul(matmul(leaf<Shared>(world, square), leaf<Columns>(world, square)), leaf<Rows>(world, square)));
      backward_ones(max_pool2d(conv2d(images, filters)));
      backward_ones(
          avg_pool2d(conv2d(leaf<Filters>(world, sample({4, 2, 4, 4})), leaf<Images>(world, sample({4, 2, 3, 3})))));
    });
    expect(traffic.calls() == 0);
  });
}

TEST_CASE("beside a split batch, a split weight moves and the activations stay") {
  on_ranks(2, [](World& world) {
    // It is gathered for forward, and again for backward.
    const auto gathers_then_scatters = [&](std::int64_t shard_elements, detail::FunctionRef<void()> step) {
      const Traffic traffic = traffic_of(world, step);
      return traffic.calls() == 3 && traffic.bytes(Collective::all_gather) == 2 * 8 * shard_elements &&
             traffic.bytes(Collective::reduce_scatter) == 8 * shard_elements;
    };
    expect(gathers_then_scatters(
        2 * 6, [&] { backward_ones(matmul(leaf<Rows>(world, sample({32, 4})), leaf<Rows>(world, sample({4, 6})))); }));
    expect(gathers_then_scatters(2 * 2 * 3 * 3, [&] {
      backward_ones(conv2d(leaf<Images>(world, sample({8, 2, 4, 4})), leaf<Images>(world, sample({4, 2, 3, 3}))));
    }));
  });
}

}  // namespace tessera::test::ops_products
