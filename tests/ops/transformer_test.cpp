#include <doctest/doctest.h>

#include <cstdint>
#include <string>
#include <vector>

#include <tessera/nn/embedding.hpp>
#include <tessera/nn/layer_norm.hpp>
#include <tessera/nn/linear.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/attention.hpp>
#include <tessera/ops/dropout.hpp>
#include <tessera/ops/gelu.hpp>
#include <tessera/ops/matmul.hpp>
#include <tessera/ops/transpose.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_transformer {

using Features = Of<3, S2>;
using Heads = Of<4, S1>;
using Weight = Of<1, B>;
using Tokens = Of<2, B, std::int64_t>;

const Reference& torch() { return reference("transformer"); }

TEST_CASE("gelu and silu") {
  static_assert(Same<decltype(gelu(an<3, S2>)), Of<3, S2>> && Same<decltype(gelu(an<3, P>)), Of<3, B>>);
  static_assert(Same<decltype(silu(a_last<3, S0>)), LastOf<3, S0>>);
  CHECK(check_dtypes<X>(torch(), "gelu", [](auto x) { return gelu(x); }));
  CHECK(check_dtypes<X>(torch(), "gelu_tanh", [](auto x) { return gelu<GeluForm::tanh>(x); }));
  CHECK(check_dtypes<X>(torch(), "silu", [](auto x) { return silu(x); }));
  CHECK(sweep(detail::UnaryFor<detail::Gelu<GeluForm::exact>, X>{}, {sample({4, 3, 2})}));
  CHECK(sweep(detail::UnaryFor<detail::Gelu<GeluForm::tanh>, X>{}, {sample({4, 3, 2})}));
  CHECK(sweep(detail::UnaryFor<detail::Silu, X>{}, {sample({4, 3, 2})}));
}

TEST_CASE("layer_norm and rms_norm") {
  static_assert(Same<decltype(layer_norm(an<3, S0>, an<1, S0>, an<1, S0>)), Of<3, S0>>);
  static_assert(Same<decltype(layer_norm(an<3, S1>, an<1, B>)), Of<3, S1>>);
  static_assert(Same<decltype(layer_norm(an<3, S2>, an<1, B>, an<1, B>)), Of<3, S0>>);
  static_assert(Same<decltype(rms_norm(an<3, P>, an<1, B>)), Of<3, B>>);
  static_assert(Same<decltype(rms_norm(an<3, Local>, an<1, B>)), Of<3, Local>>);
  CHECK(check_dtypes<X, Weight, Weight>(torch(), "layer_norm", [](auto... x) { return layer_norm(x...); }));
  CHECK(check_double<Features, Weight>(torch(), "layer_norm_plain",
                                       [](auto x, auto weight) { return layer_norm(x, weight, {.eps = 0.5}); }));
  CHECK(check_dtypes<X, Weight>(torch(), "rms_norm", [](auto x, auto weight) { return rms_norm(x, weight); }));
  const detail::NormFor<true, X, Weight> op({});
  CHECK(sweep(op, torch().operands("layer_norm")));
  CHECK(sweep(op, {sample({2, 3, 0}), sample({0}), sample({0})}));
  CHECK(sweep(detail::NormFor<false, X>({}), torch().operands("rms_norm")));
  CHECK(fails_with("rms_norm: the input [2, 3, 4] has 4 features, but the weight is [3]", 2, [](World& world) {
    nn::RmsNorm<Device, double>(world.placement(), 3)(zeros<X>(world.placement(), {2, 3, 4}));
  }));
}

TEST_CASE("embedding") {
  using Batch = Of<2, S0, std::int64_t>;
  static_assert(Same<decltype(embedding(an<2, S0, std::int64_t>, an<2, B>)), Of<3, S0>>);
  static_assert(Same<decltype(embedding(an<2, S0, std::int64_t>, an<2, S0>)), Of<3, S0>>);
  static_assert(Same<decltype(embedding(an<2, B, std::int64_t>, an<2, S0>)), Of<3, P>>);
  static_assert(Same<decltype(embedding(an<2, B, std::int64_t>, an<2, S1>)), Of<3, S2>>);
  static_assert(Same<decltype(embedding(an<2, Nd<S0, B>, std::int64_t>, an<2, Nd<B, S0>>)), Of<3, Nd<S0, P>>>);
  const auto look_up = [](auto indices, auto table) { return embedding(indices, table); };
  CHECK(check_dtypes<Tokens, Of<2, S0>>(torch(), "embedding", look_up));
  CHECK(check_double<Batch, Of<2, S0>>(torch(), "embedding", look_up));
  const detail::EmbeddingFor<Tokens, Of<2, B>> op;
  CHECK(sweep(op, torch().operands("embedding")));
  CHECK(sweep(op, {integers({0, 3}, 0, 1), sample({2, 3})}));
  for (const int index : {-1, 5})
    CHECK(fails_with(detail::text("embedding: index ", index, " is out of range"), 2, [&](World& world) {
      nn::Embedding<Device, double, S0>(world.placement(), 5, 3)(full<Tokens>(world.placement(), {2, 2}, index));
    }));
}

TEST_CASE("a tied weight is one parameter, and gets the gradients of both uses") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    nn::Embedding<Device, double, S0> table(all, 3, 1);
    table.weight = leaf<Of<2, S0>>(world, {{3, 1}, {1, 2, 4}});
    nn::Linear<Device, double, S0> head(all, 1, 3, {.bias = false});
    head.weight = table.weight;
    expect(Parameters{table.weight, head.weight}.size() == 1);
    backward_ones(head(to_global<B>(table(make_tensor<Tokens>(all, {{1, 1}, {1}})))));
    expect(compare(values_of(table.weight.grad()), {{3, 1}, {2, 2 + 7, 2}}));
  });
}

TEST_CASE("batched matmul") {
  static_assert(Same<decltype(matmul(an<4, S1>, an<4, S1>)), Of<4, S1>>);
  static_assert(Same<decltype(matmul(an<4, S0>, an<4, B>)), Of<4, S0>>);
  static_assert(Same<decltype(matmul(an<4, S3>, an<4, S2>)), Of<4, P>>);
  static_assert(Same<decltype(matmul(an<3, S0>, an<2, S0>)), Of<3, S0>>);
  static_assert(Same<decltype(matmul(an<3, B>, an<2, S1>)), Of<3, S2>>);
  const auto multiply = [](auto a, auto b) { return matmul(a, b); };
  CHECK(check_dtypes<Heads, Heads>(torch(), "matmul_batched", multiply));
  CHECK(check_double<X, Of<2, B>>(torch(), "matmul_shared", multiply));
  CHECK(sweep(detail::MatmulFor<Heads, Heads>{}, torch().operands("matmul_batched")));
  CHECK(sweep(detail::MatmulFor<X, Of<2, B>>{}, torch().operands("matmul_shared")));
  CHECK(fails_with("matmul: batch sizes differ: [2, 3, 4, 4] x [2, 2, 4, 4]", 2, [](World& world) {
    matmul(zeros<Heads>(world.placement(), {2, 3, 4, 4}), zeros<Heads>(world.placement(), {2, 2, 4, 4}));
  }));
}

TEST_CASE("attention") {
  static_assert(Same<decltype(multi_head_attention(an<3, S2>, an<3, S2>, an<3, S2>, 3)), Of<3, S2>>);
  static_assert(Same<decltype(multi_head_attention(an<3, S0>, an<3, B>, an<3, S2>, 3)), Of<3, S0>>);
  static_assert(Same<decltype(multi_head_attention(an<3, P>, an<3, B>, an<3, B>, 3)), Of<3, B>>);
  static_assert(Same<decltype(scaled_dot_product_attention(an<4, S1>, an<4, S1>, an<4, B>)), Of<4, S1>>);
  static_assert(Same<decltype(scaled_dot_product_attention(an<4, S2>, an<4, S2>, an<4, S2>)), Of<4, S2>>);
  CHECK(check_dtypes<Features, Features, Features>(torch(), "attention", [](auto q, auto k, auto v) {
    return multi_head_attention(q, k, v, 3, {.is_causal = true});
  }));
  const auto check = [](const std::string& name, const AttentionOptions& options) {
    return check_double<Heads, Heads, Heads>(
        torch(), name, [&](auto q, auto k, auto v) { return scaled_dot_product_attention(q, k, v, options); });
  };
  CHECK(check("attention_cross", {.scale = 0.5}));
  CHECK(check("attention_short", {.is_causal = true}));
  CHECK(check("attention_long", {.is_causal = true}));

  using Merged = detail::AttentionFor<X, true>;
  CHECK(sweep(Merged(3, {.is_causal = true}, false), torch().operands("attention")));
  CHECK(sweep(Merged(3, {}, false), {sample({2, 2, 6}), sample({2, 0, 6}), sample({2, 0, 6})}));
  CHECK(sweep(detail::AttentionFor<X, false>(1, {}, false), torch().operands("attention_cross")));

  const auto refuses = [](const std::string& message, std::int64_t keys, std::int64_t heads, double p) {
    return fails_with("multi_head_attention: " + message, 2, [&](World& world) {
      const auto x = zeros<Features>(world.placement(), {2, 3, 6});
      multi_head_attention(x, zeros<Features>(world.placement(), {2, keys, 6}), x, heads, {.dropout_p = p});
    });
  };
  CHECK(refuses("the query is [2, 3, 6], the key [2, 4, 6] and the value [2, 3, 6]", 4, 3, 0));
  CHECK(refuses("the 6 features of [2, 3, 6] do not make 4 equal heads", 3, 4, 0));
  CHECK(refuses("there are 0 heads", 3, 0, 0));
  CHECK(refuses("dropout_p is 2", 3, 3, 2));
}

TEST_CASE("attention over several blocks, with dropout, is the composition of plain ops in every layout") {
  constexpr std::int64_t tokens = 131;
  const Values query = sample({2, 3, tokens, 2}, 1), key = sample({2, 3, tokens, 2}, 2);
  const Values value = sample({2, 3, tokens, 2}, 3);
  Values mask{{tokens, tokens}, {}};
  for (std::int64_t i = 0; i < tokens * tokens; ++i) mask.data.push_back(i % tokens > i / tokens ? -1e9 : 0);
  const auto outcome = [&]<class S>(S /*layout*/, int ranks, const auto& attend) {
    std::vector<Values> all;
    on_ranks(ranks, [&](World& world) {
      const auto q = leaf<Of<4, S>>(world, query), k = leaf<Of<4, S>>(world, key), v = leaf<Of<4, S>>(world, value);
      const auto y = attend(q, k, v);
      backward(y, make_tensor<Of<4, S>>(world.placement(), key));
      const std::vector mine{values_of(y), values_of(q.grad()), values_of(k.grad()), values_of(v.grad())};
      if (world.rank() == 0) all = mine;
    });
    return all;
  };
  const auto composed = outcome(S1{}, 1, [&](auto q, auto k, auto v) {
    const auto scores = matmul(q, transpose(k)) + make_tensor<Of<2, B>>(q.placement(), mask);
    return matmul(dropout(softmax<-1>(scores), 0.25), v);
  });
  const auto fused = [](auto q, auto k, auto v) {
    return scaled_dot_product_attention(q, k, v, {.dropout_p = 0.25, .is_causal = true, .scale = 1});
  };
  for (const auto& got : {outcome(S0{}, 2, fused), outcome(S1{}, 2, fused)})
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(compare(got[i], composed[i], 1e-11));
}

TEST_CASE("attention's memory is far below that of the scores") {
  on_ranks(1, [](World& world) {
    constexpr std::int64_t tokens = 1536;
    const auto x = leaf<Of<3, S2, float>>(world, sample({1, tokens, 1}));
    backward_ones(multi_head_attention(x, x, x, 1, {.is_causal = true}));
    expect(memory_of(world).peak < tokens * tokens * 4 / 2);
  });
}

TEST_CASE("splits keep whole heads") {
  on_ranks(2, [](World& world) {
    const auto x = leaf<Features>(world, sample({2, 3, 12}));
    const Features kept = keep_multiple<-1>(x, 4);
    expect(kept.local_shape()[2] == (world.rank() == 0 ? 8 : 4));
    expect(compare(values_of(kept), values_of(x)));
    expect(multi_head_attention(x, x, x, 3).local_shape() == kept.local_shape());
    expect(traffic_of(world, [&] { multi_head_attention(kept, kept, kept, 3); }).calls() == 0);
  });
  CHECK(fails_with("keep_multiple: axis 2 of [2, 3, 12] cannot be cut at multiples of 5", 2,
                   [](World& world) { keep_multiple<2>(zeros<Features>(world.placement(), {2, 3, 12}), 5); }));
}

}  // namespace tessera::test::ops_transformer
