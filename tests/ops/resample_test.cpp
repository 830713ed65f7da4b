#include <doctest/doctest.h>

#include <cstdint>
#include <limits>
#include <vector>

#include <tessera/ops/interpolate.hpp>
#include <tessera/ops/pad.hpp>
#include <tessera/tensor/read.hpp>

#include "support/large_cases.hpp"
#include "support/op_checks.hpp"

namespace tessera::test::ops_resample {

const Reference& torch() { return reference("vision"); }

using Line = Of<3, S0>;
using Image = Of<4, S1>;
using Volume = LastOf<5, S0>;
constexpr InterpolateMode linear = InterpolateMode::linear;

static_assert(Same<decltype(interpolate(a_last<5, S0>, {})), Volume>);
static_assert(Same<decltype(interpolate(an<4, P>, {})), Of<4, P>>);
static_assert(Same<decltype(interpolate(an<4, S2>, {})), Of<4, S2>>);
static_assert(Same<decltype(pad(a_last<4, S2>, {1, 1})), LastOf<4, S2>>);
static_assert(Same<decltype(pad(an<4, P>, {1, 1})), Of<4, P>>);
static_assert(Same<decltype(pad(an<1, S0, bool>, {1, 1})), Of<1, S0, bool>>);

template <class X>
Verdict check_resize(const char* name, const InterpolateOptions<X::axes - 2>& options) {
  return check_double<X>(torch(), name, [&](const X& x) { return interpolate(x, options); });
}

TEST_CASE("interpolate equals PyTorch's") {
  CHECK(check_resize<Line>("nearest_border", {.size = 46}));
  CHECK(check_resize<Image>("nearest_scaled", {.scale_factor = {1.7, 0.6}}));
  CHECK(check_resize<Line>("linear_scaled", {.scale_factor = 1.5, .mode = linear}));
  CHECK(check_resize<Line>("linear_same_size", {.scale_factor = 1.1, .mode = linear}));
  CHECK(check_resize<Image>("bilinear", {.size = {5, 3}, .mode = linear}));
  CHECK(check_resize<Image>("bilinear_corners", {.size = {1, 7}, .mode = linear, .align_corners = true}));
  CHECK(check_dtypes<Volume>(torch(), "trilinear",
                             [](auto x) { return interpolate(x, {.size = {3, 2, 4}, .mode = linear}); }));
  CHECK(check_large(torch(), "trilinear_large",
                    on<Volume>([](auto x) { return interpolate(x, {.scale_factor = 2, .mode = linear}); })));
  CHECK(
      check_large(torch(), "nearest_large", on<Of<5, S1>>([](auto x) { return interpolate(x, {.scale_factor = 2}); })));
}

TEST_CASE("pad equals PyTorch's") {
  CHECK(check_double<Image>(torch(), "pad_constant",
                            [](auto x) { return pad(x, {1, 2, -1, 1, 0, 0, 1, 0}, {.value = 1.5}); }));
  CHECK(check_dtypes<Image>(torch(), "pad_reflect", [](auto x) { return pad(x, {3, 1, -1, 2}, {PadMode::reflect}); }));
  CHECK(check_double<Volume>(torch(), "pad_replicate",
                             [](auto x) { return pad(x, {3, 0, 1, -1, 0, 1}, {PadMode::replicate}); }));
  CHECK(check_large(torch(), "pad_large",
                    on<LastOf<4, S0>>([](auto x) { return pad(x, {3, 1, 2, 5}, {PadMode::reflect}); })));
}

TEST_CASE("they give the one-device result in every layout") {
  const Values x = sample({2, 3, 4, 3});
  CHECK(sweep(detail::InterpolateFor<Image>({.size = {3, 5}, .mode = linear}), {x}));
  CHECK(sweep(detail::InterpolateFor<Volume>({.scale_factor = 1.5}), {sample({3, 2, 2, 4, 2})}));
  CHECK(sweep(detail::PadFor<Image, 4>({1, -1, 0, 2}, {.value = 3}), {x}));
  CHECK(sweep(detail::PadFor<LastOf<4, S0>, 4>({2, 1, 3, 0}, {PadMode::reflect}), {x}));
}

TEST_CASE("pad copies integers exactly, and a constant fills around nothing") {
  on_ranks(1, [](World&) {
    using Integers = Of<1, Local, std::int64_t>;
    constexpr std::int64_t most = std::numeric_limits<std::int64_t>::max();
    expect(to_vector(pad(from_values<Integers>({2}, {most, 1}), {1, 1}, {PadMode::replicate})) ==
           std::vector<std::int64_t>{most, most, 1, 1});
    expect(compare(values_of(pad(zeros<Integers>({0}), {1, 1}, {.value = 7})), {{2}, {7, 7}}));
  });
}

TEST_CASE("bad input names the value") {
  const auto line = [](const World& world) { return zeros<Line>(world.placement(), {2, 1, 3}); };
  const auto refuses_resize = [&](const char* message, const InterpolateOptions<1>& options) {
    return fails_with(message, 2, [&](World& world) { interpolate(line(world), options); });
  };
  CHECK(refuses_resize("size is [0] and scale_factor is [0]", {}));
  CHECK(refuses_resize("size is [4] and scale_factor is [2]", {.size = 4, .scale_factor = 2}));
  CHECK(refuses_resize("would have 0.75 elements", {.scale_factor = 0.25}));
  CHECK(refuses_resize("would have -4 elements", {.size = -4}));
  CHECK(refuses_resize("align_corners", {.size = 4, .align_corners = true}));

  const auto refuses_pad = [&](const char* message, std::int64_t left, const PadOptions& options) {
    return fails_with(message, 2, [&](World& world) { pad(line(world), {left, -1}, options); });
  };
  CHECK(refuses_pad("too short to reflect 3 elements", 3, {PadMode::reflect}));
  CHECK(refuses_pad("-3 and -1 do not fit axis 2 of [2, 1, 3]", -3, {}));
  CHECK(refuses_pad("-2 and -1 do not fit", -2, {PadMode::replicate}));
  CHECK(refuses_pad("the value is 5", 1, {PadMode::reflect, 5}));
}

}  // namespace tessera::test::ops_resample
