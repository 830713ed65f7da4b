// Training steps on one sample that is split across the ranks: a volume along its depth, or a sequence by token.
#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <string>

#include <tessera/models/llama.hpp>
#include <tessera/tessera.hpp>

#include "../examples/unet3d.hpp"

using namespace tessera;

namespace {

/// After a step to warm up, prints each step's milliseconds, its loss, and the MB that the fullest rank has needed
/// beyond what it held before it had a sample.
void time_steps(const World& world, const nn::Module<Cpu>& model, int steps, const auto& make_loss) {
  const auto before = static_cast<double>(world.memory().in_use);
  optim::Sgd optimizer(model.parameters(), {.lr = 0.01});
  const auto loss_of = make_loss();
  for (int step = 0; step <= steps; ++step) {
    const auto start = std::chrono::steady_clock::now();
    const auto loss = loss_of();
    optimizer.minimize(loss);
    const float value = item(to_global<Broadcast>(loss));
    const std::chrono::duration<double, std::milli> took = std::chrono::steady_clock::now() - start;
    const auto own = full<Tensor<Cpu, double, Contiguous<0>, Local>>({}, static_cast<double>(world.memory().peak));
    const double peak = item(comm::all_reduce(own, world.placement(), ReduceOp::max));
    if (world.rank() == 0 && step > 0) std::printf("%.3f %.6f %.1f\n", took.count(), value, (peak - before) / 1e6);
  }
}

void time_volume(const World& world, int steps) {
  const unet3d::UNet model(world.placement());
  time_steps(world, model, steps, [&] {
    const auto volume = randn<unet3d::VolumesIn<Split<2>>>(world.placement(), {1, 1, 192, 192, 192});
    const auto labels = squeeze<1>(cast<std::int64_t>(volume > 0));
    return [&model, volume, labels] { return cross_entropy(model(volume), labels); };
  });
}

void time_sequence(const World& world, int steps) {
  using Llama = models::Llama<Cpu, float, nn::ContextParallel>;
  constexpr std::int64_t length = 16384;
  const Llama model(world.placement(),
                    {.vocabulary = 256, .context = length, .width = 128, .hidden = 384, .layers = 4, .heads = 2});
  time_steps(world, model, steps, [&] {
    const auto tokens = randint<Llama::Tokens>(world.placement(), {1, length}, 0, 256);
    return [&model, tokens] { return model.loss(tokens, tokens); };
  });
}

}  // namespace

int main(int argc, char** argv) try {
  std::string sample;
  int ranks = 1, steps = 1;
  CLI::App flags("Times training on one sample. The ranks share the cores equally.");
  flags.add_option("sample", sample)->required()->check(CLI::IsMember({"volume", "sequence"}));
  flags.add_option("--ranks", ranks)->check(CLI::Range(1, 64));
  flags.add_option("--steps", steps)->check(CLI::PositiveNumber);
  CLI11_PARSE(flags, argc, argv);
  launch({.ranks = ranks},
         [&](World& world) { sample == "volume" ? time_volume(world, steps) : time_sequence(world, steps); });
} catch (const Error& error) {
  std::fprintf(stderr, "split_sample: %s\n", error.what());
  return 1;
}
