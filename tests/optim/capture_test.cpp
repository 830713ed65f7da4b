// A captured step must give the bits of the same step uncaptured, whatever happens between its calls.

#include <doctest/doctest.h>

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <tessera/io/checkpoint.hpp>
#include <tessera/tessera.hpp>

#include "data/fixtures.hpp"
#include "support/device.hpp"
#include "support/transports.hpp"

namespace tessera::test::optim_capture {

using Inputs = Matrix<Split<0>, float>;
using Labels = Vector<Split<0>, std::int64_t>;
using Loss = Tensor<Device, float, Contiguous<0>, Broadcast>;
using Floats = std::vector<float>;

struct Net : nn::Module<Device> {
  nn::Linear<Device, float> first;
  nn::BatchNorm<Device, float> norm;
  nn::Dropout<Device> drop{0.25};
  nn::Linear<Device, float> last;

  explicit Net(const Placement<1>& all) : first(all, 6, 6), norm(all, 6), last(all, 6, 6) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("first", first);
    members.child("norm", norm);
    members.child("drop", drop);
    members.child("last", last);
  }
};

/// Trains, captured or not, and keeps every loss.
struct Run {
  World& world;
  bool captures;
  Placement<1> all = world.placement();
  Net net{all};
  optim::Sgd<Device> optimizer{net.parameters(), {.lr = 0.1, .momentum = 0.9}};
  std::function<Loss(const Inputs&, const Labels&, float)> body = [this](const Inputs& x, const Labels& y, float gain) {
    return learn(loss_of(x, y) * gain);
  };
  Captured<std::function<Loss(const Inputs&, const Labels&, float)>> step{std::ref(body)};
  std::vector<Loss> losses{};

  [[nodiscard]] auto loss_of(const Inputs& x, const Labels& y) const -> WithSbp<Loss, Broadcast> {
    return to_global<Broadcast>(cross_entropy(net.last(net.drop(net.norm(net.first(x)))), y));
  }

  Loss learn(const Loss& loss) {
    optimizer.minimize(loss);
    return loss;
  }

  void steps(int count, std::int64_t batch = 8, float gain = 1) {
    for (int i = 0; i < count; ++i) {
      const auto x = randn<Inputs>(all, {batch, 6});
      const Labels y = argmax<1>(x);
      losses.push_back(captures ? step(x, y, gain) : body(x, y, gain));
    }
  }

  /// Takes steps, of which at least the last is a replay.
  void settle(std::int64_t batch = 8) {
    steps(4, batch);
    expect_replays(1, [&] { steps(1, batch); });
  }

  void expect_replays(std::int64_t count, const std::function<void()>& calls) const {
    const std::int64_t before = step.replays();
    calls();
    INFO(step.why_eager());
    CHECK(step.replays() - before == (captures && Device::asynchronous && records ? count : 0));
  }

  void expect_eager(const char* cause) {
    expect_replays(0, [&] { steps(5); });
    if (captures && Device::asynchronous) CHECK(step.why_eager().c_str() == doctest::Contains(cause));
  }

  [[nodiscard]] Floats outcome() const {
    Floats values{static_cast<float>(optimizer.steps()),
                  static_cast<float>(world.traffic().bytes(Collective::all_reduce))};
    for (const Loss& loss : losses) values.push_back(item(loss) == item(loss) ? item(loss) : -1);
    for (const Floats& more :
         {to_vector(net.first.weight), to_vector(net.last.weight), to_vector(net.norm.running_var)})
      values.insert(values.end(), more.begin(), more.end());
    return values;
  }

  bool records = true;
};

/// Ranks that share a GPU cannot record.
template <class D = Device>
bool has_a_gpu_for_each(const World& world) {
  if constexpr (D::asynchronous) {
    const auto own = full<Tensor<Cpu, std::int64_t, Contiguous<1>, Local>>({1}, D::gpu());
    return item(comm::all_reduce(own, world.placement(), ReduceOp::max)) == world.size() - 1;
  }
  return true;
}

void check_same(int ranks, const std::function<void(Run&)>& script) {
  std::vector<Floats> outcomes(2 * static_cast<std::size_t>(ranks));
  for (const int captures : {0, 1}) {
    on_ranks(ranks, [&](World& world) {
      Run run{world, captures == 1};
      run.records = has_a_gpu_for_each(world);
      script(run);
      outcomes[2 * static_cast<std::size_t>(world.rank()) + captures] = run.outcome();
    });
  }
  for (std::size_t i = 0; i < outcomes.size(); i += 2) CHECK(outcomes[i] == outcomes[i + 1]);
}

TEST_CASE("replays follow schedules and options, on one rank and on two") {
  for (const int ranks : {1, 2}) {
    check_same(ranks, [](Run& run) {
      run.optimizer.set_schedule(optim::cosine({.steps = 30}));
      run.settle();
      run.optimizer.options().lr = 0.03;
      run.optimizer.options().weight_decay = 0.1;
      static_cast<void>(rand<Inputs>(run.all, {2, 2}));
      run.expect_replays(2, [&] { run.steps(2); });
      run.optimizer.options().momentum = 0;
      run.settle();
      run.optimizer.set_max_grad_norm(0.1);
      run.settle();
    });
  }
}

TEST_CASE("each shape, number and mode has its own graph") {
  check_same(1, [](Run& run) {
    run.settle();
    run.settle(3);
    run.steps(3, 8, 0.5);
    run.net.eval();
    run.settle();
    run.net.train();
    run.expect_replays(3, [&] {
      run.steps(1, 3);
      run.steps(1, 8, 0.5);
      run.steps(1);
    });
  });
}

TEST_CASE("what is done to the model between calls reaches the next") {
  check_same(1, [](Run& run) {
    run.settle();
    run.steps(4);
    run.net.first.freeze();
    run.settle();
    run.steps(4);
    run.net.first.unfreeze();
    run.settle();
    run.steps(4);

    const Net copy = nn::deep_copy(run.net);
    const Floats copied = to_vector(copy.last.weight);
    run.settle();
    CHECK(to_vector(copy.last.weight) == copied);

    const auto x = randn<Inputs>(run.all, {8, 6});
    backward(run.loss_of(x, argmax<1>(x)));
    run.expect_replays(1, [&] { run.steps(2); });

    const Loss stale = run.loss_of(x, argmax<1>(x));
    run.expect_replays(1, [&] { run.steps(1); });
    CHECK_THROWS_WITH(backward(stale), doctest::Contains("changed in place"));
    run.optimizer.zero_grad();

    run.net.last.weight = nn::parameter(copy.last.weight);
    run.net.last.freeze();
    run.settle();
  });
}

TEST_CASE("a skipped step is undone, and a checkpoint takes a captured run back") {
  check_same(1, [](Run& run) {
    const TemporaryFolder folder;
    run.optimizer.set_loss_scaling({.init_scale = 0x1p122, .growth_factor = 16, .growth_interval = 2});
    io::Checkpoint checkpoint{{"model", run.net}, {"optimizer", run.optimizer}};
    run.settle();
    const std::int64_t skipped = run.optimizer.skipped_steps();
    run.expect_replays(8, [&] { run.steps(8); });
    CHECK(run.optimizer.skipped_steps() > skipped);
    checkpoint.save(folder.path / "saved.safetensors");
    run.steps(9);
    REQUIRE(checkpoint.resume(folder.path / "saved.safetensors"));
    run.steps(4);
    run.settle();
    nn::init::constant_(run.net.norm.running_var, 3);
    run.steps(9);
  });
}

TEST_CASE("two steps of an optimizer and micro-batches are replayed") {
  check_same(2, [](Run& run) {
    run.optimizer.set_schedule(optim::warmup({.steps = 20}));
    run.body = [&](const Inputs& x, const Labels& y, float /*gain*/) {
      run.learn(run.loss_of(x, y));
      return run.optimizer.minimize(run.all, 2, [&](int) { return run.loss_of(x, y); });
    };
    run.settle();
  });
}

TEST_CASE("a step that a replay would get wrong is run, and says why") {
  check_same(1, [](Run& run) {
    const auto with = [&](const char* cause, const std::function<Loss(const Loss&)>& finish) {
      run.body = [&](const Inputs& x, const Labels& y, float /*gain*/) { return finish(run.loss_of(x, y)); };
      run.step = decltype(run.step)(std::ref(run.body));
      run.expect_eager(cause);
      run.optimizer.zero_grad();
    };
    float gain = 1;
    with("a variable of the host", [&](const Loss& loss) { return run.learn(loss * (gain *= 0.5F)); });
    std::int64_t row = 0;
    const auto gains = rand<Vector<Broadcast, float>>(run.all, {5});
    with("a variable of the host", [&](const Loss& loss) {
      ++row;
      return run.learn(loss * sum(slice<0>(gains, row - 1, row)));
    });
    with("steps()", [&](const Loss& loss) { return run.learn(run.optimizer.steps() < 8 ? loss : loss * 2); });
    with("from_values",
         [&](const Loss& loss) { return run.learn(loss * from_values<Loss>(run.all, {}, {gain += 1})); });
    with("backward may still", [](const Loss& loss) { return loss; });
    with("gradient", [](const Loss& loss) {
      backward(loss);
      return loss;
    });
    auto total = zeros<Loss>(run.all, {});
    with("outside it", [&](const Loss& loss) {
      total = total + detach(run.learn(loss));
      return loss;
    });
    run.losses.push_back(total);
  });
}

TEST_CASE("reading on the host is an error that names the call, and a bad label is reported") {
  on_ranks(1, [](World& world) {
    Run run{world, true};
    const auto x = randn<Inputs>(run.all, {8, 6});
    const auto refused = [&](const char* call, const std::function<void(const Loss&)>& read) {
      const auto step = capture([&](const Inputs& given) { read(run.loss_of(given, argmax<1>(given))); });
      CHECK_THROWS_WITH_AS(step(x), doctest::Contains((std::string(call) + ": a captured step").c_str()), Error);
    };
    refused("item", [](const Loss& loss) { item(loss); });
    refused("to_vector", [](const Loss& loss) { to_vector(loss); });
    refused("to_string", [](const Loss& loss) { to_string(loss); });
    refused("loss_scale", [&](const Loss&) { static_cast<void>(run.optimizer.loss_scale()); });

    run.settle();
    const auto bad_step = [&] {
      run.step(x, full<Labels>(run.all, {8}, 6), 1.0F);
      run.steps(2);
      Device::synchronize();
    };
    CHECK_THROWS_WITH_AS(bad_step(), doctest::Contains("cross_entropy"), Error);
  });
}

TEST_CASE("a step that throws while it is recorded has done its work so far") {
  check_same(1, [](Run& run) {
    int calls = 0;
    run.body = [&](const Inputs& x, const Labels& y, float /*gain*/) {
      const Loss loss = run.learn(run.loss_of(x, y));
      require(++calls != 3, "the third call");
      return loss;
    };
    CHECK_THROWS_WITH(run.steps(3), doctest::Contains("the third call"));
    run.settle();
  });
}

TEST_CASE("ranks that set other options are found in a replay too") {
  on_ranks(2, [](World& world) {
    Run run{world, true};
    run.records = has_a_gpu_for_each(world);
    run.settle();
    run.optimizer.options().lr = 1 + world.rank();
    CHECK_THROWS_WITH(run.steps(1), doctest::Contains("lr of group 0 is 1 on rank 0 but 2 on rank 1"));
  });
}

}  // namespace tessera::test::optim_capture
