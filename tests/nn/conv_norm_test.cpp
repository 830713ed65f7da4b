#include <doctest/doctest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/core/event.hpp>
#include <tessera/nn/batch_norm.hpp>
#include <tessera/nn/convolution.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/assign.hpp>
#include <tessera/ops/slice.hpp>
#include <tessera/ops/unary.hpp>
#include <tessera/tensor/backward.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::nn_conv_norm {

using Images = LastOf<4, S0, float>;
using Conv = nn::Conv2d<Device, float>;
using Norm = nn::BatchNorm<Device, float>;

/// For evaluation, with no two numbers alike.
Norm trained_norm(const Placement<1>& all, std::int64_t channels) {
  Norm norm(all, channels);
  const NoGrad no_grad;
  for (Norm::Weight each : {norm.weight, norm.bias, norm.running_mean})
    copy_(each, randn<Norm::Weight>(all, {channels}));
  copy_(norm.running_var, rand<Norm::Weight>(all, {channels}));
  norm.eval();
  return norm;
}

/// The name of the last op that `body` begins.
std::string_view last_op(const auto& body) {
  detail::EventLog log;
  const detail::Current<detail::EventLog> logging(log);
  body();
  return log.events.back().name;
}

template <class X>
void check_like_two_ops(const Conv& conv, const Norm& norm, const X& x) {
  const X residual = conv(x) * conv(x) - 1;
  expect(compare(values_of(norm(conv, x)), values_of(norm(conv(x))), 1e-5));
  expect(compare(values_of(norm.relu(conv, x)), values_of(norm.relu(conv(x))), 1e-5));
  expect(compare(values_of(norm.add_relu(conv, x, residual)), values_of(norm.add_relu(conv(x), residual)), 1e-5));
}

TEST_CASE("in evaluation a convolution applies the norm, the residual and the ReLU" * doctest::skip(on_doubles)) {
  on_ranks({1, 4}, [](World& world) {
    const auto all = world.placement();
    const Norm norm = trained_norm(all, 10);
    const auto x = randn<Images>(all, {3, 6, 7, 5});
    const NoGrad no_grad;
    const Conv conv(all, 6, 10, 3, {.padding = 1, .groups = 2});
    check_like_two_ops(conv, norm, x);
    check_like_two_ops(conv, norm, to_global<S2>(x));
    check_like_two_ops(Conv(all, 6, 10, 3, {.padding = 1, .bias = false, .padding_mode = PadMode::reflect}), norm, x);
    const Images residual = conv(x);
    const bool folded = last_op([&] { norm.add_relu(conv, x, residual); }) == "conv2d";
    expect(folded == (Device::name == "Cpu"));
  });
}

TEST_CASE("a residual with other boundaries, or of another shape, is left to the norm" * doctest::skip(on_doubles)) {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const Norm norm = trained_norm(all, 4);
    const Conv conv(all, 4, 4, 1);
    const Images x = randn<Images>(all, {4, 4, 2, 2}), residual = slice<0>(randn<Images>(all, {6, 4, 2, 2}), 2);
    const NoGrad no_grad;
    expect(compare(values_of(norm.add_relu(conv, x, residual)), values_of(norm.add_relu(conv(x), residual)), 1e-5));
  });
  const auto refuses = [](const char* message, std::int64_t channels, std::int64_t height) {
    return fails_with(message, 2, [&](World& world) {
      const auto all = world.placement();
      const NoGrad no_grad;
      trained_norm(all, channels)
          .add_relu(Conv(all, 4, 4, 1), ones<Images>(all, {2, 4, 2, 2}), ones<Images>(all, {2, 4, height, 2}));
    });
  };
  CHECK(refuses("has 4 channels, but the weight is [3]", 3, 2));
  CHECK(refuses("the residual is [2, 4, 1, 2]", 4, 1));
}

struct DoubledConv : Conv {
  using nn::Conv2d<Device, float>::Conv;
  Images operator()(const Images& x) const { return Conv::operator()(x) * 2; }
};

TEST_CASE("a layer that is derived from a convolution computes what it says" * doctest::skip(on_doubles)) {
  on_ranks(1, [](World& world) {
    const auto all = world.placement();
    const Norm norm = trained_norm(all, 4);
    const DoubledConv conv(all, 4, 4, 1);
    const auto x = randn<Images>(all, {3, 4, 2, 2});
    const NoGrad no_grad;
    expect(compare(values_of(norm.relu(conv, x)), values_of(norm.relu(conv(x))), 0));
  });
}

TEST_CASE("a leaf that is cut from a norm's result does not depend on the norm's input" * doctest::skip(on_doubles)) {
  on_ranks(1, [](World& world) {
    const auto all = world.placement();
    const Norm norm(all, 4);
    const Conv conv(all, 4, 4, 1);
    auto x = randn<Images>(all, {3, 4, 2, 2});
    const Images normed = norm.relu(x);
    Images leaf = detach(normed);
    leaf.set_requires_grad(true);
    const Images y = conv(leaf);
    x += 1;
    backward(y, y);
    expect(conv.weight.has_grad());
  });
}

TEST_CASE("a frozen norm after a convolution passes each gradient on") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const Norm norm(all, 4, {.frozen = true});
    Conv conv(all, 4, 4, 1);
    const auto x = randn<Images>(all, {3, 4, 2, 2});
    conv.weight.set_requires_grad(false);
    expect(norm.relu(conv, x).requires_grad());  // By the bias alone.
    conv.freeze();
    expect(!norm.relu(conv, x).requires_grad());
    expect(norm.add_relu(conv, x, nn::parameter(clone(x))).requires_grad());
  });
}

TEST_CASE("a convolution keeps no copy of what a norm can give it again, unless that was changed" *
          doctest::skip(Device::name != "Cpu")) {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const Norm norm(all, 8);
    Conv conv(all, 8, 1, 3, {.bias = false});
    const Images x = nn::parameter(randn<Images>(all, {2, 8, 64, 64}));
    constexpr std::size_t shard = sizeof(float) * 8 * 64 * 64;
    const auto gradient = [&](bool keeps_copy, const auto& change) {
      conv.weight.zero_grad();
      const std::size_t before = world.memory().in_use;
      const Images y = conv(change(norm.relu(x)));
      expect((world.memory().in_use - before > shard) == keeps_copy);
      backward(y, y);
      return values_of(conv.weight.grad());
    };
    expect(compare(gradient(false, [](Images y) { return y; }),
                   gradient(true, [](const Images& y) { return clone(y); }), 0));
    expect(compare(gradient(true, [](Images y) { return y += 1; }),
                   gradient(true, [](const Images& y) { return y + 1; }), 0));
  });
}

TEST_CASE("nor of a sum with a normalised shortcut, but of the block after that" *
          doctest::skip(Device::name != "Cpu")) {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    const Norm norm(all, 8);
    Conv conv(all, 8, 1, 3, {.bias = false});
    Images x = nn::parameter(randn<Images>(all, {2, 8, 64, 64}));
    const Images other = nn::parameter(randn<Images>(all, x.shape()));
    constexpr std::size_t shard = sizeof(float) * 8 * 64 * 64;
    const auto gradients = [&](bool keeps_copy, const auto& block) {
      conv.weight.zero_grad();
      x.zero_grad();
      const std::size_t before = world.memory().in_use;
      const Images y = conv(block());
      expect((world.memory().in_use - before > shard) == keeps_copy);
      backward(y, y);
      return std::array{values_of(conv.weight.grad()), values_of(x.grad())};
    };
    const auto spared = gradients(false, [&] { return norm.add_relu(x, norm(other)); });
    const auto plain = gradients(true, [&] { return relu(norm(x) + norm(other)); });
    expect(compare(spared[0], plain[0], 1e-5));
    expect(compare(spared[1], plain[1], 1e-5));
    gradients(true, [&] { return norm.add_relu(x, other); });
    gradients(true, [&] { return norm.add_relu(x, norm.add_relu(x, norm(other))); });
  });
}

}  // namespace tessera::test::nn_conv_norm
