#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <tessera/ops/bernoulli.hpp>
#include <tessera/ops/multinomial.hpp>
#include <tessera/tensor/random.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_random {

using Index = std::int64_t;
using Weights = Of<2, S1, float>;

/// Whether `count` of `trials` lies within five standard deviations of its expected share.
bool is_likely(double count, double trials, double chance) {
  return std::abs(count - trials * chance) <= 5 * std::sqrt(trials * chance * (1 - chance));
}

template <class Matrix, class Vector>
std::vector<Values> drawn(int ranks) {
  std::vector<Values> all;
  on_ranks(ranks, [&](World& world) {
    std::vector<Values> mine;
    const auto keep = [&](const auto& make) {
      auto x = make();
      expect(traffic_of(world, [&] { x = make(); }).calls() == 0);
      mine.push_back(values_of(x));
    };
    const auto like = ones<Matrix>(world.placement(), {2, 101});
    keep([&] { return rand_like(like); });
    keep([&] { return randn_like(like); });
    keep([&] { return randint_like(like, -5, 7); });
    keep([&] { return bernoulli(like, 0.25); });
    keep([&] { return randperm<Vector>(world.placement(), 301); });
    keep([&] { return randint<Vector>(world.placement(), {2}, 0, Index{1} << 50); });
    keep([&] { return eye<Matrix>(world.placement(), {5, 4}); });
    keep([&] { return linspace<WithDtype<Vector, float>>(world.placement(), -1, 2, 7); });
    if (world.rank() == 0) all = mine;
  });
  return all;
}

TEST_CASE("new tensors have one device's bits in any layout, and no rank communicates") {
  const auto want = drawn<Weights, Of<1, S0, Index>>(1);
  for (const auto& got : {drawn<Weights, Of<1, S0, Index>>(3), drawn<Of<2, S0, float>, Of<1, P, Index>>(3)})
    for (std::size_t i = 0; i < want.size(); ++i) CHECK(compare(got[i], want[i]));
  CHECK(compare(want[6], {{5, 4}, {1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0}}));
  CHECK(compare(want[7], {{7}, {-1, -0.5, 0, 0.5, 1, 1.5, 2}}));
}

TEST_CASE("the _like forms draw what rand and randn do, in any format") {
  std::vector<Values> values;
  using Maps = LastOf<3, S0, float>;
  for (const bool like : {false, true}) {
    on_ranks(1, [&](World& world) {
      const auto x = zeros<Maps>(world.placement(), {3, 5, 7});
      values.push_back(values_of(like ? rand_like(x) : rand<Maps>(world.placement(), x.shape())));
      values.push_back(values_of(like ? randn_like(x) : randn<Maps>(world.placement(), x.shape())));
    });
  }
  CHECK(compare(values[2], values[0]));
  CHECK(compare(values[3], values[1], 2e-6));
}

TEST_CASE("small cases, and Local tensors") {
  on_ranks(2, [](World& /*world*/) {
    using Line = Of<1, Local, float>;
    expect(compare(shard_values(detail::array_of(linspace<Line>(3, 5, 1))), {{1}, {3}}));
    expect(linspace<Line>(3, 5, 0).shape()[0] == 0 && randperm<Line>(0).shape()[0] == 0);
    const auto unit = eye<Of<2, Local, bool>>(2);
    expect(compare(shard_values(detail::array_of(unit)), {{2, 2}, {1, 0, 0, 1}}));
    expect(compare(shard_values(detail::array_of(zeros_like(unit))), {{2, 2}, {0, 0, 0, 0}}));
    expect(compare(shard_values(detail::array_of(randint<Line>({2}, 4, 5))), {{2}, {4, 4}}));
  });
}

TEST_CASE("integers and permutations are uniform") {
  on_ranks(1, [](World& world) {
    using Indices = Of<1, S0, Index>;
    std::map<double, int> counts;
    for (const double value : values_of(randint<Indices>(world.placement(), {6000}, -2, 4)).data) ++counts[value];
    expect(counts.size() == 6 && counts.begin()->first == -2 && counts.rbegin()->first == 3);
    for (const auto& [value, count] : counts) expect(is_likely(count, 6000, 1.0 / 6));

    std::map<std::vector<double>, int> orders;
    const int trials = on_doubles ? 120 : 6000;
    for (int i = 0; i < trials; ++i) ++orders[values_of(randperm<Indices>(world.placement(), 3)).data];
    expect(orders.size() == 6);
    for (const auto& [order, count] : orders) expect(is_likely(count, trials, 1.0 / 6));

    for (const int size : {1, 255, 256, 257, 70001}) {
      std::vector<double> order = values_of(randperm<Indices>(world.placement(), size)).data;
      int rises = 0;
      for (int i = 1; i < size; ++i) rises += order[i] > order[i - 1] ? 1 : 0;
      expect(is_likely(rises, size - 1, 0.5));
      std::sort(order.begin(), order.end());
      for (int i = 0; i < size; ++i) expect(order[i] == i);
    }
  });
}

TEST_CASE("bernoulli") {
  static_assert(Same<decltype(bernoulli(an<2, P>)), Of<2, B>>);
  CHECK(test::sweep(detail::Bernoulli<ShardOf<Of<2, B>>>{{.seed = 3}}, {sample({4, 3}, 0, 0.125, 0.875)}));
  on_ranks(2, [](World& world) {
    for (const double p : {0.0, 0.3, 1.0}) {
      const auto chances = full<Weights>(world.placement(), {2, 2000}, p);
      for (const Values& drawn : {values_of(bernoulli(chances)), values_of(bernoulli(chances, p))})
        expect(is_likely(static_cast<double>(std::count(drawn.data.begin(), drawn.data.end(), 1)), 4000, p));
    }
  });
}

TEST_CASE("multinomial draws in proportion, the same in every layout") {
  static_assert(Same<decltype(multinomial(an<2, S0>, 1)), Of<2, S0, Index>>);
  static_assert(Same<decltype(multinomial(an<1, S0, Half>, 1)), Of<1, B, Index>>);
  for (const bool replacement : {false, true})
    CHECK(test::sweep(detail::MultinomialFor<Of<2, B>>({.seed = 5}, 3, replacement), {sample({3, 5}, 0, 0.25, 4)}));
  on_ranks(3, [](World& world) {
    constexpr int rows = 2000;
    const std::vector<double> weights{2, 0, 6, 8};
    Values table{{rows, 4}, {}};
    for (int row = 0; row < rows; ++row) table.data.insert(table.data.end(), weights.begin(), weights.end());
    for (const bool replacement : {false, true}) {
      const auto drawn = values_of(multinomial(make_tensor<Weights>(world.placement(), table), 2, {replacement})).data;
      std::vector<int> pairs(16);
      for (std::size_t i = 0; i < drawn.size(); i += 2)
        ++pairs.at(static_cast<std::size_t>(4 * drawn[i] + drawn[i + 1]));
      for (std::size_t pair = 0; pair < 16; ++pair) {
        const double first = weights[pair / 4], second = weights[pair % 4];
        const double next = replacement ? second / 16 : (pair / 4 == pair % 4 ? 0 : second / (16 - first));
        expect(is_likely(pairs[pair], rows, first / 16 * next));
      }
    }
  });
  on_ranks(2, [](World& world) {
    const auto vocabulary = ones<Weights>(world.placement(), {2, 4000});
    for (const int samples : {1, 3})
      expect(traffic_of(world, [&] { multinomial(vocabulary, samples); }).bytes() <= 2 * 40);
  });
}

TEST_CASE("bad ranges and probabilities are refused") {
  const auto draws = [](const std::string& message, const std::vector<double>& weights, int samples) {
    return fails_with(message, 2, [&](World& world) {
      values_of(multinomial(make_tensor<Weights>(world.placement(), {{1, 3}, weights}), samples));
    });
  };
  CHECK(draws("multinomial: a weight is -1", {1, -1, 1}, 1));
  CHECK(draws("multinomial: a weight is nan", {1, 1, NAN}, 1));
  CHECK(draws("multinomial: a weight is inf", {INFINITY, 1, 1}, 2));
  CHECK(draws("multinomial: a row has no weight above 0", {0, 0, 0}, 1));
  CHECK(draws("multinomial: a row has fewer weights above 0 than the 2 samples", {0, 1, 0}, 2));
  CHECK(draws("multinomial: [1, 3] has fewer classes than the 4 samples", {1, 1, 1}, 4));
  CHECK(draws("multinomial: cannot draw 0 samples", {1, 1, 1}, 0));
  CHECK(fails_with("bernoulli: a probability is 1.5", 2,
                   [](World& world) { values_of(bernoulli(full<Weights>(world.placement(), {1, 2}, 1.5))); }));
  CHECK(fails_with("randint: there is no integer from 3 to below 3", 1,
                   [](World& world) { randint<Weights>(world.placement(), {1, 1}, 3, 3); }));
  CHECK(fails_with("randint: float does not hold every integer from 0 to 99999999", 1,
                   [](World& world) { randint<Weights>(world.placement(), {1, 1}, 0, 100000000); }));
}

}  // namespace tessera::test::ops_random
