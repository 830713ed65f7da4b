#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>

#include <tessera/tessera.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::nn_layers {

const Reference& torch() { return reference("optimizers"); }

/// Gives `layer` PyTorch's parameters by their names, and compares `call()` and the gradients of its sum.
void check_layer(const std::string& name, const nn::Module<Device>& layer, const auto& call) {
  for (const NamedTensor<Device>& each : layer.parameters()) {
    detail::ArrayPtr& array = variable_of(each)->array;
    array = scatter(torch()[name + "." + each.name()], array->layout);
  }
  const auto y = call();
  expect(compare(values_of(y), torch()[name + ".y"], 1e-8));
  backward_ones(y);
  for (const NamedTensor<Device>& each : layer.parameters())
    expect(compare(whole_values(variable_of(each)->node->gradient.value()), torch()[name + "." + each.name() + ".grad"],
                   1e-8));
}

template <class Batch, class Column, class Row>
void check_attention(const World& world) {
  const auto all = world.placement();
  const auto x = make_tensor<Of<3, Batch>>(all, torch()["x"]),
             memory = make_tensor<Of<3, Batch>>(all, torch()["memory"]);
  const auto lengths = from_values<Of<1, B, std::int64_t>>(all, {2}, {5, 2});
  const nn::MultiheadAttention<Device, double, Column, Row> self(all, 4, 2),
      cross(all, 4, 2, {.bias = false, .kdim = 3, .vdim = 3});
  check_layer("self", self, [&] { return self(x, {.is_causal = true}); });
  check_layer("cross", cross, [&] { return cross(x, memory, memory, {}, {.key_lengths = lengths}); });
  expect(compare(values_of(self(x, x, x, {.is_causal = true})), torch()["self.y"], 1e-8));
}

TEST_CASE("MultiheadAttention equals PyTorch's, with the batch or the heads split") {
  on_ranks(3, [](World& world) {
    check_attention<S0, B, B>(world);
    check_attention<B, S0, S1>(world);
  });
}

TEST_CASE("a Sequential of padded convolutions and norms equals PyTorch's") {
  on_ranks(3, [](World& world) {
    using Conv = nn::Conv2d<Device, double>;
    const auto all = world.placement();
    const auto rectify = [](const auto& x) { return relu(x); };
    const nn::Sequential net(Conv(all, 2, 4, 3, {.padding = {1, 2}, .padding_mode = PadMode::reflect}),
                             nn::GroupNorm<Device, double>(all, 2, 4), rectify,
                             Conv(all, 4, 2, 3, {.padding = 1, .padding_mode = PadMode::circular}),
                             nn::InstanceNorm<Device, double>(all, 2), rectify);
    expect(net.parameters().size() == 6);
    check_layer("sequential", net, [&] { return net(make_tensor<LastOf<4, S0>>(all, torch()["images"])); });
  });
}

TEST_CASE("the padding row of an embedding starts as zeros and gets no gradient") {
  on_ranks(3, [](World& world) {
    const auto all = world.placement();
    const nn::Embedding<Device, double, S0> table(all, 4, 2, {.padding_idx = -2});
    const Values start = values_of(table.weight);
    for (std::size_t i = 0; i < 8; ++i) expect((start.data[i] == 0) == (i / 2 == 2));
    check_layer("embedding", table, [&] { return table(from_values<Of<1, B, std::int64_t>>(all, {4}, {2, 0, 2, 3})); });
  });
}

TEST_CASE("DropPath drops whole samples, until eval") {
  on_ranks(2, [](World& world) {
    nn::DropPath<Device> drop(0.75);
    const auto x = ones<Of<2, S0>>(world.placement(), {400, 2});
    const Values y = values_of(drop(x));
    double kept = 0;
    for (std::size_t i = 0; i < y.data.size(); i += 2) {
      expect(y.data[i] == y.data[i + 1] && (y.data[i] == 0 || y.data[i] == 4));
      kept += y.data[i] / 4;
    }
    expect(std::abs(kept - 100) < 35);
    drop.eval();
    expect(compare(values_of(drop(x)), values_of(x)));
  });
  const detail::DropPath<Device, double, Contiguous<2>> op({.seed = 3}, 0.5);
  CHECK(sweep(op, {sample({4, 3})}));
  CHECK(check_gradients(detail::checks::below_types(op), {sample({4, 3})}));
}

TEST_CASE("mixup's targets are the shares of the pixels, and its draws follow Beta(alpha, alpha)") {
  on_ranks(2, [](World& world) {
    const auto all = world.placement();
    Values flat{{3, 1, 8, 8}, {}};
    for (int i = 0; i < 192; ++i) flat.data.push_back(i < 64 ? 1 : 0);
    const auto images = make_tensor<Of<4, S0>>(all, flat);
    const auto labels = arange<Of<1, S0, std::int64_t>>(all, {3});
    constexpr int draws = on_doubles ? 30 : 120;
    double spread = 0;
    for (int i = 0; i < draws; ++i) {
      for (const double alpha : {0.5, 0.0}) {
        const auto [mixed, targets] =
            mixup(images, labels,
                  {.classes = 4, .mixup_alpha = alpha, .cutmix_alpha = 1 - 2 * alpha, .label_smoothing = 0.2});
        const Values pixels = values_of(mixed);
        double own = 0;
        for (std::size_t p = 0; p < 64; ++p) {
          own += pixels.data[p] / 64;
          expect(std::abs(pixels.data[p] + pixels.data[p + 64] - 1) < 1e-15);
          expect(alpha > 0 ? pixels.data[p] == pixels.data[0] : pixels.data[p] == 0 || pixels.data[p] == 1);
        }
        const double a = 0.05 + 0.8 * own, b = 0.9 - a, c = 0.05;
        expect(compare(values_of(targets), {{3, 4}, {a, c, b, c, b, a, c, c, c, b, a, c}}, 1e-14));
        if (alpha > 0) spread += (own - 0.5) * (own - 0.5) / draws;
      }
    }
    expect(std::abs(spread - 0.125) < 0.3 / std::sqrt(draws));
    expect(compare(values_of(mixup(images, labels, {.classes = 3, .prob = 0}).images), flat));
    const Traffic sent = traffic_of(world, [&] { mixup(images, labels, {.classes = 3}); });
    expect(sent.bytes() == 64 * 8 + 8);
  });
  for (const double alpha : {0, 1}) {
    const detail::DrawMixPlan draw{{.classes = 3, .mixup_alpha = alpha, .cutmix_alpha = 1 - alpha}, {.seed = 2}, 4, 4};
    const detail::MixImages<ShardOf<Of<4, S0>>> op{draw};
    CHECK(sweep(op, {sample({3, 2, 4, 4}), sample({3, 2, 4, 4}, 1)}));
    CHECK(check_gradients(detail::checks::below_types(op), {sample({1, 1, 4, 4}), sample({1, 1, 4, 4}, 1)}));
    CHECK(sweep(detail::MixLabels<Device, double>{draw}, {integers({3}, 0, 2), integers({3}, 0, 2, 1)}));
  }
}

TEST_CASE("bad sizes are named") {
  const auto refuses = [](const char* message, const auto& call) {
    return fails_with(message, 1, [&](World& world) {
      const auto all = world.placement();
      call(all, zeros<Of<4, S0>>(all, {2, 3, 2, 2}), arange<Of<1, S0, std::int64_t>>(all, {2}));
    });
  };
  CHECK(refuses("5 channels do not form 2", [](auto all, auto, auto) { nn::GroupNorm<Device, double> n(all, 2, 5); }));
  CHECK(refuses("but the layer takes 4", [](auto all, auto x, auto) {
    nn::InstanceNorm<Device, double>(all, 4)(to_format<ChannelsLast<4>>(x));
  }));
  CHECK(refuses("padding_idx is 4", [](auto all, auto, auto) { nn::Embedding<Device, double, S0> e(all, 4, 2, {4}); }));
  CHECK(
      refuses("5 does not make 2", [](auto all, auto, auto) { nn::MultiheadAttention<Device, double> a(all, 5, 2); }));
  CHECK(refuses("p is 2", [](auto, auto, auto) { nn::DropPath<Device> drop(2); }));
  CHECK(refuses(".classes is 0", [](auto, auto x, auto labels) { mixup(x, labels, {}); }));
  CHECK(refuses("mixup: index 1 is out of range", [](auto, auto x, auto labels) { mixup(x, labels, {.classes = 1}); }));
}

}  // namespace tessera::test::nn_layers
