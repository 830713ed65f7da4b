// The speed of float GEMM on the CPU, as a share of the machine's measured multiply-add peak.

#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include <tessera/device/cpu/gemm.hpp>

#include "fma_peak.hpp"
#include "timing.hpp"

namespace {

using namespace tessera;
using benchmark::FmaPeak;

void report(const detail::GemmShape& shape, int rounds) {
  const detail::Scratch<Cpu, float> a(shape.m * shape.k), b(shape.k * shape.n), c(shape.m * shape.n);
  benchmark::fill_randomly(a.data(), shape.m * shape.k);
  benchmark::fill_randomly(b.data(), shape.k * shape.n);
  const std::vector<double> seconds = benchmark::median_seconds(
      {[] { FmaPeak::run(); }, [&] { detail::Gemm<Cpu>::run<float>(shape, a.data(), b.data(), nullptr, c.data()); }},
      rounds);
  const double peak = FmaPeak::operations() / seconds[0] / 1e9;
  const double speed = 2 * static_cast<double>(shape.m * shape.n * shape.k) / seconds[1] / 1e9;
  const std::string sizes = detail::text(shape.m, " x ", shape.n, " x ", shape.k);
  std::printf("%-20s %-4s %-4s %9.3f %9.1f %9.1f %6.1f%%\n", sizes.c_str(), shape.transpose_a ? "a^T" : "a",
              shape.transpose_b ? "b^T" : "b", seconds[1] * 1e3, speed, peak, 100 * speed / peak);
}

}  // namespace

int main(int argc, char** argv) {
  std::int64_t size = 2048;
  int threads = detail::available_cores();
  int rounds = 9;
  bool linear = false;
  CLI::App app("Times float GEMM against the measured multiply-add peak; prints medians.");
  app.option_defaults()->always_capture_default();
  app.add_option("--size", size, "Rows and columns of the square matrices")->check(CLI::Range(1, 1 << 15));
  app.add_option("--threads", threads, "Threads")->check(CLI::Range(1, 1024));
  app.add_option("--rounds", rounds, "Timed runs of each case")->check(CLI::Range(1, 10000));
  app.add_flag("--linear", linear, "Also time the three products of a linear layer at batch 1, 4 and 16");
  CLI11_PARSE(app, argc, argv);

  const detail::CpuRuntime runtime(threads);
  std::printf("%s\n", detail::text(to_string(detail::instruction_set()), ", threads: ", threads).c_str());
  std::printf("%-30s %9s %9s %9s %7s\n", "m x n x k", "ms", "GFLOP/s", "peak", "share");
  for (const bool transpose_a : {false, true})
    for (const bool transpose_b : {false, true}) report({size, size, size, transpose_a, transpose_b}, rounds);
  if (!linear) return 0;
  for (const std::int64_t batch : {1, 4, 16}) {
    report({.m = batch, .n = size, .k = size, .transpose_b = true}, rounds);
    report({.m = batch, .n = size, .k = size}, rounds);
    report({.m = size, .n = size, .k = batch, .transpose_a = true}, rounds);
  }
}
