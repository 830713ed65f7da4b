// Our side of the Swin benchmark, with the protocol of training.cpp: a step of Swin-T with AdamW for each line on
// standard input.
#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <string>

#include <tessera/io/load.hpp>
#include <tessera/models/swin.hpp>
#include <tessera/tessera.hpp>

#include "steps.hpp"

using namespace tessera;

int main(int argc, char** argv) try {
  int batch = 8;
  std::string state;
  std::string trace;
  CLI::App flags("Takes one timed step for each line on standard input: try `seq 5 | swin`.");
  flags.add_option("--batch", batch, "Images")->check(CLI::Range(1, 512))->capture_default_str();
  flags.add_option("--state", state, "Weights and images that swin.py has written");
  flags.add_option("--trace", trace, "Write a timeline to this file");
  CLI11_PARSE(flags, argc, argv);

  launch({.ranks = 1}, [&](World& world) {
    const auto all = world.placement();
    const auto model = models::swin_t<Cpu, float>(all, {.drop_path = 0});
    const auto images = randn<Tensor<Cpu, float, ChannelsLast<4>, Split<0>>>(all, {batch, 3, 224, 224});
    const auto labels = arange<Tensor<Cpu, std::int64_t, Contiguous<1>, Split<0>>>(all, {batch});
    if (!state.empty()) io::load(state, {{"model", model}, {"images", images}});
    optim::AdamW optimizer(model.parameters(), {.lr = 1e-5});
    benchmark::serve_steps<Cpu>(world, trace, [&] {
      const auto loss = cross_entropy(model(images), labels);
      optimizer.minimize(loss);
      return loss;
    });
  });
} catch (const Error& error) {
  std::fprintf(stderr, "swin: %s\n", error.what());
  return 1;
}
