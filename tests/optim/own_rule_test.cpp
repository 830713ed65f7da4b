#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <tessera/io/checkpoint.hpp>
#include <tessera/tessera.hpp>

#include "../../examples/own_ops.hpp"
#include "io/folders.hpp"
#include "support/device.hpp"
#include "support/values.hpp"

namespace tessera::test::optim_own_rule {

using Weights = Vector<Broadcast, BFloat16>;
using Options = own::Lion::Options;

// Each step is too small to change a BFloat16 near 1, so nothing would move without masters.
inline constexpr Options fast{.lr = 0x1p-9, .beta1 = 0.5, .beta2 = 0.75, .weight_decay = 0.25};
inline constexpr Options slow{.lr = 0x1p-10};
inline constexpr int steps = 12;
inline constexpr double max_norm = 2;

inline double factor_at(std::int64_t step) { return step < 8 ? 1 : 0.5; }

/// The first is so large that, unless it is clipped, the momentum keeps its signs to the end.
inline std::vector<double> gradient_at(int step) {
  return step == 0 ? std::vector<double>{4096, -4096, 2048} : std::vector<double>{-1, 0.5, step < 6 ? 0.25 : -1};
}

/// Lion as its paper gives it. Both parameters have the same gradient.
inline Values expected(const Options& options) {
  std::vector<double> values(3, 1), momentum(3, 0);
  for (int step = 0; step < steps; ++step) {
    const std::vector<double> gradient = gradient_at(step);
    const double clip = std::min(1.0, max_norm / (std::sqrt(2) * std::hypot(gradient[0], gradient[1], gradient[2])));
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double blend = std::lerp(clip * gradient[i], momentum[i], options.beta1);
      values[i] -= options.lr * factor_at(step) * (std::copysign(1, blend) + options.weight_decay * values[i]);
      momentum[i] = std::lerp(clip * gradient[i], momentum[i], options.beta2);
    }
  }
  for (double& value : values) value = kit::convert<double>(kit::convert<BFloat16>(value));
  return {{3}, values};
}

struct Run {
  Run(const World& world, bool split_state)
      : a(nn::parameter(ones<Weights>(world.placement(), {3}))),
        b(nn::parameter(ones<Weights>(world.placement(), {3}))),
        optimizer({a}, with(fast, split_state)) {
    optimizer.add_group({b}, with(slow, split_state));
    optimizer.set_schedule(factor_at);
    optimizer.set_max_grad_norm(max_norm);
  }

  static Options with(Options options, bool split_state) {
    options.split_state = split_state;
    return options;
  }

  void train_until(int end) {
    for (auto step = static_cast<int>(optimizer.steps()); step < end; ++step)
      optimizer.minimize(sum((a + b) * from_values<Weights>(a.placement(), {3}, gradient_at(step))));
  }

  Weights a;
  Weights b;
  optim::Optimizer<Device, own::Lion> optimizer;
  io::Checkpoint checkpoint{{"a", a}, {"b", b}, {"optimizer", optimizer}};
};

TEST_CASE("a user's rule gets groups, a schedule, clipping, masters, split state and checkpoints") {
  io_folders::in_folder(2, [](World& world, const io_folders::Path& folder) {
    for (const bool split_state : {false, true}) {
      Run first(world, split_state), resumed(world, !split_state);
      const Traffic before = world.traffic();
      first.train_until(5);
      expect(((world.traffic() - before).calls(Collective::all_gather) > 0) == split_state);
      first.checkpoint.save(folder / "run");
      resumed.checkpoint.load(folder / "run");
      for (Run* run : {&first, &resumed}) {
        run->train_until(steps);
        expect(compare(values_of(run->a), expected(fast)));
        expect(compare(values_of(run->b), expected(slow)));
      }
    }
  });
  CHECK(expected(fast).data[0] > 1);
}

}  // namespace tessera::test::optim_own_rule
