// Constructing GPT-2 and loading its weights, with and without nn::skip_init. Prints "case<TAB>milliseconds".
#include <CLI/CLI.hpp>
#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

#include <tessera/io/safetensors.hpp>
#include <tessera/models/gpt.hpp>
#include <tessera/tessera.hpp>

#include "timing.hpp"

using namespace tessera;

int main(int argc, char** argv) {
  std::string path = "benchmark.safetensors";
  CLI::App flags("Times constructing GPT-2 and loading it, with and without nn::skip_init.");
  flags.add_option("file", path, "Written, and removed at the end")->check(CLI::NonexistentPath);
  CLI11_PARSE(flags, argc, argv);

  launch([&](World& world) {
    const auto make = [&] { return models::Gpt<Cpu, float>(world.placement(), {}); };
    io::save(path, make());
    const std::vector<double> seconds =
        benchmark::median_seconds({[&] { io::load(path, make()); }, [&] { io::load(path, nn::skip_init(make)); }}, 1);
    std::printf("Construct, then load\t%.3f\n", 1e3 * seconds[0]);
    std::printf("Construct under `nn::skip_init`, then load\t%.3f\n", 1e3 * seconds[1]);
  });
  std::filesystem::remove(path);
}
