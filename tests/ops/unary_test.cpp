#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>

#include <tessera/ops/activations.hpp>
#include <tessera/ops/cast.hpp>
#include <tessera/ops/clamp.hpp>
#include <tessera/ops/dropout.hpp>
#include <tessera/ops/unary.hpp>
#include <tessera/tensor/local.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_unary {

using Integers = Of<3, S1, std::int32_t>;

const Reference& torch() { return reference("unary"); }

template <class Function>
Verdict sweep_both_formats(const Function& function, const Values& x) {
  const Verdict contiguous = sweep(detail::UnaryFor<Function, X>(function), {x});
  return contiguous ? sweep(detail::UnaryFor<Function, Last>(function), {x}) : contiguous;
}

struct ReluOfSummands : detail::Relu {
  static constexpr detail::Linearity linearity = detail::Linearity::linear;
};

struct SquareWithHalfTheSlope : detail::Square {
  template <class T>
  TESSERA_HOST_DEVICE T gradient(T dy, T x) const {
    return x * dy;
  }
};

/// Right only where a shard starts at position 0.
struct LocalPositions {
  static constexpr std::string_view name = "local_positions";
  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({3}); }
  [[nodiscard]] Shape<3> shape(const Shape<3>& x) const { return x; }
  void forward(const OpContext& /*context*/, ShardOf<X>& y, const ShardOf<X>& x) const {
    map_elements(detail::Identity{}, y, ShardOf<X>::empty(x.shape()).positions());
  }
};

TEST_CASE("the checks find planted faults") {
  const Verdict signature = sweep(detail::UnaryFor<ReluOfSummands, X>{}, {sample({4, 3, 2})});
  CHECK(signature.fault.starts_with("[4, 3, 2] double PartialSum"));
  const Verdict offset = sweep(LocalPositions{}, {sample({4, 3, 2})});
  CHECK(offset.fault.find("Split<0> in order [0, 1, 2]; on a [2] mesh among 2 ranks: result") != std::string::npos);

  const auto wrong_slope = on<X>([](auto x) { return detail::unary<SquareWithHalfTheSlope>(x); });
  CHECK(check_gradients(wrong_slope, {sample({4, 3, 2})}).fault.starts_with("gradient 0 against finite differences"));
  CHECK(torch().check("square", wrong_slope).fault.starts_with("square.dx0"));
  CHECK(torch().check("abs", wrong_slope).fault.starts_with("abs.y"));
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments name templates and types.
// A function keeps its operand's type, except that a partial sum becomes `OfPartial`.
#define TEST_UNARY(function, functor, OfPartial)                                       \
  TEST_CASE(#function) {                                                               \
    static_assert(Same<decltype(function(a_last<4, S2, Half>)), LastOf<4, S2, Half>>); \
    static_assert(Same<decltype(function(an<3, P>)), Of<3, OfPartial>>);               \
    CHECK(check_dtypes<X>(torch(), #function, [](auto x) { return function(x); }));    \
    CHECK(sweep_both_formats(functor, torch()[#function ".x0"]));                      \
  }
// NOLINTEND(bugprone-macro-parentheses)

TEST_UNARY(neg, detail::Neg{}, P)
TEST_UNARY(abs, detail::Abs{}, B)
TEST_UNARY(sign, detail::Sign{}, B)
TEST_UNARY(square, detail::Square{}, B)
TEST_UNARY(sqrt, detail::Sqrt{}, B)
TEST_UNARY(rsqrt, detail::Rsqrt{}, B)
TEST_UNARY(reciprocal, detail::Reciprocal{}, B)
TEST_UNARY(exp, detail::Exp{}, B)
TEST_UNARY(log, detail::Log{}, B)
TEST_UNARY(log1p, detail::Log1p{}, B)
TEST_UNARY(sin, detail::Sin{}, B)
TEST_UNARY(cos, detail::Cos{}, B)
TEST_UNARY(erf, detail::Erf{}, B)
TEST_UNARY(floor, detail::Floor{}, B)
TEST_UNARY(ceil, detail::Ceil{}, B)
TEST_UNARY(round, detail::Round{}, B)
TEST_UNARY(relu, detail::Relu{}, B)
TEST_UNARY(sigmoid, detail::Sigmoid{}, B)
TEST_UNARY(tanh, detail::Tanh{}, B)
TEST_UNARY(leaky_relu, (detail::LeakyRelu{{}, 0.25}), B)

static_assert(Same<decltype(relu(an<2, Local>)), Of<2, Local>>);
static_assert(Same<decltype(relu(an<2, Nd<P, S1>>)), Of<2, Nd<B, S1>>>);

TEST_CASE("other spellings and options") {
  CHECK(check_double<X>(torch(), "neg", [](auto x) { return -x; }));
  CHECK(check_double<Last>(torch(), "leaky_relu_steep", [](auto x) { return leaky_relu(x, 0.25); }));
  CHECK(check_double<X>(torch(), "relu", [](auto x) {
    auto y = clone(x);
    relu_(y);
    return y;
  }));
}

TEST_CASE("kinks, halves, infinities and NaN are treated as in PyTorch") {
  CHECK(torch().check("abs_edges", on<X>([](auto x) { return abs(x); })));
  CHECK(torch().check("round_edges", on<X>([](auto x) { return round(x); })));
  CHECK(torch().check("relu_edges", on<X>([](auto x) { return relu(x); })));
  CHECK(torch().check("sigmoid_edges", on<X>([](auto x) { return sigmoid(x); })));
  CHECK(torch().check("tanh_edges", on<X>([](auto x) { return tanh(x); })));
  CHECK(torch().check("clamp_edges", on<X>([](auto x) { return clamp(x, -0.5, 1); })));
  on_ranks(1, [](World& world) {
    expect(!std::signbit(values_of(abs(make_tensor<X>(world.placement(), {{1, 1, 1}, {-0.0}}))).data[0]));
  });
}

TEST_CASE("functions of integers") {
  CHECK(check_double<Integers>(torch(), "neg_integer", [](auto x) { return neg(x); }));
  CHECK(check_double<Integers>(torch(), "abs_integer", [](auto x) { return abs(x); }));
  CHECK(check_double<Integers>(torch(), "sign_integer", [](auto x) { return sign(x); }));
  CHECK(check_double<Integers>(torch(), "square_integer", [](auto x) { return square(x); }));
  CHECK(check_double<Integers>(torch(), "relu_integer", [](auto x) { return relu(x); }));
  CHECK(check_double<Integers>(torch(), "clamp_integer", [](auto x) { return clamp(x, -1, 2); }));
  CHECK(sweep(detail::UnaryFor<detail::Neg, Integers>{}, {integers({4, 3, 2}, -4, 4)}));
}

TEST_CASE("empty tensors and scalars") {
  CHECK(sweep_both_formats(detail::Exp{}, sample({4, 0, 2})));
  CHECK(sweep(detail::UnaryFor<detail::Exp, Of<0, B>>{}, {sample({})}));
}

TEST_CASE("clamp") {
  static_assert(Same<decltype(clamp(an<2, S1>, 0, 1)), Of<2, S1>>);
  static_assert(Same<decltype(clamp(an<2, P>, {.max = 2})), Of<2, B>>);
  CHECK(check_dtypes<X>(torch(), "clamp", [](auto x) { return clamp(x, -0.5, 1); }));
  CHECK(check_double<X>(torch(), "clamp_min", [](auto x) { return clamp(x, {.min = -0.5}); }));
  CHECK(check_double<X>(torch(), "clamp_max", [](auto x) { return clamp(x, {.max = 1}); }));
  CHECK(check_double<X>(torch(), "clamp", [](auto x) {
    auto y = clone(x);
    clamp_(y, -0.5, 1);
    return y;
  }));
  CHECK(sweep_both_formats(detail::Clamp<double>({.min = -0.5, .max = 1}), sample({4, 3, 2})));

  CHECK(fails_with("clamp: min 2 is not at or below max 1", 1,
                   [](World& world) { clamp(zeros<X>(world.placement(), {1, 1, 1}), 2, 1); }));
  CHECK(fails_with("clamp: 0.5 is not a value of int32_t", 1,
                   [](World& world) { clamp(zeros<Integers>(world.placement(), {1, 1, 1}), 0.5, 1); }));
}

TEST_CASE("cast") {
  static_assert(Same<decltype(cast<Half>(a_last<4, S1>)), LastOf<4, S1, Half>>);
  static_assert(Same<decltype(cast<double>(an<1, P, float>)), Of<1, P, double>>);
  static_assert(Same<decltype(cast<float>(an<1, P, BFloat16>)), Of<1, P, float>>);
  static_assert(Same<decltype(cast<float>(an<1, P, double>)), Of<1, B, float>>);
  static_assert(Same<decltype(cast<Half>(an<1, P, BFloat16>)), Of<1, B, Half>>);
  static_assert(Same<decltype(cast<float>(an<1, P, std::int32_t>)), Of<1, B, float>>);
  static_assert(Same<decltype(cast<bool>(an<1, P>)), Of<1, B, bool>>);

  // These values are exact in every float type, so nothing may differ.
  CHECK(torch().check("cast_float", on<X>([](auto x) { return cast<float>(x); }), 0));
  CHECK(torch().check("cast_float", on<X>([](auto x) { return cast<float>(cast<BFloat16>(cast<Half>(x))); }), 0));
  CHECK(check_gradients(on<X>([](auto x) { return cast<double>(x); }), {sample({4, 3, 2})}));
  CHECK(check_double<X>(torch(), "cast_integer", [](auto x) { return cast<float>(cast<std::int32_t>(x)); }));
  CHECK(check_double<X>(torch(), "cast_bool", [](auto x) { return cast<std::uint8_t>(cast<bool>(x)); }));

  CHECK(sweep_both_formats(detail::Cast<double, float>{}, sample({4, 3, 2})));
  CHECK(sweep(detail::UnaryFor<detail::Cast<double, std::int32_t>, X>{}, {sample({4, 3, 2})}));
  CHECK(sweep(detail::UnaryFor<detail::Cast<float, double>, InDtype<X, float>>{}, {sample({4, 3, 2})}));
}

TEST_CASE("summands are added before they are cast or clamped") {
  on_ranks(2, [](World& world) {
    const auto parts = [&](double first, double second) {
      return to_global<P>(full<Of<3, Local>>({1, 1, 1}, world.rank() == 0 ? first : second), world.placement());
    };
    expect(compare(values_of(cast<std::int32_t>(parts(0.6, 0.6))), {{1, 1, 1}, {1}}));
    expect(compare(values_of(clamp(parts(3, 4), {.max = 2})), {{1, 1, 1}, {2}}));
  });
}

TEST_CASE("dropout gives one mask under every layout") {
  static_assert(Same<decltype(dropout(a_last<3, P>)), LastOf<3, P>>);
  constexpr detail::RandomDraw draw{.seed = 1};
  CHECK(sweep(detail::Dropout<Device, double, Contiguous<3>>(draw, 0.4), {sample({4, 3, 2})}));
  CHECK(sweep(detail::Dropout<Device, double, ChannelsLast<3>>(draw, 0.4), {sample({4, 3, 2})}));
  CHECK(sweep(detail::Dropout<Device, double, Contiguous<3>>(draw, 0.4), {sample({4, 0, 2})}));

  const std::vector<Values> x{sample({4, 3, 2})};
  const auto drop = [](auto input) { return dropout(input, {.p = 0.5}); };
  const auto outcome = [&](const Computation& computation, int ranks) {
    return run_trials(computation, Grid::for_operands(computation, ranks), {trial_of(computation, x)})[0];
  };
  const Outcome want = outcome(on<X>(drop), 1);
  for (const Outcome& got : {outcome(on<X>(drop), 4), outcome(on<Last>(drop), 2), outcome(on<Of<3, P>>(drop), 3),
                             outcome(on<Of<3, Nd<S2, B>>>(drop), 2), outcome(on<InDtype<X, float>>(drop), 2),
                             outcome(on<InDtype<X, Half>>(drop), 2), outcome(on<InDtype<X, BFloat16>>(drop), 2)}) {
    CHECK(compare(*got[0], *want[0]));
    CHECK(compare(*got[1], *want[1]));
  }
  CHECK(check_gradients(on<X>([&](auto input) {
                          detail::current<detail::RankContext>()->global_draws = 0;
                          return drop(input);
                        }),
                        x));
}

TEST_CASE("dropout drops a share p, anew at each call, and scales the rest") {
  on_ranks(2, [](World& world) {
    const auto x = ones<X>(world.placement(), {50, 40, 20});
    const std::vector<double> first = values_of(dropout(x, {.p = 0.2})).data;
    const std::vector<double> second = values_of(dropout(x, {.p = 0.2})).data;
    double dropped = 0;
    double dropped_twice = 0;
    double dropped_with_neighbour = 0;
    for (std::size_t i = 0; i < first.size(); ++i) {
      expect(first[i] == 0 || first[i] == 1.25);
      if (first[i] != 0) continue;
      dropped += 1;
      dropped_twice += second[i] == 0 ? 1 : 0;
      dropped_with_neighbour += first[i ^ 1U] == 0 ? 1 : 0;
    }
    // Four standard deviations each.
    expect(std::abs(dropped - 8000) < 4 * 80);
    expect(std::abs(dropped_twice - 1600) < 4 * 39);
    expect(std::abs(dropped_with_neighbour - 1600) < 4 * 55);

    expect(compare(values_of(dropout(x, {.p = 1})), values_of(full_like(x, 0))));
    expect(compare(values_of(dropout(x, {.p = 0})), values_of(x)));
    expect(compare(values_of(dropout(x, {.training = false})), values_of(x)));
  });
  CHECK(fails_with("dropout: p is 1.5", 1,
                   [](World& world) { dropout(ones<X>(world.placement(), {1, 1, 1}), {.p = 1.5}); }));
}

TEST_CASE("each rank has its own mask for a Local tensor") {
  std::vector<Values> masks(2);
  on_ranks(2, [&](World& world) {
    masks[static_cast<std::size_t>(world.rank())] = values_of(dropout(ones<Of<3, Local>>({4, 4, 4})));
  });
  CHECK_FALSE(compare(masks[0], masks[1]));
}

}  // namespace tessera::test::ops_unary
