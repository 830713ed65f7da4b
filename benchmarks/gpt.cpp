// Our side of the GPT benchmark: one training step for each line on standard input. run.py takes turns between this and
// gpt.py.
#include <CLI/CLI.hpp>
#include <cstdint>
#include <string>

#include <tessera/io/load.hpp>
#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

#include "steps.hpp"

using namespace tessera;

namespace {

constexpr models::GptOptions sizes{.vocabulary = 256, .context = 256, .width = 384, .layers = 6, .heads = 6};
constexpr std::int64_t batch = 8;

struct Settings {
  std::string strategy = "data";
  int ranks = 1;
  std::string state;
  std::string trace;
};

template <nn::Strategy S>
void serve(World& world, const Settings& settings) {
  using Model = models::Gpt<Cpu, float, S>;
  const Model model(world.placement(), sizes);
  const auto random_tokens = [&] {
    using Chances = WithDtype<typename Model::Tokens, float>;
    return cast<std::int64_t>(rand<Chances>(world.placement(), {batch, sizes.context}) * sizes.vocabulary);
  };
  const auto tokens = random_tokens(), labels = random_tokens();
  if (!settings.state.empty()) io::load(settings.state, {{"", model}, {"tokens", tokens}, {"labels", labels}});
  optim::AdamW optimizer(model.parameters(), {.lr = 1e-4});
  benchmark::serve_steps<Cpu>(world, settings.trace, [&] {
    const auto loss = model.loss(tokens, labels);
    optimizer.minimize(loss);
    return loss;
  });
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  CLI::App flags("Takes one timed step for each line on standard input: try `seq 5 | gpt`.");
  flags.option_defaults()->always_capture_default();
  flags.add_option("--strategy", settings.strategy)->check(CLI::IsMember({"data", "zero3", "tensor"}));
  flags.add_option("--ranks", settings.ranks)->check(CLI::Range(1, 8));
  flags.add_option("--state", settings.state, "Weights and tokens that gpt.py has written");
  flags.add_option("--trace", settings.trace, "Write a timeline to this file");
  CLI11_PARSE(flags, argc, argv);
  launch({.ranks = settings.ranks}, [&](World& world) {
    if (settings.strategy == "data") serve<nn::DataParallel>(world, settings);
    if (settings.strategy == "zero3") serve<nn::Zero3>(world, settings);
    if (settings.strategy == "tensor") serve<nn::TensorParallel>(world, settings);
  });
}
