// RoiAlign, box_iou, nms and smooth_l1_loss.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <tessera/ops/box_iou.hpp>
#include <tessera/ops/nms.hpp>
#include <tessera/ops/roi_align.hpp>
#include <tessera/ops/smooth_l1_loss.hpp>

#include "support/large_cases.hpp"
#include "support/op_checks.hpp"
#include "support/tuned_kernels.hpp"

namespace tessera::test::ops_detection {

const Reference& torch() { return reference("vision"); }

using Features = LastOf<4, B>;
using Boxes = Of<2, S0>;
using OwnFeatures = LastOf<4, Local, float>;
using OwnBoxes = Of<2, Local, float>;

static_assert(Same<decltype(roi_align(a_last<4, B>, an<2, S0>)), LastOf<4, S0>>);
static_assert(Same<decltype(a_last<4, B>.grad()), LastOf<4, P>>);
static_assert(Same<decltype(roi_align(an<4, S1>, an<2, B>)), Of<4, S1>>);
static_assert(Same<decltype(roi_align(an<4, S1>, an<2, S0>)), Of<4, S1>>);
static_assert(Same<decltype(roi_align(an<4, P>, an<2, B>)), Of<4, P>>);
static_assert(Same<decltype(roi_align(an<4, B>, an<2, Local>)), Of<4, Local>>);
static_assert(Same<decltype(roi_align(a_last<4, Local, Half>, an<2, Local, float>)), LastOf<4, Local, Half>>);
static_assert(Same<decltype(roi_align(an<4, Nd<B, S1>>, an<2, Nd<S0, B>>)), Of<4, Nd<S0, S1>>>);
static_assert(Same<decltype(box_iou(an<2, S0>, an<2, S0>)), Of<2, S0>>);
static_assert(Same<decltype(box_iou(an<2, B>, an<2, S0>)), Of<2, S1>>);
static_assert(Same<decltype(nms(an<2, S0>, an<1, S0>, 0.5)), Of<1, B, std::int64_t>>);
static_assert(Same<decltype(nms(an<2, Local>, an<1, Local>, 0.5)), Of<1, Local, std::int64_t>>);
static_assert(Same<decltype(smooth_l1_loss(an<2, S0>, an<2, B>)), Of<0, P>>);
static_assert(Same<decltype(smooth_l1_loss<Reduction::none>(an<2, P>, an<2, B>)), Of<2, B>>);

auto aligning(const RoiAlignOptions& options) {
  return [=](auto features, auto boxes) { return roi_align(features, boxes, options); };
}

template <class X>
detail::VariablePtr align_below_types(Variables x) {
  using Op = detail::RoiAlignFor<X, Boxes>;
  return apply_below_types(Op({{2, 3}, 1.3}), x[0], detail::make_variable(x[1]->array));
}

/// One bin of a box on a 4 x 4 image of ones.
float pool_ones(float x1, float x2, float image = 0) {
  return item(roi_align(ones<OwnFeatures>({1, 1, 4, 4}), from_values<OwnBoxes>({1, 5}, {image, x1, 0, x2, 4}), {1}));
}

TEST_CASE("roi_align equals torchvision's") {
  CHECK(check_dtypes<Features, Boxes>(torch(), "roi_align_1_2", aligning({{2, 3}, 0.5, 2, true})));
  CHECK(check_dtypes<Of<4, B>, Boxes>(torch(), "roi_align_1_0", aligning({{2, 3}, 0.5, 0, true})));
  CHECK(check_double<Of<4, S1>, Of<2, B>>(torch(), "roi_align_0_2", aligning({{2, 3}, 0.5, 2, false})));
  CHECK(check_double<LastOf<4, Local>, Of<2, Local>>(torch(), "roi_align_0_0", aligning({{2, 3}, 0.5, -1, false})));
  const auto large = aligning({.output_size = {4, 8}, .aligned = true});
  CHECK(check_large(torch(), "roi_align_large", on<Of<4, B>, Boxes>(large)));
  CHECK(check_large(torch(), "roi_align_large", on<LastOf<4, S1>, Of<2, B>>(large)));
  CHECK(check_large(torch(), "roi_align_large", on<LastOf<4, B, float>, Of<2, S0, float>>(large), 1e-5));
  on_ranks(1, [](World&) {
    const auto pooled = roi_align(make_tensor<OwnFeatures>(torch()["roi_align_rounding.x"]),
                                  make_tensor<OwnBoxes>(torch()["roi_align_rounding.box"]), {{1, 7}});
    expect(compare(values_of(pooled), torch()["roi_align_rounding.y"], 1e-6));
  });
}

TEST_CASE("roi_align gives the one-device result in every layout") {
  // The sweep rotates Local values, so each of these must be an image's index too.
  const std::vector operands{sample({3, 3, 4, 2}), integers({3, 5}, 0, 2)};
  CHECK(sweep<Features, Boxes>([](Variables x) { return align_below_types<Features>(x); }, operands));
  CHECK(sweep<Of<4, B>, Boxes>([](Variables x) { return align_below_types<Of<4, B>>(x); }, operands));
}

TEST_CASE("split boxes send nothing, forward or backward") {
  on_ranks(2, [](World& world) {
    const std::vector<Values> operands = torch().operands("roi_align_1_2");
    backward_ones(roi_align(leaf<Features>(world, operands[0]), make_tensor<Boxes>(world.placement(), operands[1])));
    expect(world.traffic().calls() == 0);
  });
}

#ifndef TESSERA_TEST_CUDA
TEST_CASE_TEMPLATE("the gradient has the same bits on any number of threads, and each instruction set agrees", T, float,
                   Half) {
  using X = LastOf<4, Local, T>;
  std::vector<Values> firsts(3);
  on_each_cpu_setup([&] {
    X x = make_tensor<X>(pattern({3, 75, 23, 29}, 0));
    x.set_requires_grad(true);
    const X y = roi_align(x, make_tensor<OwnBoxes>(torch()["roi_align_large.x1"]), {.output_size = 3});
    backward(y, y);
    const Values gradient = shard_values(detail::array_of(x.grad()));
    Values& first = firsts[static_cast<std::size_t>(detail::instruction_set().load())];
    if (first.data.empty()) first = gradient;
    CHECK(compare(gradient, first));
    CHECK(compare(gradient, firsts[0], sizeof(T) == 2 ? 0x1p-10 : 1e-6));
  });
}
#endif

TEST_CASE("a box 1e9 wide with adaptive sampling takes only the samples on the image") {
  on_ranks(1, [](World&) {
    expect(std::abs(pool_ones(0, 1e9F) * 1e9 - 4) < 1e-4);
    expect(pool_ones(-1e9F, -10) <= 1e-7);
  });
}

TEST_CASE("bad boxes and options are errors that name them") {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  CHECK(fails_with("box 0 is [1, 0, 0, 2, 4], but there is no image 1 among 1", 1, [](World&) { pool_ones(0, 2, 1); }));
  for (const float image : {-1.0F, 0.5F, std::nanf("")})
    CHECK(fails_with(detail::text("no image ", image), 1, [&](World&) { pool_ones(0, 2, image); }));
  for (const float x : {std::nanf(""), infinity, -infinity, 3e38F})
    CHECK(fails_with(detail::text("box 0 is [0, 0, 0, ", x, ", 4]"), 1, [&](World&) { pool_ones(0, x); }));

  CHECK(fails_with("Half boxes cannot number 2050 images exactly", 1, [](World& world) {
    roi_align(ones<Features>(world.placement(), {2050, 1, 1, 1}),
              zeros<WithDtype<Boxes, Half>>(world.placement(), {1, 5}));
  }));

  const auto refuses = [](const char* message, const Values& boxes, const RoiAlignOptions& options) {
    return fails_with(message, 2, [&](World& world) {
      roi_align(ones<Features>(world.placement(), {1, 1, 4, 4}), make_tensor<Boxes>(world.placement(), boxes), options);
    });
  };
  const Values boxes{{2, 5}, {0, 0, 0, 1, 1, 7, 0, 0, 1, 1}};
  CHECK(refuses("box 1 is [7, 0, 0, 1, 1]", boxes, {}));
  CHECK(refuses("the boxes are [2, 4]. Give [K, 5]", sample({2, 4}), {}));
  CHECK(refuses("output_size is [2, 0]", boxes, {.output_size = {2, 0}}));
  CHECK(refuses("spatial_scale is -1", boxes, {.spatial_scale = -1}));
  CHECK(refuses("sampling_ratio is 1000000", boxes, {.sampling_ratio = 1'000'000}));
}

// It takes 9 GB: run it with --no-skip.
TEST_CASE("an output of over 2^31 elements is right to the last row" * doctest::skip()) {
  launch([](World&) {
    constexpr std::int64_t channels = 256;
    constexpr std::int64_t boxes = (std::int64_t{1} << 31) / (channels * 32 * 32) + 2;
    std::vector<float> rows;
    for (std::int64_t k = 0; k < boxes; ++k) rows.insert(rows.end(), {k + 1 == boxes ? 1.0F : 0.0F, 0, 0, 1, 1});
    auto x = arange<LastOf<4, Local, BFloat16>>({2, channels, 1, 1});
    x.set_requires_grad(true);
    const auto y = roi_align(x, from_values<OwnBoxes>({boxes, 5}, rows), {.output_size = 32});
    const auto* end = static_cast<const BFloat16*>(detail::array_of(y).data()) + y.shape().numel();
    std::vector<BFloat16> last(channels);
    Device::download<BFloat16>({channels}, {last.data(), {1}}, {end - channels, {1}});
    const std::vector<BFloat16> values = to_vector(x);
    expect(std::equal(last.begin(), last.end(), values.begin() + channels));
    backward(y, y);
    expect(to_vector(x.grad()).back() == 32 * 32 * values.back());
  });
}

TEST_CASE("box_iou equals torchvision's, in every layout") {
  const auto iou = [](auto a, auto b) { return box_iou(a, b); };
  CHECK(check_dtypes<Boxes, Of<2, B>>(torch(), "box_iou", iou));
  CHECK(torch().check("box_iou_shared_edges", on<Of<2, B>, Boxes>(iou)));
  CHECK(sweep(detail::BoxIouFor<Boxes>{}, torch().operands("box_iou")));
  CHECK(fails_with("the boxes are [2, 5]. Give [K, 4]", 1,
                   [](World&) { box_iou(zeros<OwnBoxes>({1, 4}), zeros<OwnBoxes>({2, 5})); }));
  CHECK(fails_with("box_iou: box 0 of [2, 4] has a NaN", 1,
                   [](World&) { box_iou(zeros<OwnBoxes>({1, 4}), full<OwnBoxes>({2, 4}, std::nan(""))); }));
}

TEST_CASE("nms equals torchvision's") {
  const auto suppress = [](auto boxes, auto scores) { return nms(boxes, scores, 0.3); };
  CHECK(check_dtypes<Boxes, Of<1, S0>>(torch(), "nms", suppress));
  CHECK(check_double<Of<2, P>, Of<1, B>>(torch(), "nms", suppress));
  CHECK(check_double<Of<2, Local>, Of<1, Local>>(torch(), "nms", suppress));

  using Scores = Of<1, Local, float>;
  on_ranks(1, [](World&) {
    const auto boxes = from_values<OwnBoxes>({3, 4}, {0, 0, 2, 1, 0, 0, 2, 1, 0, 0, 1, 1});
    expect(compare(values_of(nms(boxes, ones<Scores>({3}), 0.5)), {{2}, {0, 2}}));
    expect(nms(zeros<OwnBoxes>({0, 4}), zeros<Scores>({0}), 0.5).shape() == Shape<1>{0});
  });
  const auto refuses = [](const char* message, float x2, std::int64_t scores, double threshold) {
    return fails_with(message, 1, [&](World&) {
      nms(from_values<OwnBoxes>({1, 4}, {0, 0, x2, 1}), ones<Scores>({scores}), threshold);
    });
  };
  CHECK(refuses("box 0 is [0, 0, nan, 1]", std::nanf(""), 1, 0.5));
  CHECK(refuses("the boxes are [1, 4] but the scores are [2]", 1, 2, 0.5));
  CHECK(refuses("iou_threshold is 50", 1, 1, 50));
}

TEST_CASE("smooth_l1_loss equals PyTorch's, in every layout") {
  const auto with_beta = [](double beta) { return [=](auto x, auto y) { return smooth_l1_loss(x, y, {beta}); }; };
  CHECK(check_dtypes<Boxes, Boxes>(torch(), "smooth_l1_0.75", with_beta(0.75)));
  CHECK(check_double<Boxes, Boxes>(torch(), "smooth_l1_0", with_beta(0)));
  CHECK(check_double<Of<2, P>, Of<2, S1>>(torch(), "smooth_l1_terms",
                                          [](auto x, auto y) { return smooth_l1_loss<Reduction::none>(x, y); }));
  CHECK(sweep(detail::UnaryFor<detail::SmoothL1, Boxes>{}, {sample({3, 2})}));
  CHECK(fails_with("beta is -1", 1, [&](World&) { with_beta(-1)(ones<OwnBoxes>({1, 4}), ones<OwnBoxes>({1, 4})); }));
  CHECK(fails_with("the input is [1, 4] but the target is [2, 4]", 1,
                   [&](World&) { with_beta(1)(ones<OwnBoxes>({1, 4}), ones<OwnBoxes>({2, 4})); }));
}

}  // namespace tessera::test::ops_detection
