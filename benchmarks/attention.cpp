// One case of attention on the CPU. For each line on standard input it takes a step, and prints its milliseconds, the
// mean square of the result and the peak memory. attention.py does the same in PyTorch.
#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <tessera/tessera.hpp>

#include "steps.hpp"

using namespace tessera;

template <int Axes, class T = float>
using Whole = Tensor<Cpu, T, Contiguous<Axes>, Broadcast>;
using Step = std::function<Whole<0>()>;

/// Numbers in [-1, 1] that the peer can make too.
template <int Axes>
Whole<Axes> numbers(const Placement<1>& all, const Shape<Axes>& shape, double seed) {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) count *= extent;
  return unflatten<0>(sin(arange<Whole<1>>(all, {count}) * seed), shape);
}

Whole<0> mean_square(const AnyTensor auto& y) { return mean(cast<float>(y) * cast<float>(y)); }

/// Forward and backward of [2, 9, 2048, 64].
Step long_step(const Placement<1>& all, const AttentionOptions& options, const AttentionMasks<Cpu, float>& masks) {
  const auto operand = [&](double seed) { return nn::parameter(numbers<4>(all, {2, 9, 2048, 64}, seed)); };
  return [=, q = operand(1), k = operand(1), v = operand(1), dy = to_global<PartialSum>(detach(operand(4)))]() mutable {
    const auto y = scaled_dot_product_attention(q, k, v, options, masks);
    backward(y, dy);
    q.zero_grad(), k.zero_grad(), v.zero_grad();
    return mean_square(detach(y));
  };
}

Step masked(const Placement<1>& all) {
  return long_step(all, {}, {.mask = numbers<4>(all, {2, 1, 2048, 2048}, 3) > -0.8});
}

Step padded(const Placement<1>& all) {
  return long_step(all, {.is_causal = true}, {.key_lengths = 2048 - arange<Whole<1, std::int64_t>>(all, {2}) * 512});
}

/// Forward and backward of the first stage of Swin-T, for 8 images of 64 windows.
Step windows(const Placement<1>& all) {
  return [qkv = nn::parameter(numbers<3>(all, {512, 49, 288}, 1)),
          bias = nn::parameter(numbers<3>(all, {3, 49, 49}, 2)), mask = numbers<4>(all, {64, 1, 49, 49}, 3) > -0.8,
          dy = to_global<PartialSum>(numbers<3>(all, {512, 49, 96}, 4))]() mutable {
    const auto y = multi_head_attention(qkv, 3, {}, {.mask = mask, .bias = bias});
    backward(y, dy);
    qkv.zero_grad(), bias.zero_grad();
    return mean_square(detach(y));
  };
}

/// One query against each of 128 caches. They hold 201 MB, so they come from memory.
Step decode(const Placement<1>& all) {
  using X = Whole<3, BFloat16>;
  const X key = cast<BFloat16>(numbers<3>(all, {1, 2048, 192}, 1)),
          value = cast<BFloat16>(numbers<3>(all, {1, 2048, 192}, 1));
  std::vector<X> keys, values;
  for (int layer = 0; layer < 128; ++layer) keys.push_back(clone(key)), values.push_back(clone(value));
  return [=, q = cast<BFloat16>(numbers<3>(all, {1, 1, 576}, 1)), at = full<Whole<1, std::int64_t>>(all, {1}, 2047)] {
    X y = q;
    for (std::size_t i = 0; i < keys.size(); ++i)
      y = multi_head_attention(q, keys[i], values[i], 9, {.is_causal = true}, {.query_offsets = at});
    return mean_square(y);
  };
}

int main(int argc, char** argv) try {
  const std::map<std::string, Step (*)(const Placement<1>&)> cases{
      {"masked", masked}, {"padded", padded}, {"windows", windows}, {"decode", decode}};
  std::string name;
  int threads = 2;
  CLI::App app("Times one case of attention.");
  app.add_option("case", name)->required()->check(CLI::IsMember(cases));
  app.add_option("--threads", threads)->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  launch({.ranks = 1, .threads = threads},
         [&](World& world) { benchmark::serve_steps<Cpu>(world, "", cases.at(name)(world.placement())); });
} catch (const Error& error) {
  std::fprintf(stderr, "attention: %s\n", error.what());
  return 1;
}
