// Attention over tokens that are split.
#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <tessera/ops/attention.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_ring {

using Text = Of<3, S1>;
using Masks = AttentionMasksFor<Text>;

static_assert(Same<decltype(multi_head_attention(an<3, S1>, an<3, S1>, an<3, S1>, 2)), Text>);
static_assert(Same<decltype(multi_head_attention(an<3, S1>, 2, {}, {})), Text>);
static_assert(Same<decltype(scaled_dot_product_attention(an<4, S2>, an<4, S2>, an<4, S2>)), Of<4, S2>>);

struct Case {
  AttentionOptions options;
  std::int64_t queries = 11, keys = 11;
  std::optional<Shape<4>> terms{};  ///< Of a mask and a bias.
  bool limits = false;              ///< Lengths, documents and offsets.
};

/// The result and all gradients, for 4 heads that share 2 of the key.
template <class S, class T, class KeySbp = S, int N>
std::vector<Values> outcome(const Placement<N>& mesh, const Case& given) {
  using Whole = std::conditional_t<N == 1, B, Nd<B, B>>;
  using Operand = Of<3, S, T>;
  const auto trained = [](auto y) {
    y.set_requires_grad(true);
    return y;
  };
  const auto q = trained(make_tensor<Operand>(mesh, sample({2, given.queries, 32}, 1)));
  const auto k = trained(make_tensor<Of<3, KeySbp, T>>(mesh, sample({2, given.keys, 16}, 2)));
  const auto v = trained(make_tensor<Of<3, KeySbp, T>>(mesh, sample({2, given.keys, 16}, 3)));
  AttentionMasksFor<Operand> masks;
  std::optional<Of<4, Whole, T>> bias;
  if (given.terms) {
    masks.mask = make_tensor<Of<4, Whole, bool>>(mesh, integers(*given.terms, 0, 1, 4));
    masks.bias = bias = trained(make_tensor<Of<4, Whole, T>>(mesh, sample(*given.terms, 5)));
  }
  if (given.limits) {
    Values documents{{2, given.keys}, {}};
    for (std::int64_t i = 0; i < 2 * given.keys; ++i) documents.data.push_back(static_cast<double>(i / 7 % 2));
    const auto spare = static_cast<double>(given.keys - given.queries);
    masks.documents = make_tensor<Of<2, Whole, std::int64_t>>(mesh, documents);
    masks.key_lengths = make_tensor<Of<1, Whole, std::int64_t>>(mesh, {{2}, {9, 4}});
    if (spare > 0) masks.query_offsets = make_tensor<Of<1, Whole, std::int64_t>>(mesh, {{2}, {spare, 1}});
  }
  const Operand y = multi_head_attention(q, k, v, 4, given.options, masks);
  backward(y, make_tensor<typename Operand::Gradient>(mesh, sample(y.shape(), 6)));
  std::vector<Values> all{values_of(y), values_of(q.grad()), values_of(k.grad()), values_of(v.grad())};
  if (bias) all.push_back(values_of(bias->grad()));
  return all;
}

template <class T = double>
Verdict agrees_with_one_rank(const Case& given, double tolerance = 1e-12) {
  return verdict_of([&] {
    std::vector<Values> alone;
    const auto check = [&](const std::vector<Values>& got) {
      for (std::size_t i = 0; i < alone.size(); ++i) expect(compare(got[i], alone[i], tolerance));
    };
    on_ranks(1, [&](World& world) { alone = outcome<S1, T>(world.placement(), given); });
    for (const int ranks : {2, 3, 4})
      if (ranks == 3 || !Device::asynchronous)
        on_ranks(ranks, [&](World& world) { check(outcome<S1, T>(world.placement(), given)); });
    if constexpr (Same<T, double>)
      on_ranks(3, [&](World& world) { check(outcome<S1, T, B>(world.placement(), given)); });
    if constexpr (Same<T, double> && !Device::asynchronous) {
      on_ranks(4, [&](World& world) { check(outcome<Nd<S1, S2>, T>(world.mesh(2, 2), given)); });
      on_ranks(4, [&](World& world) { check(outcome<Nd<S0, S1>, T>(world.mesh(2, 2), given)); });
    }
  });
}

TEST_CASE("split tokens give one rank's result and gradients with every mask, grouped heads and dropout") {
  CHECK(agrees_with_one_rank({{.is_causal = true}}));
  CHECK(agrees_with_one_rank({{.dropout_p = 0.3, .is_causal = true}, 11, 11, Shape<4>{2, 4, 11, 11}, true}));
  CHECK(agrees_with_one_rank({{.dropout_p = 0.3, .window = 3}, 5, 13, Shape<4>{1, 1, 1, 13}, true}));
  CHECK(agrees_with_one_rank<Half>({{.is_causal = true}, 12, 12}, 8 * 0x1p-10));
  if (Device::asynchronous) return;  // The rest is decided on the host.
  CHECK(agrees_with_one_rank({}));
  CHECK(agrees_with_one_rank({{.is_causal = true}, 300, 300}));
  for (const int window : {1, 2, 4, 9})
    for (const bool causal : {false, true}) CHECK(agrees_with_one_rank({{.is_causal = causal, .window = window}}));
  CHECK(agrees_with_one_rank({{.is_causal = true}, 2, 13, Shape<4>{1, 4, 2, 1}, true}));
  CHECK(agrees_with_one_rank({{.is_causal = true}, 1, 13, Shape<4>{2, 1, 1, 13}, true}));
  CHECK(agrees_with_one_rank({{.dropout_p = 0.3, .is_causal = true}, 13, 2}));
  CHECK(agrees_with_one_rank({{}, 3, 0}));
}

TEST_CASE("each rank of a causal ring has the same work in every step") {
  constexpr std::int64_t ranks = 4, half = 8;
  detail::AttentionShape whole{.queries = 2 * half * ranks, .keys = 2 * half * ranks, .causal = true, .dropout = {}};
  on_ranks(ranks, [&](World& world) {
    const auto x = zeros<Of<4, S2>>(world.placement(), {1, 1, whole.keys, 1});
    const detail::Array& array = detail::array_of(x);
    const detail::Boundaries cuts = array.distribution().boundaries(2);
    const detail::TokenRing ring("ring", array.layout, array.distribution(), 2, true);
    const detail::View<const void*> shard{array.data(), array.strides};
    const detail::HeldTokens own = ring.deal(array.elements(), array.box.shape, cuts, {&shard, 1});
    detail::HeldTokens keys = own;
    for (std::size_t hops = 0; hops < ring.size(); ++hops) {
      int halves = 0;  // A block on the diagonal is half full.
      for (const kit::Range& queries : own.runs)
        for (const kit::Range& run : keys.runs)
          if (detail::may_meet(whole, queries, run, {})) halves += queries == run ? 1 : 2;
      expect(halves == 4);
      keys = ring.pass(keys, cuts, hops).wait();
    }
  });
}

TEST_CASE("keys and values go once round the ring, and no rank holds them all") {
  if (Device::asynchronous) return;
  constexpr std::int64_t ranks = 16, tokens = 16, width = 256, shard = tokens * width * 8;
  on_ranks(ranks, [](World& world) {
    const auto x = zeros<Text>(world.placement(), {1, ranks * tokens, width});
    const Traffic sent = traffic_of(world, [&] { multi_head_attention(x, x, x, 32); });
    expect(consists_of(sent, ranks - 1, Collective::exchange, (ranks - 1) * 2 * shard));
    const auto whole = zeros<Of<3, B>>(world.placement(), {1, 2, width});
    expect(traffic_of(world, [&] { multi_head_attention(x, whole, whole, 32); }).calls() == 0);
    expect(memory_of(world).peak < 2 * ranks * shard * 3 / 4);
  });
}

}  // namespace tessera::test::ops_ring
