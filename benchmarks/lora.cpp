// Our side of the LoRA benchmark: one training step for each line on standard input. run.py takes turns between this
// and language_model.py.
#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <string>

#include <tessera/io/lora.hpp>
#include <tessera/models/llama_pretrained.hpp>
#include <tessera/tessera.hpp>

#include "steps.hpp"

using namespace tessera;

int main(int argc, char** argv) try {
  std::string folder, state, trace;
  CLI::App flags("Takes one timed step for each line on standard input.");
  flags.add_option("--model", folder, "A Hugging Face folder")->required();
  flags.add_option("--state", state, "The folder of adapters and tokens that language_model.py has written")
      ->required();
  flags.add_option("--trace", trace, "Write a timeline to this file");
  CLI11_PARSE(flags, argc, argv);
  launch({.ranks = 1}, [&](World& world) {
    using Model = models::Llama<Cpu, float>;
    Model model = Model::from_pretrained(world.placement(), folder);
    io::load_lora(state, model);
    model.train();
    const io::Reader batch(std::filesystem::path(state) / "batch.safetensors");
    const auto tokens = io::read<Model::Tokens>(world.placement(), batch["tokens"]);
    const auto labels = io::read<Model::Tokens>(world.placement(), batch["labels"]);
    optim::AdamW optimizer(nn::lora_parameters(model), {.lr = 1e-4});
    benchmark::serve_steps<Cpu>(world, trace, [&] {
      const auto loss = model.loss(tokens, labels);
      optimizer.minimize(loss);
      return loss;
    });
  });
} catch (const Error& error) {
  std::fprintf(stderr, "lora: %s\n", error.what());
  return 1;
}
