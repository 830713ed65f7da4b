// What a full-size training step may ask of a GPU once it is captured.

#include <doctest/doctest.h>

#include <cstdint>

#include <tessera/cuda.hpp>
#include <tessera/models/gpt.hpp>
#include <tessera/models/resnet.hpp>

#include <cuda/doubles/counting.hpp>

namespace tessera::test::doubles_capture_targets {

/// A kernel outside the graph counts as a copy, since that is all it does.
void check_replay(doubles::Counting& counting, const auto& train, const auto& inputs, const auto& labels) {
  const auto step = capture(train);
  const auto call = [&] { step(inputs, labels); };
  counting.count(call);
  const doubles::Tally eager = counting.count(call).total;
  const doubles::Tally recorded = counting.count(call).total;
  const doubles::Counts before = doubles::counts();
  const doubles::Tally replay = counting.count(call).total;
  INFO(step.why_eager());
  CHECK(doubles::counts().graphs - before.graphs == 1);
  CHECK(replay.launches + replay.copies <= 3);
  CHECK(doubles::counts().allocations == before.allocations);
  CHECK(static_cast<double>(recorded.peak) <= 1.01 * static_cast<double>(eager.peak));
  CHECK(static_cast<double>(Cuda::memory().reserved) <= 1.5 * static_cast<double>(eager.peak));
}

TEST_CASE("a captured step of ResNet-50 is one graph and at most 3 copies") {
  launch({.ranks = 1}, [](World& world) {
    doubles::Counting counting;
    const auto all = world.placement();
    const auto model = models::resnet50<Cuda, BFloat16>(all);
    optim::Sgd optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
    const auto train = [&](const auto& images, const auto& labels) {
      const auto loss = cross_entropy(model(images), labels);
      optimizer.minimize(loss);
      return loss;
    };
    check_replay(counting, train, zeros<Tensor<Cuda, BFloat16, ChannelsLast<4>, Split<0>>>(all, {256, 3, 224, 224}),
                 zeros<Tensor<Cuda, std::int64_t, Contiguous<1>, Split<0>>>(all, {256}));
  });
}

TEST_CASE("a captured step of GPT-2 is one graph and at most 3 copies") {
  launch({.ranks = 1}, [](World& world) {
    doubles::Counting counting;
    using Model = models::Gpt<Cuda, BFloat16, nn::DataParallel>;
    const Model model(world.placement(), {});
    optim::AdamW optimizer(model.parameters());
    optimizer.set_max_grad_norm(1);
    const auto train = [&](const Model::Tokens& tokens, const Model::Tokens& labels) {
      const auto loss = model.loss(tokens, labels);
      optimizer.minimize(loss);
      return loss;
    };
    const auto tokens = zeros<Model::Tokens>(world.placement(), {16, 1024});
    check_replay(counting, train, tokens, clone(tokens));
  });
}

}  // namespace tessera::test::doubles_capture_targets
