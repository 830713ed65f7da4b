#include <doctest/doctest.h>

#include <cstdint>
#include <filesystem>
#include <string>

#include <tessera/models/vision_pretrained.hpp>
#include <tessera/nn/skip_init.hpp>
#include <tessera/ops/cross_entropy.hpp>
#include <tessera/optim/sgd.hpp>

#include "support/device.hpp"
#include "support/large_cases.hpp"

namespace tessera::test::models_timm {

const std::filesystem::path folder = std::filesystem::path(TESSERA_TEST_DIR) / "models/timm";
constexpr double tolerance = 2e-5;

using Images = Tensor<Device, float, ChannelsLast<4>, Broadcast>;

Values timm(const std::string& name) { return reference("timm_models")[name]; }

/// Compares the logits with timm's, before and after a step.
template <class S, class Model>
void check_model(const World& world, const nn::StagesFor<S>& stages, const Model& model, const std::string& name) {
  const PerAxis<2> size = model.options().image_size;
  const auto images = make_tensor<Images>(world.placement(), pattern({4, 3, size[0], size[1]}, 0));
  const auto labels =
      to_stage<typename S::Batch>(arange<Vector<Broadcast, std::int64_t>>(world.placement(), {4}), stages.last());
  const auto logits = model(images);
  expect(compare(values_of(logits), timm(name + ".logits"), tolerance));
  optim::Sgd optimizer(model.parameters(), {.lr = 0.05});
  optimizer.minimize(cross_entropy(logits, labels));
  expect(compare(values_of(model(images)), timm(name + ".stepped"), tolerance));
}

template <class S>
void check_swin(const World& world, const nn::StagesFor<S>& stages) {
  const io::Reader weights(folder / "swin.safetensors");
  auto [size, options] = models::swin_options(weights);
  options.drop_path = 0;
  options.image_size = {28, 24};
  const models::Swin<Device, float, S> model(stages, size, options);
  io::load(weights, model);
  check_model<S>(world, stages, model, "swin");
}

TEST_CASE("Swin takes timm's weights, and gives its logits and gradients") {
  for (const int ranks : {1, 3})
    on_ranks(ranks, [](World& world) { check_swin<nn::DataParallel>(world, world.placement()); });
  on_ranks(3, [](World& world) { check_swin<nn::DataParallel>(world, nn::Pipeline::place(world)); });
#ifndef TESSERA_TEST_QUICK
  on_ranks(3, [](World& world) { check_swin<nn::TensorParallel>(world, world.placement()); });
  on_ranks(3, [](World& world) { check_swin<nn::Zero3>(world, world.placement()); });
  on_ranks(4, [](World& world) { check_swin<nn::Hybrid<nn::Zero3>>(world, nn::Hybrid<>::place(world)); });
#endif
}

TEST_CASE("ViT takes timm's weights and Hugging Face's") {
  for (const int ranks : {1, 3}) {
    on_ranks(ranks, [](World& world) {
      const auto all = world.placement();
      const auto loaded = [&](const io::Reader& weights, const models::VitOptions& options) {
        const auto model = nn::skip_init([&] { return models::Vit<Device, float>(all, options); });
        models::load_vit(weights, model);
        return model;
      };
      const io::Reader timms(folder / "vit.safetensors"), theirs(folder / "hugging_face");
      models::VitOptions options = models::vit_options(timms);
      options.heads = 4;
      check_model<nn::DataParallel>(world, all, loaded(timms, options), "vit");
      const auto logits =
          loaded(theirs, models::vit_options(theirs))(make_tensor<Images>(all, pattern({4, 3, 12, 12}, 0)));
      expect(compare(values_of(logits), timm("hugging_face.logits"), tolerance));
    });
  }
}

TEST_CASE("Swin-T has as many parameters as timm's") {
  on_ranks(1, [](World& world) {
    const auto model = nn::skip_init([&] { return models::swin_t<Device, float>(world.placement()); });
    expect(model.parameters().numel() == 28'288'354);
  });
}

TEST_CASE("wrong sizes are named") {
  const auto refuses = [](const char* message, const models::SwinSize& size, std::int64_t side) {
    return fails_with(message, 1, [&](World& world) {
      const models::Swin<Device, float> model(world.placement(), size, {.classes = 2, .image_size = side});
      model(zeros<Images>(world.placement(), {1, 3, 8, 8}));
    });
  };
  CHECK(refuses("the images are [1, 3, 8, 8], but the model's image_size is [16, 16]", {4, {1}, {2}}, 16));
  CHECK(refuses("leaves no pixel for layer 3", {4, {1, 1, 1}, {2, 2, 2}}, 8));
  CHECK(refuses("the depths [1, 1] and the heads [2]", {4, {1, 1}, {2}}, 8));
  CHECK(refuses("4 does not make 3 equal heads", {4, {1}, {3}}, 8));
}

}  // namespace tessera::test::models_timm
