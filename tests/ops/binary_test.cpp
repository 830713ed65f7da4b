#include <doctest/doctest.h>

#include <cstdint>
#include <limits>

#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/assign.hpp>
#include <tessera/ops/comparison.hpp>
#include <tessera/ops/where.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_binary {

using Y = Of<2, S0>;
using Shared = Of<2, B>;
using Mask = Of<2, S0, bool>;
using IntegerX = InDtype<X, std::int32_t>;
using IntegerY = InDtype<Y, std::int32_t>;

const Reference& torch() { return reference("binary"); }

/// With broadcasting along a missing axis and along one of extent 1, and without.
template <class Function>
Verdict sweep_tensors(const std::string& name) {
  Verdict broadcasting = sweep(detail::BinaryFor<Function, X, Y>{}, torch().operands(name));
  if (!broadcasting) return broadcasting;
  return sweep(detail::BinaryFor<Function, Last, X>{}, {integers({4, 3, 2}, 1, 3), integers({4, 3, 2}, 1, 3, 1)});
}

template <class Function, bool TensorOnLeft, class Operand = X>
Verdict sweep_with_number(double number, const Values& x) {
  const auto function = detail::with_number<Function, TensorOnLeft, Operand>(number);
  return sweep(detail::UnaryFor<detail::WithNumber<Function, typename Operand::Dtype, TensorOnLeft>, Operand>(function),
               {x});
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments name templates and types.
// The last five arguments are the SBPs that partial sums give: beside each other, before and after a `Broadcast`
// tensor, and before and after a number.
#define TEST_ARITHMETIC(function, Functor, PP, PB, BP, PN, NP)                                       \
  TEST_CASE(#function) {                                                                             \
    static_assert(Same<decltype(function(an<3, S0>, an<2, S0>)), Of<3, S0>>);                        \
    static_assert(Same<decltype(function(an<2, P>, an<2, P>)), Of<2, PP>>);                          \
    static_assert(Same<decltype(function(an<2, P>, an<2, B>)), Of<2, PB>>);                          \
    static_assert(Same<decltype(function(an<2, B>, an<2, P>)), Of<2, BP>>);                          \
    static_assert(Same<decltype(function(an<2, P>, 2)), Of<2, PN>>);                                 \
    static_assert(Same<decltype(function(2, an<2, P>)), Of<2, NP>>);                                 \
    CHECK(check_dtypes<X, Y>(torch(), #function, [](auto a, auto b) { return function(a, b); }));    \
    CHECK(check_dtypes<X>(torch(), #function "_number", [](auto a) { return function(a, 1.5); }));   \
    CHECK(check_double<X>(torch(), "number_" #function, [](auto b) { return function(0.875, b); })); \
    CHECK(sweep_tensors<detail::Functor>(#function));                                                \
    CHECK(sweep_with_number<detail::Functor, true>(1.5, torch()[#function "_number.x0"]));           \
    CHECK(sweep_with_number<detail::Functor, false>(0.875, torch()["number_" #function ".x0"]));     \
  }
// NOLINTEND(bugprone-macro-parentheses)

TEST_ARITHMETIC(add, Add, P, P, P, P, P)
TEST_ARITHMETIC(sub, Sub, P, P, P, P, P)
TEST_ARITHMETIC(mul, Mul, P, P, P, P, P)
TEST_ARITHMETIC(div, Div, P, P, B, P, B)
TEST_ARITHMETIC(pow, Pow, B, B, B, B, B)
TEST_ARITHMETIC(maximum, Maximum, B, B, B, B, B)
TEST_ARITHMETIC(minimum, Minimum, B, B, B, B, B)

static_assert(Same<decltype(an<2, S1> + an<2, S0>), Of<2, S0>>);
static_assert(Same<decltype(an<2, P> + an<2, S1>), Of<2, S1>>);
static_assert(Same<decltype(an<1, S0> * a_last<3, B>), LastOf<3, S2>>);
static_assert(Same<decltype(a_last<3, B> - an<3, B>), LastOf<3, B>>);
static_assert(Same<decltype(an<2, B> / an<2, Local>), Of<2, Local>>);
static_assert(Same<decltype(an<2, Nd<S0, P>> * an<2, Nd<B, B>>), Of<2, Nd<S0, P>>>);
static_assert(Same<decltype(an<1, P, std::int64_t> * 2), Of<1, P, std::int64_t>>);
static_assert(Same<decltype(an<1, P, std::int64_t> / 2), Of<1, B, std::int64_t>>);

TEST_CASE("operators") {
  CHECK(torch().check("add", on<X, Y>([](auto a, auto b) { return a + b; })));
  CHECK(torch().check("sub", on<X, Y>([](auto a, auto b) { return a - b; })));
  CHECK(torch().check("mul", on<X, Y>([](auto a, auto b) { return a * b; })));
  CHECK(torch().check("div", on<X, Y>([](auto a, auto b) { return a / b; })));
}

TEST_CASE("ties and zeros are treated as in PyTorch") {
  CHECK(torch().check("maximum_ties", on<X, Y>([](auto a, auto b) { return maximum(a, b); })));
  CHECK(torch().check("minimum_ties", on<X, Y>([](auto a, auto b) { return minimum(a, b); })));
  CHECK(torch().check("pow_zeros", on<X, Y>([](auto a, auto b) { return pow(a, b); })));
}

TEST_CASE("broadcasting from extent 1, from a scalar and to extent 0") {
  CHECK(sweep(detail::BinaryFor<detail::Add, Last, X>{}, {sample({1, 3, 1}), sample({4, 1, 1}, 1)}));
  CHECK(sweep(detail::BinaryFor<detail::Mul, Of<0, B>, Y>{}, {sample({}), sample({3, 2}, 1)}));
  CHECK(sweep(detail::BinaryFor<detail::Mul, X, Y>{}, {sample({0, 3, 1}), sample({1, 2}, 1)}));
  CHECK(sweep(detail::BinaryFor<detail::Add, X, Y>{}, {sample({2, 1, 2}), sample({0, 2}, 1)}));
  CHECK(check_double<X, Y>(torch(), "add_empty", [](auto a, auto b) { return a + b; }));
  CHECK(fails_with("add: shapes [2, 3, 4] and [2, 4] do not broadcast", 2,
                   [](World& world) { zeros<X>(world.placement(), {2, 3, 4}) + zeros<Y>(world.placement(), {2, 4}); }));
  CHECK(fails_with("add: the operands are on", 2, [](World& world) {
    zeros<X>(world.placement(), {2, 3, 4}) + zeros<Y>(world.placement({1}), {3, 4});
  }));
}

TEST_CASE("a split operand of extent 1 is gathered, and the larger one stays") {
  on_ranks(2, [](World& world) {
    const auto a = zeros<X>(world.placement(), {8, 4, 4});
    const auto b = zeros<X>(world.placement(), {1, 4, 4});
    expect(consists_of(traffic_of(world, [&] { a + b; }), 1, Collective::all_gather, world.rank() == 0 ? 16 * 8 : 0));
    expect(traffic_of(world, [&] { a + a; }).calls() == 0);
  });
}

TEST_CASE("integers") {
  CHECK(check_double<IntegerX, IntegerY>(
      torch(), "integers", [](auto a, auto b) { return maximum((a * 7 + b - 1) / b, a) - minimum(a, b) + 9 / b; }));
  const std::vector<Values> operands = torch().operands("integers");
  CHECK(sweep(detail::BinaryFor<detail::Add, IntegerX, IntegerY>{}, operands));
  CHECK(sweep(detail::BinaryFor<detail::Div, IntegerX, IntegerY>{}, operands));
  CHECK(sweep_with_number<detail::Div, true, IntegerX>(3, operands[0]));

  on_ranks(1, [](World& world) {
    constexpr auto lowest = std::numeric_limits<std::int32_t>::lowest();
    expect(compare(values_of(full<IntegerX>(world.placement(), {1, 1, 1}, lowest) / -1), {{1, 1, 1}, {lowest}}));
    const auto bytes = from_values<Of<1, Local, std::uint8_t>>({2}, {200, 3});
    expect(compare(values_of(bytes + bytes), {{2}, {144, 6}}));
    const auto p = from_values<Of<1, Local, bool>>({4}, {false, false, true, true});
    const auto q = from_values<Of<1, Local, bool>>({4}, {false, true, false, true});
    expect(compare(values_of(p + q), {{4}, {0, 1, 1, 1}}));
    expect(compare(values_of(p * q), {{4}, {0, 0, 0, 1}}));
  });
}

TEST_CASE("integers refuse division by zero, and numbers that they cannot hold") {
  const auto count = [](World& world) { return arange<IntegerY>(world.placement(), {2, 2}); };
  const auto one = [](World& world) { return ones<IntegerX>(world.placement(), {2, 2, 2}); };
  CHECK(fails_with("div: integer division by zero", 2, [&](World& world) { one(world) / count(world); }));
  CHECK(fails_with("div: integer division by zero", 2, [&](World& world) { 9 / count(world); }));
  CHECK(fails_with("div: integer division by zero", 2, [&](World& world) { one(world) / 0; }));
  CHECK(fails_with("mul: 0.5 is not a value of int32_t", 2, [&](World& world) { one(world) * 0.5; }));
  CHECK(fails_with("mul: 4e+09 is not a value of int32_t", 2, [&](World& world) { one(world) * 4e9; }));
}

TEST_CASE("in-place forms") {
  CHECK(check_double<X, Shared>(torch(), "in_place", [](auto a, auto b) {
    auto y = clone(a);
    div_(sub_(mul_(add_(y, b), b), a), b);
    y += 1.5;
    y *= y;
    y -= 0.5;
    y /= 4;
    return y;
  }));
  CHECK(check_dtypes<X, Shared>(torch(), "copy", [](auto a, auto b) {
    auto y = clone(a);
    return copy_(y, b);
  }));
  CHECK(check_dtypes<X>(torch(), "fill", [](auto a) {
    auto y = clone(a);
    return fill_(y, 2.5);
  }));
  CHECK(sweep_tensors<detail::Assign<false>>("copy"));
  CHECK(sweep_with_number<detail::Assign<true>, true>(2.5, sample({4, 3, 2})));

  on_ranks(3, [](World& world) {
    auto parts = make_tensor<Of<2, P>>(world.placement(), {{1, 2}, {3, 4}});
    const auto alias = detach(parts);
    parts += 10;
    expect(compare(values_of(alias), {{1, 2}, {13, 14}}));
    copy_(parts, make_tensor<Shared>(world.placement(), {{1, 1}, {5}}));
    expect(compare(values_of(alias), {{1, 2}, {5, 5}}));
  });
  CHECK(fails_with("add: in place, the result [2, 3, 2] must have the first operand's shape [2, 1, 2]", 2,
                   [](World& world) {
                     auto x = zeros<X>(world.placement(), {2, 1, 2});
                     x += zeros<Shared>(world.placement(), {3, 2});
                   }));
}

#define TEST_PREDICATE(function, Functor)                                                         \
  TEST_CASE(#function) {                                                                          \
    static_assert(Same<decltype(function(a_last<3, S1>, an<2, B>)), LastOf<3, S1, bool>>);        \
    static_assert(Same<decltype(function(an<2, P>, an<2, P>)), Of<2, B, bool>>);                  \
    static_assert(Same<decltype(function(1, an<2, P>)), Of<2, B, bool>>);                         \
    CHECK(check_dtypes<X, Y>(torch(), #function, [](auto a, auto b) { return function(a, b); })); \
    CHECK(check_double<X>(torch(), #function "_number", [](auto a) { return function(a, 1); }));  \
    CHECK(sweep_tensors<detail::Functor>(#function));                                             \
    CHECK(sweep_with_number<detail::Functor, true>(1, torch()[#function "_number.x0"]));          \
  }

TEST_PREDICATE(eq, Eq)
TEST_PREDICATE(ne, Ne)
TEST_PREDICATE(lt, Lt)
TEST_PREDICATE(le, Le)
TEST_PREDICATE(gt, Gt)
TEST_PREDICATE(ge, Ge)
TEST_PREDICATE(logical_and, LogicalAnd)
TEST_PREDICATE(logical_or, LogicalOr)

TEST_CASE("comparison operators, on integers and then on bool") {
  static_assert(Same<decltype(logical_not(an<2, S1, bool>)), Of<2, S1, bool>>);
  CHECK(check_double<X>(torch(), "logical_not", [](auto a) { return logical_not(a); }));
  CHECK(check_double<IntegerX, IntegerY>(torch(), "operators", [](auto a, auto b) {
    return logical_or(logical_and(a < b, 0 <= a), logical_and(a > 1, b >= a));
  }));
}

TEST_CASE("a number is compared as the tensor's dtype holds it") {
  CHECK(torch().check("eq_half", on<InDtype<X, Half>>([](auto a) { return eq(a, 0.1); })));
}

TEST_CASE("where") {
  static_assert(Same<decltype(where(an<2, S0, bool>, a_last<3, B>, an<1, B>)), LastOf<3, S1>>);
  static_assert(Same<decltype(where(an<2, B, bool>, an<2, P>, an<2, P>)), Of<2, P>>);
  static_assert(Same<decltype(where(an<2, B, bool>, an<2, P>, 1)), Of<2, P>>);
  static_assert(Same<decltype(where(an<2, Local, bool>, 1, an<2, B>)), Of<2, Local>>);
  CHECK(check_dtypes<Mask, X, Y>(torch(), "where", [](auto c, auto a, auto b) { return where(c, a, b); }));
  CHECK(check_double<Mask, X>(torch(), "where_number", [](auto c, auto a) { return where(c, a, 1.5); }));
  CHECK(check_double<Mask, X>(torch(), "number_where", [](auto c, auto b) { return where(c, 1.5, b); }));
  CHECK(sweep(detail::WhereFor<Mask, X, Y>{}, torch().operands("where")));
  CHECK(sweep(detail::WhereFor<Mask, Of<0, B>, Last>{}, {integers({3, 2}, 0, 1), sample({}), sample({4, 3, 2})}));
  CHECK(sweep(detail::WhereFor<Mask, X, Y>{}, {integers({0, 2}, 0, 1), sample({2, 1, 2}), sample({1, 1})}));
  CHECK(fails_with("where: shapes [3, 2] and [1, 2, 2] and [1, 1] do not broadcast", 1, [](World& world) {
    const auto all = world.placement();
    where(zeros<Mask>(all, {3, 2}), zeros<X>(all, {1, 2, 2}), zeros<Y>(all, {1, 1}));
  }));
}

}  // namespace tessera::test::ops_binary
