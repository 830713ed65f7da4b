// In inference the CPU keeps a convolution's weights packed, for as long as they stay the same.

#include <doctest/doctest.h>

#include <cstddef>
#include <vector>

#include <tessera/nn/convolution.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/assign.hpp>
#include <tessera/optim/sgd.hpp>
#include <tessera/tensor/from_blob.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::nn_kept_weights {

using Images = LastOf<4, S0, float>;
using Conv = nn::Conv2d<Device, float>;

/// Three calls without gradients give the bits of one with a copy of the weight.
void check_current(const Conv& conv, const Images& x) {
  const NoGrad no_grad;
  const Values wanted = values_of(conv2d(x, clone(conv.weight), {.padding = 1}));
  for (int call = 0; call < 3; ++call) expect(compare(values_of(conv(x)), wanted, 0));
}

TEST_CASE("a convolution sees each change of its weight between evaluations") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    Conv conv(all, 3, 65, 3, {.padding = 1, .bias = false});
    const auto x = randn<Images>(all, {2, 3, 5, 5});
    optim::Sgd optimizer(conv.parameters(), {.lr = 0.5});
    check_current(conv, x);
    optimizer.minimize(mean(conv(x)));
    check_current(conv, x);
    const NoGrad no_grad;
    copy_(conv.weight, randn<Conv::Weight>(all, conv.weight.shape()));
    check_current(conv, x);
    Conv::Weight alias = detach(conv.weight);
    alias *= 2;
    check_current(conv, x);
  });
}

TEST_CASE("weights are packed on their second use, and a write frees that copy" *
          doctest::skip(Device::name != "Cpu")) {
  on_ranks(1, [](World& world) {
    const auto all = world.placement();
    Conv conv(all, 128, 128, 1);
    constexpr std::size_t weight = sizeof(float) * 128 * 128;
    const auto small = randn<Images>(all, {1, 128, 4, 4}), large = randn<Images>(all, {1, 128, 40, 40});
    const std::size_t before = world.memory().in_use;
    const auto grown_after = [&](const Images& x) {
      conv(x);
      return world.memory().in_use - before;
    };
    expect(grown_after(small) == 0 && grown_after(small) == 0);  // In training.
    const NoGrad no_grad;
    expect(grown_after(large) == 0 && grown_after(large) == 0);
    expect(grown_after(small) == 0 && grown_after(small) >= weight);
    conv.weight *= 2;
    expect(grown_after(small) == 0);
  });
}

TEST_CASE("weights in the caller's memory are read anew by each call" * doctest::skip(Device::name != "Cpu")) {
  on_ranks(1, [](World&) {
    using Own = LastOf<4, Local, float>;
    std::vector<float> weights(128);
    const auto weight = from_blob<Own>(weights.data(), {64, 2, 1, 1}), x = ones<Own>({1, 2, 1, 1});
    for (const float value : {1.F, 2.F, 3.F, 4.F}) {
      weights[0] = value;
      expect(to_vector(conv2d(x, weight))[0] == value);
    }
  });
}

}  // namespace tessera::test::nn_kept_weights
