// What a full-size training step may ask of a GPU. Each case prints its table.

#include <doctest/doctest.h>

#include <cstdint>
#include <functional>

#include <tessera/cuda.hpp>
#include <tessera/models/gpt.hpp>
#include <tessera/models/resnet.hpp>

#include <cuda/doubles/counting.hpp>

namespace tessera::test::doubles_targets {

/// The first step makes the optimizer's state, and plans the convolutions.
doubles::Report second_step(doubles::Counting& counting, const char* title, const std::function<void()>& step) {
  counting.count(step);
  doubles::Report report = counting.count(step);
  report.print(title);
  return report;
}

template <class T>
doubles::Tally resnet50_step(const char* title, std::int64_t batch) {
  doubles::Tally total;
  launch({.ranks = 1}, [&](World& world) {
    doubles::Counting counting;
    Cuda::set_options({.tf32 = true});
    const auto all = world.placement();
    const auto model = models::resnet50<Cuda, T>(all);
    const auto images = zeros<Tensor<Cuda, T, ChannelsLast<4>, Split<0>>>(all, {batch, 3, 224, 224});
    const auto labels = zeros<Tensor<Cuda, std::int64_t, Contiguous<1>, Split<0>>>(all, {batch});
    optim::Sgd optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
    total = second_step(counting, title, [&] { optimizer.minimize(cross_entropy(model(images), labels)); }).total;
  });
  return total;
}

TEST_CASE("ResNet-50 in BFloat16 at batch 256 meets its targets") {
  const doubles::Tally step = resnet50_step<BFloat16>("ResNet-50, BFloat16, batch 256", 256);
  CHECK(step.launches <= 430);
  CHECK(step.bytes <= 95e9);
  CHECK(step.peak <= 11.43e9);
}

TEST_CASE("ResNet-50 in TF32 at batch 1 meets its targets") {
  const doubles::Tally step = resnet50_step<float>("ResNet-50, TF32, batch 1", 1);
  CHECK(step.launches <= 430);
}

TEST_CASE("GPT-2 in BFloat16 at 16 x 1,024 tokens meets its targets") {
  launch({.ranks = 1}, [](World& world) {
    doubles::Counting counting;
    using Model = models::Gpt<Cuda, BFloat16, nn::DataParallel>;
    const Model model(world.placement(), {});
    const auto tokens = zeros<Model::Tokens>(world.placement(), {16, 1024});
    const auto labels = zeros<Model::Tokens>(world.placement(), {16, 1024});
    optim::AdamW optimizer(model.parameters());
    const doubles::Tally step = second_step(counting, "GPT-2 124M, BFloat16, 16 x 1,024 tokens", [&] {
                                  optimizer.minimize(model.loss(tokens, labels));
                                }).total;
    CHECK(step.launches <= 500);
    CHECK(step.bytes <= 50e9);
    CHECK(step.peak <= 10e9);
  });
}

}  // namespace tessera::test::doubles_targets
