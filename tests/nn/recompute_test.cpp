#include <doctest/doctest.h>

#include <array>
#include <cstddef>
#include <functional>

#include <tessera/tessera.hpp>

#include "nn/draws.hpp"
#include "support/device.hpp"
#include "support/transports.hpp"
#include "support/values.hpp"

namespace tessera::test::nn_recompute {

TEST_CASE("recompute gives the same masks, gradients and running statistics, and refuses a changed input") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto results = [&](bool again) {
      rewind_draws();
      const nn::Linear<Device, double, Split<0>> layer(world.placement(), 4, 4);
      const nn::BatchNorm<Device, double> norm(world.placement(), 4);
      const auto x = randn<Matrix<Split<0>>>(world.placement(), {6, 4});  // It needs no gradient.
      const auto outside = layer(x);
      const auto inner = [&](const Matrix<Split<0>>& h) { return dropout(norm(layer(h)), 0.5) * outside; };
      const auto outer = [&](const Matrix<Split<0>>& h) { return tanh(again ? recompute(inner, h) : inner(h)); };
      const auto loss = sum(dropout(again ? recompute(outer, x) : outer(x), 0.5));
      backward(loss, {.retain_graph = true});
      backward(loss);
      return std::array{values_of(layer.weight.grad()), values_of(norm.running_mean), values_of(dropout(x, 0.5))};
    };
    const auto plain = results(false), recomputed = results(true);
    for (std::size_t i = 0; i < plain.size(); ++i) expect(compare(recomputed.at(i), plain.at(i), 1e-12));
  }));
  if (under_mpirun()) return;
  CHECK(fails_with("a tensor that recompute saved has since been changed", 1, [](World& world) {
    const nn::Linear<Device, double> layer(world.placement(), 1, 1);
    auto x = ones<Matrix<Split<0>>>(world.placement(), {1, 1});
    const auto loss = sum(recompute(std::cref(layer), x));
    nn::init::constant_(x, 2);
    backward(loss);
  }));
  CHECK(fails_with("the second call used other tensors", 1, [](World& world) {
    nn::Linear<Device, double> layer(world.placement(), 1, 1);
    const auto loss = sum(recompute(std::cref(layer), ones<Matrix<Split<0>>>(world.placement(), {1, 1})));
    layer.weight = nn::parameter(layer.weight);
    backward(loss);
  }));
  CHECK(fails_with("a tensor that linear saved has since been changed", 2, [](World& world) {
    nn::Linear<Device, double, Split<0>> layer(world.placement(), 2, 2);
    const auto loss = sum(layer(ones<Matrix<Split<0>>>(world.placement(), {2, 2})));
    nn::init::constant_(layer.weight, 2);
    backward(loss);
  }));
}

}  // namespace tessera::test::nn_recompute
