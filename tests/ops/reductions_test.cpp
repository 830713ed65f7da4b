#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>

#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/extrema.hpp>
#include <tessera/ops/pooling.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/ops/unary.hpp>
#include <tessera/tensor/local.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_reductions {

using Last = LastOf<3, S2>;
using Index = std::int64_t;

const Reference& torch() { return reference("reductions"); }

template <class Operand, bool Keep, int... Axes>
using SumOp = detail::SumFor<Operand, false, Keep, Axes...>;
template <class Operand, bool Keep, int... Axes>
using MeanOp = detail::SumFor<Operand, true, Keep, Axes...>;
template <class Operand, bool Keep, int... Axes>
using MaxOp = detail::ExtremumFor<ReduceOp::max, Operand, Keep, Axes...>;
template <class Operand, bool Keep, int... Axes>
using MinOp = detail::ExtremumFor<ReduceOp::min, Operand, Keep, Axes...>;
template <class Operand, bool Keep, int... Axes>
using ArgmaxOp = detail::ArgExtremumFor<ReduceOp::max, Operand, Keep, Axes...>;
template <class Operand, bool Keep, int... Axes>
using ArgminOp = detail::ArgExtremumFor<ReduceOp::min, Operand, Keep, Axes...>;

/// Many ties, which ranks must settle as one device does.
Values tied(const detail::Dims& shape = {4, 3, 2}) { return integers(shape, -3, -1); }

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments name templates and types.
// `Across` is the SBP of a reduction over a split axis or of a partial sum.
#define TEST_REDUCTION(function, Op, Across)                                                                  \
  TEST_CASE(#function) {                                                                                      \
    static_assert(Same<decltype(function(an<3, S1>)), Of<0, Across>>);                                        \
    static_assert(Same<decltype(function<0>(an<3, P>)), Of<2, Across>>);                                      \
    static_assert(Same<decltype(function<1>(a_last<4, S3>)), Of<3, S2>>);                                     \
    static_assert(Same<decltype(function<1>(a_last<4, S3>, keepdim)), LastOf<4, S3>>);                        \
    static_assert(Same<decltype(function<-1>(an<3, Nd<S0, S2>>)), Of<2, Nd<S0, Across>>>);                    \
    static_assert(Same<decltype(function(an<3, Local>)), Of<0, Local>>);                                      \
    CHECK(check_dtypes<X>(torch(), #function, [](auto x) { return function(x); }));                           \
    CHECK(check_double<X>(torch(), #function "_last", [](auto x) { return function<-1>(x); }));               \
    CHECK(check_double<X>(torch(), #function "_no_rows", [](auto x) { return function<-1>(x); }));            \
    CHECK(check_double<Last>(torch(), #function "_kept", [](auto x) { return function<0, 2>(x, keepdim); })); \
    CHECK(sweep(Op<X, false>{}, {tied()}));                                                                   \
    CHECK(sweep(Op<X, false, -1>{}, {tied()}));                                                               \
    CHECK(sweep(Op<X, false, -1>{}, {tied({2, 0, 3})}));                                                      \
    CHECK(sweep(Op<Last, false, 1>{}, {tied()}));                                                             \
    CHECK(sweep(Op<Last, true, 0, 2>{}, {tied()}));                                                           \
  }

TEST_REDUCTION(sum, SumOp, P)
TEST_REDUCTION(mean, MeanOp, P)
TEST_REDUCTION(max, MaxOp, B)
TEST_REDUCTION(min, MinOp, B)

#define TEST_POSITION(function, Op)                                                                        \
  TEST_CASE(#function) {                                                                                   \
    static_assert(Same<decltype(function(an<3, S1>)), Of<0, B, Index>>);                                   \
    static_assert(Same<decltype(function<1>(an<2, S0>)), Of<1, S0, Index>>);                               \
    static_assert(Same<decltype(function<1>(a_last<3, P>, keepdim)), LastOf<3, B, Index>>);                \
    CHECK(check_dtypes<X>(torch(), #function, [](auto x) { return function(x); }));                        \
    CHECK(check_double<X>(torch(), #function "_nan", [](auto x) { return function(x); }));                 \
    CHECK(check_double<Of<3, S2>>(torch(), #function "_last", [](auto x) { return function<-1>(x); }));    \
    CHECK(check_double<Last>(torch(), #function "_kept", [](auto x) { return function<0>(x, keepdim); })); \
    CHECK(sweep(Op<X, false>{}, {tied()}));                                                                \
    CHECK(sweep(Op<X, false, -1>{}, {tied()}));                                                            \
    CHECK(sweep(Op<X, false, -1>{}, {tied({2, 0, 3})}));                                                   \
    CHECK(sweep(Op<Last, true, 0>{}, {tied()}));                                                           \
  }
// NOLINTEND(bugprone-macro-parentheses)

TEST_POSITION(argmax, ArgmaxOp)
TEST_POSITION(argmin, ArgminOp)

TEST_CASE("equal extrema share the gradient") {
  CHECK(torch().check("max_ties", on<X>([](auto x) { return max(x); })));
  CHECK(torch().check("min_ties", on<X>([](auto x) { return min(x); })));
}

TEST_CASE("reducing nothing") {
  CHECK(check_double<Of<3, S2>>(torch(), "sum_of_nothing", [](auto x) { return sum<-1>(x); }));
  CHECK(check_double<Of<3, S2>>(torch(), "mean_of_nothing", [](auto x) { return mean<-1>(x); }));
  CHECK(sweep(SumOp<X, false, -1>{}, {sample({4, 3, 0})}));
  CHECK(sweep(MeanOp<X, false, -1>{}, {sample({4, 3, 0})}));
  CHECK(fails_with("max: there is nothing to choose from along the reduced axes of [4, 3, 0]", 2,
                   [](World& world) { max<-1>(zeros<X>(world.placement(), {4, 3, 0})); }));
  CHECK(fails_with("argmin: there is nothing to choose from", 2,
                   [](World& world) { argmin(zeros<X>(world.placement(), {0, 3, 2})); }));
}

TEST_CASE("integers and bool") {
  static_assert(Same<decltype(sum(an<2, S0, bool>)), Of<0, P, Index>>);
  static_assert(Same<decltype(sum<0>(an<2, P, std::int32_t>)), Of<1, P, Index>>);
  static_assert(Same<decltype(max(an<2, S0, std::uint8_t>)), Of<0, B, std::uint8_t>>);
  CHECK(check_double<InDtype<X, std::uint8_t>>(torch(), "sum_integer", [](auto x) { return sum(x); }));
  CHECK(check_double<InDtype<X, bool>>(torch(), "sum_bool", [](auto x) { return sum(x); }));
  CHECK(check_double<Of<3, S2, Index>>(torch(), "max_integer", [](auto x) { return max(x); }));
  CHECK(check_double<Of<3, S2, bool>>(torch(), "min_bool", [](auto x) { return min<-1>(x); }));
  CHECK(sweep(SumOp<InDtype<X, bool>, false>{}, {integers({4, 3, 2}, 0, 1)}));
  CHECK(sweep(MaxOp<InDtype<X, Index>, false>{}, {tied()}));
}

TEST_CASE("16-bit sums and counts are kept in a wider type") {
  on_ranks(1, [](World& world) {
    // Adding 1 changes no Half from 2048 on and no BFloat16 from 256 on, and no Half exceeds 65504.
    expect(compare(values_of(sum(ones<InDtype<X, Half>>(world.placement(), {8, 32, 32}))), {{}, {8192}}));
    expect(compare(values_of(sum(ones<InDtype<X, BFloat16>>(world.placement(), {8, 32, 32}))), {{}, {8192}}));
    expect(compare(values_of(mean(full<InDtype<X, Half>>(world.placement(), {128, 32, 32}, 3))), {{}, {3}}));
  });
}

TEST_CASE("threads that share a reduction give its exact result") {
  launch({.ranks = 1, .threads = 3}, [](World& world) {
    const auto x = arange<X>(world.placement(), {5, 101, 103});
    constexpr double count = 5 * 101 * 103;
    expect(compare(values_of(sum(x)), {{}, {count * (count - 1) / 2}}));
    expect(compare(values_of(argmax(x)), {{}, {count - 1}}));
    const Values rows = values_of(sum<-1>(x));
    for (std::size_t row = 0; row < rows.data.size(); ++row)
      expect(rows.data[row] == 103 * (103 * static_cast<double>(row) + 51));
  });
}

TEST_CASE("global pooling") {
  using Images = LastOf<4, S2>;
  static_assert(Same<decltype(global_avg_pool(a_last<4, S0>)), Of<2, S0>>);
  static_assert(Same<decltype(global_avg_pool(an<5, S2>)), Of<2, P>>);
  static_assert(Same<decltype(global_max_pool(an<3, S1>)), Of<2, S1>>);
  static_assert(Same<decltype(global_max_pool(a_last<4, S3>)), Of<2, B>>);
  CHECK(check_dtypes<Images>(torch(), "global_avg_pool", [](auto x) { return global_avg_pool(x); }));
  CHECK(check_dtypes<Images>(torch(), "global_max_pool", [](auto x) { return global_max_pool(x); }));
  CHECK(sweep(detail::Spatial<Images>::Mean{}, {sample({2, 3, 4, 2})}));
  CHECK(sweep(detail::Spatial<Images>::Max{}, {tied({2, 3, 4, 2})}));
  CHECK(sweep(detail::Spatial<Of<4, B>>::Mean{}, {sample({2, 3, 4, 2})}));
  CHECK(sweep(detail::Spatial<Of<4, B>>::Max{}, {tied({2, 3, 4, 2})}));
}

TEST_CASE("a sum over a split axis sends nothing, and a maximum only its result") {
  on_ranks(2, [](World& world) {
    const auto x = leaf<X>(world, sample({4, 8, 8}));
    expect(traffic_of(world, [&] { backward_ones(sum(x)); }).calls() == 0);
    expect(traffic_of(world, [&] { backward_ones(mean(x)); }).calls() == 0);
    expect(traffic_of(world, [&] { backward_ones(max<-1>(x)); }).calls() == 0);
    expect(consists_of(traffic_of(world, [&] { max(x); }), 1, Collective::all_reduce, 8));
    expect(consists_of(traffic_of(world, [&] { argmax(x); }), 2, Collective::all_reduce, 2 * 8));
  });
}

TEST_CASE("pitfalls of partial sums and uneven shards") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    expect(compare(values_of(sum(arange<X>(all, {10, 1, 1})) + 10), {{}, {55}}));

    const Values part = world.rank() == 0 ? Values{{1, 1, 2}, {1, 3}} : Values{{1, 1, 2}, {2, 1}};
    expect(compare(values_of(sqrt(sum(square(to_global<P>(make_tensor<Of<3, Local>>(part), all))))), {{}, {5}}));

    expect(compare(values_of(mean(arange<X>(all, {3, 4, 1}))), {{}, {5.5}}, 1e-15));
    expect(compare(values_of(mean(arange<X>(all, {1, 4, 1}))), {{}, {1.5}}));
  });
}

}  // namespace tessera::test::ops_reductions
