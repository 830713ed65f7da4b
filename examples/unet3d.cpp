// Trains a small 3-D U-Net, and reports its Dice score: on a folder of NIfTI scans, or on balls and cubes in noise.
// Each rank holds one volume, so that batch norm's statistics span the ranks, or with --split depth a slab of each.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <tessera/io/safetensors.hpp>
#include <tessera/tessera.hpp>

#include "device.hpp"
#include "unet3d.hpp"

#ifdef WITH_NIFTI
#include "scans.hpp"
#endif

using namespace tessera;
using unet3d::Batch, unet3d::LabelsIn, unet3d::UNet, unet3d::VolumesIn;
using BySample = Split<0>;
using ByDepth = Split<2>;

struct Settings {
  std::filesystem::path data, save;
  std::string split = "batch";
  int ranks = 2, steps = 100, patch = 64;
  std::optional<double> lr;
  bool check = false;
};

/// What a U-Net learns, and is scored on.
struct Task {
  std::int64_t channels, classes;
  double lr;
  std::function<Batch<BySample>()> next_by_sample;
  std::function<Batch<ByDepth>()> next_by_depth;
  std::size_t tests;
  std::function<Batch<ByDepth>(std::size_t)> test;
};

constexpr int side = 24;
constexpr std::int64_t background = 0, ball = 1, cube = 2;

/// A bright ball and a dark cube in each rank's own volume, under noise as strong as they are.
Batch<BySample> make_shapes(const Placement<1>& all, std::mt19937& random) {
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
  const auto labels = to_global<BySample>(from_values<LabelsIn<Local>>({1, side, side, side}, classes), all);
  const auto noise = randn<VolumesIn<BySample>>(all, {all.size(), 1, side, side, side});
  return {noise + unsqueeze<1>(cast<float>(eq(labels, ball)) - cast<float>(eq(labels, cube))), labels};
}

Task shapes_task(const Placement<1>& all, std::mt19937& random) {
  const auto by_sample = [all, &random] { return make_shapes(all, random); };
  const auto by_depth = [by_sample] {
    const auto [volumes, labels] = by_sample();
    return Batch<ByDepth>{to_global<ByDepth>(volumes), to_global<Split<1>>(labels)};
  };
  return {1, 3, 0.5, by_sample, by_depth, 8, [by_depth](std::size_t) { return by_depth(); }};
}

#ifdef WITH_NIFTI
/// Gives each channel a mean of 0 and a deviation of 1. Then it crops, or pads with background, to the block of `size`
/// whose corner is at `start`.
template <class S>
Batch<S> prepared(const Batch<S>& scan, const Shape<3>& start, const Shape<3>& size) {
  const auto after = [&](int axis) { return start[axis] + size[axis] - scan.labels.shape()[axis + 1]; };
  const auto fit = [&](const auto& x) {
    return pad(x, {-start[2], after(2), -start[1], after(1), -start[0], after(0)});
  };
  return {fit(instance_norm(scan.volumes)), fit(scan.labels)};
}

/// The last fifth of the scans is held out. A batch is one whole scan, or a random patch of one for each rank.
Task scans_task(const World& world, const unet3d::Scans& scans, int patch, std::mt19937& random) {
  const std::size_t tests = (scans.size() + 4) / 5, kept = scans.size() - tests;
  require(kept > 0, "there is one scan, so none can be held out. Give two or more");
  const auto whole = [&world, &scans](std::size_t index) {
    const Batch<ByDepth> scan = scans.read_split(index, world);
    const auto rounded_up = [&](int axis) { return (scan.labels.shape()[axis] + 3) / 4 * 4; };
    return prepared(scan, {0, 0, 0}, {rounded_up(1), rounded_up(2), rounded_up(3)});
  };
  const auto patches = [&world, &scans, &random, kept, patch] {
    const Batch<Local> scan = scans.read(random() % kept);
    Shape<3> start{0, 0, 0};
    for (int axis = 0; axis < 3; ++axis)
      start[axis] = std::uniform_int_distribution<std::int64_t>(
          0, std::max<std::int64_t>(scan.labels.shape()[axis + 1] - patch, 0))(random);
    const auto [volume, labels] = prepared(scan, start, {patch, patch, patch});
    return Batch<BySample>{to_global<BySample>(volume, world.placement()),
                           to_global<BySample>(labels, world.placement())};
  };
  const auto in_turn = [whole, kept, step = std::size_t{0}]() mutable { return whole(step++ % kept); };
  return {scans.channels(), scans.classes(), 0.1, patches, in_turn, tests, [whole, kept](std::size_t index) {
            return whole(kept + index);
          }};
}

void check_scans(const World& world, const unet3d::Scans& scans) {
  const auto value = [](const auto& x) { return static_cast<double>(item(to_global<Broadcast>(x))); };
  for (std::size_t i = 0; i < scans.size(); ++i) {
    const auto volume = scans.read_split(i, world).volumes;
    const double least = value(min(volume)), average = value(mean(volume)), most = value(max(volume));
    if (world.rank() == 0)
      std::printf("%s %s: least %.7g, mean %.7g, most %.7g\n", scans.path(i).c_str(), to_string(volume.shape()).c_str(),
                  least, average, most);
  }
}
#endif

/// 1 where a voxel has a class, along a new axis 1.
auto by_class(const auto& labels, std::int64_t classes) {
  using Numbers = Tensor<Device, std::int64_t, Contiguous<4>, Broadcast>;
  return cast<float>(eq(unsqueeze<1>(labels), arange<Numbers>(labels.placement(), {classes, 1, 1, 1})));
}

/// Twice the overlap of two sets of voxels over their total size, for each class.
auto dice(const auto& predicted, const auto& truth) {
  return (2 * to_global<Broadcast>(sum<0, 2, 3, 4>(predicted * truth)) + 1) /
         (to_global<Broadcast>(sum<0, 2, 3, 4>(predicted + truth)) + 1);
}

/// With cross-entropy and a Dice loss, which gives a small organ as much weight as the background.
template <class S>
void train(const World& world, UNet& model, const std::function<Batch<S>()>& next, int steps, double lr) {
  optim::Sgd optimizer(model.parameters(), {.lr = lr, .momentum = 0.9, .nesterov = true});
  optimizer.set_schedule(optim::one_cycle({.steps = steps}));
  const auto learn = capture([&](const VolumesIn<S>& volumes, const LabelsIn<S>& labels) {
    const auto logits = model(volumes);
    const auto overlap = mean(dice(softmax<1>(logits), by_class(labels, logits.shape()[1])));
    const auto loss = to_global<Broadcast>(cross_entropy(logits, labels)) + (1 - overlap);
    optimizer.minimize(loss);
    return loss;
  });
  for (int step = 1; step <= steps; ++step) {
    const auto [volumes, labels] = next();
    const float value = item(learn(volumes, labels));
    if (world.rank() == 0 && step % 10 == 0) std::printf("step %d: loss %.4f\n", step, value);
  }
}

/// The mean over the tests, and over the classes but the background.
double dice_score(UNet& model, const Task& task) {
  model.eval();
  const NoGrad no_grad;
  double total = 0;
  for (std::size_t i = 0; i < task.tests; ++i) {
    const auto [volumes, labels] = task.test(i);
    const auto scores = dice(by_class(argmax<1>(model(volumes)), task.classes), by_class(labels, task.classes));
    total += item(mean(slice<0>(scores, 1, task.classes)));
  }
  return total / static_cast<double>(task.tests);
}

double run(const World& world, const Settings& settings, const Task& task) {
  use_tensor_cores();
  UNet model(world.placement(), task.channels, task.classes);
  const double lr = settings.lr.value_or(task.lr);
  if (settings.split == "depth") train(world, model, task.next_by_depth, settings.steps, lr);
  if (settings.split == "batch") train(world, model, task.next_by_sample, settings.steps, lr);
  if (!settings.save.empty()) io::save(settings.save, model);
  const double score = dice_score(model, task);
  if (world.rank() == 0) std::printf("Dice score on new volumes: %.3f\n", score);
  return score;
}

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App app("Trains a 3-D U-Net. On generated shapes it fails if its Dice score is below 0.8.");
  app.option_defaults()->always_capture_default();
  auto* data = app.add_option("--data", settings.data, "A folder of the Medical Segmentation Decathlon, or one like it")
                   ->check(CLI::ExistingDirectory);
  app.add_option("--split", settings.split, "batch gives each rank a volume, and depth a slab of every volume")
      ->check(CLI::IsMember({"batch", "depth"}));
  app.add_option("--ranks", settings.ranks, "Ranks as threads")->check(CLI::PositiveNumber);
  app.add_option("--steps", settings.steps, "Training steps")->check(CLI::Range(10, 1'000'000));
  app.add_option("--patch", settings.patch, "The side of the cube that --split batch cuts from a scan")
      ->check(CLI::Range(8, 1024));
  app.add_option("--lr", settings.lr, "The highest learning rate; if left out, 0.1 for scans and 0.5 for shapes");
  app.add_option("--save", settings.save, "A safetensors file for the trained model");
  app.add_flag("--check", settings.check, "Only read every scan, and print its range of values")->needs(data);
  add_device_flag(app, argv);
  CLI11_PARSE(app, argc, argv);
  require(settings.patch % 4 == 0, "--patch is ", settings.patch, ". Give a multiple of 4");
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  if (!settings.data.empty()) {
#ifdef WITH_NIFTI
    const unet3d::Scans scans(settings.data);
    launch({.ranks = settings.ranks}, [&](World& world) {
      if (settings.check) return check_scans(world, scans);
      std::mt19937 random(world.rank());
      run(world, settings, scans_task(world, scans, settings.patch, random));
    });
    return 0;
#else
    throw Error("--data needs the NIfTI library. Install it (libnifti2-dev on Debian), and build again");
#endif
  }
  double score = 0;
  launch({.ranks = settings.ranks}, [&](World& world) {
    std::mt19937 random(world.rank());
    const double own = run(world, settings, shapes_task(world.placement(), random));
    if (world.rank() == 0) score = own;
  });
  return score >= 0.8 ? 0 : 1;
} catch (const Error& error) {
  std::fprintf(stderr, "unet3d: %s\n", error.what());
  return 1;
}
