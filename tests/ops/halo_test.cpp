// Ops that keep a split along a spatial axis, and the halos that they exchange.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include <tessera/inspect/plan.hpp>
#include <tessera/op/halo.hpp>
#include <tessera/ops/adaptive_pooling.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/conv_transpose.hpp>
#include <tessera/ops/convolution.hpp>
#include <tessera/ops/interpolate.hpp>
#include <tessera/ops/pad.hpp>
#include <tessera/ops/pooling.hpp>
#include <tessera/tensor/local.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_halo {

using Line = Of<3, S2>;
using Image = LastOf<4, S2>;
using Tiles = LastOf<4, Nd<S2, S3>>;
using V = Of<1, B>;

static_assert(Same<decltype(conv2d(a_last<4, S3>, an<4, B>)), LastOf<4, S3>>);
static_assert(Same<decltype(conv2d(a_last<4, S2>, an<4, S0>, an<1, S0>)), Image>);
static_assert(Same<decltype(conv2d(a_last<4, Nd<S0, S2>>, an<4, Nd<B, B>>)), LastOf<4, Nd<S0, S2>>>);
static_assert(Same<decltype(conv_transpose2d(a_last<4, Nd<S2, S3>>, an<4, Nd<B, B>>)), Tiles>);
static_assert(Same<decltype(interpolate(max_pool2d(pad(a_last<4, S2>, {1, 1, 1, 1})), {.size = 3})), Image>);
constexpr Plan pooled = plan_of<decltype(avg_pool2d(placeholder<Image>()))>;
static_assert(pooled.count(Collective::exchange) == 1 && pooled.backward().count(Collective::exchange) == 1);

// [op]
/// Each element of a vector but the first, less the one before it.
struct Difference {
  using Vector = Shard<Device, double, Contiguous<1>>;
  static constexpr std::string_view name = "difference";
  static constexpr unsigned halo_axes = axis_set(0);
  kit::Halo halo{};

  struct Subtract {
    TESSERA_HOST_DEVICE double operator()(double a, double b) const { return a - b; }
  };

  static constexpr Signatures<1> signatures() { return kit::linear_signatures(1); }
  static Shape<1> shape(const Shape<1>& x) { return {x[0] - 1}; }

  void forward(const OpContext& /*context*/, Vector& y, const Vector& x) {
    halo = kit::Halo(name, y, x, halo_axes,
                     [](int /*axis*/, kit::Range outputs) { return kit::Range{outputs.begin, outputs.end + 1}; });
    const Vector window = halo.around(x);
    map_elements(Subtract{}, y, window.view().narrow(0, 1, y.size()), window.view().narrow(0, 0, y.size()));
  }

  void backward(const OpContext& /*context*/, const Vector& dy, Vector& dx) const {
    halo.backward(dx, [&](Vector& dwindow) {
      kit::zero(dwindow);
      kit::copy_into(dwindow.view().narrow(0, 1, dy.size()), dy);
      const auto earlier = dwindow.view().narrow(0, 0, dy.size());
      map_elements(Subtract{}, earlier, earlier, dy);
    });
  }
};
// [op]

TEST_CASE("an op of your own keeps a split with a Halo") {
  for (const int length : {2, 9}) CHECK(sweep(Difference{}, {sample({length})}));
  on_ranks(3, [](World& world) {
    const auto squares = make_tensor<Of<1, S0>>(world.placement(), {{5}, {0, 1, 4, 9, 16}});
    expect(compare(values_of(apply(Difference{}, squares)), {{4}, {1, 3, 5, 7}}));
  });
}

/// With the first operand split along its last axis, and into tiles, against one rank. The other operands are whole.
void compare_splits(const Computation& computation, const std::vector<Values>& operands) {
  const Trial whole = detail::checks::trial_of(computation, operands);
  const Outcome wanted = run_trials(computation, Grid::of({1}), {whole})[0];
  const AxisSbp first = sbp::split(2), last = sbp::split(operands[0].shape.size() - 1);
  for (const MeshSbp& split : {MeshSbp{{last}, 1}, MeshSbp{{first, last}, 2}}) {
    Trial trial = whole;
    for (auto& operand : trial.operands) operand.type.sbp = {{}, split.mesh_axes};
    trial.operands[0].type.sbp = split;
    Trial ragged = trial;
    ragged.operands[0].ragged = true;
    const Grid grid = split.mesh_axes == 1 ? Grid::of({3}) : Grid::of({2, 2});
    for (const Outcome& got : run_trials(computation, grid, {trial, ragged}))
      for (std::size_t i = 0; i < wanted.size(); ++i) expect(compare(*got[i], *wanted[i], 1e-11));
  }
}

Verdict agrees_when_split(const auto& op, const std::vector<Values>& operands) {
  return verdict_of([&] { compare_splits(detail::checks::below_types(op), operands); });
}

TEST_CASE("any kernel, stride, dilation and padding gives the one-device result, on thin and empty shards too") {
  for (int trial = 0; trial < (Device::asynchronous ? 3 : 60); ++trial) {
    auto next = [trial, draws = 0](int low, int high) mutable {
      return static_cast<int>(integers({1}, low, high, 100 * trial + draws++).data[0]);
    };
    const int kernel = next(1, 5), stride = next(1, 4), dilation = next(1, 3), padding = next(0, 6);
    const int span = (kernel - 1) * dilation + 1, length = std::max(span - 2 * padding, 1) + next(0, 9);
    CAPTURE(trial);
    const Values bias = sample({2}, 2), weight = sample({2, 2, kernel}, 1);
    CHECK(agrees_when_split(detail::ConvFor<1, Line, V>({stride, padding, dilation}),
                            {sample({1, 2, length}), weight, bias}));
    const int cropped = std::min(padding, (span - 1) / 2);
    CHECK(agrees_when_split(detail::ConvTransposeFor<1, Line, V>({stride, cropped, next(0, stride - 1), dilation}),
                            {sample({1, 2, length}), weight, bias}));
    const int edge = std::min(padding, kernel / 2);
    const Values pixels = sample({1, 2, span + next(0, 9)});
    const bool ceil_mode = trial % 2 == 0, counts_padding = trial % 4 < 2;
    CHECK(agrees_when_split(detail::MaxPool<Device, double, 1>({kernel, stride, edge, dilation, ceil_mode}), {pixels}));
    CHECK(agrees_when_split(detail::AvgPool<Device, double, 1>({kernel, stride, edge, ceil_mode, counts_padding}),
                            {pixels}));
  }
}

TEST_CASE("halos reach round the corners of tiles") {
  const Values image = sample({1, 2, 7, 6}), weight = sample({2, 2, 3, 5}, 1);
  CHECK(agrees_when_split(detail::ConvFor<2, Image>({.stride = {2, 1}, .padding = 2}), {image, weight}));
  CHECK(agrees_when_split(detail::ConvTransposeFor<2, Image>({.stride = {4, 2}, .padding = 1}), {image, weight}));
  CHECK(agrees_when_split(detail::MaxPool<Device, double, 2>({3, 2, 1}), {image}));
  for (const PerAxis<2>& size : {PerAxis<2>{1, 4}, {5, 11}}) {
    CHECK(agrees_when_split(detail::AdaptiveFor<detail::AdaptiveAvgPool, 2, Image>(size), {image}));
    CHECK(agrees_when_split(detail::AdaptiveFor<detail::AdaptiveMaxPool, 2, Image>(size), {image}));
    for (const auto mode : {InterpolateMode::nearest, InterpolateMode::linear, InterpolateMode::bicubic})
      CHECK(agrees_when_split(detail::InterpolateFor<Image>({.size = size, .mode = mode}), {image}));
  }
  for (const auto mode : {PadMode::constant, PadMode::reflect, PadMode::replicate, PadMode::circular})
    for (const auto& amounts : {std::array<std::int64_t, 4>{5, 1, 2, 6}, {-2, 3, 4, -1}})
      CHECK(agrees_when_split(detail::PadFor<Image, 4>(amounts, {mode, mode == PadMode::constant ? 1.5 : 0}), {image}));
}

TEST_CASE("a rank sends its neighbours their halos and no more, forward and backward") {
  on_ranks(4, [](World& world) {
    constexpr std::int64_t row = 2 * 5 * 8;
    const std::int64_t neighbours = world.rank() == 0 || world.rank() == 3 ? 1 : 2;
    const auto x = leaf<Image>(world, sample({1, 2, 16, 5}));
    const auto filters = [&](int size) { return leaf<Of<4, B>>(world, sample({2, 2, size, size})); };
    const auto sent = [&](const auto& compute) { return traffic_of(world, [&] { backward_ones(compute()); }); };
    const auto wide = filters(5), point = filters(1), pair = filters(2);
    expect(consists_of(sent([&] { return conv2d(x, wide, {.padding = 2}); }), 2, Collective::exchange,
                       2 * neighbours * 2 * row));
    expect(consists_of(sent([&] { return max_pool2d(x, {3, 2, 1}); }), 2, Collective::exchange, neighbours * row));
    expect(consists_of(sent([&] { return pad(x, {0, 0, 4, 4}, {.mode = PadMode::circular}); }), 2, Collective::exchange,
                       (neighbours == 1 ? 10 : 2) * row));
    // A skip connection lines up by itself, and windows that do not overlap need no halo.
    const auto skip = [&] {
      return conv2d(x, point) +
             conv_transpose2d(avg_pool2d(x, {{2, 1}}), pair, {.stride = {2, 1}, .padding = {0, 1}, .dilation = {1, 2}});
    };
    expect(sent(skip).calls() == 0);
  });
}

TEST_CASE("uneven shards stay uneven, so a skip connection moves only edges") {
  on_ranks(3, [](World& world) {
    const auto own = zeros<LastOf<4, Local>>({1, 1, world.rank() == 0 ? 281 : 40, 2});
    const auto x = to_global<S2>(own, world.placement());
    const auto skip = [&] { return x + interpolate(max_pool2d(x), {.size = {361, 2}}); };
    expect(traffic_of(world, [&] { skip(); }).bytes() <= 4 * 2 * 8);
  });
}

TEST_CASE("the gradients of two convolutions of one split image add up") {
  Values alone;
  on_ranks({1, 3}, [&](World& world) {
    const auto x = leaf<Image>(world, sample({1, 2, 7, 3}));
    const auto weight = leaf<Of<4, B>>(world, sample({2, 2, 3, 3}));
    backward_ones(conv2d(x, weight, {.padding = 1}) * conv2d(x, weight, {.padding = 2, .dilation = 2}));
    const Values gradient = values_of(x.grad());
    if (world.size() == 1) alone = gradient;
    expect(compare(gradient, alone, 1e-12));
  });
}

}  // namespace tessera::test::ops_halo
