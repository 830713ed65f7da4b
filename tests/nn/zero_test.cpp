// ZeRO moves buckets: few collectives, each started ahead of its use, and one rank's results.
#include <doctest/doctest.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

#include "nn/draws.hpp"
#include "support/device.hpp"
#include "support/training_run.hpp"
#include "support/transports.hpp"
#include "support/values.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/runtime.hpp>
#endif

namespace tessera::test::nn_zero {

using enum Collective;
using Rows = Matrix<Split<0>>;
using Layer = nn::Linear<Device, double, Split<0>>;

static_assert(detail::block_name("blocks.3.mlp.0.weight") == "blocks.3");
static_assert(detail::block_name("stages.1.blocks.12.attention.query.bias") == "stages.1.blocks.12");
static_assert(detail::block_name("layers.2.weight") == "layers.2" && detail::block_name("head.weight") == "head");
static_assert(std::same_as<ZeroHybrid::Column, Nd<Split<1>, Split<0>>>);
static_assert(std::same_as<ZeroHybrid::Row, Nd<Split<0>, Split<1>>>);

Traffic traffic_of_step(const World& world, const std::string& strategy, const RunSettings& settings) {
  const TrainingRun run = gpt_run(strategy, world, settings);
  const Traffic before = world.traffic();
  run.step();
  return world.traffic() - before;
}

TEST_CASE("ZeRO-3 makes three collectives for each block and micro-batch, and ZeRO-1 two in all") {
  for (const int ranks : on_doubles ? std::vector{4} : std::vector{4, 16, 64}) {
    CHECK_NOTHROW(on_ranks(ranks, [](World& world) {
      RunSettings settings{
          .model{.vocabulary = 7, .context = 2, .width = 8, .layers = 3, .heads = 2}, .rows = 4, .micro_batches = 2};
      for (const char* strategy : {"zero3", "zero3 hybrid"}) {
        for (const bool recompute : {false, true}) {
          settings.model.recompute = recompute;
          const Traffic sent = traffic_of_step(world, strategy, settings);
          // The two embeddings, the last norm and the output layer each make one gather and one reduce-scatter.
          expect(sent.calls(all_gather) == 2 * (2 * 3 + 4) && sent.calls(reduce_scatter) == 2 * (3 + 4));
          expect(sent.calls(exchange) == 0 && sent.calls(all_to_all) == 0);
        }
      }
      const Traffic sent = traffic_of_step(world, "zero1", settings);
      expect(sent.calls(all_gather) == 1 && sent.calls(reduce_scatter) == 1);
    }));
  }
}

/// `x`, with a call of `action` now and another when backward gets there.
Rows probed(const Rows& x, const std::function<void()>& action) {
  action();
  return Rows(
      detail::record_unary("probe", variable_of(x)->array, *variable_of(x), [action](detail::ArrayPtr gradient) {
        action();
        return gradient;
      }));
}

struct Block : nn::Module<Device> {
  Layer up, down;

  Block(const Placement<1>& all, int width) : up(all, width, width + 2), down(all, width + 2, width) {}
  void describe(nn::Members<Device>& members) const override {
    members.child("up", up);
    members.child("down", down);
  }
  Rows operator()(const Rows& x) const { return x + down(tanh(up(x))); }
};

struct Blocks : nn::Module<Device> {
  std::vector<Block> blocks;

  Blocks(const Placement<1>& all, int count, int width) {
    for (int i = 0; i < count; ++i) blocks.emplace_back(all, width);
  }
  void describe(nn::Members<Device>& members) const override { members.child("blocks", blocks); }
};

TEST_CASE("each gather is queued before the block ahead of it computes, and gradients leave block by block") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    const Blocks model(world.placement(), 4, 6);
    optim::Sgd optimizer(model.parameters());
    const Traffic before = world.traffic();
    std::vector<std::int64_t> gathers, scatters;
    const auto note = [&] {
      gathers.push_back((world.traffic() - before).calls(all_gather));
      scatters.push_back((world.traffic() - before).calls(reduce_scatter));
#ifdef TESSERA_TEST_DOUBLES
      std::int64_t queued = 0;
      for (const doubles::NcclRecord& call : doubles::nccl_log()) queued += call.function == "ncclAllGather" ? 1 : 0;
      expect(queued == gathers.back());
#endif
    };
    Rows x = ones<Rows>(world.placement(), {4, 6});
    for (const Block& block : model.blocks) x = block.down(probed(block.up(x), note));
    optimizer.minimize(sum(x));
    // Halfway through each block. The last one keeps its weights for backward.
    expect(gathers == std::vector<std::int64_t>{2, 3, 4, 4, 5, 6, 7, 7});
    expect(scatters == std::vector<std::int64_t>{0, 0, 0, 0, 0, 1, 2, 3});
  }));
}

/// What could lead a guess or a bucket astray. On 7 ranks some hold nothing of a weight.
Values train_oddly(const World& world, const Placement<1>& all) {
  rewind_draws();
  Blocks model(all, 6, 5);
  std::vector<Block>& blocks = model.blocks;
  blocks[1].up.freeze();
  blocks[4].up.weight = blocks[0].up.weight;
  const Parameters<Device> parameters = model.parameters();
  const auto is_matrix = [](const auto& each) { return each.shape().size() == 2; };
  optim::Sgd optimizer(parameters.filter(is_matrix), {.lr = 0.05, .weight_decay = 0.1});
  optimizer.add_group(parameters.filter(std::not_fn(is_matrix)), {.lr = 0.02});
  const Rows x = randn<Rows>(all, {9, 5});
  const auto through = [&](const std::vector<int>& order, Rows y) {
    for (const int i : order) y = blocks[i](y);
    return y;
  };
  Values seen{{0}, {}};
  const auto note = [&](const auto& tensor) {
    for (const double value : whole_values(variable_of(to_global<Broadcast>(tensor, world.placement()))->array).data)
      seen.data.push_back(value);
  };
  optimizer.minimize(mean(square(through({0, 1, 2, 4}, x))));  // 3 is skipped, and 5 is never used.
  optimizer.minimize(mean(square(through({2, 2, 2, 0, 3, 1, 3}, x))));
  {
    const NoGrad evaluating;
    note(through({0, 1}, x));  // It leaves block 2 on its way.
    fill_(blocks[2].up.weight, 0.25);
    note(through({2}, x));
  }
  const Rows abandoned = through({0, 1, 2}, x);
  const auto loss = mean(square(recompute([&](const Rows& y) { return through({1, 2, 3}, y); }, through({0}, x))));
  optimizer.minimize(loss);
  const auto twice = mean(square(through({0, 1, 2, 3, 4}, x)));
  backward(twice, {.retain_graph = true});
  note(through({3, 4}, x));
  optimizer.minimize(twice);
  optimizer.minimize(all, 3, [&](int i) { return mean(square(through({i, i + 1}, slice<0>(x, 0, 2 + 3 * i)))); });
  for (const Block& block : blocks) {
    note(block.up.weight);
    note(*block.down.bias);
  }
  seen.shape = {static_cast<std::int64_t>(seen.data.size())};
  return seen;
}

TEST_CASE("ZeRO-3 gives one rank's results with frozen, tied, unused, repeated, rewritten and recomputed blocks") {
  for (const int ranks : {2, on_doubles ? 3 : 7}) {
    CHECK_NOTHROW(on_ranks(ranks, [](World& world) {
      const Values alone = train_oddly(world, world.placement({0}));
      expect(compare(train_oddly(world, world.placement()), alone, 1e-11));
    }));
  }
}

/// One step of a layer whose weight has parts of over 256 KiB on 3 ranks.
template <class S>
Values step_with_large_layer(const World& world, const Placement<1>& all, std::int64_t outputs, bool split_state) {
  rewind_draws();
  const nn::Linear<Device, double, S> large(all, 330, outputs);
  optim::Sgd optimizer(large.parameters(), {.lr = 0.5, .momentum = 0.9, .split_state = split_state});
  const Rows x = randn<Rows>(all, {5, 330});
  const Traffic before = world.traffic();
  optimizer.minimize(mean(square(large(x))));
  const Traffic sent = world.traffic() - before;
  if (split_state) expect(sent.calls(all_gather) == (Device::name == "Cpu" ? 2 : 1));
  return whole_values(variable_of(to_global<Broadcast>(large.weight, world.placement()))->array);
}

TEST_CASE("on the host a large tensor travels alone, and gives one rank's result") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    for (const std::int64_t outputs : {330, 331}) {  // ZeRO-1 splits the rows of the one, and the columns of the other.
      const Values alone = step_with_large_layer<Broadcast>(world, world.placement({0}), outputs, false);
      expect(compare(step_with_large_layer<Broadcast>(world, world.placement(), outputs, true), alone, 1e-11));
      expect(compare(step_with_large_layer<Split<0>>(world, world.placement(), outputs, false), alone, 1e-11));
    }
  }));
}

TEST_CASE("ZeRO-3 works where ranks' graphs differ, and stops gathering what no op uses") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto step = [&](bool in_buckets) {
      rewind_draws();
      const Blocks model(world.placement(), 3, 4);
      optim::Sgd optimizer(in_buckets ? model.parameters() : model.blocks[2].parameters());
      Traffic before;
      for (int i = 0; i < 2; ++i) {
        before = world.traffic();
        auto own = to_local(model.blocks[1](model.blocks[0](ones<Rows>(world.placement(), {3, 4}))));
        for (int k = 0; k < 3 * world.rank(); ++k) own = tanh(own);
        backward(sum(own));
      }
      if (in_buckets) expect((world.traffic() - before).calls(all_gather) == 3);
      return values_of(model.blocks[0].up.weight.grad());
    };
    const Values one_by_one = step(false);
    expect(compare(step(true), one_by_one, 1e-12));
  }));
}

TEST_CASE("under ZeRO-3, backward refuses a weight that has changed since forward, and training goes on") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    Blocks model(world.placement(), 2, 4);
    optim::Sgd optimizer(model.parameters(), {.lr = 0.01});
    const auto loss = [&] {
      return mean(square(model.blocks[1](model.blocks[0](ones<Rows>(world.placement(), {3, 4})))));
    };
    const auto stale = loss();
    {
      const NoGrad unrecorded;
      fill_(model.blocks[0].down.weight, 1);
    }
    std::string message;
    try {
      backward(stale);
    } catch (const Error& error) {
      message = error.what();
    }
    expect(message.find("has since been changed in place") != std::string::npos);
    optimizer.zero_grad();
    const double before = values_of(loss()).data[0];
    optimizer.minimize(loss());
    expect(values_of(loss()).data[0] < before);
  }));
}

TEST_CASE("a rank that gathers another block of the same shape is caught before it computes") {
  CHECK(fails_with("ranks disagree", 2, [](World& world) {
    Blocks model(world.placement(), 4, 4);
    const optim::Sgd optimizer(model.parameters(), {.lr = 0.01});
    const NoGrad unrecorded;
    const auto hidden = model.blocks[0](ones<Rows>(world.placement(), {3, 4}));
    if (world.rank() == 0) fill_(model.blocks[1].up.weight, 1);
    model.blocks[1].up(hidden);
    require(world.rank() == 1, "rank 0 has computed with parts of two blocks");
  }));
}

#ifdef TESSERA_TEST_DOUBLES
TEST_CASE("a block's kernels run while the next block's weights have yet to arrive") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const Blocks model(world.placement(), 3, 4);
    optim::Sgd optimizer(model.parameters());
    Rows x = model.blocks[0](ones<Rows>(world.placement(), {2, 4}));
    values_of(x);  // A collective that follows the gather of block 1.
    doubles::nccl_log().clear();
    doubles::set_nccl_fault(doubles::NcclFault::stall);
    x = model.blocks[1](x);
    Cuda::synchronize();
    expect(doubles::nccl_log().size() == 1);
    doubles::set_nccl_fault(doubles::NcclFault::none);
    optimizer.minimize(sum(model.blocks[2](x)));
  }));
}

TEST_CASE("ZeRO-3's launches do not grow with the ranks") {
  std::vector<std::int64_t> launches;
  for (const int ranks : {4, 16, 64}) {
    const doubles::Machine machine({.gpus = ranks});
    on_ranks(ranks, [&](World& world) {
      const Blocks model(world.placement(), 2, 65);
      const optim::Sgd optimizer(model.parameters());
      const Rows x = ones<Rows>(world.placement(), {ranks, 65});
      const std::int64_t before = doubles::counts().launches;
      backward(sum(model.blocks[1](model.blocks[0](x))));
      if (world.rank() == 0) launches.push_back(doubles::counts().launches - before);
    });
  }
  CHECK(launches == std::vector(3, launches[0]));
}

TEST_CASE("16-bit gradients travel in 16 bits when that is asked for, under each strategy") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    // Each element has the terms 256, 1, 1 and 1, in another order. In BFloat16, 256 + 1 is 256, and 259 is 260.
    Values terms{{4, 4}, std::vector<double>(16, 1)};
    for (std::size_t i = 0; i < 4; ++i) terms.data[5 * i] = 256;
    const auto x = make_tensor<Matrix<Split<0>, BFloat16>>(world.placement(), terms);
    const auto is_exact = [&]<class S>(S /*layout*/, bool split_state, bool in_16_bits) {
      const auto w = nn::parameter(zeros<Matrix<S, BFloat16>>(world.placement(), {4, 4}));
      optim::Sgd optimizer({w}, {.lr = 1, .split_state = split_state});
      optimizer.set_16_bit_reduction(in_16_bits);
      optimizer.minimize(sum(linear(x, w)));
      const Values got = values_of(w);
      expect(compare(got, {{4, 4}, std::vector<double>(16, -258)}, 0.01));
      return got.data == std::vector<double>(16, -260);
    };
    for (const bool in_16_bits : {false, true}) {
      expect(is_exact(Broadcast{}, false, in_16_bits) != in_16_bits);
      expect(is_exact(Broadcast{}, true, in_16_bits) != in_16_bits);
      expect(is_exact(Split<0>{}, false, in_16_bits) != in_16_bits);
    }
  }));
}
#endif

}  // namespace tessera::test::nn_zero
