#include <doctest/doctest.h>

#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include <tessera/ops/gather.hpp>
#include <tessera/ops/index_select.hpp>
#include <tessera/ops/topk.hpp>
#include <tessera/tensor/read.hpp>

#include "support/large_cases.hpp"
#include "support/op_checks.hpp"

namespace tessera::test::ops_indexing {

const Reference& torch() { return reference("vision"); }

using Long = std::int64_t;
using Index = Of<1, B, Long>;

static_assert(Same<decltype(index_select<1>(an<3, S0>, an<1, B, Long>)), X>);
static_assert(Same<decltype(index_select<1>(a_last<3, B>, an<1, S0, Long>)), Last>);
static_assert(Same<decltype(index_select<0>(an<2, S0>, an<1, B, Long>)), Of<2, P>>);
static_assert(Same<decltype(index_select<0>(an<2, S0, bool>, an<1, B, Long>)), Of<2, S1, bool>>);
static_assert(Same<decltype(index_select<0>(an<2, B>, an<1, Local, Long>)), Of<2, Local>>);
static_assert(Same<decltype(gather<1>(an<2, S0>, an<2, B, Long>)), Of<2, S0>>);
static_assert(Same<decltype(gather<-1>(an<2, S1>, an<2, B, Long>)), Of<2, P>>);
static_assert(Same<decltype(topk<1>(an<2, S0>, 1).indices), Of<2, S0, Long>>);
static_assert(Same<decltype(topk<1>(an<2, S1>, 1).values), Of<2, S0>>);
static_assert(Same<decltype(topk<0>(an<1, S0>, 1).values), Of<1, B>>);
static_assert(Same<decltype(topk<0>(an<2, P>, 1).values), Of<2, B>>);

constexpr auto select_slices = [](auto x, auto index) { return index_select<1>(x, index); };
constexpr auto pick = [](auto x, auto index) { return gather<1>(x, index); };

TEST_CASE("index_select, gather and topk equal PyTorch's") {
  CHECK(check_dtypes<X, Index>(torch(), "index_select", select_slices));
  CHECK(check_double<Last, Index>(torch(), "index_select", select_slices));
  CHECK(check_dtypes<X, Of<3, S0, Long>>(torch(), "gather", pick));
  CHECK(check_double<Last, Of<3, B, Long>>(torch(), "gather", pick));
  CHECK(check_dtypes<X>(torch(), "topk", [](auto x) { return topk<1>(x, 3).values; }));
  CHECK(check_double<Last>(torch(), "topk_least_indices",
                           [](auto x) { return topk<1>(x, 7, {.largest = false}).indices; }));
  CHECK(check_large(torch(), "index_select_large", on<X, Index>(select_slices)));
  CHECK(check_large(torch(), "topk_large", on<Last>([](auto x) { return topk<1>(x, 97).values; })));
}

TEST_CASE("they give the one-device result in every layout") {
  const Values x = sample({2, 4, 3});
  CHECK(sweep(detail::IndexSelectFor<X, 1>{}, {x, integers({5}, 0, 3)}));
  CHECK(sweep(detail::IndexSelectFor<Last, 1>{}, {x, integers({0}, 0, 3)}));
  CHECK(sweep(detail::GatherFor<X, 1>{}, {x, integers({2, 5, 3}, 0, 3)}));
  CHECK(sweep(detail::GatherFor<Last, 1>{}, {x, integers({2, 2, 3}, 0, 3)}));
  CHECK(sweep(detail::TopIndicesFor<Last, 1>{3, true}, {integers({2, 4, 3}, 0, 2)}));
}

TEST_CASE("topk puts NaN above all numbers, and the first of equals first") {
  on_ranks(1, [](World&) {
    const auto x = from_values<Of<1, Local>>({6}, {1, 5, std::nan(""), 5, 1, std::nan("")});
    expect(to_vector(topk<0>(x, 5).indices) == std::vector<Long>{2, 5, 1, 3, 0});
    expect(to_vector(topk<0>(x, 5, {.largest = false}).indices) == std::vector<Long>{0, 4, 1, 3, 2});
    expect(to_vector(topk<0>(x, 4).indices) == std::vector<Long>{2, 5, 1, 3});
    expect(to_vector(topk<0>(x, 2, {.largest = false}).indices) == std::vector<Long>{0, 4});
    expect(topk<0>(x, 0).values.shape() == Shape<1>{0});
  });
}

TEST_CASE("the gradient of a repeated index adds up in float") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const auto x = leaf<Of<3, S0, BFloat16>>(world, {{1, 1, 1}, {1}});
    backward_ones(select_slices(x, zeros<Index>(all, {1024})));
    backward_ones(pick(x, zeros<Of<3, S0, Long>>(all, {1, 1024, 1})));
    expect(compare(values_of(x.grad()), {{1, 1, 1}, {2048}}));
  });
}

TEST_CASE("bad input names the value") {
  const auto x = [](const World& world) { return zeros<X>(world.placement(), {2, 3, 1}); };
  for (const Long bad : {-1, 3}) {
    const std::string message = detail::text("index ", bad, " is out of range for axis 1 of [2, 3, 1]");
    CHECK(fails_with(message, 2, [&](World& world) {
      select_slices(x(world), from_values<Index>(world.placement(), {2}, {0, bad}));
    }));
    CHECK(fails_with(message, 2, [&](World& world) {
      pick(x(world), from_values<Of<3, S0, Long>>(world.placement(), {2, 1, 1}, {0, bad}));
    }));
  }
  CHECK(fails_with("the index [4, 1, 1] is longer than the input [2, 3, 1] along axis 0", 2,
                   [&](World& world) { pick(x(world), zeros<Of<3, S0, Long>>(world.placement(), {4, 1, 1})); }));
  CHECK(fails_with("k is 4, but axis 1 of [2, 3, 1] allows 0 to 3", 2, [&](World& world) { topk<1>(x(world), 4); }));
}

}  // namespace tessera::test::ops_indexing
