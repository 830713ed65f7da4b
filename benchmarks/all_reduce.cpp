// All-reduce of floats on two ranks: Tessera on threads, Tessera on MPI, and MPI_Allreduce itself, taking turns.
//
//     mpirun -n 2 --bind-to none all_reduce

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <thread>
#include <vector>

#include <tessera/mpi.hpp>
#include <tessera/tensor/collectives.hpp>
#include <tessera/tensor/creation.hpp>

namespace {

using namespace tessera;
using Vector = Tensor<Cpu, float, Contiguous<1>, Local>;
using Clock = std::chrono::steady_clock;

/// The microseconds that one call takes, in runs long enough for the clock.
class Samples {
 public:
  explicit Samples(std::int64_t bytes) : bytes_(bytes) {}

  void take(bool keep, detail::FunctionRef<void()> call) {
    const std::int64_t calls = std::max<std::int64_t>(1, (1 << 17) / bytes_);
    for (std::int64_t run = -2; run < std::clamp<std::int64_t>((1 << 26) / bytes_, 3, 100); ++run) {
      const Clock::time_point start = Clock::now();
      for (std::int64_t i = 0; i < calls; ++i) call();
      const std::chrono::duration<double, std::micro> taken = Clock::now() - start;
      if (keep && run >= 0) times_.push_back(taken.count() / static_cast<double>(calls));
    }
  }

  double median() {
    std::sort(times_.begin(), times_.end());
    return times_[times_.size() / 2];
  }

 private:
  std::int64_t bytes_;
  std::vector<double> times_;
};

void time_tessera(const World& world, Vector x, bool in_place, Samples& samples) {
  const auto all = world.placement();
  samples.take(world.rank() == 0, [&] { in_place ? comm::all_reduce_(x, all) : (void)comm::all_reduce(x, all); });
}

/// A barrier that leaves the core to others.
void doze_until_all_arrive() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int done = 0; done == 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE))
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
}

void report(const World& world, std::int64_t bytes, int rounds, bool in_place) {
  const auto count = static_cast<int>(bytes / 4);
  const auto x = rand<Vector>({count});
  const auto sum = zeros<Vector>({count});
  Samples threads(bytes), ours(bytes), bare(bytes);
  for (int round = 0; round < rounds; ++round) {
    if (world.rank() == 0)  // `launch` refuses threads under mpirun.
      detail::launch_threads({.ranks = 2, .threads = 1},
                             [&](World& thread) { time_tessera(thread, rand<Vector>({count}), in_place, threads); });
    doze_until_all_arrive();
    time_tessera(world, x, in_place, ours);
    bare.take(world.rank() == 0, [&] {
      MPI_Allreduce(in_place ? MPI_IN_PLACE : detail::array_of(x).data(), detail::array_of(in_place ? x : sum).data(),
                    count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    });
  }
  if (world.rank() == 0)
    std::printf("%9d %12.2f %12.2f %14.2f %13.2f %9.2f\n", count / 256, threads.median(), ours.median(), bare.median(),
                threads.median() / bare.median(), ours.median() / bare.median());
}

}  // namespace

int main(int argc, char** argv) try {
  int rounds = 7;
  bool in_place = false;
  CLI::App app("Times all-reduce on two ranks; prints medians. Start it with: mpirun -n 2 --bind-to none");
  app.add_option("--rounds", rounds, "Turns of each contender")->check(CLI::Range(1, 1000))->capture_default_str();
  app.add_flag("--in-place", in_place, "Overwrite the input, as the reduction of gradients does");
  CLI11_PARSE(app, argc, argv);

  launch({.threads = 1}, [&](World& world) {
    require(world.size() == 2 && detail::available_cores() >= 2,
            "needs two processes that may use two cores. Start it with: mpirun -n 2 --bind-to none");
    if (world.rank() == 0)
      std::printf("%9s %12s %12s %14s %13s %9s\n", "KB", "threads, us", "on MPI, us", "bare MPI, us", "threads/bare",
                  "MPI/bare");
    for (std::int64_t bytes = 1 << 12; bytes <= 1 << 26; bytes *= 4) report(world, bytes, rounds, in_place);
  });
} catch (const Error& error) {
  std::fprintf(stderr, "all_reduce: %s\n", error.what());
  return 1;
}
