// Convolution and pooling in one and three dimensions, and transposed convolution.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>

#include <tessera/nn/conv_transpose.hpp>
#include <tessera/nn/convolution.hpp>
#include <tessera/ops/pooling.hpp>

#include "support/large_cases.hpp"
#include "support/op_checks.hpp"

namespace tessera::test::ops_volumes {

const Reference& torch() { return reference("vision"); }

using V = Of<1, B>;
using Line = Of<3, S0>;
using Image = LastOf<4, S0>;
using Volume = LastOf<5, S0>;

constexpr ConvOptions<1> dilated{.stride = 2, .padding = 2, .dilation = 2};
constexpr ConvOptions<3> grouped{.stride = {2, 1, 1}, .padding = {1, 0, 1}, .groups = 2};
constexpr ConvTransposeOptions<1> lengthened{.stride = 2, .padding = 1, .output_padding = 2, .dilation = 3};
constexpr ConvTransposeOptions<2> sparse{.stride = {2, 3}, .padding = {2, 0}, .output_padding = {1, 0}, .groups = 2};
template <int N>
constexpr MaxPoolOptions<N> overlapping_max{.kernel_size = 3, .stride = 2, .padding = 1, .ceil_mode = true};
template <int N>
constexpr AvgPoolOptions<N> overlapping_mean{.kernel_size = 3, .stride = 2, .padding = 1, .ceil_mode = true};

static_assert(Same<decltype(conv1d(an<3, S0>, an<3, B>)), Line>);
static_assert(Same<decltype(conv3d(a_last<5, B>, an<5, S0>)), LastOf<5, S1>>);
static_assert(Same<decltype(conv_transpose3d(a_last<5, S0>, an<5, S0>, an<1, B>)), Volume>);
static_assert(Same<decltype(conv_transpose2d(an<4, P>, an<4, B>, an<1, B>)), Of<4, P>>);
static_assert(Same<decltype(conv_transpose2d(an<4, B>, an<4, S1>)), Of<4, B>>);
static_assert(Same<decltype(conv_transpose1d(an<3, Local>, an<3, B>)), Of<3, Local>>);
static_assert(Same<decltype(max_pool3d(a_last<5, S1>)), LastOf<5, S1>>);
static_assert(Same<decltype(max_pool1d(an<3, P>)), Of<3, B>>);
static_assert(Same<decltype(avg_pool3d(an<5, P>)), Of<5, P>>);

TEST_CASE("conv1d and conv3d equal PyTorch's") {
  CHECK(check_double<Line, Of<3, B>, V>(torch(), "conv1d",
                                        [](auto x, auto w, auto b) { return conv1d(x, w, b, dilated); }));
  CHECK(check_dtypes<Volume, LastOf<5, B>, V>(torch(), "conv3d",
                                              [](auto x, auto w, auto b) { return conv3d(x, w, b, grouped); }));
  CHECK(check_large(torch(), "conv1d_large",
                    on<Line, Of<3, B>, V>([](auto x, auto w, auto b) { return conv1d(x, w, b, {.padding = 1}); })));
  CHECK(check_large(torch(), "conv3d_large", on<Of<5, S0>, Of<5, B>, V>([](auto x, auto w, auto b) {
                      return conv3d(x, w, b, {.padding = 1});
                    })));
}

TEST_CASE("transposed convolutions equal PyTorch's") {
  CHECK(check_double<Line, Of<3, B>, V>(torch(), "conv_transpose1d",
                                        [](auto x, auto w, auto b) { return conv_transpose1d(x, w, b, lengthened); }));
  CHECK(check_double<Image, Of<4, B>>(torch(), "conv_transpose2d",
                                      [](auto x, auto w) { return conv_transpose2d(x, w, sparse); }));
  CHECK(check_dtypes<Volume, LastOf<5, B>, V>(torch(), "conv_transpose3d", [](auto x, auto w, auto b) {
    return conv_transpose3d(x, w, b, {.stride = {2, 1, 1}});
  }));
  CHECK(check_large(torch(), "conv_transpose2d_large",
                    on<Image, Of<4, B>>([](auto x, auto w) { return conv_transpose2d(x, w, {.padding = 1}); })));
  CHECK(check_large(torch(), "conv_transpose3d_large", on<Volume, LastOf<5, B>, V>([](auto x, auto w, auto b) {
                      return conv_transpose3d(x, w, b, {.stride = 2, .padding = 1, .output_padding = 1});
                    })));
}

TEST_CASE("pooling in one and three dimensions equals PyTorch's") {
  CHECK(check_double<Line>(torch(), "max_pool1d", [](auto x) { return max_pool1d(x, {3, 2, 1, 2, true}); }));
  CHECK(check_double<Line>(torch(), "avg_pool1d", [](auto x) { return avg_pool1d(x, {3, 2, 1, true, false}); }));
  CHECK(check_dtypes<Volume>(torch(), "max_pool3d", [](auto x) { return max_pool3d(x, {.kernel_size = {2, 1, 2}}); }));
  CHECK(check_dtypes<Volume>(torch(), "avg_pool3d", [](auto x) { return avg_pool3d(x, overlapping_mean<3>); }));
  CHECK(check_large(torch(), "max_pool1d_large", on<Line>([](auto x) { return max_pool1d(x, overlapping_max<1>); })));
  CHECK(check_large(torch(), "avg_pool1d_large", on<Line>([](auto x) { return avg_pool1d(x, overlapping_mean<1>); })));
  CHECK(check_large(torch(), "max_pool3d_large", on<Volume>([](auto x) { return max_pool3d(x, overlapping_max<3>); })));
  CHECK(
      check_large(torch(), "avg_pool3d_large", on<Volume>([](auto x) { return avg_pool3d(x, overlapping_mean<3>); })));
}

TEST_CASE("they give the one-device result in every layout") {
  CHECK(sweep(detail::ConvFor<1, Line, V>(dilated), torch().operands("conv1d")));
  CHECK(sweep(detail::ConvFor<3, Volume, V>(grouped), torch().operands("conv3d")));
  CHECK(sweep(detail::ConvTransposeFor<1, Line, V>(lengthened), torch().operands("conv_transpose1d")));
  CHECK(sweep(detail::ConvTransposeFor<2, Image>(sparse), torch().operands("conv_transpose2d")));
  CHECK(sweep(detail::ConvTransposeFor<3, Volume, V>({.stride = 2}), torch().operands("conv_transpose3d")));
  CHECK(sweep(detail::MaxPool<Device, double, 1>(overlapping_max<1>), {sample({2, 3, 6})}));
  CHECK(sweep(detail::AvgPool<Device, double, 1>(overlapping_mean<1>), {sample({2, 3, 6})}));
  CHECK(sweep(detail::MaxPool<Device, double, 3>(overlapping_max<3>), {sample({2, 3, 4, 3, 2})}));
  CHECK(sweep(detail::AvgPool<Device, double, 3>(overlapping_mean<3>), {sample({2, 3, 4, 3, 2})}));
}

TEST_CASE("the modules have PyTorch's shapes and pass on their options") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const nn::ConvTranspose1d<Device, double> up(all, 4, 60, 2, {2, 1, 2, 3, 2});
    expect(up.weight.shape() == Shape<3>{4, 30, 2} && up.bias->shape() == Shape<1>{60} && up.parameters().size() == 2);
    const double largest = std::ranges::max(values_of(*up.bias).data);
    expect(largest > 0.8 / std::sqrt(60.0) && largest <= 1 / std::sqrt(60.0));
    const auto x = randn<Line>(all, {3, 4, 5});
    expect(compare(values_of(up(x)), values_of(conv_transpose1d(x, up.weight, *up.bias, {2, 1, 2, 3, 2}))));
    expect(nn::ConvTranspose2d<Device, double>(all, 4, 2, 2, {.bias = false}).parameters().size() == 1);

    const nn::Conv1d<Device, double> down(all, 4, 6, 3, {2, 1, 2, 2});
    expect(down.weight.shape() == Shape<3>{6, 2, 3});
    expect(compare(values_of(down(x)), values_of(conv1d(x, down.weight, *down.bias, {2, 1, 2, 2}))));
  });
}

TEST_CASE("bad input to a transposed convolution names the value") {
  const auto refuses = [](const char* message, const Shape<3>& weight, const ConvTransposeOptions<1>& options) {
    return fails_with(message, 2, [&](World& world) {
      const auto all = world.placement();
      conv_transpose1d(zeros<Line>(all, {2, 3, 4}), zeros<Of<3, B>>(all, weight), zeros<V>(all, {2}), options);
    });
  };
  CHECK(refuses("has 3 channels, but the weight [2, 3, 1] takes 2", {2, 3, 1}, {}));
  CHECK(refuses("3 channels do not form 2 groups", {3, 1, 1}, {.groups = 2}));
  CHECK(refuses("the bias is [2], but there are 5 outputs", {3, 5, 1}, {}));
  CHECK(refuses("stride [0]", {3, 2, 1}, {.stride = 0}));
  CHECK(refuses("output_padding [2]", {3, 2, 1}, {.stride = 2, .output_padding = 2}));
  CHECK(refuses("padding [2] leaves nothing", {3, 2, 1}, {.padding = 2}));
}

}  // namespace tessera::test::ops_volumes
