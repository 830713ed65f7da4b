// How long a background save holds up training, beside a plain copy of each rank's shard.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/io/checkpoint.hpp>
#include <tessera/optim/adam.hpp>
#include <tessera/tensor/collectives.hpp>

using namespace tessera;

/// Prints the megabytes that a rank holds, and the median milliseconds of its copy, of `save_async` and of `save`.
template <class Sbp>
void measure(const World& world, const char* name, const std::string& path, std::int64_t rows) {
  using Weight = Tensor<Cpu, float, Contiguous<2>, Sbp>;
  const auto all = world.placement();
  const std::size_t before = world.memory().in_use;
  std::vector<Weight> weights;
  weights.reserve(10);
  Parameters<Cpu> parameters;
  io::Checkpoint run{};
  for (int i = 0; i < 10; ++i) {
    Weight& weight = weights.emplace_back(nn::parameter(ones<Weight>(all, {rows, 2500})));
    weight.set_grad(ones<typename Weight::Gradient>(all, {rows, 2500}));
    parameters.add(weight);
    run.add({std::to_string(i), weight});
  }
  optim::AdamW optimizer(parameters, {});
  optimizer.step();
  optimizer.zero_grad();
  run.add({"optimizer", optimizer});
  const std::vector<char> shard(world.memory().in_use - before, 1);
  std::vector<char> copy(shard.size());

  const auto milliseconds = [&](const auto& work) {
    comm::barrier(all);
    const auto start = std::chrono::steady_clock::now();
    work();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  };
  std::vector<std::vector<double>> times(3);
  for (int round = 0; round < 5; ++round) {
    times[0].push_back(milliseconds([&] { std::memcpy(copy.data(), shard.data(), shard.size()); }));
    require(copy == shard, "the copy differs");
    io::PendingSave pending;
    times[1].push_back(milliseconds([&] { pending = run.save_async(path); }));
    pending.wait();
    times[2].push_back(milliseconds([&] { run.save(path); }));
  }
  for (std::vector<double>& each : times) std::sort(each.begin(), each.end());
  if (world.rank() == 0)
    std::printf("%s %.0f %.2f %.2f %.2f\n", name, static_cast<double>(shard.size()) / 1e6, times[0][2], times[1][2],
                times[2][2]);
}

int main(int argc, char** argv) {
  std::string path = "benchmark.safetensors";
  std::int64_t rows = 1000;
  CLI::App flags("Times Checkpoint::save_async of ten weights and their AdamW state, on two ranks.");
  flags.add_option("--file", path, "Written, and removed at the end")->check(CLI::NonexistentPath);
  flags.add_option("--rows", rows, "Of 10,000 bytes, in each weight")->check(CLI::Range(1, 100000000));
  CLI11_PARSE(flags, argc, argv);

  launch({.ranks = 2, .threads = 1}, [&](World& world) {
    measure<Split<0>>(world, "Split", path, rows);
    measure<Broadcast>(world, "Replicated", path, rows);
  });
  std::filesystem::remove(path);
}
