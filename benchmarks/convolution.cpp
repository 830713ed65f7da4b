// A profile of the convolutions of a network on the CPU, layer by layer and in all three directions.

#include <CLI/CLI.hpp>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <tessera/device/cpu/convolution.hpp>

#include "fma_peak.hpp"
#include "resnet_layers.hpp"
#include "timing.hpp"

namespace {

using namespace tessera;
using benchmark::FmaPeak;
using benchmark::Layer;
using Kernels = detail::Convolution<Cpu>;

struct RandomArray : detail::Scratch<Cpu, float> {
  explicit RandomArray(const detail::tiled::ImageLayout& layout) : Scratch(layout.size()) {
    benchmark::fill_randomly(data(), layout.size());
  }
};

/// One layer's operands and gradients.
struct Operands {
  detail::ConvolutionShape shape;
  RandomArray x{detail::tiled::input_layout(shape)}, dx{detail::tiled::input_layout(shape)};
  RandomArray w{detail::tiled::weight_layout(shape)}, dw{detail::tiled::weight_layout(shape)};
  RandomArray y{detail::tiled::output_layout(shape)};

  explicit Operands(const detail::ConvolutionShape& sizes) : shape(sizes) {}

  /// What a direct convolution needs in one direction.
  [[nodiscard]] double operations() const {
    return 2.0 * static_cast<double>(detail::tiled::output_layout(shape).size()) *
           static_cast<double>(detail::tiled::weight_layout(shape).image_size());
  }
};

/// Each direction runs through all layers in turn, as in training, so that weights are not found in the cache.
void profile(const std::vector<Layer>& layers, std::int64_t batch, int rounds) {
  std::deque<Operands> operands;
  for (const Layer& layer : layers) operands.emplace_back(layer.shape(batch));
  std::vector<std::function<void()>> jobs;
  jobs.reserve(3 * layers.size() + 1);
  for (const Operands& o : operands)
    jobs.emplace_back([&o] { Kernels::forward<float>(o.shape, o.x.data(), o.w.data(), nullptr, o.y.data()); });
  for (const Operands& o : operands)
    jobs.emplace_back([&o] { Kernels::backward_input(o.shape, o.y.data(), o.w.data(), o.dx.data()); });
  for (const Operands& o : operands)
    jobs.emplace_back([&o] { Kernels::backward_weight(o.shape, o.y.data(), o.x.data(), o.dw.data()); });
  jobs.emplace_back([] { FmaPeak::run(); });
  const std::vector<double> seconds = benchmark::median_seconds(jobs, rounds);
  const double peak = FmaPeak::operations() / seconds.back();

  std::printf("Shares of the peak, %.1f GFLOP/s, count the operations of a direct convolution.\n", peak / 1e9);
  std::printf("%-36s %18s %18s %18s\n", "layer", "forward", "backward input", "backward weight");
  std::array<double, 3> totals{};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const auto [pixels, in, out, kernel, stride, count, groups] = layers[i];
    const std::string name = detail::text(count, " x ", pixels, "px ", in, "->", out, " ", kernel, "x", kernel, "/",
                                          stride, groups > 1 ? detail::text(" g", groups) : "");
    std::printf("%-36s", name.c_str());
    for (std::size_t direction = 0; direction < 3; ++direction) {
      const double time = seconds[direction * layers.size() + i];
      totals[direction] += count * time;
      std::printf(" %9.3f ms %4.0f%%", time * 1e3, 100 * operands[i].operations() / time / peak);
    }
    std::printf("\n");
  }
  std::printf("%-36s", "network");
  for (const double total : totals) std::printf(" %9.3f ms      ", total * 1e3);
  std::printf("\n");
}

}  // namespace

int main(int argc, char** argv) {
  const std::map<std::string, std::vector<Layer>> networks{{"resnet50", benchmark::resnet50_layers()},
                                                           {"resnet8", benchmark::resnet8_layers()},
                                                           {"grouped", benchmark::grouped_layers()}};
  std::string network = "resnet50";
  std::int64_t batch = 8;
  int threads = detail::available_cores();
  int rounds = 9;
  CLI::App app("Times each convolution of a network in float; prints medians.");
  app.option_defaults()->always_capture_default();
  app.add_option("--network", network, "Whose layers to time")->check(CLI::IsMember(networks));
  app.add_option("--batch", batch, "Images")->check(CLI::Range(1, 4096));
  app.add_option("--threads", threads, "Threads")->check(CLI::Range(1, 1024));
  app.add_option("--rounds", rounds, "Timed runs of each case")->check(CLI::Range(1, 10000));
  CLI11_PARSE(app, argc, argv);

  const detail::CpuRuntime runtime(threads);
  std::printf("%s\n", detail::text(to_string(detail::instruction_set()), ", threads: ", threads).c_str());
  profile(networks.at(network), batch, rounds);
}
