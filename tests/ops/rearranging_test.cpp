// Ops that reorder, repeat, cut and mask elements.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>
#include <tuple>
#include <vector>

#include <tessera/inspect/plan.hpp>
#include <tessera/ops/cat.hpp>
#include <tessera/ops/copy_slice.hpp>
#include <tessera/ops/expand.hpp>
#include <tessera/ops/masked_fill.hpp>
#include <tessera/ops/one_hot.hpp>
#include <tessera/ops/permute.hpp>
#include <tessera/ops/pixel_shuffle.hpp>
#include <tessera/ops/repeat.hpp>
#include <tessera/ops/reshape.hpp>
#include <tessera/ops/roll.hpp>
#include <tessera/ops/slice.hpp>
#include <tessera/ops/split.hpp>
#include <tessera/ops/triangle.hpp>
#include <tessera/ops/where.hpp>
#include <tessera/tensor/read.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_rearranging {

const Reference& torch() { return reference("rearranging"); }

using Long = std::int64_t;
using Rows = Of<2, S0>;
using Mask = Of<2, B, bool>;
constexpr Long row_bytes = 6 * sizeof(double);

/// Whether `call` fails on a [4, 3, 2] tensor.
Verdict refuses(const std::string& message, detail::FunctionRef<void(X&)> call) {
  return fails_with(message, 2, [&](World& world) {
    auto x = zeros<X>(world.placement(), {4, 3, 2});
    call(x);
  });
}

template <class A, class Other>
bool share_memory(const A& a, const Other& b) {
  return detail::array_of(a).data() == detail::array_of(b).data();
}

TEST_CASE("permute") {
  static_assert(Same<decltype(permute<2, 0, 1>(an<3, Nd<S0, P>>)), Of<3, Nd<S1, P>>>);
  static_assert(Same<decltype(permute<1, 0>(an<2, S0>)), Of<2, S1>>);
  static_assert(Same<decltype(permute<0, 2, 3, 1>(a_last<4, S1>)), Of<4, S3>>);
  static_assert(Same<decltype(permute<0, -1, 1, 2>(an<4, S0>)), LastOf<4, S0>>);
  CHECK(check_dtypes<X>(torch(), "permute", [](auto x) { return permute<-1, 0, 1>(x); }));
  CHECK(check_double<X>(torch(), "permute_inner", [](auto x) { return permute<0, 2, 1>(x); }));
  CHECK(check_double<Last>(torch(), "permute_inner", [](auto x) { return permute<0, 2, 1>(x); }));
  CHECK(sweep(detail::PermuteFor<X, -1, 0, 1>{}, {sample({4, 3, 2})}));
  CHECK(sweep(detail::PermuteFor<Last, 0, 2, 1>{}, {sample({4, 3, 2})}));
}

TEST_CASE("reshape") {
  static_assert(Same<decltype(reshape<4>(an<3, S2>, {2, 3, -1, 1})), Of<4, S2>>);
  static_assert(Same<decltype(reshape(a_last<3, Nd<S0, S2>>, {-1, 2})), Of<2, Nd<S0, S1>>>);
  static_assert(Same<decltype(reshape<0>(an<2, S0>, {})), Of<0, B>>);
  static_assert(Same<decltype(reshape<1>(an<2, P>, {-1})), Of<1, P>>);
  CHECK(check_dtypes<X>(torch(), "reshape", [](auto x) { return reshape<2>(x, {3, -1}); }));
  CHECK(check_double<Last>(torch(), "reshape", [](auto x) { return reshape(x, {3, -1}); }));
  const auto sweeps = []<int N>(const detail::Dims& from, const Shape<N>& to) {
    return sweep<X>([&](Variables x) { return detail::ReshapeFor<X, N>{to}.run(x[0]); }, {sample(from)});
  };
  CHECK(sweeps({4, 3, 2}, Shape<2>{3, -1}));
  CHECK(sweeps({4, 3, 2}, Shape<2>{12, 2}));
  CHECK(sweeps({2, 6, 4}, Shape<3>{2, 4, 6}));
  CHECK(sweeps({4, 0, 2}, Shape<2>{0, 5}));
  CHECK(sweeps({1, 1, 1}, Shape<0>{}));
  CHECK(refuses("reshape: [4, 3, 2] has 24 elements, and cannot become [5, -1]", [](X& x) { reshape<2>(x, {5, -1}); }));
  CHECK(refuses("reshape: the extents [-1, -1] must not be negative", [](X& x) { reshape<2>(x, {-1, -1}); }));
  CHECK(refuses("NoImplicitCommunication forbids", [](X& x) {
    const NoImplicitCommunication guard;
    reshape<2>(x, {3, -1});
  }));
}

TEST_CASE("reshape and a permute that moves nothing share memory until a write") {
  on_ranks(1, [](World& world) {
    auto x = arange<X>(world.placement(), {2, 1, 2});
    const auto rows = reshape<2>(x, {1, -1});
    expect(share_memory(rows, x) && share_memory(permute<0, 2, 1>(x), x));
    copy_slice_<0>(x, 0, zeros<X>(world.placement(), {1, 1, 2}));
    expect(compare(values_of(rows), {{1, 4}, {0, 1, 2, 3}}));
  });
}

TEST_CASE("roll and flip") {
  static_assert(plan_of<decltype(roll<0>(placeholder<X>(), 1))>.count(Collective::exchange) == 1);
  static_assert(!plan_of<decltype(flip<1, 2>(placeholder<X>()))>.communicates());
  CHECK(check_dtypes<X>(torch(), "roll", [](auto x) { return roll<0, -2>(x, {-1, 5}); }));
  CHECK(check_double<X>(torch(), "flip", [](auto x) { return flip<0, 2>(x); }));
  CHECK(sweep(detail::RollFor<X, 0, 1>{{-1, 5, 0}}, {sample({4, 3, 2})}));
  CHECK(sweep(detail::RollFor<X, 0, 1>{{3, 0, 0}}, {sample({7, 1, 2})}));
  CHECK(sweep(detail::RollFor<X, 0, 1>{{3, 1, 0}}, {sample({2, 0, 2})}));
  CHECK(sweep(detail::FlipFor<Last, 0, 2>{}, {sample({4, 2, 5})}));
  CHECK(refuses("NoImplicitCommunication forbids", [](X& x) {
    const NoImplicitCommunication guard;
    roll<0, 1>(x, {1, 0});
  }));
}

TEST_CASE("a slice with a negative step is Python's") {
  CHECK(check_double<X>(torch(), "slice_back", [](auto x) { return slice<0>(x, -2, 0, -2); }));
  on_ranks(3, [](World& world) {
    constexpr Long least = std::numeric_limits<Long>::min(), most = std::numeric_limits<Long>::max();
    const auto x = arange<X>(world.placement(), {5, 1, 1});
    const auto picks = [&](Long start, Long stop, Long step) { return values_of(slice<0>(x, start, stop, step)).data; };
    expect(picks(most, least, -1) == std::vector<double>{4, 3, 2, 1, 0});
    expect(picks(-1, -6, -3) == std::vector<double>{4, 1});
    expect(picks(3, -5, least) == std::vector<double>{3});
    expect(picks(1, 3, -1).empty() && picks(-6, least, -1).empty() && picks(2, -1, -1).empty());
  });
}

TEST_CASE("expand and meshgrid") {
  static_assert(Same<decltype(expand<3>(an<2, S0>, {2, -1, 3})), Of<3, S1>>);
  static_assert(Same<decltype(expand(a_last<3, P>, {2, -1, 3})), LastOf<3, P>>);
  static_assert(Same<decltype(meshgrid(an<1, B>, an<1, S0, Long>)), std::tuple<Of<2, B>, Of<2, S1, Long>>>);
  CHECK(check_dtypes<Rows>(torch(), "expand", [](auto x) { return expand(x, {2, -1, 3}); }));
  CHECK(check_double<Of<1, S0>, Of<1, B>>(torch(), "meshgrid", [](auto a, auto b) {
    const auto [rows, columns] = meshgrid(a, b);
    return cat<0>(rows, columns);
  }));
  CHECK(sweep(detail::ExpandFor<Rows, 3>{{2, -1, 3}}, {sample({4, 1})}));
  CHECK(sweep(detail::ExpandFor<Rows, 3>{{2, 3, -1}}, {sample({1, 32})}));
  CHECK(check_gradients(detail::checks::below_types(detail::ExpandFor<Rows, 3>{{2, 3, -1}}), {sample({1, 32})}));
  CHECK(sweep(detail::ExpandFor<Rows, 3>{{1, 0, 1}}, {sample({1, 1})}));
  CHECK(sweep(detail::Expand<ShardOf<Of<1, B>>, 2, 0>{{3, 2}}, {sample({3})}));
  CHECK(refuses("expand: [4, 3, 2] cannot become [8, -1, 2]", [](X& x) { expand(x, {8, -1, 2}); }));
}

TEST_CASE("repeat and repeat_interleave") {
  static_assert(Same<decltype(repeat(an<2, S0>, {2, 1, 1})), Of<3, S1>>);
  static_assert(Same<decltype(repeat_interleave<1>(a_last<3, S1>, 2)), Last>);
  CHECK(check_double<Rows>(torch(), "repeat", [](auto x) { return repeat(x, {2, 3, 2}); }));
  CHECK(check_dtypes<X>(torch(), "repeat_interleave", [](auto x) { return repeat_interleave<0>(x, 2); }));
  for (const auto& [x, times] : {std::tuple{sample({2, 3, 2}), 3}, {sample({2, 1, 2}), 3}, {sample({2, 3, 2}), 0}}) {
    CHECK(sweep(detail::Repeat<ShardOf<Last>, false>{{1, times, 1}}, {x}));
    CHECK(sweep(detail::Repeat<ShardOf<X>, true>{{1, times, 1}}, {x}));
  }
  CHECK(check_double<Of<4, S2>>(torch(), "repeat_all", [](auto x) { return repeat(x, {2, 2, 2, 2}); }));
  CHECK(refuses("repeat: the counts [1, -1, 1] must not be negative", [](X& x) { repeat(x, {1, -1, 1}); }));
  CHECK(refuses("repeat_interleave: axis 1 of [4, 3, 2] cannot be repeated -2 times",
                [](X& x) { repeat_interleave<1>(x, -2); }));
}

TEST_CASE("split, chunk and unbind") {
  const auto reversed = [](auto parts) {
    std::reverse(parts.begin(), parts.end());
    return cat<0>(parts);
  };
  CHECK(check_double<X>(torch(), "split", [](auto x) {
    const auto parts = split<0>(x, {1, 0, 4, 2});
    return cat<0>(parts[3], parts[1]);
  }));
  CHECK(check_double<X>(torch(), "split_size", [&](auto x) { return reversed(split<0>(x, 3)); }));
  CHECK(check_double<X>(torch(), "chunk", [&](auto x) { return reversed(chunk<0>(x, 4)); }));
  CHECK(check_double<X>(torch(), "unbind", [&](auto x) {
    const auto [a, b, c] = unbind<1, 3>(x);
    return reversed(std::vector{a, b, c});
  }));
  CHECK(check_double<Last>(torch(), "unbind", [&](auto x) { return reversed(unbind<1>(x)); }));
  CHECK(sweep<X>(
      [](Variables x) {
        const auto parts = detail::Splitting<Device>::of("split", *x[0], 0, std::vector<Long>{1, 0, 4, 2});
        return apply_below_types(detail::CatFor<0, X, X>({2, 4}), parts[3], parts[2]);
      },
      {sample({7, 3, 2})}));
  on_ranks(1, [](World& world) {  // Long enough to be copied in several blocks.
    const auto x = arange<X>(world.placement(), {3, 2, 30000});
    expect(compare(values_of(cat<0>(chunk<1>(x, 2))), values_of(cat<0>(slice<1>(x, 0, 1), slice<1>(x, 1)))));
  });
  CHECK(refuses("split: the sizes [5, -1] do not fit axis 0 of [4, 3, 2]", [](X& x) { split<0>(x, {5, -1}); }));
  CHECK(refuses("split: the size is 0", [](X& x) { split<0>(x, 0); }));
  CHECK(refuses("chunk: the number of chunks is 0", [](X& x) { chunk<0>(x, 0); }));
  CHECK(refuses("chunk: axis 0 of [4, 3, 2] gives 2 parts, not 3", [](X& x) { chunk<0, 3>(x); }));
}

TEST_CASE("tril and triu") {
  CHECK(check_dtypes<Of<3, S1>>(torch(), "tril", [](auto x) { return tril(x, -1); }));
  CHECK(check_double<Of<3, S2>>(torch(), "triu", [](auto x) { return triu(x, 1); }));
  CHECK(sweep(detail::Triangle<ShardOf<X>, false>{1}, {sample({2, 3, 4})}));
  CHECK(sweep(detail::Triangle<ShardOf<Last>, true>{-1}, {sample({2, 4, 3})}));
  on_ranks(1, [](World& world) {
    const auto x = full<X>(world.placement(), {1, 2, 2}, std::nan(""));
    expect(compare(values_of(tril(x, std::numeric_limits<Long>::min())), {{1, 2, 2}, {0, 0, 0, 0}}));
  });
}

TEST_CASE("pixel_shuffle and pixel_unshuffle") {
  CHECK(check_double<X>(torch(), "pixel_shuffle", [](auto x) { return pixel_shuffle(x, 2); }));
  CHECK(check_double<Last>(torch(), "pixel_unshuffle", [](auto x) { return pixel_unshuffle(x, 2); }));
  CHECK(sweep(detail::PixelShuffle<ShardOf<X>, true>{2}, {sample({8, 3, 2})}));
  CHECK(sweep(detail::PixelShuffle<ShardOf<Last>, false>{2}, {sample({2, 6, 4})}));
  CHECK(refuses("pixel_shuffle: with a factor of 3, the channels of [4, 3, 2] must be multiples of 9",
                [](X& x) { pixel_shuffle(x, 3); }));
  CHECK(refuses("pixel_shuffle: the factor is 0", [](X& x) { pixel_shuffle(x, 0); }));
}

TEST_CASE("copy_slice_") {
  const auto written = [](auto x, auto source) {
    auto y = clone(x);
    return copy_slice_<0>(y, -4, source);
  };
  CHECK(check_dtypes<X, X>(torch(), "copy_slice", written));
  CHECK(check_double<X, LastOf<3, B>>(torch(), "copy_slice", written));
  CHECK(sweep(detail::CopySliceFor<X, X, 0>{1}, {sample({5, 3, 2}), sample({3, 3, 2}, 1)}));
  CHECK(sweep(detail::CopySliceFor<X, X, 0>{2}, {sample({2, 1, 2}), sample({0, 1, 2}, 1)}));
  CHECK(refuses("copy_slice_: 4 elements from 1 on do not fit axis 0 of [4, 3, 2]",
                [](X& x) { copy_slice_<0>(x, 1, clone(x)); }));
  CHECK(refuses("the source [4, 1, 2] and the target [4, 3, 2] must agree except along axis 0",
                [](X& x) { copy_slice_<0>(x, 0, zeros<X>(x.placement(), {4, 1, 2})); }));
}

TEST_CASE("masked_fill, where of two numbers and one_hot") {
  static_assert(Same<decltype(masked_fill(an<3, P>, an<2, B, bool>, 0)), Of<3, P>>);
  static_assert(Same<decltype(where(an<2, S1, bool>, 0, 0.5)), Of<2, S1, float>>);
  static_assert(Same<decltype(where(an<2, S1, bool>, 0, 1)), Of<2, S1, Long>>);
  static_assert(Same<decltype(one_hot(an<1, S0, Long>, 3)), Of<2, S0, Long>>);
  CHECK(check_dtypes<X, Mask>(torch(), "masked_fill", [](auto x, auto mask) { return masked_fill(x, mask, -3); }));
  CHECK(check_double<X, Mask>(torch(), "masked_fill", [](auto x, auto mask) {
    auto y = clone(x);
    return masked_fill_(y, mask, -3);
  }));
  CHECK(check_double<Mask>(torch(), "where_numbers", [](auto mask) { return where<double>(mask, 0.5, -3); }));
  CHECK(check_double<Of<2, S0, Long>>(torch(), "one_hot", [](auto labels) { return one_hot(labels, 4); }));
  CHECK(sweep(detail::MaskedFillFor<X, Mask>{-3}, {sample({4, 3, 2}), integers({3, 1}, 0, 1)}));
  CHECK(sweep(detail::WhereNumbersFor<double, Mask, int, int>{{2, 3}}, {integers({3, 2}, 0, 1)}));
  CHECK(sweep(detail::OneHot<Device, Long, 2>{4}, {integers({3, 2}, 0, 3)}));
  CHECK(refuses("masked_fill: the mask [2, 2] does not broadcast to [4, 3, 2]",
                [](X& x) { masked_fill(x, zeros<Mask>(x.placement(), {2, 2}), 0); }));
  CHECK(refuses("one_hot: index 4 is out of range for axis 2 of [2, 1, 4]",
                [](X& x) { one_hot(full<Of<2, S0, Long>>(x.placement(), {2, 1}, 4), 4); }));
}

TEST_CASE("windows of a split batch, and the heads of split channels, send nothing") {
  on_ranks(3, [](World& world) {
    const auto images = leaf<Of<4, S0>>(world, sample({4, 4, 4, 2}));
    const auto channels = leaf<Of<3, S2>>(world, sample({2, 2, 6}));
    const Traffic traffic = traffic_of(world, [&] {
      const auto tiles = permute<0, 1, 3, 2, 4, 5>(reshape<6>(roll<1, 2>(images, {-1, -1}), {4, 2, 2, 2, 2, 2}));
      backward_ones(reshape<4>(reshape<3>(tiles, {-1, 4, 2}), {4, 4, 4, 2}));
      backward_ones(reshape<2>(reshape<3>(reshape<4>(channels, {2, 2, 3, 2}), {2, 2, 6}), {4, 6}));
    });
    expect(traffic.calls() == 0);
  });
}

TEST_CASE("along a split axis, only the elements that change rank are sent") {
  on_ranks(3, [](World& world) {
    const auto all = world.placement();
    auto x = zeros<X>(all, {9, 3, 2});
    const auto sends = [&](Long rows, detail::FunctionRef<void()> step) {
      return consists_of(traffic_of(world, step), 1, Collective::exchange, rows * row_bytes);
    };
    expect(sends(1, [&] { roll<0, 1>(x, {-1, 1}); }));
    expect(sends(world.rank() == 1 ? 0 : 3, [&] { flip<0>(x); }));
    expect(sends(world.rank() == 1 ? 6 : 3, [&] { repeat(x, {2, 1, 1}); }));
    expect(sends(world.rank() == 1 ? 0 : 1, [&] { copy_slice_<0>(x, 3, zeros<X>(all, {3, 3, 2})); }));
    const auto y = leaf<X>(world, sample({7, 3, 2}));
    const Traffic others = traffic_of(world, [&] {
      copy_slice_<0>(x, 3, zeros<LastOf<3, B>>(all, {3, 3, 2}));
      backward_ones(tril(repeat_interleave<0>(chunk<0>(y, 2)[1], 2)));
    });
    expect(others.calls() == 0);
  });
}

}  // namespace tessera::test::ops_rearranging
