// Continues a prompt with a Llama-family model or a GPT-2 from a Hugging Face folder, and prints the text as it comes.
#include <CLI/CLI.hpp>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include <tessera/io/lora.hpp>
#include <tessera/models/generate.hpp>
#include <tessera/models/gpt_pretrained.hpp>
#include <tessera/models/llama_pretrained.hpp>
#include <tessera/tessera.hpp>
#include <tessera/text/tokenizer.hpp>

#include "device.hpp"

#ifdef WITH_MPI
#include <tessera/mpi.hpp>  // Under mpirun, each process is a rank.
#endif

using namespace tessera;

struct Settings {
  std::filesystem::path model, adapter;
  std::string prompt;
  models::GenerateOptions options{.max_new_tokens = 256};
};

void continue_prompt(const World& world, auto model, const Settings& settings) {
  if (!settings.adapter.empty()) {
    io::load_lora(settings.adapter, model);
    nn::merge_lora(model);
  }
  // [stream]
  const Tokenizer tokenizer = Tokenizer::from_pretrained(settings.model);
  const std::vector<std::int64_t> prompt = tokenizer.encode(settings.prompt);
  DecodeStream stream = tokenizer.decode_stream({.skip_special_tokens = true});
  for (const std::int64_t token : prompt) stream.push(token);  // So that the first new word keeps its space.

  models::GenerateOptions options = settings.options;
  options.stop_tokens = models::stop_tokens(settings.model);
  options.on_token = [&](std::size_t /*prompt*/, std::int64_t token) {
    if (world.rank() == 0) std::cout << stream.push(token) << std::flush;
  };
  models::generate(model, {prompt}, options);
  if (world.rank() == 0) std::cout << stream.finish() << '\n';
  // [stream]
}

int main(int argc, char** argv) try {
  Settings settings;
  std::optional<int> ranks;
  CLI::App flags("Continues a prompt. With no --temperature, --top-k or --top-p it takes the likeliest tokens.");
  flags.add_option("--model", settings.model, "A Hugging Face folder")->required()->check(CLI::ExistingDirectory);
  flags.add_option("--adapter", settings.adapter, "A folder of LoRA's adapters")->check(CLI::ExistingDirectory);
  const auto* prompt = flags.add_option("--prompt", settings.prompt, "If left out, standard input");
  flags.add_option("--tokens", settings.options.max_new_tokens, "The most to write")->capture_default_str();
  flags.add_option("--temperature", settings.options.temperature, "Above 1 the text is wilder, and below it tamer");
  flags.add_option("--top-k", settings.options.top_k, "Draw from so many likeliest tokens");
  flags.add_option("--top-p", settings.options.top_p, "Draw from the fewest tokens whose chances add up to this");
  flags.add_option("--seed", settings.options.seed, "Another seed draws another text");
  flags.add_option("--ranks", ranks, "Tensor-parallel ranks as threads; if left out, 1, or those of mpirun");
  add_device_flag(flags, argv, true);
  CLI11_PARSE(flags, argc, argv);

  if (prompt->empty()) settings.prompt.assign(std::istreambuf_iterator<char>(std::cin), {});
  const auto config = nlohmann::json::parse(io::read_text(settings.model / "config.json"), nullptr, false);
  launch({.ranks = ranks}, [&](World& world) {
    require(!prompt->empty() || ranks || world.size() == 1, "only one process gets standard input. Give --prompt");
    use_tensor_cores();
    const auto all = world.placement();
    if (config.contains("model_type") && config["model_type"] == "gpt2") {
      using Gpt = models::Gpt<Device, Real, nn::TensorParallel>;
      const auto model = nn::skip_init([&] { return Gpt(all, models::gpt2_options(settings.model)); });
      models::load_gpt2(settings.model, model);
      continue_prompt(world, model, settings);
    } else {
      continue_prompt(world, models::Llama<Device, Real, nn::TensorParallel>::from_pretrained(all, settings.model),
                      settings);
    }
  });
} catch (const Error& error) {
  std::fprintf(stderr, "generate: %s\n", error.what());
  return 1;
}
