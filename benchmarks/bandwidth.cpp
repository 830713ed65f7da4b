// The memory-bound ops in BFloat16, beside a copy. Prints "case<TAB>GB/s", of the bytes that no kernel could avoid.
#include <CLI/CLI.hpp>
#include <cstdint>
#include <cstdio>
#include <functional>

#include <tessera/tessera.hpp>

#include "../examples/device.hpp"
#include "timing.hpp"

using namespace tessera;

namespace {

using Matrix = Tensor<Device, BFloat16, Contiguous<2>, Broadcast>;
using Images = Tensor<Device, BFloat16, ChannelsLast<4>, Broadcast>;
using Indices = Tensor<Device, std::int64_t, Contiguous<1>, Broadcast>;

/// Forward and backward of `op`.
template <AnyTensor X>
std::function<void()> both_ways(const X& values, const auto& op) {
  X x = nn::parameter(values);
  const auto y = op(x);
  return [x, op, dy = clone(detach(y))]() mutable {
    backward(op(x), dy);
    x.zero_grad();
  };
}

void run(const Placement<1>& all, std::int64_t rows, std::int64_t columns, int rounds) {
  // `passes` counts the reads and writes of a matrix.
  const auto time = [&](const char* name, double passes, const std::function<void()>& job) {
    constexpr int repeats = on_gpu ? 10 : 1;  // So that waiting for a GPU hardly counts.
    const auto repeated = [&] {
      for (int i = 0; i < repeats; ++i) job();
      Device::synchronize();
    };
    const double bytes = passes * static_cast<double>(rows * columns) * sizeof(BFloat16);
    std::printf("%s\t%.6g\n", name, repeats * bytes / benchmark::median_seconds({repeated}, rounds)[0] / 1e9);
  };
  const auto x = randn<Matrix>(all, {rows, columns});
  auto other = zeros<Matrix>(all, {rows, columns});
  time("copy", 2, [&] { copy_(other, x); });
  time("add", 3, [&] { static_cast<void>(x + other); });
  time("transpose", 2, [&] { static_cast<void>(transpose<0, 1>(x)); });
  time("sum of each row", 1, [&] { static_cast<void>(sum<1>(x)); });
  time("sum of each column", 1, [&] { static_cast<void>(sum<0>(x)); });
  time("topk", 1, [&] { static_cast<void>(topk<1>(x, 5)); });

  const nn::LayerNorm<Device, BFloat16> layer_norm(all, columns);
  const nn::RmsNorm<Device, BFloat16> rms_norm(all, columns);
  const auto labels = zeros<Indices>(all, {rows});
  const auto tokens = arange<Indices>(all, {rows});
  time("gelu and backward", 5, both_ways(x, [](const Matrix& in) { return gelu(in); }));
  time("softmax and backward", 5, both_ways(x, [](const Matrix& in) { return softmax<1>(in); }));
  time("layer_norm and backward", 5, both_ways(x, layer_norm));
  time("rms_norm and backward", 5, both_ways(x, rms_norm));
  time("cross_entropy and backward", 3, both_ways(x, [&](const Matrix& in) { return cross_entropy(in, labels); }));
  time("embedding and backward", 4, both_ways(x, [&](const Matrix& in) { return embedding(tokens, in); }));

  const auto images = randn<Images>(all, {columns / 64, 64, rows / 16, 16});
  const nn::BatchNorm<Device, BFloat16> norm(all, 64);
  time("batch_norm, relu and backward", 8, both_ways(images, [&](const Images& in) { return norm.relu(in); }));
  time("max_pool2d and backward", 2.5, both_ways(images, [](const Images& in) {
         return max_pool2d(in, {.kernel_size = 3, .stride = 2, .padding = 1});
       }));

  auto weight = nn::parameter(x);
  backward(weight, x);
  optim::AdamW optimizer({weight});
  time("AdamW", 15, [&] { optimizer.step(); });  // The master and both averages are float.
}

}  // namespace

int main(int argc, char** argv) try {
  int rounds = 11;
  int rows = 16384;
  int columns = 4096;
  CLI::App flags("Measures the bandwidth of the memory-bound ops, on a matrix that is far larger than the caches.");
  flags.option_defaults()->always_capture_default();
  flags.add_option("--rounds", rounds, "Timed runs of each case")->check(CLI::PositiveNumber);
  flags.add_option("--rows", rows, "A multiple of 16")->check(CLI::PositiveNumber);
  flags.add_option("--columns", columns, "A multiple of 64")->check(CLI::PositiveNumber);
  add_device_flag(flags, argv);
  CLI11_PARSE(flags, argc, argv);
  require(rows % 16 == 0 && columns % 64 == 0, "give --rows as a multiple of 16, and --columns of 64");
  launch({.ranks = 1}, [&](World& world) { run(world.placement(), rows, columns, rounds); });
} catch (const Error& error) {
  std::fprintf(stderr, "bandwidth: %s\n", error.what());
  return 1;
}
