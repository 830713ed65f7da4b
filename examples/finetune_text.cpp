// Fine-tunes a Llama-family model on a file of texts: all its weights, or LoRA's adapters. The same command resumes.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include <tessera/io/checkpoint.hpp>
#include <tessera/io/lora.hpp>
#include <tessera/models/llama_pretrained.hpp>
#include <tessera/tessera.hpp>
#include <tessera/text/dataset.hpp>
#include <tessera/text/loader.hpp>

#include "device.hpp"
#include "folder_lock.hpp"
#include "progress.hpp"
#include "recipe.hpp"

#ifdef WITH_MPI
#include <tessera/mpi.hpp>  // Under mpirun, each process is a rank.
#endif

using namespace tessera;

using Tokens = Tensor<Device, std::int64_t, Contiguous<2>, Broadcast>;

struct Settings {
  std::filesystem::path model, train, validation, out;
  std::string strategy = "data";
  std::int64_t lora = 0, epochs = 1, batch = 8, micro_batches = 1, length = 512, save_every = 100;
  std::optional<double> lr;
  bool pack = false, recompute = false;
};

/// What must be the same for a run to go on. The loader knows its texts by itself.
io::Metadata recipe_of(const Settings& settings) {
  const auto in_first_block = [](std::string_view name) { return name.find("layers.0.") != std::string_view::npos; };
  return {{"--model", describe_weights(io::Reader(settings.model), in_first_block)},
          {"--lora", std::to_string(settings.lora)},
          {"--batch", std::to_string(settings.batch)},
          {"--length", std::to_string(settings.length)},
          {"--pack", settings.pack ? "on" : "off"}};
}

template <nn::Strategy S>
void train(const World& world, const nn::StagesFor<S>& stages, const Settings& settings,
           const data::TextDataset& training, const data::TextDataset& validation) {
  const auto all = world.placement();
  // [lora]
  auto model = models::Llama<Device, Real, S>::from_pretrained(stages, settings.model);
  if (settings.lora > 0) nn::add_lora(model, {.rank = settings.lora, .alpha = 2 * static_cast<double>(settings.lora)});
  const Parameters<Device> learned = settings.lora > 0 ? nn::lora_parameters(model) : model.parameters();
  // [lora]
  model.set_recompute(settings.recompute);
  const data::TextBatchOptions rows{.max_length = std::min(settings.length, model.options().context),
                                    .pack = settings.pack};
  long cut = 0;
  for (std::int64_t i = 0; i < training.size(); ++i) cut += !rows.pack && training.length(i) > rows.max_length ? 1 : 0;
  if (cut > 0 && world.rank() == 0)
    std::printf("texts cut off after %ld tokens: %ld. --pack keeps all of them\n", long{*rows.max_length}, cut);
  auto loader = data::text_loader<Tokens>(training, all, {.batch = settings.batch, .shuffle = true}, rows);
  const std::int64_t steps = settings.epochs * loader.size();
  optim::AdamW optimizer(learned, {.lr = settings.lr.value_or(settings.lora > 0 ? 3e-4 : 3e-5),
                                   .weight_decay = 0,
                                   .split_state = settings.strategy == "zero1"});
  optimizer.set_schedule(optim::warmup({.steps = steps / 20}, optim::cosine({.steps = steps - steps / 20})));
  optimizer.set_max_grad_norm(1);

  const auto validate = [&] {
    model.eval();
    const NoGrad no_grad;
    double total = 0, targets = 0;
    for (const auto& batch : data::text_loader<Tokens>(validation, all, {.batch = settings.batch}, rows)) {
      const double loss = item(to_global<Broadcast>(model.loss(batch.tokens, batch.labels, batch.documents), all));
      total += loss * static_cast<double>(batch.targets);
      targets += static_cast<double>(batch.targets);
    }
    require(targets > 0, "no validation row has two tokens. Give longer texts, or a greater --length");
    if (world.rank() == 0) std::printf("step %ld: validation loss %.4f\n", long{optimizer.steps()}, total / targets);
    model.train();
  };

  const io::Checkpoint run{{"model", learned}, {"optimizer", optimizer}, {"loader", loader}};
  const std::filesystem::path checkpoint = settings.out / "checkpoint.safetensors";
  io::SaveOptions with_recipe;
  if (world.rank() == 0) with_recipe.metadata = recipe_of(settings);
  if (world.rank() == 0 && exists(checkpoint)) check_recipe(io::Reader(checkpoint), with_recipe.metadata);
  if (run.resume(checkpoint, {.skip = {"optimizer.groups.*"}}) && world.rank() == 0)  // --lr wins.
    std::printf("resuming after step %ld of %ld\n", long{optimizer.steps()}, long{steps});
  validate();
  Progress progress(steps, settings.epochs, stdout, "tokens");
  while (loader.epoch() < settings.epochs) {
    const std::string label = "epoch " + std::to_string(loader.epoch() + 1) + "/" + std::to_string(settings.epochs);
    for (const auto& batch : loader) {
      const std::int64_t count = batch.tokens.shape()[0], parts = std::min(settings.micro_batches, count);
      const auto loss = optimizer.minimize(stages, static_cast<int>(parts), [&](int i) {
        const auto part = [&](const Tokens& x) { return slice<0>(x, count * i / parts, count * (i + 1) / parts); };
        return model.loss(part(batch.tokens), part(batch.labels), part(batch.documents));
      });
      const double value = item(to_global<Broadcast>(loss, all));
      require(std::isfinite(value), "the loss is ", value, " at step ", optimizer.steps(), ". Give a lower --lr");
      if (world.rank() == 0) progress.update(optimizer.steps(), label, value, batch.targets);
      if (optimizer.steps() % settings.save_every == 0) run.save(checkpoint, with_recipe);
    }
    run.save(checkpoint, with_recipe);
    progress.finish();
    validate();
  }

  if (settings.lora > 0) return io::save_lora(settings.out, model, {absolute(settings.model), "CAUSAL_LM"});
  model.save_pretrained(settings.out);
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja",
                           "generation_config.json"})
    if (exists(settings.model / name)) io::write_text(settings.out / name, io::read_text(settings.model / name));
}

int main(int argc, char** argv) try {
  Settings settings;
  std::optional<int> ranks;
  CLI::App flags(
      "Fine-tunes a language model. A file has a text on each line, or is JSON Lines with the key \"text\".");
  flags.option_defaults()->always_capture_default();
  flags.add_option("--model", settings.model, "A Hugging Face folder")->required()->check(CLI::ExistingDirectory);
  flags.add_option("--train", settings.train, "The texts to learn")->required()->check(CLI::ExistingFile);
  flags.add_option("--validation", settings.validation, "If left out, the last twentieth of them")
      ->check(CLI::ExistingFile);
  flags.add_option("--out", settings.out, "The folder for the checkpoint and the result")->required();
  flags.add_option("--strategy", settings.strategy, "hybrid is tensor parallel within pairs of ranks")
      ->check(CLI::IsMember({"data", "zero1", "zero3", "tensor", "pipeline", "hybrid", "context"}));
  const auto add_count = [&](const std::string& name, auto& value, const std::string& help) {
    flags.add_option(name, value, help)->check(CLI::Range(name == "--lora" ? 0 : 1, 1'000'000'000).description(""));
  };
  add_count("--ranks", ranks, "Ranks as threads; if left out, 1, or those of mpirun");
  add_count("--lora", settings.lora, "The rank of the adapters, or 0 to train all weights");
  add_count("--epochs", settings.epochs, "Passes over the texts");
  add_count("--batch", settings.batch, "Rows a step, over all ranks");
  add_count("--micro-batches", settings.micro_batches, "The parts that a batch is run in");
  add_count("--length", settings.length, "The most tokens of a row");
  add_count("--save-every", settings.save_every, "Steps between checkpoints");
  flags.add_option("--lr", settings.lr, "The highest learning rate; if left out, 3e-4 with --lora, or else 3e-5");
  flags.add_flag("--pack", settings.pack, "Fill each row with texts, in place of padding");
  flags.add_flag("--recompute", settings.recompute, "Keep only each block's input for backward");
  add_device_flag(flags, argv, true);
  CLI11_PARSE(flags, argc, argv);
  require(!exists(settings.out) || !equivalent(settings.out, settings.model),
          "--out is the --model. Give a new folder");
  const bool has_model = exists(settings.out / "config.json") || exists(settings.out / "adapter_config.json");
  require(!has_model || exists(settings.out / "checkpoint.safetensors"), settings.out.string(),
          " holds a model, and no job to resume. Give a new folder as --out");

  const Tokenizer tokenizer = Tokenizer::from_pretrained(settings.model);
  const data::TextDataset texts(settings.train, tokenizer);
  const std::int64_t kept = texts.size() - (settings.validation.empty() ? (texts.size() + 19) / 20 : 0);
  require(kept > 0, settings.train.string(), " has one text, so none can be held out. Give --validation");
  const data::TextDataset training = texts.subset(0, kept);
  const data::TextDataset validation =
      kept < texts.size() ? texts.subset(kept, texts.size() - kept) : data::TextDataset(settings.validation, tokenizer);

  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  launch({.ranks = ranks}, [&](World& world) {
    use_tensor_cores();
    std::optional<FolderLock> lock;
    if (world.rank() == 0) lock.emplace(settings.out);
    const auto run = [&]<class S>(S, const auto& stages) { train<S>(world, stages, settings, training, validation); };
    if (settings.strategy == "zero3") return run(nn::Zero3{}, world.placement());
    if (settings.strategy == "tensor") return run(nn::TensorParallel{}, world.placement());
    if (settings.strategy == "context") return run(nn::ContextParallel{}, world.placement());
    if (settings.strategy == "hybrid") return run(nn::Hybrid<>{}, nn::Hybrid<>::place(world));
    run(nn::DataParallel{}, nn::Pipeline::place(world, settings.strategy == "pipeline" ? world.size() : 1));
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "finetune_text: %s\n", error.what());
  return 1;
}
