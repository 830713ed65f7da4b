// Time and extra memory to save and load a model that is split over two ranks.
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/io/safetensors.hpp>
#include <tessera/tensor/collectives.hpp>

#include "timing.hpp"

using namespace tessera;

double peak_megabytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return static_cast<double>(usage.ru_maxrss) * 1024 / 1e6;
}

int main(int argc, char** argv) {
  std::string path = "benchmark.safetensors";
  std::int64_t tensors = 10;
  std::int64_t rows = 1000;
  CLI::App flags("Times io::save and io::load on two ranks.");
  flags.add_option("--file", path, "Written, and removed at the end")->check(CLI::NonexistentPath);
  flags.add_option("--tensors", tensors)->check(CLI::Range(1, 1000000));
  flags.add_option("--rows", rows, "Of 10,000 bytes, in each tensor")->check(CLI::Range(1, 100000000));
  CLI11_PARSE(flags, argc, argv);

  launch({.ranks = 2}, [&](World& world) {
    io::Tensors model;
    for (std::int64_t i = 0; i < tensors; ++i)
      model.add(std::to_string(i), ones<Tensor<Cpu, float, Contiguous<2>, Split<0>>>(world.placement(), {rows, 2500}));
    comm::barrier(world.placement());
    const double before = peak_megabytes();
    const std::vector<double> seconds =
        benchmark::median_seconds({[&] { io::save(path, model); }, [&] { io::load(path, model); }}, 3);
    if (world.rank() == 0)
      std::printf("%.0f MB: save %.3f s, load %.3f s, %.0f MB more memory\n", static_cast<double>(tensors * rows) / 100,
                  seconds[0], seconds[1], peak_megabytes() - before);
  });
  std::filesystem::remove(path);
}
