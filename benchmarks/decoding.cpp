// Our side of decoding one sequence in BFloat16. Prints "case<TAB>milliseconds a token", and for each case how long the
// same threads take just to read as many bytes as a token needs.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/models/generate.hpp>
#include <tessera/models/llama_pretrained.hpp>
#include <tessera/tessera.hpp>

#include "timing.hpp"

using namespace tessera;

namespace {

using Model = models::Llama<Cpu, BFloat16>;
constexpr std::int64_t line = 16;  // The words of a cache line.

struct ReadLines {
  template <int Bytes>
  [[gnu::always_inline]] static void run(const std::uint32_t* words, std::int64_t count, int streams) {
    detail::Vector<std::uint32_t, Bytes> seen{}, next;
    const std::int64_t length = count / streams / line * line;
    for (std::int64_t i = 0; i < length; i += line) {
      for (const std::uint32_t* first = words + i; first < words + streams * length; first += length) {
        detail::prefetch(first, 16 * line);
        for (std::int64_t j = 0; j < line; j += Bytes / 4) detail::load(next, first + j), seen |= next;
      }
    }
    [[maybe_unused]] const volatile auto used = detail::sum_of_lanes<std::uint32_t>(seen);
  }
};

/// The best of several ways to read: each thread follows 1, 4 or 8 streams.
double read_seconds(std::int64_t bytes) {
  const std::int64_t count = bytes / 4;
  const detail::Scratch<Cpu, std::uint32_t> words(count);
  std::fill_n(words.data(), count, 0x3c013c02U);
  const auto read = [&](int streams) {
    return [&, streams] {
      detail::parallel_for(count / line, 1 << 12, [&](detail::Range lines) {
        detail::run_streaming<ReadLines>(words.data() + lines.begin * line, lines.size() * line, streams);
      });
    };
  };
  return std::ranges::min(benchmark::median_seconds({read(1), read(4), read(8)}, 9));
}

/// The mean time from one token to the next.
double token_seconds(const Model& model, std::int64_t context, std::int64_t tokens) {
  using Clock = std::chrono::steady_clock;
  std::vector<std::int64_t> prompt;
  prompt.reserve(static_cast<std::size_t>(context));
  for (std::int64_t i = 0; i < context; ++i) prompt.push_back(i * 7919 % model.options().vocabulary);
  std::vector<Clock::time_point> times;
  const auto note_time = [&](std::size_t /*prompt*/, std::int64_t /*token*/) { times.push_back(Clock::now()); };
  models::generate(model, {prompt}, {.max_new_tokens = tokens + 1, .on_token = note_time});
  return std::chrono::duration<double>(times.back() - times.front()).count() / static_cast<double>(times.size() - 1);
}

}  // namespace

int main(int argc, char** argv) try {
  std::string folder;
  std::vector<std::int64_t> contexts{16, 2048};
  std::int64_t tokens = 64;
  CLI::App flags("Times the tokens that a Llama writes.");
  flags.option_defaults()->always_capture_default();
  flags.add_option("--model", folder, "A Hugging Face folder")->required();
  flags.add_option("--contexts", contexts, "The lengths of the prompts")->check(CLI::PositiveNumber);
  flags.add_option("--tokens", tokens, "Timed after each prompt")->check(CLI::PositiveNumber);
  CLI11_PARSE(flags, argc, argv);
  launch({.ranks = 1}, [&](World& world) {
    const Model model = Model::from_pretrained(world.placement(), folder);
    const models::LlamaOptions& sizes = model.options();
    const std::int64_t weights = model.parameters().numel() - (sizes.tied ? 0 : sizes.vocabulary * sizes.width);
    for (const std::int64_t context : contexts) {
      const std::int64_t cached = (context + tokens / 2) * sizes.layers * 2 * sizes.key_heads * sizes.depth;
      const auto count = static_cast<long long>(context);
      std::printf("After %lld tokens\t%.4f\n", count, 1e3 * token_seconds(model, context, tokens));
      std::printf("After %lld tokens, reading\t%.4f\n", count, 1e3 * read_seconds(2 * (weights + cached)));
    }
  });
} catch (const Error& error) {
  std::fprintf(stderr, "decoding: %s\n", error.what());
  return 1;
}
