// Our side of the training benchmark. For each line on standard input it takes one step, and prints its milliseconds,
// the loss and the peak resident memory in MB. run.py takes turns between this and training.py.
#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#include <tessera/models/resnet.hpp>
#include <tessera/tessera.hpp>

#include "../examples/device.hpp"
#include "../examples/unet3d.hpp"
#include "division.hpp"
#include "steps.hpp"

using namespace tessera;

namespace {

using Images = Tensor<Device, Real, ChannelsLast<4>, Split<0>>;
using Labels = Tensor<Device, std::int64_t, Contiguous<1>, Split<0>>;

struct Settings {
  std::string model = "resnet50";
  int ranks = 1;
  std::optional<int> threads;
  int division = 0;
  int batch = 16;
  int size = 224;
  bool sync_batch_norm = false;
  bool split_state = false;
  bool inference = false;
  bool tf32 = false;
  bool captures = false;
  std::string state;
  std::string trace;
};

models::ResNet<Device, Real> make_resnet(const Placement<1>& all, const Settings& settings) {
  models::ResNetOptions options{.sync_batch_norm = settings.sync_batch_norm};
  if (settings.model == "resnet18") return models::resnet18<Device, Real>(all, options);
  if (settings.model == "resnext50_32x4d") {
    options.groups = 32;
    options.width_per_group = 4;
  }
  return models::resnet50<Device, Real>(all, options);
}

template <AnyTensor X>
void read_into(std::ifstream& file, X x) {
  std::vector<float> values(static_cast<std::size_t>(x.shape().numel()));
  file.read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(values.size() * sizeof(float)));
  require(file.good(), "the state file is missing or too short");
  copy_(x, from_values<X>(x.placement(), x.shape(), values));
}

/// The file holds the parameters in order and then the images, as raw floats.
template <AnyTensor Inputs>
void load_state(const std::string& path, const nn::Module<Device>& model, const Inputs& images) {
  using Filter = WithSbp<Inputs, Broadcast>;
  using Matrix = Tensor<Device, Real, Contiguous<2>, Broadcast>;
  std::ifstream file(path, std::ios::binary);
  const NoGrad no_grad;
  for (const NamedTensor<Device>& each : model.parameters()) {
    if (each.is<Filter>()) {
      read_into(file, each.as<Filter>());
    } else if (each.is<Matrix>()) {
      read_into(file, each.as<Matrix>());
    } else {
      read_into(file, each.as<Tensor<Device, Real, Contiguous<1>, Broadcast>>());
    }
  }
  read_into(file, images);
}

/// `labels_of(images)` gives the targets.
void serve(World& world, const Settings& settings, auto model, const AnyTensor auto& images, const auto& labels_of) {
  if (!settings.state.empty()) load_state(settings.state, model, images);
  const auto labels = labels_of(images);
  optim::Sgd optimizer(model.parameters(), {.lr = 1e-4, .momentum = 0.9, .split_state = settings.split_state});
  model.train(!settings.inference);
  if (settings.inference) model.freeze();

  const auto step = [&](const auto& inputs, const auto& targets) {
    const auto loss = cross_entropy(model(inputs), targets);
    if (!settings.inference) optimizer.minimize(loss);
    return loss;
  };
  if (settings.division > 0)
    return benchmark::print_division(benchmark::least_stretches([&] { step(images, labels); }, settings.division));
  benchmark::serve_steps<Device>(world, settings.trace, settings.captures, step, images, labels);
}

void run_rank(World& world, const Settings& settings) {
#ifdef WITH_CUDA
  Cuda::set_options({.tf32 = settings.tf32, .benchmark = true});
#endif
  const auto all = world.placement();
  const int batch = settings.batch * settings.ranks;
  const int size = settings.size;
  if (settings.model == "unet3d") {
    require(sizeof(Real) == 4, "the U-Net is in float only");
#ifndef WITH_BFLOAT16
    serve(world, settings, unet3d::UNet(all), randn<unet3d::Volumes>(all, {batch, 1, size, size, size}),
          [](const auto& volumes) { return squeeze<1>(cast<std::int64_t>(volumes > 0)); });
#endif
  } else {
    serve(world, settings, make_resnet(all, settings), randn<Images>(all, {batch, 3, size, size}),
          [&](const auto&) { return arange<Labels>(all, {batch}); });
  }
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App flags("Takes one timed step for each line on standard input: try `seq 5 | training`.");
  flags.option_defaults()->always_capture_default();
  flags.add_option("--model", settings.model)
      ->check(CLI::IsMember({"resnet18", "resnet50", "resnext50_32x4d", "unet3d"}));
  auto* ranks = flags.add_option("--ranks", settings.ranks)->check(CLI::Range(1, 15));
  flags.add_option("--threads", settings.threads, "Of a rank")->check(CLI::Range(1, 1024));
  flags.add_option("--division", settings.division, "Only print how the threads share the work, over so many steps")
      ->check(CLI::Range(1, 1000))
      ->excludes(ranks);
  flags.add_option("--batch", settings.batch, "Images a rank")->check(CLI::Range(1, 512));
  flags.add_option("--size", settings.size, "Height and width")->check(CLI::Range(33, 2048));
  flags.add_flag("--sync-batch-norm", settings.sync_batch_norm);
  flags.add_flag("--split-state", settings.split_state, "Each rank updates its share of the weights");
  flags.add_flag("--inference", settings.inference);
  flags.add_option("--state", settings.state, "Weights and images that training.py has written");
  flags.add_option("--trace", settings.trace, "Write a timeline to this file");
  flags.add_flag("--tf32", settings.tf32, "Let a GPU multiply floats on its tensor cores");
  flags.add_flag("--capture", settings.captures, "Replay the step as a CUDA graph");
  add_device_flag(flags, argv, true);
  CLI11_PARSE(flags, argc, argv);
  launch({.ranks = settings.ranks, .threads = settings.threads}, [&](World& world) { run_rank(world, settings); });
} catch (const Error& error) {
  std::fprintf(stderr, "training: %s\n", error.what());
  return 1;
}
