// A job to interrupt: `resumes CHECKPOINT STEPS [PAUSE_MS]` trains a small layer whose weight is split, saves in the
// background, and goes on from its checkpoint. .ci/engines runs it on several hosts.
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#include <tessera/io/checkpoint.hpp>
#include <tessera/mpi.hpp>
#include <tessera/tessera.hpp>

using namespace tessera;

int main(int argc, char** argv) {
  require(argc == 3 || argc == 4, "usage: resumes CHECKPOINT STEPS [PAUSE_MS]");
  const int steps = std::stoi(argv[2]);
  const std::chrono::milliseconds pause(argc == 4 ? std::stoi(argv[3]) : 0);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  launch({.seed = 1, .threads = 1, .timeout = 20}, [&](World& world) {
    using Rows = Tensor<Cpu, float, Contiguous<2>, Split<0>>;
    const auto all = world.placement();
    std::array<char, 256> host{};
    gethostname(host.data(), host.size() - 1);
    std::printf("rank %d of %d is on %s\n", world.rank(), world.size(), host.data());

    const auto weight = nn::parameter(randn<Rows>(all, {128, 128}));
    const auto offset = nn::parameter(randn<Tensor<Cpu, float, Contiguous<2>, Broadcast>>(all, {64, 128}));
    optim::Sgd<Cpu> optimizer({weight, offset}, {.lr = 0.1, .momentum = 0.9});
    const io::Checkpoint run{{"weight", weight}, {"offset", offset}, {"optimizer", optimizer}};
    if (run.resume(argv[1]) && world.rank() == 0)
      std::printf("resuming after step %d\n", static_cast<int>(optimizer.steps()));
    while (optimizer.steps() < steps) {
      const auto error = matmul(randn<Rows>(all, {64, 128}), weight) + offset;
      optimizer.minimize(mean(error * error));
      if (optimizer.steps() % 10 == 0) run.save_async(argv[1]);
      std::this_thread::sleep_for(pause);
    }
    run.save(argv[1]);
    if (world.rank() == 0) std::printf("finished %d steps\n", steps);
  });
}
