#include <doctest/doctest.h>

#include <cstdint>
#include <vector>

#include <tessera/ops/cat.hpp>
#include <tessera/ops/reshape.hpp>
#include <tessera/ops/slice.hpp>
#include <tessera/ops/transpose.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_shapes {

using Rows = Of<2, S0>;
using Columns = Of<2, S1>;

const Reference& torch() { return reference("shapes"); }

template <class Operand, int Axis>
using SliceOp = detail::Slice<Device, double, typename Operand::Format, Axis>;

TEST_CASE("flatten") {
  static_assert(Same<decltype(flatten(an<3, S0>)), Of<1, S0>>);
  static_assert(Same<decltype(flatten<1>(a_last<4, S0>)), Of<2, S0>>);
  static_assert(Same<decltype(flatten<1>(an<4, S1>)), Of<2, S1>>);
  static_assert(Same<decltype(flatten<0, 1>(an<3, S2>)), Of<2, S1>>);
  static_assert(Same<decltype(flatten<1, 2>(an<3, S2>)), Of<2, S0>>);
  static_assert(Same<decltype(flatten(an<3, P>)), Of<1, P>>);
  CHECK(check_dtypes<X>(torch(), "flatten", [](auto x) { return flatten(x); }));
  CHECK(check_double<X>(torch(), "flatten_empty", [](auto x) { return flatten(x); }));
  CHECK(check_double<Last>(torch(), "flatten_last", [](auto x) { return flatten<-2, -1>(x); }));
  for (const Values& x : {sample({4, 3, 2}), sample({4, 0, 2}), sample({0, 3, 2})}) {
    CHECK(sweep(detail::Flatten<X, 0, -1>::Op(Shape<1>{-1}), {x}));
    CHECK(sweep(detail::Flatten<X, 0, 1>::Op(Shape<1>{-1}), {x}));
    CHECK(sweep(detail::Flatten<X, 1, 2>::Op(Shape<1>{-1}), {x}));
  }
}

TEST_CASE("unflatten") {
  static_assert(Same<decltype(unflatten<1>(an<3, S1>, {2, 3})), Of<4, S1>>);
  static_assert(Same<decltype(unflatten<1>(a_last<3, S2>, Shape<2>{2, 3})), Of<4, S3>>);
  static_assert(Same<decltype(unflatten<-1>(an<1, P>, {2, 3})), Of<2, P>>);
  CHECK(check_dtypes<Last>(torch(), "unflatten", [](auto x) { return unflatten<1>(x, {-1, 3}); }));
  CHECK(check_double<Of<3, S2>>(torch(), "unflatten_last", [](auto x) { return unflatten<-1>(x, Shape<3>{2, 1, 3}); }));
  using Op = detail::Unflatten<X, 1, 2>;
  CHECK(sweep(Op({-1, 2}), {sample({2, 10, 2})}));
  CHECK(sweep(Op({1, 6}), {sample({2, 6, 2})}));
  CHECK(sweep(Op({3, 0}), {sample({2, 0, 2})}));
  CHECK(sweep(Op({0, 3}), {sample({2, 0, 2})}));

  const auto refuses = [](const std::string& message, const Shape<2>& extents) {
    return fails_with(message, 2, [&](World& world) { unflatten<1>(zeros<X>(world.placement(), {2, 6, 2}), extents); });
  };
  CHECK(refuses("unflatten: axis 1 of [2, 6, 2] cannot become [4, 2]", {4, 2}));
  CHECK(refuses("unflatten: axis 1 of [2, 6, 2] cannot become [-1, 4]", {-1, 4}));
  CHECK(refuses("unflatten: axis 1 of [2, 6, 2] cannot become [0, -1]", {0, -1}));
  CHECK(refuses("unflatten: the extents [-2, -3] must not be negative, but for one -1", {-2, -3}));
  CHECK(refuses("unflatten: the extents [-1, -1] must not be negative, but for one -1", {-1, -1}));
}

TEST_CASE("unsqueeze and squeeze") {
  static_assert(Same<decltype(unsqueeze<0>(an<2, S0>)), Of<3, S1>>);
  static_assert(Same<decltype(unsqueeze<-1>(an<2, S1>)), Of<3, S1>>);
  static_assert(Same<decltype(unsqueeze<0>(an<0, P>)), Of<1, P>>);
  static_assert(Same<decltype(squeeze<1>(an<3, S2>)), Of<2, S1>>);
  static_assert(Same<decltype(squeeze<0>(an<1, S0>)), Of<0, B>>);
  CHECK(check_dtypes<X>(torch(), "unsqueeze", [](auto x) { return unsqueeze<0>(x); }));
  CHECK(check_double<Last>(torch(), "unsqueeze_last", [](auto x) { return unsqueeze<-1>(x); }));
  CHECK(check_dtypes<Last>(torch(), "squeeze", [](auto x) { return squeeze<-2>(x); }));
  CHECK(sweep(detail::Unsqueeze<X, 1>(Shape<1>{1}), {sample({4, 3, 2})}));
  CHECK(sweep(detail::Unsqueeze<Of<0, B>, 0>(Shape<1>{1}), {sample({})}));
  CHECK(sweep(detail::Squeeze<X, 1>(Shape<0>{}), {sample({4, 1, 3})}));
  CHECK(sweep(detail::Squeeze<Of<1, B>, 0>(Shape<0>{}), {sample({1})}));
  CHECK(fails_with("squeeze: axis 1 of [2, 6, 2] cannot become []", 2,
                   [](World& world) { squeeze<1>(zeros<X>(world.placement(), {2, 6, 2})); }));
}

TEST_CASE("transpose") {
  static_assert(Same<decltype(transpose(an<2, S0>)), Of<2, S1>>);
  static_assert(Same<decltype(transpose<0, -1>(a_last<3, S1>)), LastOf<3, S1>>);
  static_assert(Same<decltype(transpose<2, 0>(an<3, Nd<S2, P>>)), Of<3, Nd<S0, P>>>);
  CHECK(check_dtypes<Last>(torch(), "transpose", [](auto x) { return transpose(x); }));
  CHECK(check_double<X>(torch(), "transpose_outer", [](auto x) { return transpose<0, 2>(x); }));
  CHECK(sweep(detail::TransposeFor<Last, 1, 2>{}, {sample({4, 3, 2})}));
  CHECK(sweep(detail::TransposeFor<X, 0, 2>{}, {sample({4, 3, 2})}));
  CHECK(sweep(detail::TransposeFor<X, 0, 2>{}, {sample({4, 3, 0})}));
}

TEST_CASE("to_format") {
  static_assert(Same<decltype(to_format<ChannelsLast<3>>(an<3, P>)), LastOf<3, P>>);
  CHECK(check_dtypes<X>(torch(), "to_format", [](auto x) { return to_format<ChannelsLast<3>>(x); }));
  CHECK(check_double<Last>(torch(), "to_format", [](auto x) { return to_format<Contiguous<3>>(x); }));
}

TEST_CASE("slice") {
  static_assert(Same<decltype(slice<1>(a_last<3, S1>, 1, 2)), LastOf<3, S1>>);
  static_assert(Same<decltype(slice<-1>(an<3, P>, 1)), Of<3, P>>);
  CHECK(check_dtypes<X>(torch(), "slice", [](auto x) { return slice<0>(x, 1, 6, 2); }));
  CHECK(check_double<X>(torch(), "slice_tail", [](auto x) { return slice<0>(x, -3); }));
  CHECK(check_double<X>(torch(), "slice_past_ends", [](auto x) { return slice<0>(x, -100, 100, 5); }));
  CHECK(check_double<X>(torch(), "slice_empty", [](auto x) { return slice<0>(x, 5, 2); }));
  CHECK(check_double<Last>(torch(), "slice_last", [](auto x) { return slice<-1>(x, 0, -1); }));
  CHECK(sweep(SliceOp<X, 0>(9, 1, 8, 3), {sample({9, 3, 2})}));
  CHECK(sweep(SliceOp<X, 0>(4, 2, 2, 1), {sample({4, 3, 2})}));
  CHECK(sweep(SliceOp<X, 0>(0, 0, 2, 1), {sample({0, 3, 2})}));
  CHECK(sweep(SliceOp<Last, 2>(7, -5, 7, 1), {sample({2, 3, 7})}));
  CHECK(fails_with("slice: the step is 0", 2,
                   [](World& world) { slice<0>(zeros<X>(world.placement(), {2, 2, 2}), 1, 0, 0); }));
}

TEST_CASE("cat") {
  static_assert(Same<decltype(cat<0>(an<2, S0>, an<2, B>)), Of<2, S0>>);
  static_assert(Same<decltype(cat<0>(a_last<3, S1>, an<3, S2>)), LastOf<3, S1>>);
  static_assert(Same<decltype(cat<-1>(an<2, P>, an<2, B>, an<2, P>)), Of<2, P>>);
  static_assert(Same<decltype(cat<1>(an<2, B>, an<2, Local>)), Of<2, Local>>);
  CHECK(check_dtypes<X, Last>(torch(), "cat", [](auto a, auto b) { return cat<0>(a, b); }));
  CHECK(check_double<Last, X, X>(torch(), "cat_last", [](auto a, auto b, auto c) { return cat<-1>(a, b, c); }));
  CHECK(check_double<X, X>(torch(), "cat_vector", [](auto a, auto b) { return cat<0>(std::vector{a, b, b, a, b}); }));
  CHECK(check_double<X>(torch(), "to_format", [](auto x) { return cat<0>(x); }));
  CHECK(check_double<X>(torch(), "to_format", [](auto x) { return cat<0>(std::vector<X>{x}); }));
  CHECK(sweep(detail::CatFor<0, X, X>({4, 3}), {sample({4, 3, 2}), sample({3, 3, 2}, 1)}));
  CHECK(sweep(detail::CatFor<0, X, X>({1, 2}), {sample({1, 0, 2}), sample({2, 0, 2}, 1)}));
  CHECK(sweep(detail::CatFor<2, Last, X, X>({2, 0, 3}), {sample({2, 3, 2}), sample({2, 3, 0}), sample({2, 3, 3}, 1)}));

  CHECK(fails_with("cat: shapes [2, 3, 2] and [2, 4, 2] must agree except along axis 0", 2, [](World& world) {
    cat<0>(zeros<X>(world.placement(), {2, 3, 2}), zeros<X>(world.placement(), {2, 4, 2}));
  }));
  CHECK(fails_with("cat: no tensors", 1, [](World& /*world*/) { cat<0>(std::vector<X>{}); }));
}

TEST_CASE("stack") {
  static_assert(Same<decltype(stack<0>(an<2, S0>, an<2, S0>)), Of<3, S1>>);
  static_assert(Same<decltype(stack<-1>(an<2, S1>, an<2, B>)), Of<3, S1>>);
  static_assert(Same<decltype(stack<0>(an<0, P>, an<0, P>)), Of<1, P>>);
  static_assert(Same<decltype(stack<1>(std::vector<Columns>{})), Of<3, S2>>);
  CHECK(check_dtypes<Rows, Columns>(torch(), "stack", [](auto a, auto b) { return stack<0>(a, b); }));
  CHECK(check_double<Columns, Rows>(torch(), "stack_last", [](auto a, auto b) { return stack<-1>(a, b); }));
  CHECK(
      check_double<Rows, Rows>(torch(), "stack_vector", [](auto a, auto b) { return stack<0>(std::vector{a, b, a}); }));
  CHECK(sweep<Rows, Rows>(
      [](Variables x) {
        const detail::Unsqueeze<Rows, 0> lift(Shape<1>{1});
        const auto first = apply_below_types(lift, x[0]);
        return apply_below_types(detail::CatFor<0, X, X>({1, 1}), first, apply_below_types(lift, x[1]));
      },
      torch().operands("stack")));

  CHECK(fails_with("stack: shapes [2, 3] and [2, 4] differ", 2, [](World& world) {
    stack<0>(zeros<Rows>(world.placement(), {2, 3}), zeros<Columns>(world.placement(), {2, 4}));
  }));
  CHECK(fails_with("stack: shapes [2, 3] and [1, 3] differ", 2, [](World& world) {
    stack<0>(std::vector{zeros<Rows>(world.placement(), {2, 3}), zeros<Rows>(world.placement(), {1, 3})});
  }));
  CHECK(fails_with("stack: no tensors", 1, [](World& /*world*/) { stack<0>(std::vector<Rows>{}); }));
}

TEST_CASE("stacking split columns gives each operand its own gradient") {
  on_ranks(2, [](World& world) {
    const auto a = leaf<Columns>(world, sample({2, 2}));
    const auto b = leaf<Columns>(world, sample({2, 2}, 1));
    backward(stack<0>(a, b), arange<Of<3, B>>(world.placement(), {2, 2, 2}));
    expect(compare(values_of(a.grad()), {{2, 2}, {0, 1, 2, 3}}));
    expect(compare(values_of(b.grad()), {{2, 2}, {4, 5, 6, 7}}));
  });
}

TEST_CASE("integers and bool") {
  const auto rearrange = [](auto x) { return flatten(slice<0>(transpose(cat<0>(x, x)), 1, 6, 2)); };
  CHECK(check_double<InDtype<X, std::int64_t>>(torch(), "rearrange_integer", rearrange));
  CHECK(check_double<InDtype<X, bool>>(torch(), "rearrange_bool", rearrange));
}

TEST_CASE("uneven shards stay where they are") {
  on_ranks(3, [](World& world) {
    const auto x = leaf<X>(world, sample({7, 3, 2}));
    const auto stays = [&](detail::FunctionRef<void()> step) { return traffic_of(world, step).calls() == 0; };
    expect(stays([&] { backward_ones(flatten(x)); }));
    expect(stays([&] { backward_ones(unflatten<0>(flatten<0, 1>(x), {7, 3})); }));
    expect(stays([&] { backward_ones(flatten(slice<0>(x, 1, 6, 2))); }));
    expect(stays([&] { backward_ones(transpose<0, 2>(x)); }));
    expect(stays([&] { backward_ones(cat<1>(x, x)); }));
  });
}

TEST_CASE("where shards must move, only the misplaced elements do") {
  on_ranks(2, [](World& world) {
    constexpr std::int64_t row_bytes = 6 * sizeof(double);
    const auto x = zeros<X>(world.placement(), {4, 3, 2});
    // Rank 0 ends up with all of the first operand, and rank 1 with all of the second.
    expect(consists_of(traffic_of(world, [&] { cat<0>(x, x); }), 2, Collective::exchange, 2 * row_bytes));
    const auto inner = zeros<Of<3, S2>>(world.placement(), {4, 3, 2});
    expect(consists_of(traffic_of(world, [&] { flatten(inner); }), 1, Collective::all_to_all, row_bytes));
  });
}

}  // namespace tessera::test::ops_shapes
