// A long job and many short ones hold no more at the end than soon after the start.
#include <doctest/doctest.h>
#include <unistd.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <thread>

#if __has_include(<malloc.h>)
#include <malloc.h>
#endif

#include <tessera/comm/launch.hpp>
#include <tessera/nn/linear.hpp>
#include <tessera/ops/activations.hpp>
#include <tessera/ops/mse_loss.hpp>
#include <tessera/optim/sgd.hpp>
#include <tessera/tensor/collectives.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/values.hpp"

#ifdef __has_feature
#if __has_feature(address_sanitizer) || __has_feature(thread_sanitizer)
#define TESSERA_TEST_SANITIZED
#endif
#endif
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define TESSERA_TEST_SANITIZED
#endif

namespace tessera::test::leaks_leaks {

/// What the process holds. Sanitizers have a heap and mappings of their own, which grow, so those then read as 0.
struct Holdings {
  std::int64_t threads = entries("/proc/self/task");
  std::int64_t descriptors = entries("/proc/self/fd");
  std::int64_t mappings = 0;
  std::int64_t mapped_pages = 0;  ///< Neighbouring mappings merge, so their number alone could hide a leak.
  std::int64_t heap_bytes = 0;

  Holdings() {
#ifndef TESSERA_TEST_SANITIZED
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) ++mappings;
    std::ifstream("/proc/self/statm") >> mapped_pages;
#if defined(__GLIBC__) && __GLIBC__ * 100 + __GLIBC_MINOR__ >= 233
    const auto heap = mallinfo2();
    heap_bytes = static_cast<std::int64_t>(heap.uordblks + heap.hblkhd);
#endif
#endif
  }

  static std::int64_t entries(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }
};

/// A joined thread can stay listed for a moment.
Holdings once_threads_are(std::int64_t threads) {
  for (int tries = 0; tries < 1000 && Holdings().threads > threads; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return {};
}

/// malloc counts the blocks in its threads' caches as in use, and keeps stacks and arenas for later threads, so the
/// last three readings may vary. A leak in every round is far more: 32 bytes of heap, a stack of 8 MiB, a pool of 64
/// MiB.
void check_no_growth(const Holdings& before, const Holdings& after, std::int64_t rounds) {
  CHECK(after.threads == before.threads);
  CHECK(after.descriptors == before.descriptors);
  CHECK(after.mappings - before.mappings <= 16);
  CHECK((after.mapped_pages - before.mapped_pages) * sysconf(_SC_PAGESIZE) < (512 << 20));
  CHECK(after.heap_bytes - before.heap_bytes < 16 * rounds);
}

/// One weight is replicated and one split, so a step gathers, scatters and reduces.
class Job {
 public:
  explicit Job(const World& world)
      : all_(world.placement()), hidden_(all_, 4, 6), output_(all_, 6, 4), optimizer_(hidden_.parameters(), options) {
    optimizer_.add_group(output_.parameters(), options);
  }

  double step() {
    const auto x = randn<Tensor<Cpu, double, Contiguous<2>, Split<0>>>(all_, {5, 4});
    const auto loss = mse_loss(output_(tanh(hidden_(x))), x);
    optimizer_.minimize(loss);
    return item(to_global<Broadcast>(loss));
  }

 private:
  static constexpr optim::SgdOptions options{.lr = 0.01, .momentum = 0.9};

  Placement<1> all_;
  nn::Linear<Cpu, double> hidden_;
  nn::Linear<Cpu, double, Split<0>> output_;
  optim::Sgd<Cpu> optimizer_;
};

bool lacks_proc() { return !std::filesystem::exists("/proc/self/maps"); }

TEST_CASE("10,000 training steps leak nothing" * doctest::skip(lacks_proc())) {
  constexpr int steps = 10000;
  Holdings before;
  Holdings after;
  on_ranks(2, [&](World& world) {
    const auto read = [&](Holdings& holdings) {
      comm::barrier(world.placement());
      if (world.rank() == 0) holdings = {};
      comm::barrier(world.placement());
      return world.memory();
    };
    const std::size_t at_start = world.memory().in_use;
    {
      Job job(world);
      const double first_loss = job.step();
      for (int step = 0; step < 100; ++step) job.step();
      const MemoryUse early = read(before);
      for (int step = 1; step < steps; ++step) job.step();
      expect(job.step() < first_loss / 10);
      const MemoryUse late = read(after);
      expect(late.in_use == early.in_use);
      expect(late.peak == early.peak);
      expect(late.reserved == early.reserved);
    }
    expect(world.memory().in_use == at_start);
  });
  check_no_growth(before, after, steps);
}

TEST_CASE("1,000 launches leak nothing, nor do those that fail" * doctest::skip(lacks_proc())) {
  constexpr int launches = 1000;
  const auto run = [](int count) {
    for (int i = 0; i < count; ++i) {
      const bool fails = i % 4 == 3;
      const Verdict ran = verdict_of([&] {
        launch({.ranks = 2, .threads = 2, .timeout = 120}, [&](World& world) {
          Job job(world);
          job.step();
          require(!fails || world.rank() == 0, "disk full");
          job.step();
        });
      });
      REQUIRE(ran.fault == (fails ? "disk full (rank 1 of 2)" : ""));
    }
  };
  std::thread([] {}).join();  // ThreadSanitizer starts a thread of its own with the first.
  const std::int64_t threads = Holdings().threads;
  run(40);
  const Holdings before = once_threads_are(threads);
  run(launches);
  check_no_growth(before, once_threads_are(threads), launches);
}

}  // namespace tessera::test::leaks_leaks
