// Trains a small 3-D U-Net to find balls and cubes in noisy volumes, and reports its Dice score. Each rank holds one
// volume, so batch norm's statistics span the ranks.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <random>
#include <utility>
#include <vector>

#include <tessera/tessera.hpp>

#include "device.hpp"
#include "unet3d.hpp"

using namespace tessera;
using unet3d::UNet, unet3d::Volumes;

using Labels = Tensor<Device, std::int64_t, Contiguous<4>, Split<0>>;

constexpr int side = 24;
constexpr std::int64_t background = 0, ball = 1, cube = 2;

/// A bright ball and a dark cube in each rank's own volume, under noise as strong as they are.
std::pair<Volumes, Labels> make_batch(const Placement<1>& all, std::mt19937& random) {
  std::vector<std::int64_t> classes(side * side * side, background);
  for (const std::int64_t kind : {cube, ball}) {
    const double radius = std::uniform_real_distribution(4.0, 5.5)(random) * (kind == cube ? 0.8 : 1);
    std::uniform_real_distribution inside(radius, side - 1 - radius);
    const std::array centre{inside(random), inside(random), inside(random)};
    auto voxel = classes.begin();
    for (int z = 0; z < side; ++z) {
      for (int y = 0; y < side; ++y) {
        for (int x = 0; x < side; ++x, ++voxel) {
          const std::array gap{std::abs(z - centre[0]), std::abs(y - centre[1]), std::abs(x - centre[2])};
          if ((kind == ball ? std::hypot(gap[0], gap[1], gap[2]) : std::ranges::max(gap)) <= radius) *voxel = kind;
        }
      }
    }
  }
  const auto labels = to_global<Split<0>>(from_values<WithSbp<Labels, Local>>({1, side, side, side}, classes), all);
  const auto noise = randn<Volumes>(all, {all.size(), 1, side, side, side});
  return {noise + unsqueeze<1>(cast<float>(eq(labels, ball)) - cast<float>(eq(labels, cube))), labels};
}

/// The mean, over balls and cubes, of twice the overlap of prediction and truth over their total size.
double dice_score(UNet& model, const Placement<1>& all, std::mt19937& random) {
  model.eval();
  const NoGrad no_grad;
  const auto count = [](const auto& mask) { return static_cast<double>(item(to_global<Broadcast>(sum(mask)))); };
  std::array<double, 3> overlap{};
  std::array<double, 3> total{};
  for (int batch = 0; batch < 8; ++batch) {
    const auto [volumes, labels] = make_batch(all, random);
    const auto predicted = argmax<1>(model(volumes));
    for (const std::int64_t kind : {ball, cube}) {
      overlap[kind] += count(logical_and(eq(predicted, kind), eq(labels, kind)));
      total[kind] += count(eq(predicted, kind)) + count(eq(labels, kind));
    }
  }
  return overlap[ball] / total[ball] + overlap[cube] / total[cube];
}

int main(int argc, char** argv) try {
  int ranks = 2;
  int steps = 100;
  CLI::App app("Trains a 3-D U-Net on generated shapes, one volume a rank. Fails if its Dice score is below 0.8.");
  app.add_option("--ranks", ranks, "Ranks, and so volumes in a batch")
      ->check(CLI::PositiveNumber)
      ->capture_default_str();
  app.add_option("--steps", steps, "Training steps")->check(CLI::Range(10, 1'000'000))->capture_default_str();
  add_device_flag(app, argv);
  CLI11_PARSE(app, argc, argv);

  double dice = 0;
  launch({.ranks = ranks}, [&](World& world) {
    const auto all = world.placement();
    std::mt19937 random(world.rank());
    use_tensor_cores();
    UNet model(all);
    optim::Sgd optimizer(model.parameters(), {.lr = 0.5, .momentum = 0.9, .nesterov = true});
    optimizer.set_schedule(optim::one_cycle({.steps = steps}));
    const auto learn = capture([&](const Volumes& volumes, const Labels& labels) {
      const auto loss = cross_entropy(model(volumes), labels);
      optimizer.minimize(loss);
      return to_global<Broadcast>(loss);
    });
    for (int step = 1; step <= steps; ++step) {
      const auto [volumes, labels] = make_batch(all, random);
      const float value = item(learn(volumes, labels));
      if (world.rank() == 0 && step % 25 == 0) std::printf("step %d: loss %.4f\n", step, value);
    }
    const double score = dice_score(model, all, random);
    if (world.rank() == 0) dice = score;
  });
  std::printf("Dice score on new volumes: %.3f\n", dice);
  return dice >= 0.8 ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "unet3d: %s\n", error.what());
  return 1;
}
