#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <tessera/models/resnet.hpp>
#include <tessera/nn/batch_norm.hpp>
#include <tessera/ops/slice.hpp>
#include <tessera/tensor/backward.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::nn_batch_norm {

using Rows = Of<2, S0, float>;
using OwnRows = Of<2, Local, float>;
using Volumes = LastOf<5, S0, float>;
using Norm = nn::BatchNorm<Device, float>;

template <class X>
std::vector<double> whole(const X& x) {
  return values_of(x).data;
}

Verdict near(const std::vector<double>& got, const std::vector<double>& want, double tolerance = 1e-5) {
  return compare({{std::ssize(got)}, got}, {{std::ssize(want)}, want}, tolerance);
}

/// A batch of one channel.
Rows column(World& world, const std::vector<float>& values) {
  return from_values<Rows>(world.placement(), {values.size(), 1}, values);
}

/// Outputs, gradients and running statistics after two steps on a batch that `spread` lays out.
template <class S, class Spread>
std::vector<double> two_steps(const PlacementFor<S>& placement, const Spread& spread) {
  nn::BatchNorm<Device, float, S> norm(placement, 5);
  std::vector<double> all;
  for (int step = 0; step < 2; ++step) {
    auto x = spread(randn<LastOf<5, S, float>>(placement, {3, 5, 2, 3, 2}));
    x.set_requires_grad(true);
    const auto y = norm(x);
    backward(y, randn<LastOf<5, S, float>>(placement, y.shape()));
    for (const auto& part : {whole(y), whole(x.grad()), whole(norm.weight.grad()), whole(norm.bias.grad()),
                             whole(norm.running_mean), whole(norm.running_var)})
      all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

TEST_CASE("uneven and empty shards, split channels and meshes give the one-device result and running statistics") {
  std::vector<double> expected;
  on_ranks(1, [&](World& world) { expected = two_steps<Broadcast>(world.placement(), [](auto x) { return x; }); });
  for (const int ranks : {2, 4}) {
    on_ranks(ranks, [&](World& world) {
      expect(near(two_steps<B>(world.placement(), [](auto x) { return to_global<S0>(x); }), expected));
    });
    on_ranks(ranks, [&](World& world) {
      expect(near(two_steps<B>(world.placement(), [](auto x) { return to_global<S1>(x); }), expected));
    });
    on_ranks(ranks, [&](World& world) {
      const auto spread = [](auto x) { return to_global<Nd<S3, S1>>(x); };
      expect(near(two_steps<Nd<B, B>>(world.mesh(2, ranks / 2), spread), expected));
    });
  }
}

TEST_CASE("batch sizes 0 | 2 give the one-device result, and an empty batch changes nothing") {
  on_ranks(2, [](World& world) {
    Norm norm(world.placement(), 1, {.eps = 0, .momentum = std::nullopt});
    auto nothing = column(world, {});
    nothing.set_requires_grad(true);
    backward(norm(nothing), nothing);
    expect(item(norm.running_mean) == 0);
    expect(item(norm.running_var) == 1);
    expect(whole(norm.weight.grad()) == std::vector<double>{0});

    const auto own = world.rank() == 0 ? zeros<OwnRows>({0, 1}) : from_values<OwnRows>({2, 1}, {1, 3});
    expect(near(whole(norm(to_global<Split<0>>(own, world.placement()))), {-1, 1}));
    expect(item(norm.running_mean) == 2);
    expect(item(norm.running_var) == 2);
  });
}

TEST_CASE("one value a rank is enough, and one in all is not") {
  on_ranks(2, [](World& world) { expect(near(whole(Norm(world.placement(), 1)(column(world, {1, 3}))), {-1, 1})); });
  const auto lone = [](World& world) { Norm(world.placement(), 1)(column(world, {1})); };
  CHECK(fails_with("more than one value a channel, but the input is [1, 1]", 2, lone));
}

TEST_CASE("10000 | 10001 have variance 0.25") {
  on_ranks(2, [](World& world) {
    const Norm norm(world.placement(), 1, {.eps = 0, .momentum = 1});
    expect(whole(norm(column(world, {10000, 10001}))) == std::vector<double>{-1, 1});
    expect(item(norm.running_var) == 2 * 0.25);  // Unbiased.
  });
}

TEST_CASE_TEMPLATE("the input and the gradient may each be in either format", F, ChannelsLast<4>, ChannelsLast<5>) {
  on_ranks(2, [](World& world) {
    const Norm norm(world.placement(), 3);
    const auto shape = detail::Dims{2, 3, 4, 5, 2}.as_shape<F::axes>();
    const auto x = randn<Of<F::axes, S0, float>>(world.placement(), shape);
    const auto dy = randn<Of<F::axes, S0, float>>(world.placement(), shape);
    const auto gradient = [&](const auto& input, const auto& upstream) {
      auto leaf = nn::parameter(input);
      backward(norm(leaf), upstream);
      return whole(leaf.grad());
    };
    const auto expected = gradient(x, dy);
    expect(near(gradient(x, to_format<F>(dy)), expected));
    expect(near(gradient(to_format<F>(x), dy), expected));
    expect(near(gradient(to_format<F>(x), to_format<F>(dy)), expected));
  });
}

TEST_CASE("Half counts and sums past 65,504") {
  on_ranks(2, [](World& world) {
    std::vector<Half> values(140'000, Half(3));
    std::fill_n(values.begin(), 70'000, Half(1));
    const nn::BatchNorm<Device, Half> norm(world.placement(), 1, {.momentum = 1});
    const auto y = whole(norm(from_values<Of<2, S0, Half>>(world.placement(), {140'000, 1}, values)));
    expect(y.front() == -1);
    expect(y.back() == 1);
    expect(near(whole(norm.running_mean), {2}));
    expect(near(whole(norm.running_var), {140'000.0 / 139'999}, 1e-7));
  });
}

TEST_CASE("one collective forward and one backward, and no copy of ChannelsLast<5>") {
  on_ranks(2, [](World& world) {
    const Norm norm(world.placement(), 16);
    const auto x = nn::parameter(randn<Volumes>(world.placement(), {2, 16, 16, 16, 16}));
    const auto dy = randn<Volumes>(world.placement(), x.shape());
    const auto shard_bytes = static_cast<std::size_t>(x.local_shape().numel()) * sizeof(float);
    const std::size_t before = memory_of(world).in_use;

    const Volumes y = norm(x);
    expect(world.traffic().calls() == 1);
    expect(memory_of(world).peak < before + shard_bytes * 3 / 2);
    backward(y, dy);
    expect(world.traffic().calls() == 2);
    expect(world.traffic().bytes() <= 5 * 16 * 8);
    expect(memory_of(world).peak < before + shard_bytes * 5 / 2);

    backward(norm.add_relu(x, x), dy);
    expect(world.traffic().calls() == 4);
  });
}

TEST_CASE("running statistics follow the momentum or average all batches, and evaluation uses them") {
  on_ranks(2, [](World& world) {
    Norm moving(world.placement(), 1, {.eps = 0.25, .momentum = 0.5});
    Norm cumulative(world.placement(), 1, {.momentum = std::nullopt});
    for (const Rows& batch : {column(world, {1, 3}), column(world, {2, 4, 6}), column(world, {9, 9})}) {
      moving(batch);
      cumulative(batch);
    }
    expect(near({item(moving.running_mean), item(moving.running_var)}, {5.75, 1.375}));
    expect(near({item(cumulative.running_mean), item(cumulative.running_var)}, {5, 2}));

    const Traffic before = world.traffic();
    moving.eval();
    const Rows y = moving(column(world, {7}));
    expect((world.traffic() - before).calls() == 0);
    expect(near(whole(y), {1.25 / std::sqrt(1.625)}));
    expect(item(moving.running_mean) == 5.75);
    expect(item(moving.num_batches_tracked) == 3);
  });
}

TEST_CASE("affine, track_running_stats and frozen decide what a layer learns and keeps") {
  on_ranks(2, [](World& world) {
    const Rows x = column(world, {1, 3});
    const Norm plain(world.placement(), 1, {.affine = false});
    expect(plain.parameters().size() == 0);
    expect(plain.buffers().size() == 3);
    expect(!plain(x).requires_grad());

    Norm forgetful(world.placement(), 1, {.track_running_stats = false});
    expect(forgetful.parameters().size() == 2);
    expect(forgetful.buffers().size() == 0);
    forgetful.eval();
    expect(near(whole(forgetful(x)), {-1, 1}));

    const Norm frozen(world.placement(), 1, {.eps = 3, .frozen = true});
    expect(frozen.parameters().size() == 0);
    expect(frozen.buffers().size() == 5);
    const Rows leaf = nn::parameter(x);
    const Rows y = frozen(leaf);
    backward(y, x);
    expect(near(whole(y), {0.5, 1.5}));
    expect(near(whole(leaf.grad()), {0.5, 1.5}));
    expect(item(frozen.running_mean) == 0);
  });
}

TEST_CASE("per-rank statistics send nothing, and eval() makes the replicas equal") {
  on_ranks(2, [](World& world) {
    Norm unsynced(world.placement(), 1, {.momentum = 1, .sync = false});
    Norm local(world.placement(), 1, {.momentum = 1});
    Norm skipped(world.placement(), 1, {.momentum = 1, .sync = false});
    const Rows x = nn::parameter(column(world, {1, 3, 10, 30}));
    const Rows y = unsynced(x);
    backward(y, x);
    local(to_local(x));
    if (world.rank() == 0) skipped(to_local(x));
    expect(world.traffic().calls() == 0);
    expect(near(whole(y), {-1, 1, -1, 1}));
    expect(item(unsynced.running_mean) == (world.rank() == 0 ? 2.0F : 20.0F));

    for (Norm* norm : {&unsynced, &local, &skipped}) {
      norm->eval();
      expect(item(norm->running_mean) == 2);
      expect(item(norm->running_var) == 2);
      expect(item(norm->num_batches_tracked) == 1);
    }
  });
}

TEST_CASE("with per-rank statistics, an empty shard does not dilute a cumulative average") {
  on_ranks(2, [](World& world) {
    Norm norm(world.placement(), 1, {.momentum = std::nullopt, .sync = false});
    norm(slice<0>(column(world, {10, 10, 10, 10}), 2));
    norm(column(world, {10, 10, 10, 10}));
    norm.eval();
    expect(item(norm.running_mean) == 10);
  });
}

TEST_CASE("a ResNet gathers statistics in each of its batch norms, unless told not to" * doctest::skip(on_doubles)) {
  on_ranks(2, [](World& world) {
    const auto images = randn<LastOf<4, S0, float>>(world.placement(), {4, 3, 8, 8});
    for (const bool sync : {true, false}) {
      const auto model = models::resnet18<Device, float>(world.placement(), {.sync_batch_norm = sync});
      expect(traffic_of(world, [&] { model(images); }).calls() == (sync ? 20 : 0));
    }
  });
}

TEST_CASE("the module's fused forms add the residual before the ReLU") {
  on_ranks(2, [](World& world) {
    const Norm norm(world.placement(), 1);
    expect(near(whole(norm.relu(column(world, {1, 3}))), {0, 1}));
    expect(near(whole(norm.add_relu(column(world, {1, 3}), column(world, {3, -2}))), {2, 0}));
  });
}

TEST_CASE("bad input names the value") {
  const auto refuses = [](const char* message, std::int64_t channels, const nn::BatchNormOptions& options) {
    return fails_with(message, 2, [&](World& world) {
      Norm(world.placement(), channels, options).add_relu(column(world, {1, 3}), column(world, {1}));
    });
  };
  CHECK(refuses("the input [2, 1] has 1 channels, but the weight is [4]", 4, {}));
  CHECK(refuses("eps is -1", 1, {.eps = -1}));
  CHECK(refuses("momentum is 2", 1, {.momentum = 2}));
  CHECK(refuses("the residual is [1, 1]", 1, {}));
  CHECK(refuses("Leave track_running_stats on", 1, {.track_running_stats = false, .frozen = true}));
}

}  // namespace tessera::test::nn_batch_norm
