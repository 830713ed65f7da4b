#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>

#include <tessera/ops/adaptive_pooling.hpp>
#include <tessera/ops/grid_sample.hpp>
#include <tessera/ops/group_norm.hpp>
#include <tessera/ops/interpolate.hpp>
#include <tessera/ops/pad.hpp>

#include "support/large_cases.hpp"
#include "support/op_checks.hpp"

namespace tessera::test::ops_images {

const Reference& torch() { return reference("images"); }

using Planar = Of<4, S0>;
using Packed = LastOf<4, S0>;
using Channels = Of<1, B>;
constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double nan = std::numeric_limits<double>::quiet_NaN();

static_assert(Same<decltype(group_norm(a_last<4, S2>, 2, an<1, B>, an<1, B>)), LastOf<4, S2>>);
static_assert(Same<decltype(group_norm(an<2, P>, 2)), Of<2, B>>);
static_assert(Same<decltype(instance_norm(an<3, S1>, an<1, S0>, an<1, S0>)), Of<3, S1>>);
static_assert(Same<decltype(adaptive_avg_pool2d(an<4, P>, 1)), Of<4, P>>);
static_assert(Same<decltype(adaptive_max_pool3d(a_last<5, S1>, 1)), LastOf<5, S1>>);
static_assert(Same<decltype(grid_sample(a_last<4, B>, an<4, S1>)), LastOf<4, S2>>);

constexpr auto in_two_groups = [](auto x, auto w, auto b) { return group_norm(x, 2, w, b); };

TEST_CASE("group and instance norm equal PyTorch's") {
  CHECK(check_dtypes<Packed, Channels, Channels>(torch(), "group_norm", in_two_groups));
  CHECK(check_double<Planar, Channels, Channels>(torch(), "group_norm", in_two_groups));
  CHECK(check_double<Planar>(torch(), "group_norm_plain", [](auto x) { return group_norm(x, 1, {.eps = 0.1}); }));
  CHECK(check_double<Planar, Channels, Channels>(torch(), "instance_norm",
                                                 [](auto x, auto w, auto b) { return instance_norm(x, w, b); }));
  for (const char* name : {"group_norm_even", "group_norm_odd", "group_norm_points"}) {
    CHECK(check_large(torch(), name, on<Planar, Channels, Channels>(in_two_groups)));
    CHECK(check_large(torch(), name, on<Packed, Channels, Channels>(in_two_groups)));
  }
}

TEST_CASE("group norm keeps its digits far from zero, and a NaN in its group") {
  on_ranks(2, [](World& world) {
    using Half16 = InDtype<Packed, Half>;
    const auto all = world.placement();
    const auto norm = [&]<class X>(const Values& x) {
      using V = InDtype<Channels, typename X::Dtype>;
      return values_of(group_norm(make_tensor<X>(all, x), 2, ones<V>(all, {2}), zeros<V>(all, {2}), {.eps = 1e-30}));
    };
    const Values want{{2, 2, 1, 2}, {nan, nan, -1, 1, 0, 0, 1, -1}};
    const Values far{want.shape, {nan, 1, 1e15, 1e15 + 1, 0.1, 0.1, 3, 2}};
    expect(compare(norm.template operator()<Planar>(far), want, 1e-12));
    expect(compare(norm.template operator()<Packed>(far), want, 1e-12));
    expect(compare(norm.template operator()<Half16>({want.shape, {infinity, 1, 2000, 2001, 7, 7, 6e4, -6e4}}), want));
  });
}

TEST_CASE("group norm sends three numbers a group if the pixels are split, and otherwise nothing") {
  on_ranks(2, [](World& world) {
    const auto run = [&]<class X>() {
      const auto x = leaf<X>(world, sample({2, 6, 4, 4}));
      return traffic_of(world, [&] { backward_ones(group_norm(x, 2)); });
    };
    expect(run.template operator()<Planar>().calls() == 0);
    expect(run.template operator()<Of<4, S1>>().calls() == 0);
    const Traffic pixels = run.template operator()<Of<4, S2>>();
    expect(pixels.calls() == 2 && pixels.bytes() == 4 * (3 + 2) * 8);
  });
}

TEST_CASE("adaptive pooling equals PyTorch's") {
  const auto average = [](const PerAxis<2>& size) { return [=](auto x) { return adaptive_avg_pool2d(x, size); }; };
  const auto largest = [](const PerAxis<2>& size) { return [=](auto x) { return adaptive_max_pool2d(x, size); }; };
  CHECK(check_double<Planar>(torch(), "adaptive_avg", average({3, 4})));
  CHECK(check_dtypes<Packed>(torch(), "adaptive_max", largest({3, 4})));
  CHECK(check_double<Of<3, S0>>(torch(), "adaptive_avg_1d", [](auto x) { return adaptive_avg_pool1d(x, 3); }));
  CHECK(check_double<Of<5, S0>>(torch(), "adaptive_max_3d", [](auto x) { return adaptive_max_pool3d(x, 2); }));
  CHECK(check_large(torch(), "adaptive_avg_large", on<Packed>(average({5, 7}))));
  CHECK(check_large(torch(), "adaptive_max_large", on<Packed>(largest({5, 7}))));
}

TEST_CASE("the first of equals wins a window, and a NaN wins over all") {
  on_ranks(1, [](World& world) {
    const auto x = leaf<Packed>(world, {{1, 1, 3, 3}, {1, 2, 2, 1, nan, 3, -infinity, -infinity, -infinity}});
    const auto y = adaptive_max_pool2d(x, {3, 1});
    backward_ones(y);
    expect(compare(values_of(y), {{1, 1, 3, 1}, {2, nan, -infinity}}));
    expect(compare(values_of(x.grad()), {{1, 1, 3, 3}, {0, 1, 0, 0, 1, 0, 1, 0, 0}}));
  });
}

TEST_CASE("bicubic resizing and circular padding equal PyTorch's") {
  const auto resize = [](InterpolateOptions<2> options) {
    options.mode = InterpolateMode::bicubic;
    return [=](auto x) { return interpolate(x, options); };
  };
  CHECK(check_double<Planar>(torch(), "bicubic", resize({.size = {5, 3}})));
  CHECK(check_double<Planar>(torch(), "bicubic_corners", resize({.size = {1, 7}, .align_corners = true})));
  CHECK(check_double<Planar>(torch(), "bicubic_scaled", resize({.scale_factor = {1.7, 0.6}})));
  CHECK(check_large(torch(), "bicubic_large", on<Planar>(resize({.scale_factor = 2}))));
  CHECK(check_double<Planar>(torch(), "circular", [](auto x) { return pad(x, {3, 1, -1, 2}, {PadMode::circular}); }));
}

TEST_CASE("grid_sample equals PyTorch's") {
  const auto read = [](const GridSampleOptions& options) {
    return [=](auto x, auto grid) { return grid_sample(x, grid, options); };
  };
  std::uint8_t mode = 0;
  for (const char* mode_name : {"nearest", "bilinear", "bicubic"}) {
    std::uint8_t padding = 0;
    for (const char* padding_name : {"zeros", "border", "reflection"}) {
      for (const bool corners : {false, true})
        CHECK(torch().check(kit::text("grid_", mode_name, "_", padding_name, "_", corners ? 1 : 0),
                            on<Planar, Planar>(read({InterpolateMode{mode}, GridPadding{padding}, corners}))));
      ++padding;
    }
    ++mode;
  }
  CHECK(check_dtypes<Planar, Planar>(torch(), "grid", read({})));
  CHECK(check_double<LastOf<5, S0>, Of<5, S0>>(torch(), "grid_volume", read({})));
  CHECK(check_large(torch(), "grid_large", on<Planar, Planar>(read({}))));
}

TEST_CASE("grid_sample stays on the image whatever the grid, and reads no pixel for a point outside it") {
  on_ranks(1, [](World& world) {
    const auto x = leaf<Planar>(world, {{1, 1, 1, 2}, {3, 5}});
    const auto grid = make_tensor<Planar>(world.placement(), {{1, 1, 3, 2}, {nan, 0, infinity, 0, -1e300, 0}});
    const auto read = [&](GridPadding padding) {
      const auto y = grid_sample(x, grid, {.padding_mode = padding, .align_corners = true});
      backward_ones(y);
      return values_of(y);
    };
    expect(compare(read(GridPadding::zeros), {{1, 1, 1, 3}, {3, 0, 0}}));
    expect(compare(read(GridPadding::border), {{1, 1, 1, 3}, {3, 5, 3}}));
    for (const double value : read(GridPadding::reflection).data) expect(value >= 3 && value <= 5);
    const auto poisoned = full<Planar>(world.placement(), {1, 1, 1, 2}, infinity);
    expect(values_of(grid_sample(poisoned, grid)).data[1] == 0);
  });
}

TEST_CASE("they give the one-device result in every layout") {
  const Values x = sample({2, 4, 3, 2}), weight = sample({4}, 1), bias = sample({4}, 2);
  CHECK(sweep(detail::GroupNormFor<false, Packed, Channels, Channels>(2, {}), {x, weight, bias}));
  CHECK(sweep(detail::GroupNormFor<true, Planar, Channels, Channels>(1, {}), {x, weight, bias}));
  CHECK(sweep(detail::AdaptiveFor<detail::AdaptiveAvgPool, 2, Planar>({2, 3}), {x}));
  CHECK(sweep(detail::AdaptiveFor<detail::AdaptiveMaxPool, 2, Packed>({2, 3}), {x}));
  CHECK(sweep(detail::InterpolateFor<Planar>({.size = 4, .mode = InterpolateMode::bicubic}), {x}));
  CHECK(sweep(detail::GridSampleFor<Planar>({}), {x, sample({2, 3, 2, 2}, 3, -1.2, 1.2)}));
}

TEST_CASE("bad input names the value") {
  const auto refuses = [](const char* message, const auto& call) {
    return fails_with(message, 2, [&](World& world) {
      const auto all = world.placement();
      call(zeros<Planar>(all, {2, 6, 1, 1}), zeros<Channels>(all, {4}));
    });
  };
  CHECK(refuses("6 channels of [2, 6, 1, 1] do not form 4", [](auto x, auto) { group_norm(x, 4); }));
  CHECK(refuses("there are 0 groups", [](auto x, auto) { group_norm(x, 0); }));
  CHECK(refuses("eps is -1", [](auto x, auto) { group_norm(x, 2, {.eps = -1}); }));
  CHECK(refuses("a weight or bias is [4]", [](auto x, auto w) { group_norm(x, 2, w, w); }));
  CHECK(refuses("has one value", [](auto x, auto w) { instance_norm(x, w, w); }));
  CHECK(refuses("the output size is [2, 0]", [](auto x, auto) { adaptive_avg_pool2d(x, {2, 0}); }));
  CHECK(refuses("with 2 coordinates on its last axis", [](auto x, auto) { grid_sample(x, x); }));
  CHECK(refuses("too short to wrap 2", [](auto x, auto) { pad(x, {2, 0, 0, 0}, {PadMode::circular}); }));
}

}  // namespace tessera::test::ops_images
