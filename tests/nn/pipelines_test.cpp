// Pipelines combine with the other strategies, balance their stages, and interleave.
#include <doctest/doctest.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

#include "nn/draws.hpp"
#include "support/device.hpp"
#include "support/training_run.hpp"
#include "support/transports.hpp"
#include "support/values.hpp"

namespace tessera::test::nn_pipelines {

using enum Collective;
using Numbers = Vector<Broadcast>;

constexpr RunSettings small{
    .model{.vocabulary = 11, .context = 4, .width = 12, .layers = on_doubles ? 4 : 6, .heads = 3, .dropout = 0.2},
    .rows = 3,
    .micro_batches = 3};

/// AdamW's step hides a gradient's scale, and the norm shows it.
Values losses_and_norms(const TrainingRun& run) {
  const int steps = on_doubles ? 1 : 2;
  Values seen{{2 * steps}, {}};
  for (int step = 0; step < steps; ++step) {
    seen.data.push_back(run.step_and_read());
    seen.data.push_back(run.optimizer->last_grad_norm());
  }
  return seen;
}

void check_against_one_rank(int ranks, int stages, const std::vector<std::string>& strategies) {
  on_ranks(ranks, [&](World& world) {
    const Values alone = losses_and_norms(gpt_run<nn::DataParallel>(world, world.placement({0}), small));
    RunSettings settings = small;
    settings.stages = stages;
    for (const std::string& strategy : strategies) {
      settings.model.recompute = !settings.model.recompute;
      for (const int chunks : {1, static_cast<int>(small.model.layers) / stages}) {
        settings.chunks = chunks;
        rewind_draws();
        expect(compare(losses_and_norms(gpt_run(strategy, world, settings)), alone, 1e-4));
      }
    }
  });
}

TEST_CASE("stages of any strategy, interleaved or not, give one rank's steps, with dropout and recomputation") {
  CHECK_NOTHROW(check_against_one_rank(4, 2, {"zero3"}));
  if (on_doubles) return;
  CHECK_NOTHROW(check_against_one_rank(4, 2, {"zero1", "tensor"}));
  CHECK_NOTHROW(check_against_one_rank(3, 3, {"pipeline"}));
  CHECK_NOTHROW(check_against_one_rank(8, 2, {"hybrid", "zero3 hybrid"}));
  CHECK_NOTHROW(check_against_one_rank(6, 3, {"tensor", "zero3"}));
}

TEST_CASE("a split weight that the ends share travels once a step, however many micro-batches") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    const auto exchanges = [&](int micro_batches) {
      RunSettings settings = small;
      settings.stages = 2;
      settings.micro_batches = micro_batches;
      const TrainingRun run = gpt_run("tensor", world, settings);
      const Traffic before = world.traffic();
      run.step();
      return (world.traffic() - before).calls(exchange);
    };
    // A copy for each end and its gradient, and for each micro-batch an activation and its gradient.
    expect(exchanges(1) == 4 + 2 && exchanges(3) == 4 + 6);
  }));
}

TEST_CASE("interleaving divides the time that a stage idles by its chunks") {
  for (const int stages : {2, 3, 4}) {
    for (const int rounds : {1, 2, 3}) {
      for (const int count : {1, stages, stages + 1, 3 * stages}) {
        const detail::InterleavedTicks ticks{stages, stages * rounds, count};
        int forwards = 0, backwards = 0, forward_ticks = 0, backward_ticks = 0;
        for (int tick = 0; tick < ticks.size(); ++tick) {
          std::vector<int> ahead(stages), back(stages);
          for (int chunk = 0; chunk < ticks.chunks; ++chunk) {
            if (ticks.forward(tick, chunk) >= 0) ++forwards, ++ahead[chunk % stages];
            if (ticks.backward(tick, chunk) >= 0) ++backwards, ++back[chunk % stages];
          }
          forward_ticks += *std::max_element(ahead.begin(), ahead.end());
          backward_ticks += *std::max_element(back.begin(), back.end());
        }
        CHECK(forwards == count * ticks.chunks);
        CHECK(backwards == forwards);
        CHECK(backward_ticks == forward_ticks);
        if (count % stages == 0) CHECK(forward_ticks == count * rounds + stages - 1);
      }
    }
  }
}

/// An op that notes each time that this rank computes it.
struct Noted {
  using X = ShardOf<Numbers>;
  static constexpr std::string_view name = "noted";
  std::vector<int>* log;
  int label;

  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({1}); }
  static Shape<1> shape(const Shape<1>& x) { return x; }
  void forward(const OpContext& /*context*/, X& y, const X& x) const {
    log->push_back(label);
    kit::copy_into(y, x);
  }
  void backward(const OpContext& /*context*/, const X& dy, X& dx) const {
    log->push_back(-label);
    kit::copy_into(dx, dy);
  }
};

TEST_CASE("an interleaved stage computes each of its chunks once for each micro-batch, in turns") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    const Stages<1> stages = Stages<1>({world.placement({0}), world.placement({1})}).interleaved(2);
    const auto w = nn::parameter(ones<Numbers>(stages.first(), {2}));
    const auto idle = nn::parameter(ones<Numbers>(stages.first(), {2}));
    optim::Sgd optimizer({w, idle}, {.lr = 1, .weight_decay = 0.5});
    optimizer.set_loss_scaling({.init_scale = 4});
    std::vector<int> log;  // 12 is the forward of micro-batch 1 in chunk 2, counting both from 1.
    optimizer.backward(stages, 2, [&](int i) {
      Numbers x = w * (i + 1), unused = idle * 2;
      for (int chunk = 0; chunk < 4; ++chunk) {
        const Placement<1>& here = stages.chunks()[chunk];
        x = apply(Noted{&log, 10 * (i + 1) + chunk + 1}, to_stage(x, here));
        unused = to_stage(unused, x.placement());
      }
      return sum(x);
    });
    if (world.rank() == 0) expect(log == std::vector{11, 21, 13, 23, -13, -23, -11, -21});
    if (world.rank() == 1) expect(log == std::vector{12, 22, 14, -14, 24, -24, -12, -22});
    if (world.rank() == 2) expect(log.empty());
    expect(compare(values_of(w.grad()), {{2}, {4 * 1.5, 4 * 1.5}}));
    optimizer.step();
    expect(compare(values_of(w), {{2}, {-1, -1}}));
    expect(compare(values_of(idle), {{2}, {1, 1}}));
  }));
}

TEST_CASE("interleaved stages update a batch norm's statistics once for each micro-batch") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const auto mean_after = [&](const Stages<1>& stages) {
      rewind_draws();
      const auto w = nn::parameter(ones<Numbers>(stages.first(), {1}));
      const nn::BatchNorm1d<Device, double> norm(stages.last(), 1);
      optim::Sgd({w}).minimize(stages, 3, [&](int) {
        auto x = randn<Matrix<Broadcast>>(stages.first(), {4, 1}) * w;
        for (const Placement<1>& here : stages.chunks()) x = to_stage(x, here);
        return sum(square(norm(x)));
      });
      return values_of(norm.running_mean);
    };
    const Values alone = mean_after(world.placement({0}));
    expect(alone.data[0] != 0);
    expect(compare(mean_after(nn::Pipeline::place(world).interleaved(2)), alone, 1e-12));
  }));
}

TEST_CASE("balanced stages make the dearest as cheap as it can be, and the GPT counts its output layer") {
  CHECK_NOTHROW(on_ranks(3, [](World& world) {
    const Stages<1> stages = nn::Pipeline::place(world);
    const auto ranks_for = [](const Stages<1>& of, const std::vector<double>& costs) {
      std::vector<int> ranks;
      for (const Placement<1>& place : of.balance(costs)) ranks.push_back(place.ranks()[0]);
      return ranks;
    };
    expect(ranks_for(stages, {1, 1, 1, 1, 1, 1}) == std::vector{0, 0, 1, 1, 2, 2});
    expect(ranks_for(stages, {1, 1, 1, 1, 1, 1, 4}) == std::vector{0, 0, 0, 1, 1, 1, 2});
    expect(ranks_for(stages, {5, 1, 1, 1, 3, 2}) == std::vector{0, 1, 1, 1, 2, 2});
    expect(ranks_for(stages, {0, 0, 9}) == std::vector{0, 1, 2});
    expect(ranks_for(stages.interleaved(2), {1, 1, 2, 2, 2, 2, 2}) == std::vector{0, 0, 1, 2, 0, 1, 2});

    const models::Gpt<Device, float> gpt(stages,
                                         {.vocabulary = 100, .context = 2, .width = 4, .layers = 7, .heads = 1});
    std::vector<int> ranks;
    ranks.reserve(gpt.blocks.size());
    for (const auto& block : gpt.blocks) ranks.push_back(block.query.weight.placement().ranks()[0]);
    expect(ranks == std::vector{0, 0, 0, 1, 1, 1, 2});
  }));
}

TEST_CASE("what interleaved stages and shared weights cannot do is an error that says why") {
  if (under_mpirun()) return;
  enum class Fault { varies, keeps, skips, late };
  const auto with = [](Fault fault) {
    return [=](World& world) {
      const Stages<1> stages = nn::Pipeline::place(world).interleaved(fault == Fault::late ? 1 : 2);
      const auto w = nn::parameter(ones<Numbers>(stages.first(), {2}));
      const auto shared = nn::parameter(ones<Vector<Split<0>>>(stages.ends(), {2}));
      std::optional<Numbers> kept;
      int calls = 0;
      optim::Sgd({w, shared}).minimize(stages, 2, [&](int i) {
        Numbers x = fault == Fault::varies && ++calls > 1 ? slice<0>(w, 0, 1) : w * 2;
        if (!kept) kept = x;
        if (fault == Fault::skips) x = to_stage(x, stages.chunks()[2]);
        for (const Placement<1>& here : stages.chunks()) x = to_stage(x, here);
        return sum(fault == Fault::late && i == 1 ? x * to_stage<Broadcast>(shared, stages.last()) : x);
      });
      to_global<Broadcast>(*kept, world.placement());
    };
  };
  CHECK(fails_with("Let the loss depend on the micro-batch's number alone", 2, with(Fault::varies)));
  CHECK(fails_with("keep no tensor but the loss", 2, with(Fault::keeps)));
  CHECK(fails_with("not from rank 0 to rank 0 in round 1 of a pipeline", 2, with(Fault::skips)));
  CHECK(fails_with("Call to_stage on it in every micro-batch", 2, with(Fault::late)));
  CHECK(fails_with("there are 0 chunks", 2, [](World& world) { (void)nn::Pipeline::place(world).interleaved(0); }));
  CHECK(fails_with("a block costs -1", 2, [](World& world) { (void)nn::Pipeline::place(world).balance({1, -1}); }));
}

}  // namespace tessera::test::nn_pipelines
