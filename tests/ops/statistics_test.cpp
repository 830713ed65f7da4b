#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <string>
#include <utility>

#include <tessera/ops/cumulative.hpp>
#include <tessera/ops/logsumexp.hpp>
#include <tessera/ops/norm.hpp>
#include <tessera/ops/predicates.hpp>
#include <tessera/ops/prod.hpp>
#include <tessera/ops/variance.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_statistics {

using Rows = Of<2, S0>;
using Floats = Of<2, S0, float>;
using Whole = Of<2, S0, std::int32_t>;

const Reference& torch() { return reference("maths"); }

/// Along the split axis, with PyTorch's values, then in every layout, also with no rows and with no columns.
template <class Op, class Function>
void check_along_rows(const std::string& name, const Op& op, Function function) {
  CHECK(check_dtypes<Rows>(torch(), name, function));
  for (const Values& x : {sample({4, 3}), sample({0, 3}), sample({3, 0})}) CHECK(test::sweep(op, {x}));
}

TEST_CASE("cumsum and cumprod") {
  static_assert(Same<decltype(cumsum<0>(an<2, P>)), Of<2, P>>);
  static_assert(Same<decltype(cumprod<0>(an<2, P>)), Of<2, B>>);
  static_assert(Same<decltype(cumsum<-1>(a_last<4, S3, bool>)), LastOf<4, S3, std::int64_t>>);
  const auto sums = [](auto x) { return cumsum<0>(x); };
  const auto products = [](auto x) { return cumprod<0>(x); };
  check_along_rows("cumsum", detail::CumulativeFor<ReduceOp::sum, Rows, 0>{}, sums);
  check_along_rows("cumprod", detail::CumulativeFor<ReduceOp::product, Rows, 0>{}, products);
  CHECK(check_double<Rows>(torch(), "cumprod_zeros", products));
  CHECK(check_double<Whole>(torch(), "cumsum_integer", sums));
  CHECK(check_double<Whole>(torch(), "cumprod_integer", products));
  CHECK(torch().check("cumprod_long", on<Of<2, S1>>([](auto x) { return cumprod<1>(x); })));
  CHECK(test::sweep(detail::CumulativeFor<ReduceOp::product, Last, 2>{}, {sample({2, 3, 5})}));
}

TEST_CASE("long and wide scans") {
  for (const auto& [rows, columns] : {std::pair(2201, 1), std::pair(70, 300)}) {
    on_ranks(2, [rows = rows, columns = columns](World& world) {
      const Values x = integers({rows, columns}, -4, 5);
      Values want = x, gradient = x;
      for (int i = 0; i < rows * columns; ++i) {
        if (i >= columns) want.data[i] += want.data[i - columns];
        const int later_rows = rows - i / columns;
        gradient.data[i] = later_rows;
      }
      const auto given = leaf<Rows>(world, x);
      const auto y = cumsum<0>(given);
      backward_ones(y);
      expect(compare(values_of(y), want));
      expect(compare(values_of(given.grad()), gradient));
    });
  }
}

TEST_CASE("prod") {
  static_assert(Same<decltype(prod<1>(an<2, S0, std::int32_t>, keepdim)), Of<2, S0, std::int64_t>>);
  const auto call = [](auto x) { return prod<0>(x); };
  check_along_rows("prod", detail::ProdFor<Rows, false, 0>{}, call);
  CHECK(check_dtypes<Rows>(torch(), "prod_zeros", call));
  CHECK(check_double<Whole>(torch(), "prod_integer", call));
}

TEST_CASE("any and all") {
  static_assert(Same<decltype(any(an<2, S0, bool>)), Of<0, B, bool>>);
  CHECK(check_double<Rows>(torch(), "any", [](auto x) { return any<0>(x); }));
  CHECK(check_double<Rows>(torch(), "all", [](auto x) { return all<0>(x); }));
  using Flags = Of<2, S0, bool>;
  CHECK(test::sweep(detail::AnyOrAllFor<ReduceOp::max, Flags, false, 0>{}, {{{2, 3}, {0, 0, 1, 0, 1, 1}}}));
  CHECK(test::sweep(detail::AnyOrAllFor<ReduceOp::min, Rows, false, 0>{}, {{{2, 3}, {0, 0, 1, 0, 1, 1}}}));
  on_ranks(2, [](World& world) {
    expect(compare(values_of(any<0>(ones<Flags>(world.placement(), {0, 1}))), {{1}, {0}}));
    expect(compare(values_of(all<0>(zeros<Rows>(world.placement(), {0, 1}))), {{1}, {1}}));
  });
}

TEST_CASE("logsumexp") {
  const auto call = [](auto x) { return logsumexp<0>(x); };
  check_along_rows("logsumexp", detail::LogSumExpFor<Rows, false, 0>{}, call);
  CHECK(torch().check("logsumexp_far", on<Rows>(call)));
  CHECK(torch().check("logsumexp_far", on<Floats>(call), 1e-6));
  CHECK(torch().check("logsumexp_infinite", on<Floats>([](auto x) { return logsumexp<0>(detach(x)); })));
}

TEST_CASE("var and stddev") {
  static_assert(Same<decltype(var<1>(an<2, S0>)), Of<1, S0>>);
  static_assert(Same<decltype(stddev(an<2, P>, {.correction = 0}, keepdim)), Of<2, B>>);
  check_along_rows("var", detail::VarianceFor<Rows, false, false, 0>{}, [](auto x) { return var<0>(x); });
  CHECK(check_double<Rows>(torch(), "var_biased", [](auto x) { return var<0>(x, {.correction = 0}); }));
  const auto spread = [](auto x) { return stddev<0, 2>(x, keepdim); };
  CHECK(check_double<Last>(torch(), "stddev", spread));
  CHECK(torch().check("stddev_constant", on<Last>(spread)));
  CHECK(test::sweep(detail::VarianceFor<Last, true, true, 0, 2>{}, {sample({4, 3, 2})}));
  on_ranks(2, [](World& world) {
    expect(compare(values_of(var<0>(make_tensor<Floats>(world.placement(), {{2, 1}, {1e7, 1e7 + 1}}))), {{1}, {0.5}}));
    expect(compare(values_of(var<0>(ones<Floats>(world.placement(), {1, 1}))), {{1}, {NAN}}));
  });
}

TEST_CASE("norm") {
  static_assert(Same<decltype(norm(an<2, P>)), Of<0, B>>);
  static_assert(Same<decltype(norm<1>(an<2, S0>, 1)), Of<1, S0>>);
  check_along_rows("norm_2", detail::VectorNormFor<Rows, true, 0>(2), [](auto x) { return norm<0>(x, keepdim); });
  for (const std::string name : {"1", "0.5", "3", "-1", "0", "inf", "-inf", "ties_2", "ties_1", "ties_inf"}) {
    const double p = std::stod(name.substr(name.find('_') + 1));
    const auto call = [p](auto x) { return norm<0>(p == 0 ? detach(x) : x, p, keepdim); };
    CHECK(torch().check("norm_" + name, on<Rows>(call)));
    CHECK(torch().check("norm_" + name, on<Floats>(call), 1e-5));
    if (p == 3 || p == INFINITY)
      CHECK(test::sweep(detail::VectorNormFor<Rows, true, 0>(p), torch().operands("norm_" + name)));
  }
  on_ranks(2, [](World& world) {
    const auto huge = make_tensor<Floats>(world.placement(), {{2, 1}, {3e30, 4e30}});
    expect(compare(values_of(norm<0>(huge, keepdim)), {{1, 1}, {5e30}}, 1e-6));
  });
  CHECK(fails_with("norm: p is inf, which needs values, but the reduced axes of [0, 2] have none", 1,
                   [](World& world) { norm<0>(ones<Rows>(world.placement(), {0, 2}), INFINITY, keepdim); }));
}

TEST_CASE("normalize and cosine_similarity") {
  static_assert(Same<decltype(normalize(an<2, S1>)), Of<2, S1>>);
  static_assert(Same<decltype(cosine_similarity(an<2, S0>, an<2, S0>)), Of<1, S0>>);
  const auto unit = [](auto x) { return normalize<0>(x); };
  CHECK(check_double<Rows>(torch(), "normalize", unit));
  CHECK(check_double<Of<2, P>>(torch(), "normalize", unit));
  CHECK(check_double<Rows>(torch(), "normalize_small", [](auto x) { return normalize<0>(x, {.p = 1, .eps = 4}); }));
  const auto cosine = [](auto a, auto b) { return cosine_similarity<0>(a, b); };
  CHECK(check_double<Rows, Rows>(torch(), "cosine_similarity", cosine));
  CHECK(check_double<Of<2, S1>, Of<2, P>>(torch(), "cosine_similarity", cosine));
  on_ranks(2, [&](World& world) {
    const auto nothing = zeros<Rows>(world.placement(), {2, 1});
    expect(compare(values_of(cosine(nothing, ones_like(nothing))), {{1}, {0}}));
  });
  CHECK(fails_with(
      "cosine_similarity: the vectors along axis 0 of [3, 2] and [1, 2] differ in length", 1,
      [&](World& world) { cosine(ones<Rows>(world.placement(), {3, 2}), ones<Rows>(world.placement(), {1, 2})); }));
}

TEST_CASE("along a split axis only totals are sent") {
  on_ranks(2, [](World& world) {
    const auto x = leaf<Rows>(world, sample({64, 4}));
    const auto sends = [&](std::int64_t calls, Collective kind, std::int64_t bytes, detail::FunctionRef<void()> step) {
      return consists_of(traffic_of(world, step), calls, kind, bytes);
    };
    constexpr std::int64_t totals = 4 * sizeof(double);
    expect(sends(1, Collective::all_gather, totals, [&] { cumsum<0>(x); }));
    expect(sends(2, Collective::all_gather, 2 * totals, [&] { backward_ones(cumsum<0>(x)); }));
    expect(sends(3, Collective::all_gather, 4 * totals, [&] { backward_ones(cumprod<0>(x)); }));
    expect(sends(0, Collective::all_gather, 0, [&] { backward_ones(cumprod<1>(x)); }));
    expect(sends(1, Collective::all_reduce, totals, [&] { prod<0>(x); }));
    expect(sends(1, Collective::all_reduce, 4, [&] { any<0>(x); }));
    expect(sends(2, Collective::all_reduce, 2 * totals, [&] { var<0>(x); }));
    expect(sends(2, Collective::all_reduce, 2 * totals, [&] { logsumexp<0>(x); }));
    expect(sends(2, Collective::all_reduce, 2 * totals, [&] { backward_ones(normalize<0>(x)); }));
    expect(sends(2, Collective::all_reduce, 2 * totals, [&] { cosine_similarity<0>(x, x); }));
  });
  CHECK(fails_with("cumsum: reducing across Split<0> communicates", 1, [](World& world) {
    const NoImplicitCommunication guard;
    cumsum<0>(ones<Rows>(world.placement(), {2, 2}));
  }));
}

}  // namespace tessera::test::ops_statistics
