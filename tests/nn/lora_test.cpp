#include <doctest/doctest.h>

#include <string>
#include <vector>

#include <tessera/nn/deep_copy.hpp>
#include <tessera/nn/lora.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/tensor/to_global.hpp>
#include <tessera/testing.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::nn_lora {

using Input = Of<2, B>;

/// A pair of layers as under tensor parallelism, whose splits are not the balanced ones.
struct Pair : nn::Module<Device> {
  nn::LoraLinear<Device, double, S0> up;
  nn::LoraLinear<Device, double, S1> down;

  explicit Pair(const Placement<1>& all)
      : up(all, 4, 6, {.split_multiple = 2}),
        down(nn::Linear<Device, double, S1>(all, 6, 5, {.bias = false, .split_multiple = 2})) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("mlp.up", up);
    members.child("mlp.down", down);
  }

  Input operator()(const Input& x) const { return to_global<B>(down(up(x))); }
};

TEST_CASE("a linear layer with an adapter has the right signatures and gradients, with dropout too") {
  using Op = detail::LowRankLinear<Device, double, 2, detail::BiasShard<Device, double>>;
  const std::vector operands{sample({3, 4}), sample({3, 4}, 1), sample({2, 4}, 2), sample({3, 2}, 3), sample({3}, 4)};
  for (const double p : {0.0, 0.4})
    CHECK(verdict_of([&] { testing::check_gradients(Op(1.5, p, {.seed = 3}), operands); }));
  CHECK(verdict_of([&] { testing::sweep(Op(1.5, 0.4, {.seed = 3}), operands, {.max_layouts = on_doubles ? 6 : 60}); }));
}

TEST_CASE("an adapter starts as nothing, adds its scaled product, sends nothing, and merges") {
  on_ranks({1, 2, 4}, [](World& world) {
    Pair model(world.placement());
    const auto x = make_tensor<Input>(world.placement(), sample({3, 4}));
    const Values plain = values_of(model(x));
    const Traffic sent = traffic_of(world, [&] { model(x); });

    expect(nn::add_lora(model, {.rank = 2, .alpha = 3}, {"up"}).numel() == 2 * (4 + 6) && !model.down.adapter());
    expect(nn::add_lora(model, {.rank = 3, .dropout = 0.5}, {"mlp.down"}).size() == 4);
    expect(!model.up.weight.requires_grad() && !model.up.bias->requires_grad() && model.up.lora_a->requires_grad());
    expect(compare(values_of(model(x)), plain, 1e-14));

    nn::init::normal_(*model.up.lora_b);
    nn::init::normal_(*model.down.lora_b);
    const auto update = linear(linear(x, *model.up.lora_a), *model.up.lora_b) * 1.5;
    expect(compare(values_of(model.up(x)), values_of(linear(x, model.up.weight, *model.up.bias) + update), 1e-14));
    expect(!compare(values_of(model(x)), values_of(model(x)), 1e-3));
    model.eval();
    const Values adapted = values_of(model(x));
    expect(traffic_of(world, [&] { model(x); }).bytes() == sent.bytes() && !compare(adapted, plain, 1e-3));

    Pair merged = nn::deep_copy(model);
    expect(traffic_of(world, [&] { nn::merge_lora(merged); }).calls() == 0);
    expect(nn::lora_parameters(merged).size() == 0 && compare(values_of(merged(x)), adapted, 1e-13));
    model.up.remove_adapter();
    model.down.remove_adapter();
    expect(compare(values_of(model(x)), plain));
  });
}

TEST_CASE("add_lora refuses what it cannot do") {
  const auto refuses = [](const std::string& message, const nn::LoraOptions& options, const std::string& target) {
    return fails_with(message, 1, [&](World& world) {
      Pair model(world.placement());
      nn::add_lora(model, {}, {"down"});
      nn::add_lora(model, options, {target});
    });
  };
  CHECK(refuses(R"(is named "p". The first that does is "mlp.up")", {}, "p"));
  CHECK(refuses(R"("mlp.down" has an adapter already)", {}, "down"));
  CHECK(refuses("the rank is 0", {.rank = 0}, "up"));
  CHECK(refuses("dropout is 2", {.dropout = 2}, "up"));
  CHECK(fails_with("as nn::LoraLinear", 1, [](World& world) {
    nn::Linear<Device, double> plain(world.placement(), 2, 2);
    nn::add_lora(plain);
  }));
}

}  // namespace tessera::test::nn_lora
