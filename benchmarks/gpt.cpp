// Our side of the GPT benchmark: one training step for each line on standard input. run.py takes turns between this and
// gpt.py.
#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <string>

#include <tessera/io/load.hpp>
#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

#include "../examples/device.hpp"
#include "steps.hpp"

using namespace tessera;

namespace {

constexpr models::GptOptions small{.vocabulary = 256, .context = 256, .width = 384, .layers = 6, .heads = 6};

struct Settings {
  std::string strategy = "data";
  std::string model = "small";
  std::int64_t batch = 8;
  int ranks = 1;
  bool tf32 = false;
  bool captures = false;
  std::string state;
  std::string trace;
};

template <nn::Strategy S>
void serve(World& world, const Settings& settings) {
  using Model = models::Gpt<Device, Real, S>;
  const models::GptOptions sizes = settings.model == "gpt2" ? models::GptOptions{} : small;
  const Model model(world.placement(), sizes);
  const auto random_tokens = [&] {
    using Chances = WithDtype<typename Model::Tokens, float>;
    return cast<std::int64_t>(rand<Chances>(world.placement(), {settings.batch, sizes.context}) * sizes.vocabulary);
  };
  const auto tokens = random_tokens(), labels = random_tokens();
  if (!settings.state.empty()) io::load(settings.state, {{"", model}, {"tokens", tokens}, {"labels", labels}});
  optim::AdamW optimizer(model.parameters(), {.lr = 1e-4});
  const auto step = [&](const auto& inputs, const auto& targets) {
    const auto loss = model.loss(inputs, targets);
    optimizer.minimize(loss);
    return loss;
  };
  benchmark::serve_steps<Device>(world, settings.trace, settings.captures, step, tokens, labels);
}

}  // namespace

int main(int argc, char** argv) try {
  Settings settings;
  CLI::App flags("Takes one timed step for each line on standard input: try `seq 5 | gpt`.");
  flags.option_defaults()->always_capture_default();
  flags.add_option("--model", settings.model)->check(CLI::IsMember({"small", "gpt2"}));
  flags.add_option("--batch", settings.batch, "Sequences over all ranks")->check(CLI::Range(1, 512));
  if (!on_gpu) flags.add_option("--strategy", settings.strategy)->check(CLI::IsMember({"data", "zero3", "tensor"}));
  flags.add_option("--ranks", settings.ranks)->check(CLI::Range(1, 8));
  flags.add_option("--state", settings.state, "Weights and tokens that gpt.py has written");
  flags.add_option("--trace", settings.trace, "Write a timeline to this file");
  flags.add_flag("--tf32", settings.tf32, "Let a GPU multiply floats on its tensor cores");
  flags.add_flag("--capture", settings.captures, "Replay the step as a CUDA graph");
  add_device_flag(flags, argv, true);
  CLI11_PARSE(flags, argc, argv);
  launch({.ranks = settings.ranks}, [&](World& world) {
    if (settings.tf32) use_tensor_cores();
    if (settings.strategy == "data") serve<nn::DataParallel>(world, settings);
#ifndef WITH_CUDA
    if (settings.strategy == "zero3") serve<nn::Zero3>(world, settings);
    if (settings.strategy == "tensor") serve<nn::TensorParallel>(world, settings);
#endif
  });
} catch (const Error& error) {
  std::fprintf(stderr, "gpt: %s\n", error.what());
  return 1;
}
