#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <tessera/io/checkpoint.hpp>
#include <tessera/tessera.hpp>

#include "io/folders.hpp"
#include "support/device.hpp"
#include "support/reference.hpp"

namespace tessera::test::optim_optimizers {

const Reference& torch() { return reference("optimizers"); }

Values shaped(Values values, const detail::Dims& shape) {
  values.shape = shape;
  return values;
}

/// Three steps on `X`, beside a parameter of another layout.
template <class Optimizer, class X>
Values stepped(const World& world, const detail::Dims& shape, const typename Optimizer::Options& options) {
  const auto all = world.placement();
  X weight = nn::parameter(make_tensor<X>(all, shaped(torch()["start"], shape)));
  auto other = nn::parameter(ones<Matrix<Split<1>>>(all, {2, 2}));
  Optimizer optimizer({other, weight}, options);
  for (int step = 0; step < 3; ++step) {
    const Values gradient = shaped(torch()[kit::text("gradient", step)], shape);
    weight.set_grad(make_tensor<typename X::Gradient>(all, gradient));
    other.set_grad(detach(other));
    optimizer.step();
  }
  return values_of(weight);
}

/// On 3 ranks, whole, split along each axis with an empty shard among them, and under ZeRO-1.
template <class Optimizer>
void check_optimizer(const std::string& name, typename Optimizer::Options options) {
  const Values& want = torch()[name];
  on_ranks(3, [&](World& world) {
    auto own = options;
    own.lr = 0.1;
    for (const bool split_state : {false, true}) {
      own.split_state = split_state;
      expect(compare(stepped<Optimizer, Matrix<Broadcast>>(world, want.shape, own), want, 1e-8));
      expect(compare(stepped<Optimizer, Matrix<Split<0>>>(world, want.shape, own), want, 1e-8));
      expect(compare(stepped<Optimizer, Matrix<Split<1>>>(world, want.shape, own), want, 1e-8));
      expect(compare(stepped<Optimizer, Matrix<Split<0>, Half>>(world, want.shape, own), want, 0x1p-10));
    }
    using Filter = Tensor<Device, double, ChannelsLast<3>, Split<1>>;
    const Values filter = stepped<Optimizer, Filter>(world, {want.shape[0], 2, want.shape[1] / 2}, own);
    expect(compare(shaped(filter, want.shape), want, 1e-8));
  });
}

TEST_CASE("RMSprop, LAMB and Muon take PyTorch's and timm's steps in every layout") {
  check_optimizer<optim::RmsProp<Device>>("rmsprop", {});
  check_optimizer<optim::RmsProp<Device>>("rmsprop_full",
                                          {.alpha = 0.9, .weight_decay = 0.1, .momentum = 0.5, .centered = true});
  check_optimizer<optim::Lamb<Device>>("lamb", {});
  check_optimizer<optim::Lamb<Device>>("lamb_plain", {.weight_decay = 0});
  check_optimizer<optim::Lamb<Device>>("lamb_clipped", {.weight_decay = 0, .trust_clip = true, .always_adapt = true});
  check_optimizer<optim::Muon<Device>>("muon", {});
  check_optimizer<optim::Muon<Device>>("muon_wide", {.nesterov = false, .match_rms_adamw = true});
}

TEST_CASE("LAMB's norms take one all-reduce for all split parameters") {
  on_ranks(2, [](World& world) {
    std::vector<Matrix<Split<0>>> weights;
    Parameters<Device> all;
    for (int i = 0; i < 3; ++i) {
      all.add(weights.emplace_back(nn::parameter(ones<Matrix<Split<0>>>(world.placement(), {4, 2}))));
      weights.back().set_grad(detach(weights.back()));
    }
    optim::Lamb optimizer(all);
    const Traffic before = world.traffic();
    optimizer.step();
    expect((world.traffic() - before).calls(Collective::all_reduce) == 1);
  });
}

TEST_CASE("the schedules equal PyTorch's") {
  const auto factors = [](const optim::Schedule& schedule) {
    Values values{{12}, {}};
    for (int step = 0; step < 12; ++step) values.data.push_back(schedule(step));
    return values;
  };
  CHECK(compare(factors(optim::step_decay({.step_size = 5, .gamma = 0.5})), torch()["step"], 1e-9));
  CHECK(compare(factors(optim::step_decay({.milestones = {2, 9}})), torch()["milestones"], 1e-9));
  CHECK(compare(factors(optim::linear({.steps = 7, .start_factor = 0.9, .end_factor = 0.2})), torch()["linear"], 1e-9));

  const optim::PlateauOptions options{
      .factor = 0.5, .patience = 1, .threshold = 0.05, .cooldown = 1, .min_factor = 0.2};
  static_assert(io::Stateful<optim::Plateau>);
  optim::Plateau plateau(options);
  const auto report = [&](std::int64_t step) {
    optim::Plateau resumed(options);
    resumed.load_state_dict(plateau.state_dict());
    plateau = resumed;
    const double factor = resumed.schedule()(step);
    resumed.step(torch()["metrics"].data[static_cast<std::size_t>(step)]);
    return factor;
  };
  CHECK(compare(factors(report), torch()["plateau"], 1e-9));
}

struct Counted : nn::Module<Device> {
  Vector<Split<0>, BFloat16> weight;
  Vector<Broadcast, std::int64_t> count;

  explicit Counted(const Placement<1>& all)
      : weight(nn::parameter(ones<decltype(weight)>(all, {3}))), count(zeros<decltype(count)>(all, {1})) {}

  void describe(nn::Members<Device>& members) const override {
    members.parameter("weight", weight);
    members.parameter("tied", weight);
    members.buffer("count", count);
  }
};

TEST_CASE("an average takes steps too small for its dtype, copies integers, resumes, and warms up when captured") {
  io_folders::in_folder(2, [](World& world, const io_folders::Path& folder) {
    Counted model(world.placement());
    optim::Ema average(model, {.decay = 0.999}), resumed(model, {.decay = 0.999}), warm(model, {.warmup = true});
    const NoGrad no_grad;
    fill_(model.weight, 2);
    fill_(model.count, 7);
    for (int i = 0; i < 3; ++i) average.update();
    expect(values_of(average.module().weight).data[0] == 1 && values_of(average.module().count).data[0] == 7);
    io::Checkpoint{{"average", average}}.save(folder / "run");
    io::Checkpoint{{"average", resumed}}.load(folder / "run");
    resumed.update();  // 1.004 is the first that rounds up.
    expect(values_of(resumed.module().weight).data[0] == 1 + 0x1p-7);
    expect(!resumed.module().is_training() && !resumed.module().weight.requires_grad() && model.is_training());

    const auto update = capture([&] { warm.update(); });
    double want = 0;
    for (int n = 1; n <= 6; ++n) {
      fill_(model.weight, n * n);
      update();
      want = std::lerp(want, n * n, std::pow(n, -2.0 / 3));
    }
    expect(compare(values_of(warm.module().weight), {{3}, {want, want, want}}, 0x1p-8));
  });
}

TEST_CASE("bad options are named") {
  const auto refuses = [](const char* message, const auto& make) {
    return fails_with(message, 1, [&](World& world) { make(Counted(world.placement())); });
  };
  CHECK(refuses("\"weight\" is [3], which is no matrix", [](const Counted& m) { optim::Muon muon(m.parameters()); }));
  CHECK(refuses("a beta is 1", [](const Counted& m) { optim::Lamb lamb(m.parameters(), {.beta2 = 1}); }));
  CHECK(refuses("alpha is 2", [](const Counted& m) { optim::RmsProp rms(m.parameters(), {.alpha = 2}); }));
  CHECK(refuses("the decay is 1.5", [](const Counted& m) { optim::Ema average(m, {.decay = 1.5}); }));
  CHECK(refuses("the factor is 1", [](const Counted&) { optim::Plateau plateau({.factor = 1}); }));
  CHECK(refuses(".step_size is 0", [](const Counted&) { optim::step_decay({}); }));
  CHECK(refuses(".steps is 0", [](const Counted&) { optim::linear({}); }));
}

}  // namespace tessera::test::optim_optimizers
