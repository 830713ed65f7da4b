#include <doctest/doctest.h>
#include <zlib.h>

#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <tessera/models/resnet.hpp>
#include <tessera/tessera.hpp>

#include "support/device.hpp"
#include "support/reference.hpp"

namespace tessera::test::models_resnet {

const Reference& torch() { return reference("training"); }

/// As in tests/reference/training.py.
template <class X>
X hashed(const Placement<1>& all, const Shape<X::axes>& shape, std::int64_t salt, double scale) {
  std::vector<typename X::Dtype> values;
  for (std::int64_t i = 7919 * salt; i < 7919 * salt + shape.numel(); ++i)
    values.emplace_back(scale * (static_cast<double>((i * i % 1000003 * 31337 + i) % 2003) / 1001.5 - 1));
  return from_values<X>(all, shape, values);
}

template <class X>
void set_hashed(X weight, std::int64_t salt) {
  const auto fan_in = static_cast<double>(weight.shape().numel()) / static_cast<double>(weight.shape()[0]);
  const NoGrad no_grad;
  copy_(weight, hashed<X>(weight.placement(), weight.shape(), salt, 1 / std::sqrt(fan_in)));
}

template <class T, class WeightSbp, class F>
void train_like_pytorch(World& world, const std::string& name, double tolerance, bool split_state = false) {
  const auto all = world.placement();
  models::ResNet<Device, T, WeightSbp> model(all, {2, 1, 1, 1}, name == "bottleneck", {.classes = 5});
  using Filter = decltype(model.conv1.weight);
  std::int64_t salt = 0;
  for (const auto& each : model.parameters())
    if (each.template is<Filter>()) set_hashed(each.template as<Filter>(), salt++);
  set_hashed(model.fc.weight, salt);
  nn::init::constant_(*model.fc.bias, 0);

  const auto images = hashed<Tensor<Device, T, F, Split<0>>>(all, {5, 3, 40, 33}, 99, 1);
  const auto labels = from_values<Tensor<Device, std::int64_t, Contiguous<1>, Split<0>>>(all, {5}, {3, 1, 4, 1, 0});
  optim::Sgd optimizer(model.parameters(),
                       {.lr = 1e-3, .momentum = 0.9, .weight_decay = 0.01, .split_state = split_state});
  Values losses{{3}, {}};
  std::size_t memory = 0;
  for (int step = 0; step < 3; ++step) {
    const auto loss = cross_entropy(model(images), labels);
    optimizer.minimize(loss);
    losses.data.push_back(item(to_global<Broadcast>(loss)));
    expect(step == 0 || memory_of(world).in_use == memory);
    memory = memory_of(world).in_use;
  }
  // What stays between steps is the weights and their momentum, and ZeRO divides one or both.
  const double part = 1.0 / world.size();
  const double copies = std::same_as<WeightSbp, Split<0>> ? 2 * part : 1 + (split_state ? part : 1);
  const double held = static_cast<double>(memory) / sizeof(T) / static_cast<double>(model.parameters().numel());
  expect(std::abs(held - copies) < 0.05);
  expect(compare(losses, torch()[name + ".losses"], tolerance));
  expect(compare(values_of(model.bn1.bias), torch()[name + ".bn1.bias"], tolerance));
  expect(compare(values_of(model.bn1.running_var), torch()[name + ".bn1.running_var"], tolerance));
  model.eval();
  expect(compare(values_of(model(images)), torch()[name + ".eval"], tolerance));
}

TEST_CASE("three SGD steps match PyTorch's, under ZeRO-1 and ZeRO-3 too") {
#ifndef TESSERA_TEST_QUICK
  CHECK_NOTHROW(
      on_ranks(1, [](World& world) { train_like_pytorch<double, Broadcast, Contiguous<4>>(world, "basic", 1e-8); }));
  CHECK_NOTHROW(on_ranks(
      2, [](World& world) { train_like_pytorch<double, Broadcast, Contiguous<4>>(world, "bottleneck", 1e-8); }));
  CHECK_NOTHROW(
      on_ranks(3, [](World& world) { train_like_pytorch<double, Split<0>, ChannelsLast<4>>(world, "basic", 1e-8); }));
  CHECK_NOTHROW(on_ranks(
      3, [](World& world) { train_like_pytorch<double, Broadcast, Contiguous<4>>(world, "basic", 1e-8, true); }));
#endif
  CHECK_NOTHROW(
      on_ranks(2, [](World& world) { train_like_pytorch<float, Broadcast, ChannelsLast<4>>(world, "basic", 1e-3); }));
}

TEST_CASE("training repeats bit for bit" * doctest::skip(on_doubles)) {
  const auto train = [](int ranks) {
    std::vector<float> weights;
    launch({.ranks = ranks, .seed = 3, .threads = 2}, [&](World& world) {
#ifdef TESSERA_TEST_CUDA
      Cuda::set_options({.deterministic = true});
#endif
      const models::ResNet<Device, float> model(world.placement(), {1, 1, 1, 1}, false, {.classes = 4});
      const auto images = randn<Tensor<Device, float, ChannelsLast<4>, Split<0>>>(world.placement(), {4, 3, 64, 64});
      const auto labels = arange<Tensor<Device, std::int64_t, Contiguous<1>, Split<0>>>(world.placement(), {4});
      optim::Sgd optimizer(model.parameters(), {.lr = 0.01, .momentum = 0.9});
      for (int step = 0; step < 2; ++step) optimizer.minimize(cross_entropy(model(images), labels));
      if (world.rank() == 0) weights = to_vector(model.conv1.weight);  // Its gradient passes through every layer.
    });
    return weights;
  };
  for (const int ranks : {1, 2}) {
    const std::vector<float> first = train(ranks);
    CHECK(train(ranks) == first);
  }
}

TEST_CASE("the four depths have torchvision's names, shapes and initialisation" * doctest::skip(on_doubles)) {
  CHECK_NOTHROW(launch([](World& world) {
    const auto check = [](const std::string& name, const models::ResNet<Device, float>& model) {
      std::string listing;
      for (const auto& group : {model.parameters(), model.buffers()})
        for (const auto& each : group) listing += each.name() + detail::list_text(each.shape());
      const auto checksum = crc32_z(0, reinterpret_cast<const unsigned char*>(listing.data()), listing.size());
      expect(compare({{2}, {static_cast<double>(model.parameters().numel()), static_cast<double>(checksum)}},
                     torch()[name]));
      const auto& filter = model.layers[3][0].downsample->conv.weight;
      expect(std::abs(item(mean(square(filter))) * static_cast<float>(filter.shape()[0]) / 2 - 1) < 0.02);
    };
    check("resnet18", models::resnet18<Device, float>(world.placement()));
    check("resnet34", models::resnet34<Device, float>(world.placement()));
    check("resnet50", models::resnet50<Device, float>(world.placement()));
    check("resnet101", models::resnet101<Device, float>(world.placement()));
  }));
}

}  // namespace tessera::test::models_resnet
