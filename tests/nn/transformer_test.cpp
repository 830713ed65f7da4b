#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include <tessera/nn/transformer.hpp>
#include <tessera/ops/arithmetic.hpp>

#include "support/op_checks.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/cublas.hpp>
#include <cuda/doubles/cudnn.hpp>
#endif

namespace tessera::test::nn_transformer {

using Column = nn::Linear<Device, Half, S0>;
using Row = nn::Linear<Device, Half, S1>;
using Input = Of<3, B, Half>;

/// The result of `function`, and the gradients of what is not frozen after `passes` of backward.
template <class Function, class... Layers>
std::vector<Values> outcome(Input x, int passes, const Function& function, Layers&... layers) {
  const auto y = function(x);
  using Gradient = typename decltype(y)::Gradient;
  const auto dy = make_tensor<Gradient>(x.placement(), sample(y.shape(), 5, -0.25, 0.25));
  for (int pass = 0; pass < passes; ++pass) backward(y, dy, {.retain_graph = true});
  std::vector<Values> all{values_of(y)};
  const auto take = [&](auto& tensor) {
    if (tensor.has_grad()) all.push_back(values_of(tensor.grad()));
    tensor.zero_grad();
  };
  take(x);
  ((take(layers.weight), layers.bias ? take(*layers.bias) : void()), ...);
  return all;
}

void expect_alike(const std::vector<Values>& got, const std::vector<Values>& wanted) {
  expect(got.size() == wanted.size());
  for (std::size_t i = 0; i < got.size(); ++i) expect(compare(got[i], wanted[i], 4 * 0x1p-10));
}

TEST_CASE("self_attention is its composition, with even, uneven and no heads on a rank, and with frozen parts") {
  for (const int ranks : {1, 2, 4}) {
    on_ranks(ranks, [](World& world) {
      const auto all = world.placement();
      const nn::LinearOptions heads{.split_multiple = 8};
      Column query(all, 16, 24, heads), key(all, 16, 24, heads), value(all, 16, 24, heads);
      auto x = leaf<Input>(world, sample({2, 64, 16}));
      const auto check = [&](int passes) {
        const AttentionOptions causal{.is_causal = true};
        const auto fused = [&](auto in) { return nn::self_attention(in, query, key, value, 3, causal); };
        const auto plain = [&](auto in) { return multi_head_attention(query(in), key(in), value(in), 3, causal); };
        static_assert(Same<decltype(fused(x)), Of<3, S2, Half>>);
        expect_alike(outcome(x, passes, fused, query, key, value), outcome(x, passes, plain, query, key, value));
      };
      check(3);
      if (world.size() > 1) return;
#ifdef TESSERA_TEST_DOUBLES
      doubles::cudnn_log() = {};
      const std::int64_t before = doubles::counts().launches;
      nn::self_attention(x, query, key, value, 3);
      expect(doubles::counts().launches == before + 3 && doubles::cudnn_log().executions == 1);
#endif
      x.set_requires_grad(false);
      key.weight.set_requires_grad(false);
      query.bias->set_requires_grad(false);
      check(1);
      value.bias.reset();
      check(1);
    });
  }
}

TEST_CASE("gelu_mlp is its composition, with and without epilogues, and with frozen parts") {
  for (const int ranks : {1, 3}) {
    on_ranks(ranks, [](World& world) {
      Column first(world.placement(), 8, 16, {.split_multiple = 8});
      Row second(world.placement(), 16, 8, {.split_multiple = 8});
      auto x = leaf<Input>(world, sample({2, 5, 8}));
      const auto fused = [&](auto in) { return nn::gelu_mlp<GeluForm::tanh>(in, first, second); };
      const auto plain = [&](auto in) { return second(gelu<GeluForm::tanh>(first(in))); };
      static_assert(Same<decltype(fused(x)), Of<3, P, Half>>);
      const auto check = [&](int passes) {
        expect_alike(outcome(x, passes, fused, first, second), outcome(x, passes, plain, first, second));
      };
      check(3);
#ifdef TESSERA_TEST_DOUBLES
      doubles::cublas_lt_log() = {};
      outcome(x, 1, fused, first, second);
      expect(world.rank() > 0 || doubles::cublas_lt_log().products == 5);
      expect(doubles::cublas_lt_log().descriptors == 0);
      doubles::cublas_lt_log().refuses = true;
      check(1);
      doubles::cublas_lt_log().refuses = false;
#endif
      x.set_requires_grad(false);
      first.weight.set_requires_grad(false);
      check(1);
      first.bias->set_requires_grad(false);
      check(1);
    });
  }
}

TEST_CASE("the result of attention may change in place before backward") {
  on_ranks(1, [](World& world) {
    const auto gradient = [&](bool in_place) {
      const auto x = leaf<Input>(world, sample({1, 4, 8}));
      Input y = multi_head_attention(x, x, x, 1);
      backward_ones(in_place ? y += y : y + y);
      return values_of(x.grad());
    };
    expect(compare(gradient(true), gradient(false)));
  });
}

TEST_CASE("products that add to a 16-bit gradient round it once") {
  on_ranks(1, [](World& world) {
    using M = Of<2, B, Half>;
    const auto number = [&](double value) { return make_tensor<M>(world.placement(), {{1, 1}, {value}}); };
    // Above 2048, Half has only even numbers. Backward takes the last term first.
    for (const std::vector<double>& terms : {std::vector<double>{2, 2048}, {1, 1, 2048}, {1, 1, 1, -1, 2048}}) {
      for (const bool is_leaf : {true, false}) {
        const auto start = leaf<M>(world, {{1, 1}, {0}});
        const M x = is_leaf ? start : start + number(0);
        M sum = number(0);
        for (const double term : terms) sum = sum + linear(x, number(term));
        backward_ones(sum);
        expect(compare(values_of(start.grad()), {{1, 1}, {2050}}));
      }
    }
  });
}

TEST_CASE("a product leaves alone a gradient that something else can see") {
  on_ranks(1, [](World& world) {
    using M = Of<2, B>;
    const auto weight = leaf<M>(world, {{1, 1}, {3}}), start = leaf<M>(world, {{1, 1}, {5}});
    const auto step = [&] {
      const M x = clone(start), other = clone(start);
      const M y = linear(x, weight);
      backward_ones(y + (x + other));  // `x` and `other` get one array.
    };
    step();
    const auto first = weight.grad();
    step();
    expect(compare(values_of(first), {{1, 1}, {5}}));
    expect(compare(values_of(weight.grad()), {{1, 1}, {10}}));
    expect(compare(values_of(start.grad()), {{1, 1}, {10}}));
  });
}

#ifdef TESSERA_TEST_DOUBLES
TEST_CASE_TEMPLATE("adding to earlier gradients takes a linear layer no launch", T, double, Half) {
  on_ranks(1, [](World& world) {
    using M = Of<2, B, T>;
    const auto x = leaf<M>(world, sample({3, 2})), weight = leaf<M>(world, sample({2, 2}));
    const auto launches = [&] {
      const std::int64_t before = doubles::counts().launches;
      backward_ones(linear(x, weight));
      return doubles::counts().launches - before;
    };
    const std::int64_t first = launches();
    expect(launches() == first);
    launches();  // A 16-bit sum becomes `float` here.
    expect(launches() == first);
  });
}
#endif

#ifdef TESSERA_TEST_CUDA
TEST_CASE("the ops behind them are right under every signature") {
  using M = ShardOf<Of<2, B>>;
  using V = ShardOf<Of<1, B>>;
  // The layers are tied, since a sweep's time grows exponentially with the operands.
  const auto attend = [](Variables x) {
    return apply_below_types(detail::SelfAttention<Device, double>(3, {.is_causal = true}, false), x[0], x[1], x[1],
                             x[1], x[2], x[2], x[2]);
  };
  const auto perceive = [](Variables x) {
    return apply_below_types(detail::GeluMlp<Device, double, 2>{}, x[0], x[1], x[2], x[1], x[2]);
  };
  CHECK(sweep<ShardOf<X>, M, V>(attend, {sample({2, 3, 2}), sample({3, 2}, 1), sample({3}, 2)}));
  CHECK(sweep<M, M, V>(perceive, {sample({2, 3}), sample({3, 3}, 1), sample({3}, 2)}));
}
#endif

}  // namespace tessera::test::nn_transformer
