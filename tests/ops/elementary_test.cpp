#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <string>

#include <tessera/ops/activations.hpp>
#include <tessera/ops/elementary.hpp>
#include <tessera/ops/lerp.hpp>
#include <tessera/ops/predicates.hpp>
#include <tessera/ops/prelu.hpp>
#include <tessera/ops/remainder.hpp>

#include "support/op_checks.hpp"

// tests/device/lanes_test.cpp checks these formulas in `float`, over its whole range.

namespace tessera::test::ops_elementary {

using Rows = Of<2, S0>;
using Row = Of<1, B>;
using Whole = Of<2, S0, std::int64_t>;
using WholeRow = Of<1, B, std::int64_t>;

const Reference& torch() { return reference("maths"); }

template <class Formula, class Function>
void check_unary(const std::string& name, Function function, double tolerance = 1e-9) {
  CHECK(check_gradients(on<Rows>(function), torch().operands(name)));
  CHECK(torch().check(name, on<Rows>(function), tolerance));
  if (torch().contains(name + "_kinks.y")) CHECK(torch().check(name + "_kinks", on<Rows>(function), tolerance));
  CHECK(test::sweep(detail::UnaryFor<detail::Vectorized<Formula>, Rows>{}, torch().operands(name)));
}

#define TEST_FORMULA(function, Formula)                                                \
  TEST_CASE(#function) {                                                               \
    check_unary<detail::math::Formula>(#function, [](auto x) { return function(x); }); \
  }

TEST_FORMULA(exp2, Exp2)
TEST_FORMULA(expm1, Expm1)
TEST_FORMULA(log2, Log2)
TEST_FORMULA(log10, Log10)
TEST_FORMULA(tan, Tan)
TEST_FORMULA(asin, Asin)
TEST_FORMULA(acos, Acos)
TEST_FORMULA(atan, Atan)
TEST_FORMULA(sinh, Sinh)
TEST_FORMULA(cosh, Cosh)
TEST_FORMULA(asinh, Asinh)
TEST_FORMULA(acosh, Acosh)
TEST_FORMULA(atanh, Atanh)
TEST_FORMULA(erfc, Erfc)
TEST_FORMULA(trunc, Trunc)
TEST_FORMULA(softplus, Softplus)
TEST_FORMULA(log_sigmoid, LogSigmoid)
TEST_FORMULA(elu, Elu)
TEST_FORMULA(relu6, Relu6)
TEST_FORMULA(hardswish, Hardswish)
TEST_FORMULA(mish, Mish)

TEST_CASE("hardsigmoid") {  // PyTorch's gradient has its 1 / 6 in float.
  check_unary<detail::math::Hardsigmoid>("hardsigmoid", [](auto x) { return hardsigmoid(x); }, 2e-8);
}

TEST_CASE("options and dtypes of activations") {
  static_assert(Same<decltype(mish(a_last<4, S2, Half>)), LastOf<4, S2, Half>>);
  static_assert(Same<decltype(softplus(an<2, P>, 2)), Of<2, B>>);
  CHECK(check_dtypes<Rows>(torch(), "softplus_beta", [](auto x) { return softplus(x, 2.5); }));
  CHECK(check_double<Rows>(torch(), "elu_alpha", [](auto x) { return elu(x, 0.5); }));
  CHECK(fails_with("softplus: beta is 0", 1, [](World& world) { softplus(ones<Rows>(world.placement(), {1, 1}), 0); }));
}

TEST_CASE("atan2 and logaddexp") {
  CHECK(check_double<Rows, Row>(torch(), "atan2", [](auto y, auto x) { return atan2(y, x); }));
  CHECK(check_double<Rows, Row>(torch(), "logaddexp", [](auto a, auto b) { return logaddexp(a, b); }));
  CHECK(test::sweep(detail::FusedFor<detail::Atan2, Rows, Row>{}, torch().operands("atan2")));
  CHECK(test::sweep(detail::FusedFor<detail::LogAddExp, Rows, Row>{}, torch().operands("logaddexp")));
  on_ranks(1, [](World& world) {
    const auto a = leaf<Rows>(world, {{1, 3}, {-HUGE_VAL, HUGE_VAL, 0}});
    const auto y = logaddexp(a, make_tensor<Row>(world.placement(), {{3}, {-HUGE_VAL, HUGE_VAL, 0}}));
    backward_ones(y);
    expect(compare(values_of(y), {{1, 3}, {-HUGE_VAL, HUGE_VAL, std::log(2.0)}}, 1e-15));
    expect(values_of(a.grad()).data[2] == 0.5);
  });
}

TEST_CASE("prelu") {
  static_assert(Same<decltype(prelu(a_last<4, S1>, an<1, S0>)), LastOf<4, S1>>);
  const auto call = [](auto x, auto weight) { return prelu(x, weight); };
  CHECK(check_double<Last, Row>(torch(), "prelu", call));
  CHECK(check_double<Last, Row>(torch(), "prelu_shared", call));
  CHECK(test::sweep(detail::FusedFor<detail::Prelu, Last, Rows>{}, {sample({4, 3, 2}), sample({3, 1}, 1)}));
  CHECK(fails_with("prelu: the weight is [2] but [4, 3, 2] has 3 channels", 2, [](World& world) {
    prelu(ones<Last>(world.placement(), {4, 3, 2}), ones<Row>(world.placement(), {2}));
  }));
}

TEST_CASE("lerp") {
  static_assert(Same<decltype(lerp(an<2, P>, an<2, P>, 0.5)), Of<2, P>>);
  CHECK(check_double<Rows, Rows, Row>(torch(), "lerp", [](auto a, auto b, auto w) { return lerp(a, b, w); }));
  CHECK(check_dtypes<Rows, Rows>(torch(), "lerp_number", [](auto a, auto b) { return lerp(a, b, 0.75); }));
  CHECK(check_double<Rows, Rows>(torch(), "lerp_number", [](auto a, auto b) {
    auto average = clone(a);
    return lerp_(average, b, 0.75);
  }));
  CHECK(test::sweep(detail::BinaryFor<detail::LerpFor<Rows>, Rows, Rows>(detail::lerp_by<Rows>(0.25)),
                    torch().operands("lerp_number")));
  on_ranks(1, [](World& world) {
    const auto start = full<Rows>(world.placement(), {1, 1}, 1e20), end = ones_like(start);
    expect(values_of(lerp(start, end, 1)).data[0] == 1 && values_of(lerp(end, start, 0)).data[0] == 1);
  });
}

TEST_CASE("remainders") {
  const auto floored = [](auto a, auto b) { return remainder(a, b); };
  const auto truncated = [](auto a, auto b) { return fmod(a, b); };
  const auto quotient = [](auto a, auto b) { return floor_divide(detach(a), detach(b)); };
  CHECK(check_dtypes<Rows, Row>(torch(), "remainder", floored));
  CHECK(check_double<Rows, Row>(torch(), "fmod", truncated));
  CHECK(check_double<Rows, Row>(torch(), "floor_divide", quotient));
  CHECK(check_double<Rows>(torch(), "remainder_number", [](auto x) { return remainder(x, -0.75); }));
  CHECK(check_double<Whole, WholeRow>(torch(), "remainder_integer", floored));
  CHECK(check_double<Whole, WholeRow>(torch(), "fmod_integer", truncated));
  CHECK(check_double<Whole, WholeRow>(torch(), "floor_divide_integer", quotient));
  // Summands of a partial sum add up exactly, so the divisors stay as they are.
  CHECK(test::sweep(detail::BinaryFor<detail::Remainder<true>, Rows, Row>{}, torch().operands("remainder")));
  CHECK(fails_with("remainder: integer division by zero", 2, [](World& world) {
    values_of(remainder(ones<Whole>(world.placement(), {2, 2}), arange<WholeRow>(world.placement(), {2})));
  }));
  CHECK(detail::Remainder<true>{}(std::numeric_limits<std::int64_t>::lowest(), std::int64_t{-1}) == 0);
}

TEST_CASE("isnan, isinf and isfinite") {
  static_assert(Same<decltype(isnan(an<2, P, Half>)), Of<2, B, bool>>);
  CHECK(check_double<Rows>(torch(), "isnan", [](auto x) { return isnan(x); }));
  CHECK(check_double<Rows>(torch(), "isinf", [](auto x) { return isinf(x); }));
  CHECK(check_dtypes<Rows>(torch(), "isfinite", [](auto x) { return isfinite(x); }));
  CHECK(test::sweep(detail::UnaryFor<detail::IsFinite, Rows>{}, torch().operands("isfinite")));
}

}  // namespace tessera::test::ops_elementary
