#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <string>

#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/cross_entropy.hpp>
#include <tessera/ops/mse_loss.hpp>
#include <tessera/ops/softmax.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_losses {

using Index = std::int64_t;
using Batch = Of<2, S0>;
using Classes = Of<2, S1>;
using Maps = LastOf<3, S1>;
using Labels = Of<1, S0, Index>;
using SharedLabels = Of<1, B, Index>;
using LabelMaps = Of<2, S1, Index>;
using Weight = Of<1, B>;

const Reference& torch() { return reference("losses"); }

template <Reduction R, class X, class L, class... W>
Verdict sweep_cross_entropy(const CrossEntropyOptions& options, const std::vector<Values>& operands) {
  return sweep<X, L, W...>(
      [&](Variables x) {
        // `cross_entropy` detaches the weights.
        return apply_below_types(detail::CrossEntropyFor<R, void, X, W...>(options), x[0], x[1],
                                 variable_of(detach(W(x[2])))...);
      },
      operands);
}

template <Reduction R>
void check_cross_entropy(const std::string& name) {
  constexpr CrossEntropyOptions grid{.ignore_index = 1, .label_smoothing = 0.2};
  const auto plain = [](auto x, auto labels) { return cross_entropy<R>(x, labels); };
  CHECK(check_dtypes<Batch, Labels>(torch(), name, plain));
  CHECK(check_double<Classes, SharedLabels>(torch(), name, plain));
  CHECK(check_double<Batch, Labels>(torch(), name + "_smooth", [](auto x, auto labels) {
    return cross_entropy<R>(x, labels, {.label_smoothing = 0.2});
  }));
  CHECK(check_double<Batch, Labels, Weight>(torch(), name + "_weighted", [](auto x, auto labels, auto weight) {
    return cross_entropy<R>(x, labels, weight);
  }));
  CHECK(check_double<Maps, LabelMaps, Weight>(torch(), name + "_grid", [&](auto x, auto labels, auto weight) {
    return cross_entropy<R>(x, labels, weight, grid);
  }));
  CHECK(sweep_cross_entropy<R, Batch, Labels>({}, torch().operands(name)));
  CHECK(sweep_cross_entropy<R, Batch, Labels>({}, {sample({0, 3}), sample({0})}));
  CHECK(sweep_cross_entropy<R, Maps, LabelMaps, Weight>(grid, torch().operands(name + "_grid")));
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments name templates and types.
#define TEST_SOFTMAX(function, log)                                                                     \
  TEST_CASE(#function) {                                                                                \
    static_assert(Same<decltype(function<1>(a_last<3, S1>)), LastOf<3, S1>>);                           \
    static_assert(Same<decltype(function<-1>(an<2, S0>)), Of<2, S0>>);                                  \
    static_assert(Same<decltype(function<0>(an<2, P>)), Of<2, B>>);                                     \
    CHECK(check_dtypes<Maps>(torch(), #function, [](auto x) { return function<1>(x); }));               \
    CHECK(check_double<Of<3, S0>>(torch(), #function "_last", [](auto x) { return function<-1>(x); })); \
    CHECK(check_double<Maps>(torch(), #function "_empty", [](auto x) { return function<1>(x); }));      \
    CHECK(torch().check(#function "_extreme", on<Classes>([](auto x) { return function<1>(x); })));     \
    CHECK(sweep(detail::SoftmaxFor<Maps, 1, log>{}, {sample({4, 3, 2})}));                              \
    CHECK(sweep(detail::SoftmaxFor<Of<3, B>, -1, log>{}, {sample({4, 3, 2})}));                         \
    CHECK(sweep(detail::SoftmaxFor<Of<3, B>, -1, log>{}, {sample({0, 3, 2})}));                         \
  }
// NOLINTEND(bugprone-macro-parentheses)

TEST_SOFTMAX(softmax, false)
TEST_SOFTMAX(log_softmax, true)

static_assert(Same<decltype(cross_entropy(an<2, S0>, an<1, S0, Index>)), Of<0, P>>);
static_assert(Same<decltype(cross_entropy(an<2, S1>, an<1, B, Index>, an<1, B>)), Of<0, P>>);
static_assert(Same<decltype(cross_entropy(an<2, P>, an<1, B, Index>)), Of<0, B>>);
static_assert(Same<decltype(cross_entropy<Reduction::none>(an<2, P>, an<1, B, Index>, an<1, S0>)), Of<1, B>>);
static_assert(Same<decltype(cross_entropy<Reduction::sum, float>(an<2, S0, Half>, an<1, S0, Index>)), Of<0, P, float>>);
static_assert(Same<decltype(cross_entropy(an<2, Local>, an<1, Local, Index>, an<1, B>)), Of<0, Local>>);
static_assert(
    Same<decltype(cross_entropy<Reduction::sum>(an<2, Nd<S0, S1>>, an<1, Nd<S0, B>, Index>)), Of<0, Nd<P, P>>>);
static_assert(Same<decltype(cross_entropy<Reduction::none>(an<2, S0>, an<1, B, Index>)), Of<1, S0>>);
static_assert(Same<decltype(cross_entropy<Reduction::none>(an<2, S1>, an<1, B, Index>)), Of<1, P>>);
static_assert(Same<decltype(cross_entropy<Reduction::none>(a_last<4, S3>, an<3, B, Index>)), Of<3, S2>>);

TEST_CASE("cross_entropy, mean") { check_cross_entropy<Reduction::mean>("cross_entropy_mean"); }
TEST_CASE("cross_entropy, sum") { check_cross_entropy<Reduction::sum>("cross_entropy_sum"); }
TEST_CASE("cross_entropy, each sample") { check_cross_entropy<Reduction::none>("cross_entropy_none"); }

TEST_CASE("cross_entropy of huge and masked logits") {
  CHECK(torch().check("cross_entropy_extreme",
                      on<Classes, SharedLabels>([](auto x, auto labels) { return cross_entropy(x, labels); })));
}

TEST_CASE("a mean of losses counts the labels of all ranks") {
  on_ranks(2, [](World& world) {
    // With logits 0 and log(e^loss - 1), label 0 has that loss.
    Values logits{{4, 2}, {}};
    for (const double loss : {1, 7, 2, 3}) logits.data.insert(logits.data.end(), {0, std::log(std::expm1(loss))});
    const auto mean_for = [&](const std::vector<double>& labels) {
      const auto x = leaf<Batch>(world, logits);
      const auto loss = cross_entropy(x, make_tensor<Labels>(world.placement(), {{4}, labels}));
      backward(loss);
      for (const double slope : values_of(x.grad()).data) expect(std::isfinite(slope));
      return values_of(loss);
    };
    expect(compare(mean_for({0, -100, 0, 0}), {{}, {2}}, 1e-14));
    expect(compare(mean_for({-100, -100, 0, 0}), {{}, {2.5}}, 1e-14));
    expect(compare(mean_for({-100, -100, -100, -100}), {{}, {0}}));
  });
}

TEST_CASE("logits may be a partial sum, and may change in place before backward") {
  on_ranks(2, [](World& world) {
    const auto x = leaf<Of<2, P>>(world, {{1, 2}, {0, std::log(3.0)}});
    const auto labels = zeros<SharedLabels>(world.placement(), {1});
    expect(compare(values_of(cross_entropy(x, labels)), {{}, {std::log(4.0)}}, 1e-14));
    auto logits = to_global<B>(x);
    const auto loss = cross_entropy(logits, labels);
    const NoGrad no_grad;
    logits *= 2;
    backward(loss);
    expect(compare(values_of(x.grad()), {{1, 2}, {-0.75, 0.75}}, 1e-14));
  });
}

TEST_CASE("16-bit softmax and losses sum in a wider type") {
  on_ranks(1, [](World& world) {
    const auto all = world.placement();
    const auto wide = zeros<InDtype<Maps, BFloat16>>(all, {1, 1024, 1});
    expect(values_of(softmax<1>(wide)).data[0] == 0x1p-10);
    // There are more samples than a Half can count.
    const auto loss = cross_entropy(zeros<InDtype<Batch, Half>>(all, {70000, 2}), zeros<Labels>(all, {70000}));
    expect(compare(values_of(loss), {{}, {std::log(2.0)}}, 0x1p-11));
  });
}

TEST_CASE("over split classes, ranks exchange a few numbers a sample and never the logits") {
  on_ranks(2, [](World& world) {
    constexpr std::int64_t row_bytes = 4 * sizeof(double);
    const auto x = leaf<Classes>(world, sample({4, 100}));
    const auto labels = zeros<SharedLabels>(world.placement(), {4});
    expect(consists_of(traffic_of(world, [&] { softmax<1>(x); }), 2, Collective::all_reduce, 2 * row_bytes));
    expect(consists_of(traffic_of(world, [&] { backward_ones(softmax<1>(x)); }), 3, Collective::all_reduce,
                       3 * row_bytes));
    expect(consists_of(traffic_of(world, [&] { backward(cross_entropy(x, labels)); }), 2, Collective::all_reduce,
                       2 * row_bytes));
  });
}

TEST_CASE("over a split batch, only a mean communicates: one number") {
  on_ranks(2, [](World& world) {
    const auto x = leaf<Batch>(world, sample({4, 100}));
    const auto labels = zeros<Labels>(world.placement(), {4});
    expect(consists_of(traffic_of(world, [&] { backward(cross_entropy(x, labels)); }), 1, Collective::all_reduce, 8));
    expect(traffic_of(world, [&] { backward(cross_entropy<Reduction::sum>(x, labels)); }).calls() == 0);
  });
}

TEST_CASE("cross_entropy refuses bad labels, shapes and options") {
  const auto refuses = [](const std::string& message, const Values& labels, std::int64_t weights = 3,
                          const CrossEntropyOptions& options = {}) {
    return fails_with("cross_entropy: " + message, 2, [&](World& world) {
      const auto all = world.placement();
      cross_entropy(zeros<Batch>(all, {4, 3}), make_tensor<Labels>(all, labels), ones<Weight>(all, {weights}), options);
    });
  };
  const Values good{{4}, {0, 1, 2, 0}};
  CHECK(refuses("label 3 at position 2 is out of range for 3 classes", {{4}, {0, 1, 3, 0}}));
  CHECK(refuses("label -1 at position 1 is out of range for 3 classes", {{4}, {0, -1, 2, 0}}));
  CHECK(refuses("label -100 at position 3", {{4}, {0, 1, 2, -100}}, 3, {.ignore_index = 255}));
  CHECK(refuses("logits [4, 3] need labels [4], not [3]", {{3}, {0, 1, 2}}));
  CHECK(refuses("logits [4, 3] need 3 class weights, not [4]", good, 4));
  CHECK(refuses("label_smoothing is 1.5", good, 3, {.label_smoothing = 1.5}));
}

TEST_CASE("mse_loss") {
  static_assert(Same<decltype(mse_loss(an<2, S0>, an<2, B>)), Of<0, P>>);
  static_assert(Same<decltype(mse_loss<Reduction::sum>(an<2, P>, an<2, P>)), Of<0, B>>);
  static_assert(Same<decltype(mse_loss<Reduction::none>(a_last<3, S1>, an<3, B>)), LastOf<3, S1>>);
  CHECK(check_dtypes<Batch, Classes>(torch(), "mse_mean", [](auto x, auto y) { return mse_loss(x, y); }));
  CHECK(
      check_double<Batch, Classes>(torch(), "mse_sum", [](auto x, auto y) { return mse_loss<Reduction::sum>(x, y); }));
  CHECK(check_double<Batch, Classes>(torch(), "mse_none",
                                     [](auto x, auto y) { return mse_loss<Reduction::none>(x, y); }));
  CHECK(sweep<Batch, Batch>(
      [](Variables x) {
        const auto difference = apply_below_types(detail::BinaryFor<detail::Sub, Batch, Batch>{}, x[0], x[1]);
        return apply_below_types(detail::SumFor<Batch, true, false>{},
                                 apply_below_types(detail::UnaryFor<detail::Square, Batch>{}, difference));
      },
      torch().operands("mse_mean")));
  CHECK(fails_with("mse_loss: the input is [4, 3] but the target is [4, 1]", 2, [](World& world) {
    mse_loss(zeros<Batch>(world.placement(), {4, 3}), zeros<Classes>(world.placement(), {4, 1}));
  }));
}

}  // namespace tessera::test::ops_losses
