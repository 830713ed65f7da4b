// Trains a small GPT on the bytes of a text file. Each strategy is one type, and all give the same losses.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

#include "device.hpp"

#ifdef WITH_MPI
#include <tessera/mpi.hpp>  // Under mpirun, each process is a rank.
#endif

using namespace tessera;

using Tokens = Tensor<Device, std::int64_t, Contiguous<2>, Broadcast>;

struct Settings {
  std::string text;
  models::GptOptions model{.vocabulary = 256, .context = 64, .width = 128, .layers = 4, .heads = 4, .dropout = 0.1};
  int steps = 300;
  int batch = 16;
  int micro_batches = 4;
  std::optional<int> stages;
  int chunks = 1;
  double lr = 2e-3;
  int sample = 200;
};

/// Passages from random places in the text, and for each byte the next. Every rank makes the same ones.
std::pair<Tokens, Tokens> make_batch(const Placement<1>& all, const Settings& settings, std::mt19937& random) {
  const Shape<2> shape{settings.batch, settings.model.context};
  std::vector<unsigned char> tokens;
  std::vector<unsigned char> labels;
  for (std::int64_t row = 0; row < shape[0]; ++row) {
    const auto first = settings.text.begin() +
                       std::uniform_int_distribution<std::int64_t>(0, std::ssize(settings.text) - shape[1] - 1)(random);
    tokens.insert(tokens.end(), first, first + shape[1]);
    labels.insert(labels.end(), first + 1, first + shape[1] + 1);
  }
  return {from_values<Tokens>(all, shape, tokens), from_values<Tokens>(all, shape, labels)};
}

/// Goes on from the start of the text, one byte at a time.
std::string write_sample(const Placement<1>& all, const Settings& settings,
                         const std::function<std::vector<float>(const Tokens&)>& logits_of) {
  std::mt19937 random;
  std::vector<unsigned char> bytes(1, static_cast<unsigned char>(settings.text[0]));
  while (std::ssize(bytes) < settings.sample) {
    const std::int64_t length = std::min<std::int64_t>(std::ssize(bytes), settings.model.context);
    const auto logits =
        logits_of(from_values<Tokens>(all, {1, length}, std::vector(bytes.end() - length, bytes.end())));
    std::vector<double> odds(logits.end() - settings.model.vocabulary, logits.end());
    const double best = std::ranges::max(odds);
    for (double& each : odds) each = std::exp((each - best) / 0.7);
    bytes.push_back(static_cast<unsigned char>(std::discrete_distribution(odds.begin(), odds.end())(random)));
  }
  return {bytes.begin(), bytes.end()};
}

/// With a question mark for each control character, and for each byte that is not part of a UTF-8 character.
std::string printable(std::string bytes) {
  const auto leading_ones = [&](std::size_t i) { return std::countl_one(static_cast<unsigned char>(bytes[i])); };
  for (std::size_t i = 0, end = 1; i < bytes.size(); i = end++) {
    const auto first = static_cast<unsigned char>(bytes[i]);
    if ((first >= ' ' && first <= '~') || first == '\n' || first == '\t') continue;
    while (leading_ones(end) == 1) ++end;
    const auto second = static_cast<unsigned char>(bytes[i + 1]);
    const bool reserved = (first == 0xe0 && second < 0xa0) || (first == 0xed && second >= 0xa0) ||
                          (first == 0xf0 && second < 0x90) || (first == 0xf4 && second >= 0x90);
    if (first < 0xc2 || first > 0xf4 || reserved || static_cast<int>(end - i) != leading_ones(i))
      bytes.replace(i, end - i, end - i, '?');
  }
  return bytes;
}

/// For each rank, its peak memory and the bytes that it has sent.
std::vector<double> costs_so_far(const World& world) {
#ifdef WITH_CUDA
  const MemoryUse memory = Cuda::memory();
#else
  const MemoryUse memory = world.memory();
#endif
  const auto own = from_values<Tensor<Cpu, double, Contiguous<1>, Local>>(
      {2}, {static_cast<double>(memory.peak), static_cast<double>(world.traffic().bytes())});
  return to_vector(to_global<Broadcast>(to_global<Split<0>>(own, world.placement())));
}

/// Each stage follows the strategy within its own ranks.
template <nn::Strategy S>
nn::StagesFor<S> stages_for(const World& world, const Settings& settings) {
  if (!settings.stages) return S::place(world);
  if constexpr (S::Batch::value.mesh_axes == 2) {
    return S::place(world, std::nullopt, *settings.stages);
  } else {
    return nn::Pipeline::place(world, settings.stages);
  }
}

template <nn::Strategy S>
void train(World& world, const Settings& settings) {
  const auto all = world.placement();
  std::mt19937 random;
  const auto stages = stages_for<S>(world, settings).interleaved(settings.chunks);
  // [train]
  models::Gpt<Device, Real, S> model(stages, settings.model);
  optim::AdamW optimizer(model.parameters(), {.lr = settings.lr});
  optimizer.set_schedule(optim::warmup({.steps = 10}));
  optimizer.set_max_grad_norm(1);

  const std::int64_t rows = settings.batch / settings.micro_batches;
  const auto learn = capture([&](const Tokens& tokens, const Tokens& labels) {
    return optimizer.minimize(stages, settings.micro_batches, [&](int i) {
      return model.loss(slice<0>(tokens, i * rows, (i + 1) * rows), slice<0>(labels, i * rows, (i + 1) * rows));
    });
  });

  for (int step = 1; step <= settings.steps; ++step) {
    const auto [tokens, labels] = make_batch(all, settings, random);
    const float value = item(to_global<Broadcast>(learn(tokens, labels), all));
    if (world.rank() == 0) std::printf("step %d loss %.6f\n", step, value);
  }
  // [train]
  const std::vector<double> costs = costs_so_far(world);

  model.eval();
  const NoGrad no_grad;
  const std::string sample = write_sample(all, settings, [&](const Tokens& tokens) {
    return to_vector(cast<float>(to_global<Broadcast>(model(tokens), all)));
  });
  if (world.rank() != 0) return;
  std::printf("sample:\n%s\n", printable(sample).c_str());
  for (std::size_t i = 0; i < costs.size(); i += 2)
    std::printf("rank %zu: peak memory %.0f bytes, sent %.0f bytes\n", i / 2, costs[i], costs[i + 1]);
}

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(World&, const Settings&)> strategies{
      {"data", train<nn::DataParallel>},     {"zero1", train<nn::Zero1>},       {"zero3", train<nn::Zero3>},
      {"tensor", train<nn::TensorParallel>}, {"pipeline", train<nn::Pipeline>}, {"hybrid", train<nn::Hybrid<>>}};
  Settings settings;
  std::string path;
  std::string strategy = "data";
  std::optional<int> ranks;

  CLI::App flags("Trains a small byte-level GPT, then prints a sample and what training cost each rank.");
  flags.option_defaults()->always_capture_default();
  flags.add_option("--text", path, "The file to learn from")->required()->check(CLI::ExistingFile);
  flags
      .add_option("--strategy", strategy, "hybrid is tensor parallel within pairs of ranks, data parallel across them")
      ->check(CLI::IsMember({"data", "zero1", "zero3", "tensor", "pipeline", "hybrid"}));
  const auto add_count = [&](const std::string& name, auto& value, const std::string& help) {
    flags.add_option(name, value, help)->check(CLI::Range(1, 1'000'000'000).description(""));
  };
  add_count("--ranks", ranks, "Ranks as threads; if left out, 1, or those of mpirun");
  add_count("--steps", settings.steps, "Training steps");
  add_count("--batch", settings.batch, "Passages a step, over all ranks");
  add_count("--micro-batches", settings.micro_batches, "The parts that a batch is run in");
  add_count("--stages", settings.stages, "Of a pipeline; if left out, one for each rank under pipeline, or else 1");
  add_count("--chunks", settings.chunks, "The runs of blocks on each stage, which it interleaves");
  add_count("--context", settings.model.context, "Bytes of a passage");
  add_count("--layers", settings.model.layers, "Blocks");
  add_count("--width", settings.model.width, "Features of a token");
  add_count("--heads", settings.model.heads, "Attention heads");
  add_count("--sample", settings.sample, "Bytes to write at the end");
  flags.add_option("--dropout", settings.model.dropout, "The chance of dropping an activation");
  flags.add_option("--lr", settings.lr, "The learning rate after the warm-up");
  flags.add_flag("--recompute", settings.model.recompute, "Keep only each block's input for backward");
  add_device_flag(flags, argv, true);
  CLI11_PARSE(flags, argc, argv);

  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), path, " cannot be read");
  settings.text.assign(std::istreambuf_iterator<char>(file), {});
  require(std::ssize(settings.text) > settings.model.context, path, " has ", settings.text.size(),
          " bytes. Give a text that is longer than the --context of ", settings.model.context);
  require(settings.batch % settings.micro_batches == 0, "a --batch of ", settings.batch, " does not make ",
          settings.micro_batches, " equal --micro-batches. Give a multiple");

  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  launch({.ranks = ranks}, [&](World& world) {
    use_tensor_cores();
    strategies.at(strategy)(world, settings);
  });
} catch (const Error& error) {
  std::fprintf(stderr, "gpt: %s\n", error.what());
  return 1;
}
