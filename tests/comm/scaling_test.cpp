// Many ranks: the cost model of docs/clusters.md against the counters, and one rank's results.
#include <doctest/doctest.h>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

#include "support/values.hpp"

namespace tessera::test::comm_scaling {

using enum Collective;
template <class S, class T = float>
using Matrix = Tensor<Cpu, T, Contiguous<2>, S>;

Traffic traffic_of(const World& world, detail::FunctionRef<void()> work) {
  const Traffic before = world.traffic();
  work();
  return world.traffic() - before;
}

void on_4_16_and_64(detail::FunctionRef<void(World&)> body) {
  for (const int ranks : {4, 16, 64}) launch({.ranks = ranks, .threads = 1}, body);
}

TEST_CASE("each collective sends the bytes of the cost model") {
  on_4_16_and_64([](World& world) {
    const std::int64_t n = world.size(), whole = 64 * 64 * sizeof(float);
    const auto rows = ones<Matrix<Split<0>>>(world.placement(), {64, 64});
    const auto terms = to_global<PartialSum>(rows);
    CHECK(traffic_of(world, [&] { to_global<Broadcast>(terms); }).bytes() == 2 * whole * (n - 1) / n);
    CHECK(traffic_of(world, [&] { to_global<Broadcast>(rows); }).bytes() == whole * (n - 1) / n);
    CHECK(traffic_of(world, [&] { to_global<Split<1>>(terms); }).bytes() == whole * (n - 1) / n);
    CHECK(traffic_of(world, [&] { to_global<Split<1>>(rows); }).bytes() == whole * (n - 1) / n / n);
  });
}

TEST_CASE("a data-parallel step with batch norm has the collectives and the bytes of the cost model") {
  on_4_16_and_64([](World& world) {
    constexpr std::int64_t channels = 32;
    const std::int64_t n = world.size();
    const nn::Linear<Cpu, float> layer(world.placement(), 8, channels);
    const nn::BatchNorm<Cpu, float> norm(world.placement(), channels);
    Parameters<Cpu> parameters;
    for (const auto& each : {*layer.bias, norm.weight, norm.bias}) parameters.add(each);
    parameters.add(layer.weight);
    optim::Sgd optimizer(parameters, {.lr = 0.1});
    const auto x = randn<Matrix<Split<0>>>(world.placement(), {100, 8});
    const Traffic step = traffic_of(world, [&] { optimizer.minimize(sum(relu(norm(layer(x))))); });

    const auto all_reduced = [&](std::int64_t bytes) { return 2 * bytes * (n - 1) / n; };
    const std::int64_t statistics = n <= 8 ? 24 * channels * (n - 1) : all_reduced(40 * channels);
    CHECK(step.calls(metadata) == 1);
    CHECK(step.bytes(metadata) == all_reduced(72));
    CHECK(step.calls() == 1 + 1 + (n <= 8 ? 2 : 3));
    CHECK(step.bytes() - step.bytes(metadata) ==
          all_reduced(4 * parameters.numel()) + statistics + all_reduced(16 * channels));
  });
}

TEST_CASE("batch norm on many ranks gives one rank's results far from zero, with empty shards") {
  launch({.ranks = 16, .threads = 1}, [](World& world) {
    for (const std::int64_t rows : {10, 26}) {  // A `double` holds the mean of each shard exactly.
      std::vector<double> values;
      for (std::int64_t i = 0; i < rows; ++i)
        values.insert(values.end(), {1e9 + static_cast<double>(i % 2), static_cast<double>(i * i)});
      const auto results_on = [&](const Placement<1>& ranks) {
        const nn::BatchNorm<Cpu, double> norm(ranks, 2, {.eps = 0, .momentum = 1});
        const auto y = norm(from_values<Matrix<Split<0>, double>>(ranks, {rows, 2}, values));
        return std::pair{values_of(y), values_of(norm.running_var)};
      };
      const auto [y, variance] = results_on(world.placement());
      const auto [y_alone, variance_alone] = results_on(world.placement({0}));
      CHECK(compare(y, y_alone, 1e-6));
      CHECK(compare(variance, variance_alone, 1e-12));
      CHECK(variance.data[0] ==
            doctest::Approx(0.25 * static_cast<double>(rows) / static_cast<double>(rows - 1)).epsilon(1e-12));
    }
  });
}

constexpr models::GptOptions small{
    .vocabulary = 11, .context = 6, .width = 12, .layers = 2, .heads = 3, .dropout = 0.1};

TEST_CASE("256 ranks train the small GPT to one rank's loss") {
  const auto losses_on = [](int ranks) {
    constexpr std::int64_t rows = 260, steps = 6;
    Values losses{{steps}, {}};
    launch({.ranks = ranks, .threads = 1}, [&](World& world) {
      using Model = models::Gpt<Cpu, float>;
      const Model model(world.placement(), small);
      optim::AdamW optimizer(model.parameters(), {.lr = 0.02});
      std::vector<std::int64_t> tokens, labels;
      for (std::int64_t i = 0; i < rows * small.context; ++i) {
        tokens.push_back((i * i / 7) % small.vocabulary);
        labels.push_back((tokens.back() + 1) % small.vocabulary);
      }
      const auto x = from_values<Model::Tokens>(world.placement(), {rows, small.context}, tokens);
      const auto y = from_values<Model::Tokens>(world.placement(), {rows, small.context}, labels);
      for (std::int64_t step = 0; step < steps; ++step) {
        const Model::Loss loss = model.loss(x, y);
        const double whole = item(to_global<Broadcast>(loss));
        if (world.rank() == 0) losses.data.push_back(whole);
        optimizer.minimize(loss);
      }
    });
    return losses;
  };
  const Values alone = losses_on(1);
  CHECK(alone.data.back() < alone.data.front() - 0.3);
  CHECK(compare(losses_on(256), alone, 1e-4));
}

TEST_CASE("two tensor-parallel blocks send what their plan says, each way") {
  using Block = models::GptBlock<Cpu, float, nn::TensorParallel>;
  const auto twice = [](const Block& block, const AnyTensor auto& x) { return block(block(x)); };
  constexpr Plan plan = plan_of<decltype(twice(std::declval<Block>(), placeholder<Block::Activations>()))>;
  launch({.ranks = 3, .threads = 1}, [&](World& world) {
    const auto x = nn::parameter(ones<Block::Activations>(world.placement(), {2, small.context, small.width}));
    const Block block(world.placement(), small);
    auto y = x;
    const Traffic forward = traffic_of(world, [&] { y = twice(block, x); });
    const Traffic back =
        traffic_of(world, [&] { backward(y, ones<Block::Activations::Gradient>(world.placement(), y.shape())); });
    CHECK(std::cmp_equal(forward.calls(), plan.collectives()));
    CHECK(std::cmp_equal(back.calls(), plan.backward().collectives()));
    CHECK(forward.calls(all_reduce) + back.calls(all_reduce) == 8);
  });
}

}  // namespace tessera::test::comm_scaling
