#include <doctest/doctest.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tessera/ops/attention.hpp>
#include <tessera/ops/linear_cross_entropy.hpp>
#include <tessera/ops/rotary_embedding.hpp>
#include <tessera/ops/update_cache.hpp>
#include <tessera/tensor/capture.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_attention {

using Features = Of<3, S2>;
using Mask = Of<4, B, bool>;
using PerSample = Of<1, B, std::int64_t>;
using PerToken = Of<2, B, std::int64_t>;
using Masks = AttentionMasksFor<X>;

const Reference& torch() { return reference("attention"); }

/// Against PyTorch, and on the `Cpu` against finite differences, which take the stand-ins for a GPU too long.
template <AnyTensor... Xs, class Function>
Verdict check_on_device(const Reference& values, const std::string& name, Function function) {
  return Device::asynchronous ? values.check(name, on<Xs...>(function)) : check_double<Xs...>(values, name, function);
}

TEST_CASE("grouped heads, masks and biases follow a split of the batch or of the heads") {
  static_assert(Same<decltype(multi_head_attention(an<3, S2>, an<3, S2>, an<3, S2>, 6, {}, {})), Features>);
  static_assert(Same<decltype(multi_head_attention(an<3, S2>, 2, {}, {})), X>);
  const auto grouped = [](auto q, auto k, auto v, auto bias, auto mask) {
    return multi_head_attention(q, k, v, 6, {}, {.mask = mask, .bias = bias});
  };
  CHECK(check_on_device<Features, Features, Features, Of<3, B>, Of<4, S0, bool>>(torch(), "grouped", grouped));
  const auto in_dtype = [&]<class T>(T) {
    return on<InDtype<X, T>, InDtype<X, T>, InDtype<X, T>, Of<3, B, T>, Mask>(grouped);
  };
  CHECK(torch().check_against("grouped", in_dtype(Half{}), in_dtype(0.0), 4 * 0x1p-10));
  CHECK(check_on_device<X, X, X, LastOf<3, S0>, Mask>(torch(), "grouped", grouped));
  using Both = Of<3, Nd<S0, S2>>;
  CHECK(check_on_device<Both, Both, Both, Of<3, Nd<S2, B>>, Of<4, Nd<B, B>, bool>>(torch(), "grouped", grouped));
  CHECK(check_on_device<X, Of<3, S0>, Of<4, S0, bool>>(torch(), "windows", [](auto qkv, auto bias, auto mask) {
    return multi_head_attention(qkv, 2, {}, {.mask = mask, .bias = std::optional(bias)});
  }));
  if (Device::asynchronous) return;  // Signatures are the same on every device.
  CHECK(sweep(detail::AttentionFor<X, true>(4, {}, false),
              {sample({2, 2, 4}), sample({2, 3, 2}, 1), sample({2, 3, 2}, 2)}));
  CHECK(sweep(detail::AttentionFor<X, false>(1, {.window = 2}, false),
              {sample({2, 3, 3, 2}), sample({2, 1, 3, 2}, 1), sample({2, 1, 3, 2}, 2)}));
  CHECK(sweep(detail::JoinedAttentionFor<X>(2, {.is_causal = true}, false), {sample({3, 2, 12})}));
}

TEST_CASE("lengths, documents, offsets and a window confine a query together") {
  const auto limited = [](auto q, auto k, auto v, auto lengths, auto documents, auto offsets) {
    return multi_head_attention(q, k, v, 4, {.is_causal = true, .window = 3},
                                {.key_lengths = lengths, .documents = documents, .query_offsets = offsets});
  };
  CHECK(check_on_device<X, X, X, PerSample, PerToken, PerSample>(torch(), "limited", limited));
  CHECK(check_on_device<Features, Features, Features, PerSample, Of<2, S0, std::int64_t>, PerSample>(torch(), "limited",
                                                                                                     limited));
}

TEST_CASE("a Local query takes Broadcast masks, and a frozen one still trains the bias") {
  on_ranks(1, [](World& world) {
    const auto bias = leaf<Of<3, B>>(world, torch()["windows.x1"]);
    const auto y =
        multi_head_attention(make_tensor<Of<3, Local>>(torch()["windows.x0"]), 2, {},
                             {.mask = make_tensor<Mask>(world.placement(), torch()["windows.x2"]), .bias = bias});
    backward(y, make_tensor<Of<3, Local>>(torch()["windows.dy"]));
    expect(compare(values_of(bias.grad()), torch()["windows.dx1"], 1e-9));
  });
}

TEST_CASE("prompts of different lengths continue a cache, on more ranks than key heads, with no communication") {
  on_ranks(3, [](World& world) {
    constexpr std::int64_t depth = 32;
    const auto all = world.placement();
    const Values queries = sample({2, 5, 4 * depth}, 1), keys = sample({2, 5, 2 * depth}, 2);
    const auto whole_heads = [&](const Values& values) {
      return keep_multiple<2>(make_tensor<Features>(all, values), values.shape[2] / 2);
    };
    // `count` tokens of each sample, from its offset on.
    const auto tokens = [](const Values& from, const Values& offsets, std::int64_t count) {
      Values some{{2, count, from.shape[2]}, {}};
      for (const int sample : {0, 1}) {
        const auto first = from.data.begin() + (5 * sample + static_cast<int>(offsets.data[sample])) * from.shape[2];
        some.data.insert(some.data.end(), first, first + count * from.shape[2]);
      }
      return some;
    };
    const Values wanted = values_of(
        multi_head_attention(whole_heads(queries), whole_heads(keys), whole_heads(keys), 4, {.is_causal = true}));
    Features cache = whole_heads(sample({2, 9, 2 * depth}, 3));
    const void* memory = detail::array_of(cache).data();
    for (const auto& [at, count] : {std::pair{Values{{2}, {0, 0}}, 3}, {{{2}, {3, 1}}, 1}, {{{2}, {4, 2}}, 1}}) {
      const Features q = whole_heads(tokens(queries, at, count)), k = whole_heads(tokens(keys, at, count));
      const auto offsets = make_tensor<PerSample>(all, at);
      std::optional<Features> y;
      const Traffic traffic = traffic_of(world, [&] {
        // [cache]
        update_cache_(cache, k, offsets);
        y = multi_head_attention(q, cache, cache, 4, {.is_causal = true}, {.query_offsets = offsets});
        // [cache]
      });
      expect(traffic.calls() == 0 && detail::array_of(cache).data() == memory);
      expect(compare(values_of(*y), tokens(wanted, at, count), 1e-12));
    }
  });
  on_ranks(2, [](World& world) {
    auto cache = zeros<Of<4, S0>>(world.placement(), {2, 2, 2, 1});
    update_cache_(cache, make_tensor<Of<4, S0>>(world.placement(), {{2, 2, 1, 1}, {1, 2, 3, 4}}),
                  make_tensor<PerSample>(world.placement(), {{2}, {1, 0}}));
    expect(compare(values_of(cache), {{2, 2, 2, 1}, {0, 1, 0, 2, 3, 0, 4, 0}}));
  });
}

TEST_CASE("a captured step follows the values of masks, positions and labels") {
  on_ranks(1, [](World& world) {
    const auto all = world.placement();
    const auto x = make_tensor<Features>(all, sample({2, 2, 4}));
    const auto table = make_tensor<Of<2, S0>>(all, sample({5, 4}));
    auto bias = leaf<Of<3, B>>(world, sample({2, 2, 5}));
    auto cache = make_tensor<Features>(all, sample({2, 5, 4}));
    const auto body = [&](const PerSample& offsets, const PerToken& numbers) {
      update_cache_(cache, rotary_embedding(x, numbers, 2), offsets);
      const auto y =
          multi_head_attention(x, cache, cache, 2, {.is_causal = true}, {.bias = bias, .query_offsets = offsets});
      backward(linear_cross_entropy(to_global<B>(y), table, numbers));
      const auto gradient = bias.grad();
      bias.zero_grad();
      return gradient;
    };
    const auto step = capture(body);
    for (int call = 0; call < 5; ++call) {
      const auto offsets = make_tensor<PerSample>(all, integers({2}, 0, 3, call));
      const auto numbers = make_tensor<PerToken>(all, integers({2, 2}, 0, 4, call));
      const Values got = values_of(step(offsets, numbers));
      expect(compare(got, values_of(body(offsets, numbers))));
    }
    require(!on_doubles || step.replays() > 0, step.why_eager());
  });
}

TEST_CASE("attention and its cache refuse what does not fit") {
  const auto refuses = [](const std::string& message, detail::FunctionRef<Masks(const Placement<1>&)> masks,
                          const AttentionOptions& options = {}, std::int64_t key_width = 4) {
    return fails_with("multi_head_attention: " + message, 2, [&](World& world) {
      const auto key = zeros<X>(world.placement(), {2, 5, key_width});
      values_of(
          multi_head_attention(zeros<X>(world.placement(), {2, 3, 8}), key, key, 4, options, masks(world.placement())));
    });
  };
  const auto none = [](const Placement<1>&) { return Masks{}; };
  CHECK(refuses("the window is 0", none, {.window = 0}));
  for (const int width : {0, 1, 6, 16})
    CHECK(refuses("the 4 heads of the query [2, 3, 8] do not share", none, {}, width));
  for (const Shape<4>& shape : {Shape<4>{3, 1, 3, 5}, {1, 2, 3, 5}, {1, 1, 5, 3}, {0, 0, 0, 0}})
    CHECK(refuses(detail::text("the mask ", shape, " does not broadcast"),
                  [&](const Placement<1>& all) { return Masks{.mask = zeros<Mask>(all, shape)}; }));
  CHECK(refuses("documents is [2, 3], but the scores are [2, 4, 3, 5]. Give [2, 5]",
                [](const Placement<1>& all) { return Masks{.documents = zeros<PerToken>(all, {2, 3})}; }));
  CHECK(refuses("key_lengths has 6",
                [](const Placement<1>& all) { return Masks{.key_lengths = full<PerSample>(all, {2}, 6)}; }));
  CHECK(refuses("query_offsets has 3",
                [](const Placement<1>& all) { return Masks{.query_offsets = full<PerSample>(all, {2}, 3)}; }));
  CHECK(refuses("bias is Local, but the result is Split<0>",
                [](const Placement<1>&) { return Masks{.bias = zeros<Of<3, Local>>({1, 1, 1})}; }));

  const auto refuses_write = [](const std::string& message, std::int64_t offset, std::int64_t width, bool trains) {
    return fails_with("update_cache_: " + message, 2, [&](World& world) {
      auto cache = zeros<Features>(world.placement(), {2, 5, 4}),
           tokens = zeros<Features>(world.placement(), {2, 2, width});
      tokens.set_requires_grad(trains);
      values_of(update_cache_(cache, tokens, full<PerSample>(world.placement(), {2}, offset)));
    });
  };
  CHECK(refuses_write("2 tokens at offset 4 do not fit a cache of 5", 4, 4, false));
  CHECK(refuses_write("2 tokens at offset -1", -1, 4, false));
  CHECK(refuses_write("the cache is [2, 5, 4], the tokens [2, 2, 3]", 0, 3, false));
  CHECK(refuses_write("no gradient passes through a cache", 0, 4, true));
}

TEST_CASE("rotary_embedding") {
  static_assert(Same<decltype(rotary_embedding(an<3, S1>, an<1, B, std::int64_t>, 3)), Of<3, S1>>);
  static_assert(Same<decltype(rotary_embedding(an<3, P>, 3)), Of<3, P>>);
  CHECK(
      check_dtypes<Features, PerToken>(torch(), "rotary", [](auto x, auto at) { return rotary_embedding(x, at, 3); }));
  CHECK(check_double<Of<4, S2>>(torch(), "interleaved",
                                [](auto x) { return rotary_embedding(x, {.theta = 100, .interleaved = true}); }));
  // Its rates are `float` in `transformers`. One is fast, one blended, and two are slow.
  const RotaryOptions scaled{.scaling = Llama3Scaling{.original_max_position_embeddings = 128}};
  CHECK(torch().check(
      "llama3", on<Features, PerToken>([&](auto x, auto at) { return rotary_embedding(x, at, 1, scaled); }), 1e-5));
  CHECK(test::sweep(detail::RotaryFor<X, 3, PerToken>(3, {}), torch().operands("rotary")));
  CHECK(sweep(detail::RotaryFor<X, 4, PerSample>(1, {}), {sample({2, 3, 4, 2}), integers({4}, 0, 9)}));

  const auto refuses = [](const std::string& message, std::int64_t heads, std::int64_t tokens,
                          const RotaryOptions& options) {
    return fails_with("rotary_embedding: " + message, 2, [&](World& world) {
      rotary_embedding(zeros<Features>(world.placement(), {2, 3, 12}), zeros<PerToken>(world.placement(), {2, tokens}),
                       heads, options);
    });
  };
  CHECK(refuses("the 12 features of [2, 3, 12] do not make 4 heads of an even depth", 4, 3, {}));
  CHECK(refuses("the positions are [2, 4]", 3, 4, {}));
  CHECK(refuses("theta is 0", 3, 3, {.theta = 0}));
  CHECK(refuses("the scaling has the factor 0", 3, 3, {.scaling = Llama3Scaling{.factor = 0}}));
}

TEST_CASE("linear_cross_entropy") {
  static_assert(
      Same<decltype(linear_cross_entropy(an<3, B, Half>, an<2, S0, Half>, an<2, B, std::int64_t>)), Of<0, P, float>>);
  static_assert(
      Same<decltype(linear_cross_entropy<Reduction::none>(an<3, S0>, an<2, S0>, an<2, B, std::int64_t>)), Of<2, S0>>);
  CHECK(check_dtypes<Of<3, B>, Of<2, S0>, PerToken>(
      torch(), "loss_mean", [](auto... x) { return linear_cross_entropy(x..., {.chunk = 2}); }));
  CHECK(check_double<X, Of<2, S0>, PerToken>(torch(), "loss_none",
                                             [](auto... x) { return linear_cross_entropy<Reduction::none>(x...); }));
  const auto refuses = [](const std::string& message, std::int64_t width, std::int64_t tokens, std::int64_t chunk) {
    return fails_with("linear_cross_entropy: " + message, 2, [&](World& world) {
      const auto all = world.placement();
      values_of(linear_cross_entropy(zeros<Of<3, B>>(all, {2, 3, 4}), zeros<Of<2, S0>>(all, {5, width}),
                                     full<PerToken>(all, {2, tokens}, 5), {.chunk = chunk}));
    });
  };
  CHECK(refuses("label 5 at position 0 is out of range for 5 classes", 4, 3, 1));
  CHECK(refuses("the input [2, 3, 4] has 4 features, but the weight [5, 3] takes 3", 3, 3, 1));
  CHECK(refuses("the input [2, 3, 4] needs labels [2, 3], not [2, 2]", 4, 2, 1));
  CHECK(refuses("the chunk is 0", 4, 3, 0));
}

TEST_CASE("linear_cross_entropy is right under every signature, holds one chunk, and exchanges two numbers a token") {
  if (Device::asynchronous) return;  // All of that is the same on every device.
  const detail::LinearCrossEntropyFor<Reduction::mean, X> mean({.chunk = 3});
  CHECK(test::sweep(mean, torch().operands("loss_mean")));
  CHECK(sweep(detail::LinearCrossEntropyFor<Reduction::none, X>({.ignore_index = 1}),
              {sample({2, 2, 3}), sample({3, 3}, 1), integers({2, 2}, 0, 2)}));

  on_ranks(2, [](World& world) {
    constexpr std::int64_t tokens = 512, classes = 8192;
    const auto x = leaf<Of<3, B>>(world, sample({1, tokens, 2}));
    const auto weight = leaf<Of<2, S0>>(world, sample({classes, 2}));
    const auto ignored = full<PerToken>(world.placement(), {1, tokens}, -100);
    const Traffic traffic =
        traffic_of(world, [&] { backward(linear_cross_entropy(x, weight, ignored, {.chunk = 128})); });
    expect(consists_of(traffic, 2, Collective::all_reduce, 2 * tokens * 8));
    expect(memory_of(world).peak < tokens * classes * 8 / 8);
    expect(compare(values_of(linear_cross_entropy(x, weight, ignored)), {{}, {0}}));
    expect(compare(values_of(weight.grad()), {{classes, 2}, std::vector<double>(2 * classes)}));
  });
}

}  // namespace tessera::test::ops_attention
