// Ops that write by index, select by value, sort and count.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numeric>
#include <string>
#include <vector>

#include <tessera/ops/bincount.hpp>
#include <tessera/ops/index_put.hpp>
#include <tessera/ops/masked_select.hpp>
#include <tessera/ops/nms.hpp>
#include <tessera/ops/repeat.hpp>
#include <tessera/ops/scatter.hpp>
#include <tessera/ops/searchsorted.hpp>
#include <tessera/ops/sort.hpp>
#include <tessera/tensor/read.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_scattering {

const Reference& torch() { return reference("scattering"); }

using Long = std::int64_t;
using Index = Of<1, B, Long>;
using Indices = Of<3, S0, Long>;
using Mask = Of<2, B, bool>;
using Own = Of<1, Local>;
using OwnIndex = Of<1, Local, Long>;
constexpr double nan = std::numeric_limits<double>::quiet_NaN(), infinity = std::numeric_limits<double>::infinity();

/// Whether `call` fails on a [2, 4, 3] tensor.
Verdict refuses(const std::string& message, detail::FunctionRef<void(X&, const Placement<1>&)> call) {
  return fails_with(message, 2, [&](World& world) {
    auto x = zeros<X>(world.placement(), {2, 4, 3});
    call(x, world.placement());
  });
}

TEST_CASE("scatter, scatter_add and index_add") {
  static_assert(Same<decltype(scatter<1>(an<3, S1>, an<3, B, Long>, 1)), Of<3, S1>>);
  static_assert(Same<decltype(scatter_add<0>(an<2, B>, an<2, S0, Long>, an<2, S0>)), Of<2, P>>);
  static_assert(Same<decltype(index_add<0>(an<2, B>, an<1, S0, Long>, an<2, S0>)), Of<2, P>>);
  static_assert(Same<decltype(index_add<1>(an<2, S0>, an<1, B, Long>, an<2, B>)), Of<2, S0>>);
  CHECK(check_double<X, X, Indices>(torch(), "scatter",
                                    [](auto x, auto source, auto index) { return scatter<1>(x, index, source); }));
  CHECK(check_double<X, Indices>(torch(), "scatter_number", [](auto x, auto index) {
    auto y = clone(x);
    return scatter_<1>(y, index, 7);
  }));
  CHECK(check_double<X, X, Indices>(torch(), "scatter_add",
                                    [](auto x, auto source, auto index) { return scatter_add<1>(x, index, source); }));
  CHECK(check_dtypes<X, X, Index>(torch(), "index_add",
                                  [](auto x, auto source, auto index) { return index_add<1>(x, index, source); }));

  const Values x = sample({2, 4, 3}), source = sample({2, 5, 3}, 1), index = integers({2, 5, 3}, 0, 3);
  CHECK(sweep(detail::ScatterFor<X, 1, false>{}, {x, index, source}));
  CHECK(sweep(detail::ScatterFor<Last, 1, true>{}, {x, index, source}));
  CHECK(sweep(detail::ScatterFor<X, 1, true, true>{}, {x, integers({5}, 0, 3), source}));
  CHECK(check_gradients(on<X, X, Indices>([](auto y, auto values, auto at) { return scatter<1>(y, at, values); }),
                        {x, source, index}));

  CHECK(refuses("scatter: index -1 is out of range for axis 1 of [2, 4, 3]",
                [](X& y, const auto& all) { scatter<1>(y, full<Indices>(all, {2, 1, 3}, -1), 0); }));
  CHECK(refuses("scatter_add: the index [1, 4, 3] and the target [2, 4, 3] must agree except along axis 1",
                [](X& y, const auto& all) { scatter_add<1>(y, zeros<Indices>(all, {1, 4, 3}), y); }));
  CHECK(refuses("index_add: the source is [2, 4, 3], but the index [5] and the target [2, 4, 3] need [2, 5, 3]",
                [](X& y, const auto& all) { index_add<1>(y, zeros<Index>(all, {5}), y); }));
}

TEST_CASE("a bad index leaves the target of an in-place scatter as it was" * doctest::skip(Device::asynchronous)) {
  on_ranks(1, [](World& world) {
    const auto all = world.placement();
    for (const bool records : {false, true}) {
      auto leaf = ones<X>(all, {1, 3, 1});
      leaf.set_requires_grad(records);
      X target = clone(leaf);
      CHECK_THROWS_AS(scatter_<1>(target, from_values<Indices>(all, {1, 2, 1}, {0, 3}), 7), Error);
      expect(values_of(target).data == std::vector<double>{1, 1, 1});
    }
  });
}

TEST_CASE("values for one place come in the order of the index") {
  on_ranks(1, [](World& world) {
    const auto all = world.placement();
    constexpr Long count = 300;
    const Values terms = sample({1, count, 1}, 0, -1e6, 1e6), places = integers({1, count, 1}, 0, 1);
    Values sums{{1, 2, 1}, {0.1, 0.1}}, last = sums;
    for (std::size_t i = 0; i < terms.data.size(); ++i) {
      sums.data[static_cast<std::size_t>(places.data[i])] += terms.data[i] / 3;
      last.data[static_cast<std::size_t>(places.data[i])] = terms.data[i] / 3;
    }
    Values thirds = terms;
    for (double& term : thirds.data) term /= 3;
    const auto x = full<X>(all, {1, 2, 1}, 0.1), source = make_tensor<X>(all, thirds);
    expect(compare(values_of(scatter_add<1>(x, make_tensor<Indices>(all, places), source)), sums));
    expect(compare(values_of(scatter<1>(x, make_tensor<Indices>(all, places), source)), last));

    using Halves = Of<3, S0, Half>;
    const auto many =
        index_add<1>(zeros<Halves>(all, {1, 1, 1}), zeros<Index>(all, {2100}), ones<Halves>(all, {1, 2100, 1}));
    expect(compare(values_of(many), {{1, 1, 1}, {2100}}));

    auto y = arange<X>(all, {1, 3, 1});
    index_add_<1>(y, from_values<Index>(all, {3}, {1, 2, 0}), y);
    expect(compare(values_of(y), {{1, 3, 1}, {2, 1, 3}}));
  });
}

TEST_CASE("index_put_") {
  const auto put = [](bool accumulate) {
    return [=](auto x, auto values, auto i, auto j) {
      auto y = clone(x);
      return index_put_(y, {i, j}, values, {.accumulate = accumulate});
    };
  };
  CHECK(check_double<X, Of<1, B>, Index, Index>(torch(), "index_put", put(false)));
  CHECK(check_double<Last, Of<2, B>, Index, Index>(torch(), "index_put_add", put(true)));
  const std::vector<Values> operands{sample({2, 4, 3}), integers({2, 5}, -2, 1), sample({5, 3}, 1)};
  CHECK(test::sweep(detail::IndexPut<ShardOf<X>, 2>(true), operands));
  CHECK(test::sweep(detail::IndexPut<ShardOf<Last>, 2>(false), operands));

  CHECK(refuses("index_put_: index -5 is out of range for axis 1 of [2, 4, 3]", [](X& x, const auto& all) {
    index_put_(x, {zeros<Index>(all, {2}), from_values<Index>(all, {2}, {3, -5})}, 1);
  }));
  CHECK(refuses("index_put_: the indices are [2] and [3]",
                [](X& x, const auto& all) { index_put_(x, {zeros<Index>(all, {2}), zeros<Index>(all, {3})}, 1); }));
  CHECK(refuses("index_put_: the values [2] do not broadcast to [2, 3]", [](X& x, const auto& all) {
    index_put_(x, {zeros<Index>(all, {2}), zeros<Index>(all, {2})}, zeros<Of<1, B>>(all, {2}));
  }));
}

TEST_CASE("masked_select, nonzero and repeat_interleave by counts") {
  static_assert(Same<decltype(masked_select(a_last<3, Nd<S2, P>>, an<2, Nd<B, B>, bool>)), Of<1, Nd<S0, B>>>);
  static_assert(Same<decltype(masked_select(an<2, B>, an<2, Local, bool>)), Own>);
  static_assert(Same<decltype(nonzero(an<3, S1>)), Of<2, S0, Long>>);
  const auto select = [](auto x, auto mask) { return masked_select(x, mask); };
  CHECK(check_dtypes<X, Mask>(torch(), "masked_select", select));
  CHECK(check_double<Last>(torch(), "nonzero", [](auto x) { return nonzero(x); }));
  CHECK(check_double<X, Of<1, S0, Long>>(torch(), "repeat_by_counts",
                                         [](auto x, auto counts) { return repeat_interleave<1>(x, counts); }));

  using Truths = Of<3, S0, bool>;
  const auto selection = [](Variables x) {
    using Op = detail::SelectionFor<X, Truths>;
    const auto rows = Op::by_rows(x[0], x[1]->array->distribution().sbp);
    return Op::select(rows, apply_below_types(Op{}, rows, x[1])->array);
  };
  const auto coordinates = [](Variables x) {
    const auto rows = detail::NonzeroOf<Truths>::by_rows(x[0], x[0]->array->distribution().sbp);
    return detail::NonzeroOf<Truths>::select(rows, rows->array);
  };
  CHECK(sweep<X, Truths>(selection, {sample({4, 3, 2}), integers({4, 3, 1}, 0, 1)}));
  CHECK(sweep<X, Truths>(selection, {sample({3, 3, 2}), integers({1, 1, 2}, 0, 0)}));
  CHECK(sweep<Truths>(coordinates, {integers({3, 4, 2}, 0, 1)}));

  CHECK(refuses("masked_select: the mask [2, 3] does not broadcast to [2, 4, 3]",
                [](X& x, const auto& all) { masked_select(x, zeros<Mask>(all, {2, 3})); }));
  CHECK(refuses("repeat_interleave: slice 0 cannot be repeated -1 times",
                [](X& x, const auto& all) { repeat_interleave<1>(x, full<Of<1, S0, Long>>(all, {4}, -1)); }));
}

TEST_CASE("a selection from many blocks keeps its order") {
  on_ranks(2, [](World& world) {
    const Values marks = integers({3, 1, 3001}, 0, 1);
    const auto mask = make_tensor<Of<3, S0, bool>>(world.placement(), marks);
    std::vector<double> wanted;
    for (std::size_t i = 0; i < marks.data.size(); ++i)
      if (marks.data[i] != 0) wanted.push_back(static_cast<double>(i));
    expect(values_of(masked_select(arange<X>(world.placement(), {3, 1, 3001}), mask)).data == wanted);
  });
}

TEST_CASE("sort and argsort") {
  static_assert(Same<decltype(sort(an<2, S0>).values), Of<2, S0>>);
  static_assert(Same<decltype(argsort<0>(an<2, S0>)), Of<2, S1, Long>>);
  CHECK(check_double<X>(torch(), "sort", [](auto x) { return sort<1>(x).values; }));
  CHECK(check_double<Last>(torch(), "argsort", [](auto x) { return argsort<1>(x, {.descending = true}); }));
  CHECK(sweep(detail::TopIndicesFor<X, 1>{4, false}, {integers({2, 4, 3}, 0, 2)}));
}

TEST_CASE("topk along a split axis sends only each rank's best") {
  on_ranks(3, [](World& world) {
    const auto all = world.placement();
    const Values values = integers({3, 90, 1}, 0, 20);
    const auto whole = leaf<X>(world, values);
    const auto parts = leaf<Of<3, S1>>(world, values);
    for (const Long start : {0, 59, 61}) {  // Even shards, one with a single value, and empty ones.
      const auto wanted = topk<1>(slice<1>(whole, start), 2, {.largest = start != 59});
      const auto found = topk<1>(slice<1>(parts, start), 2, {.largest = start != 59});
      expect(compare(values_of(found.values), values_of(wanted.values)));
      expect(compare(values_of(found.indices), values_of(wanted.indices)));
      backward(wanted.values, arange<X>(all, {3, 2, 1}));
      backward(found.values, arange<X>(all, {3, 2, 1}));
    }
    expect(compare(values_of(parts.grad()), values_of(whole.grad())));
    // Two values and two indices of one row go to each of two peers.
    expect(consists_of(traffic_of(world, [&] { topk<1>(parts, 2); }), 2, Collective::all_to_all, 2 * 2 * 16));
  });
}

/// Compares `topk` of a vector with a stable sort, for several `k` and both directions.
template <class T>
void check_order(std::vector<double> values) {
  const auto x = from_values<Of<1, Local, T>>({values.size()}, values);
  const std::vector<T> held = to_vector(x);
  values.assign(held.begin(), held.end());
  const auto below = [](double a, double b) { return a < b || (!std::isnan(a) && std::isnan(b)); };
  for (const bool largest : {false, true}) {
    std::vector<Long> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](Long i, Long j) {
      const double a = values[static_cast<std::size_t>(largest ? j : i)];
      const double b = values[static_cast<std::size_t>(largest ? i : j)];
      return below(a, b) || (i < j && !below(b, a));
    });
    for (const Long k : {Long{1}, Long{7}, Long{40}, Long{std::ssize(values)}})
      expect(to_vector(topk<0>(x, k, {.largest = largest}).indices) == std::vector(order.begin(), order.begin() + k));
  }
}

TEST_CASE("long lines are sorted stably, with NaN last and both zeros equal") {
  on_ranks(1, [](World& /*world*/) {
    std::vector<double> ties = integers({700}, -200, 200).data, odd = sample({700}).data;
    for (const double special : {nan, -nan, infinity, -infinity, 0.0, -0.0, 0.0})
      odd.insert(odd.begin() + std::ssize(odd) * 5 % 701, special);
    check_order<float>(odd);
    check_order<Long>(ties);
    std::sort(ties.begin(), ties.end());
    check_order<float>(ties);
    std::fill_n(odd.begin(), 690, nan);
    check_order<float>(odd);
  });
}

TEST_CASE("searchsorted") {
  static_assert(Same<decltype(searchsorted(an<1, S0>, an<2, S0>)), Of<2, S0, Long>>);
  static_assert(Same<decltype(searchsorted(an<1, S0>, an<2, B>)), Of<2, P, Long>>);
  CHECK(
      check_double<Of<1, S0>, X>(torch(), "searchsorted", [](auto sorted, auto x) { return searchsorted(sorted, x); }));
  CHECK(check_double<X, X>(torch(), "searchsorted_rows",
                           [](auto sorted, auto x) { return searchsorted(sorted, x, {.right = true}); }));
  // Equal elements stay sorted when the sweep rotates them, and sums of random summands only come near a tie.
  const Values x = sample({2, 4, 3});
  CHECK(sweep(detail::SearchsortedFor<Of<1, B>, X>{false}, {x, {{5}, {-1.01, 0.01, 0.01, 1.01, 1.51}}}));
  CHECK(sweep(detail::SearchsortedFor<X, X>{true},
              {sample({2, 1, 4}), {{2, 1, 3}, {-1.01, 0.01, 1.01, 0.51, 0.61, 1.9}}}));
  on_ranks(1, [](World& world) {
    const auto all = world.placement();
    const auto sorted = from_values<Of<1, S0>>(all, {4}, {-infinity, 1, nan, nan});
    const auto values = from_values<X>(all, {1, 1, 3}, {nan, infinity, -infinity});
    expect(values_of(searchsorted(sorted, values)).data == std::vector<double>{2, 2, 0});
    expect(values_of(searchsorted(sorted, values, {.right = true})).data == std::vector<double>{4, 2, 1});
  });
  CHECK(refuses("searchsorted: the sorted rows [2, 3, 3] and the values [2, 4, 3] must agree",
                [](X& y, const auto& all) { searchsorted(zeros<X>(all, {2, 3, 3}), y); }));
}

TEST_CASE("bincount") {
  using Labels = Of<1, S0, Long>;
  static_assert(Same<decltype(bincount(an<1, S0, Long>)), Of<1, P, Long>>);
  const auto weighted = [](auto weights, auto x) { return bincount(x, weights, {.minlength = 7}); };
  CHECK(check_double<Labels>(torch(), "bincount", [](auto x) { return bincount(x); }));
  CHECK(check_double<Of<1, S0>, Labels>(torch(), "bincount_weights",
                                        [&](auto weights, auto x) { return weighted(detach(weights), x); }));
  CHECK(check_gradients(on<Of<1, S0>, Labels>(weighted), {sample({6}), integers({6}, 0, 3)}));
  CHECK(sweep(detail::Bincount<Device>{5}, {integers({3}, 0, 3)}));
  CHECK(sweep(detail::WeightedBincount<Device, double>{5}, {integers({6}, 0, 3), sample({6})}));
  on_ranks(3, [](World& world) {
    expect(bincount(zeros<Labels>(world.placement(), {0}), {.minlength = 2}).shape() == Shape<1>{2});
    expect(compare(values_of(bincount(full<Labels>(world.placement({2, 0}), {3}, 1))), {{2}, {0, 3}}));
  });
  CHECK(refuses("bincount: a value is -2",
                [](X& /*x*/, const auto& all) { bincount(from_values<Labels>(all, {2}, {1, -2})); }));
  CHECK(refuses("bincount: minlength is -1",
                [](X& /*x*/, const auto& all) { bincount(zeros<Labels>(all, {2}), {.minlength = -1}); }));
}

TEST_CASE("batched_nms equals torchvision's") {
  using Boxes = Of<2, S0>;
  using Scores = Of<1, S0>;
  CHECK(check_double<Boxes, Scores, Index>(torch(), "batched_nms", [](auto boxes, auto scores, auto classes) {
    return batched_nms(boxes, scores, classes, 0.3);
  }));
  CHECK(refuses("batched_nms: the boxes are [2, 4] but the classes are [3]", [](X& /*x*/, const auto& all) {
    batched_nms(zeros<Boxes>(all, {2, 4}), zeros<Scores>(all, {2}), zeros<Index>(all, {3}), 0.5);
  }));
}

TEST_CASE("along a split axis, writes and counts send nothing, and selections only their sizes") {
  on_ranks(3, [](World& world) {
    const auto all = world.placement();
    auto x = ones<Of<3, S1>>(all, {2, 7, 3});
    const auto rows = ones<X>(all, {7, 4, 3});
    const auto index = zeros<Index>(all, {7});
    const Traffic writes = traffic_of(world, [&] {
      index_add<1>(zeros<Of<3, B>>(all, {2, 5, 3}), to_global<S0>(index), x);
      scatter<1>(x, zeros<Of<3, B, Long>>(all, {2, 1, 3}), 5);
      index_put_(x, {index, index}, 1);
      searchsorted(arange<Of<1, S0>>(all, {7}), ones<Of<3, B>>(all, {2, 7, 3}));
      sort<1>(rows);
    });
    expect(writes.calls() == 0);
    // To each of two peers, the extents of this rank's result and whether it needs a gradient.
    expect(consists_of(traffic_of(world, [&] { masked_select(rows, ones<Mask>(all, {4, 3})); }), 1,
                       Collective::metadata, 2 * 16));
    expect(consists_of(traffic_of(world, [&] { nonzero(rows); }), 1, Collective::metadata, 2 * 24));
    const Traffic counting = traffic_of(world, [&] { bincount(to_global<S0>(index)); });
    expect(counting.calls() == 1 && counting.bytes() <= 16);
  });
}

}  // namespace tessera::test::ops_scattering
