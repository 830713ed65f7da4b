// Every strategy gives one rank's results, at its textbook cost.
#include <doctest/doctest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

#include "nn/draws.hpp"
#include "support/device.hpp"
#include "support/training_run.hpp"
#include "support/values.hpp"

#ifndef __CUDACC__  // Files are host code, and dear to compile.
#include <tessera/io/checkpoint.hpp>

#include "io/folders.hpp"
#endif

namespace tessera::test::nn_strategies {

using enum Collective;

constexpr std::int64_t bytes_each = sizeof(float);

/// Heads, vocabulary and blocks divide unevenly among some of the numbers of ranks.
constexpr RunSettings small{
    .model{.vocabulary = 11, .context = 6, .width = 12, .layers = 4, .heads = 3, .dropout = 0.2},
    .rows = 3,
    .micro_batches = 2};

/// Everything divides by 4, and the weights outweigh the activations.
constexpr RunSettings wide{.model{.vocabulary = 32, .context = 4, .width = 128, .layers = 4, .heads = 4}, .rows = 4};

/// A rank's traffic in one step, less the flags by which the optimizer's ranks agree.
struct StepTraffic {
  Traffic all;

  StepTraffic(const World& world, const TrainingRun& run) {
    const Traffic before = world.traffic();
    run.step();
    all = world.traffic() - before;
  }

  [[nodiscard]] std::int64_t bytes() const { return all.bytes() - all.bytes(metadata); }
};

std::int64_t in_use(const World& world) { return static_cast<std::int64_t>(memory_of(world).in_use); }
std::int64_t peak(const World& world) { return static_cast<std::int64_t>(memory_of(world).peak); }

/// Whether memory is what `elements` floats take. The pools round sizes up, a GPU's to 512 bytes.
bool is_about(std::int64_t bytes, std::int64_t elements) {
  return bytes >= elements * bytes_each && bytes <= elements * bytes_each + 60'000;
}

/// What a rank sends in an all-reduce of floats.
std::int64_t all_reduced(std::int64_t elements, int ranks) { return 2 * elements * bytes_each * (ranks - 1) / ranks; }

TEST_CASE("every strategy gives one rank's loss curve, with dropout, clipping and recomputation") {
  const int steps = on_doubles ? 2 : 20;
  const auto curve = [&](const TrainingRun& run) {
    Values losses{{steps}, {}};
    for (int step = 0; step < steps; ++step) losses.data.push_back(run.step_and_read());
    return losses;
  };
  for (const int ranks : {3, 4}) {
    CHECK_NOTHROW(on_ranks(ranks, [&](World& world) {
      const auto from_the_start = [&](const auto& make) {
        rewind_draws();
        return curve(make());
      };
      const Values alone =
          from_the_start([&] { return gpt_run<nn::DataParallel>(world, world.placement({0}), small); });
      expect(on_doubles || alone.data.back() < alone.data.front() - 0.5);
      RunSettings settings = small;
      settings.model.recompute = ranks == 3;
      for (const std::string& strategy : strategies_for(ranks))
        expect(compare(from_the_start([&] { return gpt_run(strategy, world, settings); }), alone, 1e-4));
    }));
  }
}

TEST_CASE("under every strategy, unequal micro-batches with padded labels give the whole batch's steps") {
  constexpr std::int64_t context = small.model.context;
  constexpr std::array<std::int64_t, 8> labelled{0, 1, 6, 6, 5, 0, 2, 0};  // Of each row's tokens.
  const Values tokens = integers({8, context}, 0, 10, 1);
  Values labels = integers({8, context}, 0, 10, 2);
  for (std::int64_t i = 0; i < 8 * context; ++i)
    if (i % context >= labelled.at(i / context)) labels.data[i] = -100;

  // AdamW's step hides a gradient's scale, and the norm shows it.
  const auto losses_and_norms = [&](const TrainingRun& run, const std::vector<std::int64_t>& cuts) {
    std::vector<TokenBatch> batches;
    for (std::size_t i = 0; i + 1 < cuts.size(); ++i) {
      const auto rows = [&](const Values& of) {
        return Values{{cuts[i + 1] - cuts[i], context},
                      {of.data.begin() + cuts[i] * context, of.data.begin() + cuts[i + 1] * context}};
      };
      batches.push_back({rows(tokens), rows(labels)});
    }
    Values seen{{4}, {}};
    for (int step = 0; step < 2; ++step) {
      seen.data.push_back(whole_values(run.step_on(batches)).data[0]);
      seen.data.push_back(run.optimizer->last_grad_norm());
    }
    return seen;
  };
  CHECK_NOTHROW(on_ranks(on_doubles ? 2 : 4, [&](World& world) {
    RunSettings settings = small;
    settings.model.dropout = 0;
    rewind_draws();
    const Values whole = losses_and_norms(gpt_run<nn::DataParallel>(world, world.placement({0}), settings), {0, 8});
    for (const std::string& strategy : strategies_for(world.size())) {
      for (const std::vector<std::int64_t>& cuts : {std::vector<std::int64_t>{0, 1, 2, 7, 8}, {0, 5, 6, 8}}) {
        settings.model.recompute = !settings.model.recompute;
        rewind_draws();
        expect(compare(losses_and_norms(gpt_run(strategy, world, settings), cuts), whole, 1e-5));
      }
    }
  }));
}

#ifndef __CUDACC__
TEST_CASE("a checkpoint from any strategy resumes under any other") {
  CHECK_NOTHROW(io_folders::in_folder(4, [](World& world, const io_folders::Path& folder) {
    const RunSettings settings{small.model, small.rows};
    const auto start = [&](const std::string& strategy, double scale) {
      const TrainingRun run = gpt_run(strategy, world, settings);
      run.optimizer->set_loss_scaling({.init_scale = scale, .growth_interval = 2});
      return run;
    };
    const auto two_steps = [](const TrainingRun& run) {
      return Values{{3}, {run.step_and_read(), run.step_and_read(), run.optimizer->loss_scale()}};
    };
    const std::vector<std::string> strategies = on_doubles ? std::vector<std::string>{"zero1"} : strategies_for(4);
    for (const std::string& from : strategies) {
      const TrainingRun saved = start(from, 8);
      saved.step();
      io::Checkpoint{{"model", *saved.model}, {"optimizer", *saved.optimizer}}.save(folder / from);
      const Values unbroken = two_steps(saved);
      std::vector<std::string> targets = strategies_for(4);
      if (from == "zero3") targets.emplace_back("zero3 hybrid");
      for (const std::string& to : targets) {
        const TrainingRun resumed = start(to, 1);
        io::Checkpoint{{"model", *resumed.model}, {"optimizer", *resumed.optimizer}}.load(folder / from);
        expect(compare(two_steps(resumed), unbroken, 1e-5));
      }
    }
  }));
}
#endif

#ifdef TESSERA_TEST_DOUBLES
TEST_CASE("under no strategy does the host wait for the GPU in a step, and overlap changes no result") {
  CHECK_NOTHROW(on_ranks({1, 2}, [](World& world) {
    // The doubles take two glances at a running collective for a wait, so among ranks we count the runtime's waits.
    const auto polls = std::make_shared<std::int64_t>();
    detail::cuda_runtime().watch([polls] { ++*polls; });
    const auto waits = [&] { return *polls + (world.size() == 1 ? doubles::counts().host_waits : 0); };
    RunSettings settings = wide;
    settings.model.layers = settings.micro_batches = 2;
    settings.model.recompute = true;
    std::optional<Values> first;
    for (const std::string& strategy : strategies_for(2)) {
      rewind_draws();
      const TrainingRun run = gpt_run(strategy, world, settings);
      run.optimizer->set_loss_scaling();
      run.step();
      const auto before = waits();
      const detail::ArrayPtr loss = run.step();
      require(waits() == before, strategy, " waits");
      const Values values = whole_values(loss);
      expect(run.optimizer->skipped_steps() == 0 && waits() > before);
      expect(compare(values, first ? *first : first.emplace(values), 1e-4));
    }
  }));
}
#endif

TEST_CASE("data parallelism all-reduces the gradients once a step, however many micro-batches") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    for (const int micro_batches : {1, 3}) {
      RunSettings settings = small;
      settings.micro_batches = micro_batches;
      const TrainingRun run = gpt_run("data", world, settings);
      const StepTraffic sent(world, run);
      const std::int64_t label_counts = micro_batches * all_reduced(2, 4);  // One double for each mean.
      expect(sent.bytes() == all_reduced(run.model->parameters().numel(), 4) + label_counts);
      expect(sent.all.calls(all_reduce) == 1 + micro_batches);
    }
  }));
}

TEST_CASE("ZeRO-1 keeps 1/n of the optimizer's state, and sends what data parallelism does") {
  CHECK_NOTHROW(on_ranks({2, 4}, [](World& world) {
    const TrainingRun run = gpt_run("zero1", world, wide);
    const std::int64_t count = run.model->parameters().numel(), n = world.size();
    const std::int64_t before = in_use(world);
    const StepTraffic sent(world, run);
    expect(is_about(before, count) && is_about((in_use(world) - before) / 2, count / n));
    expect(sent.all.bytes(reduce_scatter) == count * bytes_each * (n - 1) / n);
    expect(sent.all.bytes(all_gather) == sent.all.bytes(reduce_scatter));
    expect(sent.bytes() == all_reduced(count + 4, world.size()));  // The count of labels, and the norm.
  }));
}

TEST_CASE("ZeRO-3 keeps 1/n of everything, and moves no activation") {
  CHECK_NOTHROW(on_ranks({2, 4}, [](World& world) {
    const TrainingRun run = gpt_run("zero3", world, wide);
    const std::int64_t count = run.model->parameters().numel(), n = world.size(), width = wide.model.width;
    expect(is_about(in_use(world), count / n));
    run.step();
    expect(is_about(in_use(world) / 3, count / n));
    const StepTraffic sent(world, run);

    // The tied weight is used twice. Backward needs no embedding, and finds the output layer's weight still there.
    const std::int64_t block = 12 * width * width + 13 * width;
    const std::int64_t forward = count + wide.model.vocabulary * width, backward = wide.model.layers * block;
    expect(sent.all.bytes(all_gather) == (forward + backward) * bytes_each * (n - 1) / n);
    expect(sent.all.bytes(reduce_scatter) == forward * bytes_each * (n - 1) / n);
    expect(sent.bytes() == sent.all.bytes(all_gather) + sent.all.bytes(reduce_scatter) + all_reduced(4, world.size()));
  }));
}

TEST_CASE("beyond its shards, ZeRO-3 takes the memory of a few blocks, however deep the model") {
  for (const int layers : on_doubles ? std::vector{6} : std::vector{4, 12}) {
    CHECK_NOTHROW(on_ranks(4, [&](World& world) {
      RunSettings settings = wide;
      settings.model.layers = layers;
      settings.model.recompute = layers == 4;
      const TrainingRun run = gpt_run("zero3", world, settings);
      const std::int64_t shards = in_use(world), block = 12 * wide.model.width * wide.model.width * bytes_each;
      run.step();
      run.step();
      // A block computes while the next one's weights and the last one's gradients travel. One more covers the
      // activations, a layer's weight beside its gradient, and scratch. Threads read each other's terms of a reduction
      // where they lie, but a process must first receive them.
      const std::int64_t received = under_mpirun() ? block * 3 / 4 : 0;
      expect(peak(world) < 4 * shards + 4 * block + received);
    }));
  }
}

TEST_CASE("tensor parallelism all-reduces two activations a block each way, and moves no weight matrix") {
  CHECK_NOTHROW(on_ranks(2, [](World& world) {
    const std::int64_t width = small.model.width, activation = small.rows * small.model.context * width;
    const models::GptBlock<Device, float, nn::TensorParallel> block(world.placement(), small.model);
    const auto x = nn::parameter(randn<decltype(block)::Activations>(world.placement(), {small.rows, 6, width}));
    const auto two_all_reduces_since = [&](const Traffic& before) {
      const Traffic sent = world.traffic() - before;
      return sent.calls() == 2 && sent.calls(all_reduce) == 2 && sent.bytes() == 2 * all_reduced(activation, 2);
    };
    Traffic before = world.traffic();
    const auto y = block(x);
    expect(two_all_reduces_since(before));
    before = world.traffic();
    backward(y, y);
    expect(two_all_reduces_since(before));

    // In a whole step: one more pair for the embeddings, a few numbers a token, and the gradients of whole vectors.
    RunSettings settings = small;
    settings.micro_batches = 1;
    const StepTraffic sent(world, gpt_run("tensor", world, settings));
    const std::int64_t blocks = small.model.layers;
    const std::int64_t expected = all_reduced(2 * (2 * blocks + 1) * activation + (6 * blocks + 2) * width, 2);
    expect(sent.bytes() == sent.all.bytes(all_reduce));
    expect(sent.bytes() >= expected && sent.bytes() - expected < 16 * activation / width);
  }));
}

TEST_CASE("on a mesh, activations are reduced within a row and gradients across the rows") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    const TrainingRun run = gpt_run("hybrid", world, wide);
    const std::int64_t blocks = wide.model.layers, whole = (6 * blocks + 2) * wide.model.width;
    const std::int64_t own = (run.model->parameters().numel() - whole) / 2;
    expect(is_about(in_use(world), own + whole));
    const StepTraffic sent(world, run);
    const std::int64_t activation = wide.rows / 2 * wide.model.context * wide.model.width;
    const std::int64_t expected = all_reduced(2 * (2 * blocks + 1) * activation + own, 2) + all_reduced(whole, 4);
    expect(sent.bytes() == sent.all.bytes(all_reduce) && sent.bytes() >= expected && sent.bytes() - expected < 400);
  }));
}

TEST_CASE("only activations, their gradients and the tied weight's gradient cross a pipeline's stages") {
  CHECK_NOTHROW(on_ranks({2, 4}, [](World& world) {
    for (const int micro_batches : {1, 2, 5}) {
      RunSettings settings = small;
      settings.micro_batches = micro_batches;
      const StepTraffic sent(world, gpt_run("pipeline", world, settings));
      const bool is_end = world.rank() == 0 || world.rank() == world.size() - 1;
      const std::int64_t activation = small.rows * small.model.context * small.model.width * bytes_each;
      const std::int64_t tied = is_end ? all_reduced(small.model.vocabulary * small.model.width, 2) : 0;
      expect(sent.all.bytes(exchange) == (is_end ? 1 : 2) * micro_batches * activation);
      expect(sent.bytes() == sent.all.bytes(exchange) + tied + all_reduced(2, world.size()));  // And the norm.
    }
  }));
}

TEST_CASE("a stage holds one micro-batch more than there are stages after it, and recompute holds less") {
  const auto peak_of = [](int stages, int micro_batches, bool recompute) {
    const RunSettings settings{
        .model{.vocabulary = 4, .context = 32, .width = 8, .layers = 3, .heads = 1, .recompute = recompute},
        .rows = 16,
        .micro_batches = micro_batches};
    std::array<double, 3> peaks{};
    launch({.ranks = stages, .threads = 1}, [&](World& world) {
      gpt_run("pipeline", world, settings).step();
      peaks.at(static_cast<std::size_t>(world.rank())) = static_cast<double>(peak(world));
    });
    return peaks;
  };
  if (under_mpirun()) return;
  const auto one = peak_of(3, 1, false), two = peak_of(3, 2, false), three = peak_of(3, 3, false);
  const auto many = peak_of(3, 9, false);
  const double micro_batch = two[0] - one[0];
  CHECK(three[0] - two[0] > 0.8 * micro_batch);
  CHECK(many[0] - three[0] < 0.3 * micro_batch);
  CHECK(many[1] - two[1] < 0.3 * micro_batch);
  CHECK(many[2] - one[2] < 0.3 * micro_batch);
  CHECK(peak_of(1, 1, true)[0] < peak_of(1, 1, false)[0] - 1.5 * micro_batch);
}

// [model]
template <nn::Strategy S>
struct Block : nn::ParallelModule<Device, S> {
  nn::Linear<Device, double, typename S::Column> up;
  nn::Linear<Device, double, typename S::Row> down;

  Block(const PlacementFor<typename S::Batch>& placement, std::int64_t width)
      : up(placement, width, 4 * width), down(placement, 4 * width, width) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("up", up);
    members.child("down", down);
  }
};

template <nn::Strategy S>
struct Mlp : nn::ParallelModule<Device, S> {
  using X = Tensor<Device, double, Contiguous<2>, typename S::Batch>;
  std::vector<Block<S>> blocks;

  Mlp(const nn::StagesFor<S>& stages, int count, int width) {
    for (int i = 0; i < count; ++i) blocks.emplace_back(stages.of_block(i, count), width);
  }

  void describe(nn::Members<Device>& members) const override { members.child("blocks", blocks); }

  X operator()(const GlobalTensor auto& input) const {
    X x = to_stage<typename S::Batch>(input, blocks[0].up.weight.placement());
    for (const Block<S>& block : blocks) {
      x = to_stage(x, block.up.weight.placement());
      x = x + to_global<typename S::Batch>(block.down(tanh(block.up(x))));
    }
    return x;
  }
};
// [model]

template <nn::Strategy S>
Values train_mlp(const World& world, const nn::StagesFor<S>& stages, bool freeze_first = false) {
  rewind_draws();
  Mlp<S> model(stages, 2, 3);
  if (freeze_first) model.blocks[0].freeze();
  optim::Sgd optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9});
  expect(optimizer.options().split_state == S::split_state);
  const auto loss_of = [&](int) { return mean(square(model(randn<Matrix<Broadcast>>(world.placement(), {5, 3})))); };
  for (int step = 0; step < 3; ++step) optimizer.minimize(stages, 3, loss_of);
  return values_of(model.blocks[1].up.weight);
}

TEST_CASE("a model of one's own takes the strategies, and they combine") {
  CHECK_NOTHROW(on_ranks(4, [](World& world) {
    const Values alone = train_mlp<nn::DataParallel>(world, world.placement({2}));
    expect(compare(train_mlp<nn::Pipeline>(world, nn::Pipeline::place(world, 2)), alone, 1e-12));
    using Everything = nn::Hybrid<nn::Zero3, nn::TensorParallel>;
    expect(compare(train_mlp<Everything>(world, Everything::place(world)), alone, 1e-12));
    using Rows = nn::Hybrid<nn::Zero1>;
    expect(compare(train_mlp<Rows>(world, Rows::place(world)), alone, 1e-12));
    const Stages<2> tensor_parallel_stages({world.mesh<2>({1, 2}, {3, 1}), world.mesh<2>({1, 1}, {0})});
    expect(compare(train_mlp<Rows>(world, tensor_parallel_stages), alone, 1e-12));
    expect(compare(train_mlp<nn::Pipeline>(world, nn::Pipeline::place(world, 2), true),
                   train_mlp<nn::DataParallel>(world, world.placement(), true), 1e-12));
  }));
}

TEST_CASE("layouts that cannot work are errors that say why") {
  if (under_mpirun()) return;
  CHECK(fails_with("more stages (3) than blocks (2)", 3,
                   [](World& world) { Mlp<nn::Pipeline>(nn::Pipeline::place(world), 2, 1); }));
  CHECK(fails_with("3 ranks do not form a mesh with rows of 2", 3, [](World& world) { nn::Hybrid<>::place(world); }));
  CHECK(fails_with("3 ranks do not form 2 equal stages", 3, [](World& world) { nn::Pipeline::place(world, 2); }));
  CHECK(fails_with("3 ranks do not form 2 equal stages", 3, [](World& world) { nn::Hybrid<>::place(world, 1, 2); }));
  CHECK(fails_with("more chunks (4) than blocks (3)", 2,
                   [](World& world) { Mlp<nn::Pipeline>(nn::Pipeline::place(world).interleaved(2), 3, 1); }));
  CHECK(fails_with("rank 0 is in stages 0 and 1", 2,
                   [](World& world) { Stages<1>({world.placement({0}), world.placement()}); }));
}

}  // namespace tessera::test::nn_strategies
