#include <doctest/doctest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <fstream>
#include <initializer_list>
#include <limits>
#include <optional>
#include <random>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/tensor/collectives_async.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/read.hpp>

namespace tessera::test::comm_launch {

using doctest::Contains;
using Vector = Tensor<Cpu, float, Contiguous<1>, Local>;

void nothing(World& /*world*/) {}

TEST_CASE("each rank runs once, and the ranks share the cores") {
  std::atomic<unsigned> seen = 0;
  launch({.ranks = 3}, [&](World& world) {
    seen += 1U << static_cast<unsigned>(4 * world.rank());
    CHECK(world.size() == 3);
    CHECK(world.threads() == std::max(1, detail::available_cores() / 3));
  });
  CHECK(seen == 0x111);
  launch([](World& world) { CHECK((world.size() == 1 && world.threads() == detail::available_cores())); });
  launch({.ranks = 2, .threads = 3}, [](World& world) { CHECK(world.threads() == 3); });
}

TEST_CASE("the seed decides the random numbers") {
  const auto draw = [](std::uint64_t seed) {
    float value = 0;
    launch({.seed = seed}, [&](World&) { value = item(rand<Vector>({1})); });
    return value;
  };
  CHECK(draw(1) == draw(1));
  CHECK(draw(1) != draw(2));
}

TEST_CASE("bad options are refused") {
  CHECK_THROWS_WITH_AS(launch({.ranks = 0}, nothing), Contains(".ranks is 0"), Error);
  CHECK_THROWS_WITH_AS(launch({.threads = -1}, nothing), Contains(".threads is -1"), Error);
  for (const double timeout : {0.0, std::numeric_limits<double>::quiet_NaN(), std::numeric_limits<double>::infinity()})
    CHECK_THROWS_WITH_AS(launch({.timeout = timeout}, nothing), Contains(".timeout is"), Error);
  CHECK_THROWS_WITH_AS(launch([](World&) { launch(nothing); }), Contains("inside another launch"), Error);
}

TEST_CASE("a program without MPI refuses to be one of several copies") {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "PMIX_RANK"}) {
    setenv(variable, "2", 1);
    CHECK_THROWS_WITH_AS(launch(nothing), Contains("include <tessera/mpi.hpp>"), Error);
    CHECK_THROWS_WITH_AS(launch({.ranks = 2}, nothing), Contains(variable), Error);
    unsetenv(variable);
  }
  setenv("SLURM_STEP_NUM_TASKS", "1", 1);
  launch({.ranks = 2}, [](World& world) { CHECK(world.size() == 2); });
  unsetenv("SLURM_STEP_NUM_TASKS");
}

/// Variables that are set while it lives.
struct Environment {
  Environment(std::initializer_list<std::pair<const char*, const char*>> given) : variables(given) {
    for (const auto& [name, value] : variables) setenv(name, value, 1);
  }
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  ~Environment() {
    for (const auto& [name, value] : variables) unsetenv(name);
  }

  std::vector<std::pair<const char*, const char*>> variables;
};

TEST_CASE("copies that torchrun starts are refused, under srun too") {
  const auto runs = [] { launch({.ranks = 2}, [](World& world) { CHECK(world.size() == 2); }); };
  for (const char* tasks : {"", "1", "2"}) {
    const Environment torchrun{
        {"TORCHELASTIC_RUN_ID", "none"}, {"WORLD_SIZE", "4"}, {"RANK", "0"}, {"SLURM_STEP_NUM_TASKS", tasks}};
    CHECK_THROWS_WITH_AS(launch(nothing), Contains("torchrun or its like started this as one of 4"), Error);
    CHECK_THROWS_WITH_AS(runs(), Contains("WORLD_SIZE is set"), Error);
  }
  {
    const Environment one_process{{"TORCHELASTIC_RUN_ID", "none"}, {"WORLD_SIZE", "1"}, {"RANK", "0"}};
    runs();
  }
  const Environment job_script{{"WORLD_SIZE", "4"}};
  runs();
  const Environment srun{{"RANK", "1"}, {"SLURM_STEP_NUM_TASKS", "4"}};
  CHECK(detail::find_launcher().serves_mpi);
}

TEST_CASE("the error of a launch names the rank and holds the original exception") {
  const auto rethrow_cause = [] {
    try {
      launch({.ranks = 3}, [](World& world) {
        if (world.rank() == 2) throw std::out_of_range("no such key");
        comm::barrier(world.placement());
      });
    } catch (const Error& error) {
      CHECK(doctest::String(error.what()) == "no such key (rank 2 of 3)");
      std::rethrow_if_nested(error);
    }
  };
  CHECK_THROWS_AS(rethrow_cause(), std::out_of_range);
  CHECK_THROWS_WITH_AS(launch([](World&) { throw 7; }), "unknown exception (rank 0 of 1)", Error);
}

rlim_t mapped_bytes() {
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return pages * static_cast<rlim_t>(sysconf(_SC_PAGESIZE));
}

/// As under `ulimit -v`, while it lives: the process may map `spare` bytes more.
class AddressLimit {
 public:
  explicit AddressLimit(rlim_t spare) {
    REQUIRE(getrlimit(RLIMIT_AS, &before_) == 0);
    const rlimit lower{mapped_bytes() + spare, before_.rlim_max};
    REQUIRE(setrlimit(RLIMIT_AS, &lower) == 0);
  }
  ~AddressLimit() { setrlimit(RLIMIT_AS, &before_); }

  /// A sanitizer maps terabytes, and ends the process when it is refused more.
  static bool works() { return mapped_bytes() > 0 && mapped_bytes() < rlim_t{1} << 40U; }

 private:
  rlimit before_{};
};

TEST_CASE("under a limit on memory, one rank's excess is an error for all" * doctest::skip(!AddressLimit::works())) {
  const auto on_rank_one = [](auto excess) {
    launch({.ranks = 3, .threads = 1}, [&](World& world) {
      if (world.rank() == 1) excess();
      comm::barrier(world.placement());
    });
  };
  const auto hoard_tensors = [] {
    for (std::vector<Vector> kept;;) kept.push_back(zeros<Vector>({1 << 22}));
  };
  std::vector<char> buffer;
  const auto grow_buffer = [&] { buffer.reserve(1U << 30U); };
  const Contains remedy("Use a smaller batch, or split the tensor over more machines (rank 1 of 3)");

  const AddressLimit limit(1U << 28U);
  CHECK_THROWS_WITH_AS(on_rank_one(hoard_tensors), remedy, Error);
  CHECK_THROWS_WITH_AS(on_rank_one(grow_buffer), remedy, Error);
  launch([&](World& world) {
    CHECK_THROWS_AS(hoard_tensors(), Error);
    CHECK(world.memory().in_use == 0);
    CHECK(item(ones<Vector>({1})) == 1);
  });
  CHECK_THROWS_WITH_AS(launch({.threads = 5000}, nothing), Contains("cannot start 5000 threads"), Error);
}

TEST_CASE("a time-out fails the launch even if the rank that waited swallows it") {
  std::atomic<bool> gave_up = false;
  const auto body = [&](World& world) {
    while (world.rank() == 1 && !gave_up) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    CHECK_THROWS_AS(comm::barrier(world.placement()), Error);
    gave_up = true;
  };
  CHECK_THROWS_WITH_AS(launch({.ranks = 2, .timeout = 0.02}, body), Contains("rank 1 did not arrive"), Error);
}

TEST_CASE("a handle that outlives its launch says so") {
  std::optional<comm::Handle<Vector>> handle;
  launch([&](World& world) { handle = comm::all_reduce_async(ones<Vector>({1}), world.placement()); });
  CHECK_THROWS_WITH_AS(handle->wait(), Contains("a launch that has ended"), Error);
}

TEST_CASE("64 ranks work, and sleep while they wait") {
  launch({.ranks = 64}, [](World& world) {
    const auto all = world.placement();
    for (int step = 0; step < 20; ++step)
      CHECK(item(comm::all_reduce(full<Vector>({1}, world.rank() + step), all)) ==
            static_cast<float>(2016 + 64 * step));
    if (world.rank() == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      const std::clock_t before = std::clock();  // The processor time of all threads.
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      CHECK(std::clock() - before < CLOCKS_PER_SEC / 20);
    }
    comm::barrier(all);
  });
}

/// Every rank follows one random script of calls on overlapping groups. `quitter` throws at step `last`.
void follow_script(const World& world, unsigned seed, int quitter, int last) {
  std::minstd_rand script(seed);
  for (int step = 0; step < 100; ++step) {
    if (world.rank() == quitter && step == last) throw std::runtime_error("quit");
    std::vector<int> ranks = world.placement().ranks();
    std::shuffle(ranks.begin(), ranks.end(), script);
    ranks.resize(2 + script() % (ranks.size() - 1));
    const auto group = world.placement(ranks);
    const bool blocking = script() % 2 == 0;
    if (!group.contains(world.rank())) continue;
    const auto x = full<Vector>({8}, step);
    const Vector sum = blocking ? comm::all_reduce(x, group) : comm::all_reduce_async(x, group).wait();
    CHECK(to_vector(sum) == std::vector<float>(8, static_cast<float>(step * group.size())));
  }
}

TEST_CASE("overlapping groups raise no false alarm, and a failure at any moment is the one reported") {
  for (unsigned seed = 1; seed <= 30; ++seed) {
    const int ranks = 2 + static_cast<int>(seed % 4);
    launch({.ranks = ranks}, [&](World& world) { follow_script(world, seed, -1, 0); });
    const auto failing = [&](World& world) { follow_script(world, seed, 1, static_cast<int>(3 * seed)); };
    CHECK_THROWS_WITH_AS(launch({.ranks = ranks}, failing), Contains("quit (rank 1 of"), Error);
  }
}

}  // namespace tessera::test::comm_launch
