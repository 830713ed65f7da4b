// Batch norm, RoiAlign and trunc_normal_ on two cores or a GPU. operators.py times the same work in PyTorch.
// Prints "case<TAB>median milliseconds".
#include <CLI/CLI.hpp>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/nn/batch_norm.hpp>
#include <tessera/nn/trunc_normal.hpp>
#include <tessera/ops/roi_align.hpp>
#include <tessera/tensor/backward.hpp>

#include "../examples/device.hpp"
#include "timing.hpp"

using namespace tessera;

template <class Format, class Sbp>
using Floats = Tensor<Device, float, Format, Sbp>;
using Job = std::function<void()>;

/// Forward and backward of [2, 32, 64, 64, 64].
template <class Format>
Job batch_norm_job(const Placement<1>& all) {
  using X = Floats<Format, Split<0>>;
  return [norm = nn::BatchNorm<Device, float>(all, 32), x = nn::parameter(rand<X>(all, {2, 32, 64, 64, 64})),
          dy = rand<X>(all, {2, 32, 64, 64, 64})]() mutable {
    backward(norm(x), dy);
    x.zero_grad();
  };
}

/// 512 boxes of 4 to 64 pixels a side, scattered over two images of 100 x 152.
std::vector<float> box_rows() {
  std::vector<float> rows;
  for (int k = 0; k < 512; ++k) {
    const int width = 4 + k * 37 % 61;
    const int height = 4 + k * 23 % 61;
    const int x = k * 101 % (152 - width);
    const int y = k * 67 % (100 - height);
    for (const int value : {k / 256, x, y, x + width, y + height}) rows.push_back(static_cast<float>(value));
  }
  return rows;
}

/// Forward and backward of [2, 256, 100, 152], into 7 x 7 bins of 2 x 2 samples.
template <class Format>
Job roi_align_job(const Placement<1>& all) {
  return [x = nn::parameter(rand<Floats<Format, Broadcast>>(all, {2, 256, 100, 152})),
          boxes = from_values<Floats<Contiguous<2>, Split<0>>>(all, {512, 5}, box_rows()),
          dy = rand<Floats<Format, Split<0>>>(all, {512, 256, 7, 7})]() mutable {
    backward(roi_align(x, boxes, {.output_size = 7, .sampling_ratio = 2, .aligned = true}), dy);
    x.zero_grad();
  };
}

/// 2^24 values within two standard deviations.
Job trunc_normal_job(const Placement<1>& all) {
  return [x = zeros<Floats<Contiguous<1>, Split<0>>>(all, {1 << 24})]() mutable { nn::init::trunc_normal_(x); };
}

/// The yardstick for batch norm: as many values, read once and written once.
Job copy_job(const Placement<1>& all) {
  using X = Floats<Contiguous<1>, Split<0>>;
  return [to = zeros<X>(all, {1 << 24}), from = rand<X>(all, {1 << 24})]() mutable { copy_(to, from); };
}

int main(int argc, char** argv) try {
  int rounds = 21;
  std::string only;
  CLI::App app("Times batch norm, RoiAlign and trunc_normal_ on two cores or a GPU.");
  app.add_option("--rounds", rounds, "Timed runs of each case")->check(CLI::PositiveNumber)->capture_default_str();
  app.add_option("--only", only, "Run the cases whose names contain this");
  add_device_flag(app, argv);
  CLI11_PARSE(app, argc, argv);

  const auto time = [&](const std::string& name, int ranks, Job (*make_job)(const Placement<1>&)) {
    if (name.find(only) == std::string::npos) return;
    launch({.ranks = ranks, .threads = 2 / ranks}, [&](World& world) {
      constexpr int repeats = on_gpu ? 20 : 1;  // So that waiting for a GPU hardly counts.
      const Job repeated = [job = make_job(world.placement())] {
        for (int i = 0; i < repeats; ++i) job();
        Device::synchronize();
      };
      const double seconds = benchmark::median_seconds({repeated}, rounds)[0] / repeats;
      if (world.rank() == 0) std::printf("%s\t%.4f\n", name.c_str(), 1e3 * seconds);
    });
  };
  time("batch_norm/channels_last", 1, batch_norm_job<ChannelsLast<5>>);
  time("batch_norm/contiguous", 1, batch_norm_job<Contiguous<5>>);
  time("batch_norm/channels_last/2_ranks", 2, batch_norm_job<ChannelsLast<5>>);
  time("roi_align/channels_last", 1, roi_align_job<ChannelsLast<4>>);
  time("roi_align/contiguous", 1, roi_align_job<Contiguous<4>>);
  time("trunc_normal", 1, trunc_normal_job);
  if (on_gpu) time("copy", 1, copy_job);
} catch (const Error& error) {
  std::fprintf(stderr, "operators: %s\n", error.what());
  return 1;
}
