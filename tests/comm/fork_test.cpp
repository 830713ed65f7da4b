// What a forked child can do, and how it is told of what it cannot.

#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include <tessera/data/loader.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/tensor/collectives.hpp>
#include <tessera/tensor/collectives_async.hpp>
#include <tessera/tensor/local.hpp>
#include <tessera/tensor/read.hpp>
#include <tessera/tensor/to_global.hpp>

#include "support/values.hpp"

namespace tessera::test::comm_fork {

using Own = Tensor<Cpu, float, Contiguous<1>, Local>;

/// Like `fork`, but a child that hangs is killed.
pid_t fork_with_deadline() {
  const pid_t child = fork();
  expect(child >= 0);
  if (child == 0) std::signal(SIGALRM, SIG_DFL), alarm(60);
  return child;
}

bool exits_with(pid_t child, int wanted) {
  int status = 0;
  return waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == wanted;
}

bool holds_in_child(detail::FunctionRef<bool()> body) {
  const pid_t child = fork_with_deadline();
  if (child != 0) return exits_with(child, EXIT_SUCCESS);
  bool holds = false;
  const Verdict verdict = verdict_of([&] { holds = body(); });
  std::_Exit(verdict && holds ? EXIT_SUCCESS : EXIT_FAILURE);
}

bool is_refused_in_child(detail::FunctionRef<void()> body) {
  return holds_in_child([&] { return verdict_of(body).fault.find("was forked inside launch") != std::string::npos; });
}

constexpr auto large_ops_work = [] { return item(sum(ones<Own>({1 << 18}) * 2)) == 1 << 19; };

TEST_CASE("a child forked inside launch runs ops, and is refused what needs another rank") {
  on_ranks(2,
           [](World& world) {
             const auto all = world.placement();
             const auto x = ones<Own>({4});
             const auto split = ones<Tensor<Cpu, float, Contiguous<1>, Split<0>>>(all, {4});
             auto started = comm::all_reduce_async(x, all);
             expect(large_ops_work());
             expect(holds_in_child(large_ops_work));
             expect(holds_in_child([&] { return item(sum(to_local(split * 3))) == 6; }));
             expect(is_refused_in_child([&] { comm::barrier(all); }));
             expect(is_refused_in_child([&] { (void)comm::all_reduce(x, all); }));
             expect(is_refused_in_child([&] { (void)to_global<Broadcast>(split); }));
             expect(is_refused_in_child([&] { (void)comm::recv<Own>(1 - world.rank()); }));
             expect(is_refused_in_child([&] { (void)started.wait(); }));
             expect(item(sum(started.wait())) == 8 && large_ops_work());
           },
           {.threads = 3, .timeout = 120});
  CHECK(large_ops_work());
}

TEST_CASE("a child is refused its parent's loader, and can drop it") {
  on_ranks(1, [](World& world) {
    const std::vector<std::pair<float, std::int64_t>> samples(64);
    auto loader = std::optional(data::loader<Tensor<Cpu, float, Contiguous<1>, Split<0>>>(samples, world.placement(),
                                                                                          {.batch = 2, .workers = 2}));
    auto batch = loader->begin();
    expect(is_refused_in_child([&] { ++batch; }));
    expect(holds_in_child([&] { return loader.reset(), true; }));
  });
}

TEST_CASE("a child that leaves the body of launch ends, and the job goes on") {
  for (const bool fails : {false, true})
    CHECK_NOTHROW(on_ranks(2, [&](World& world) {
      const pid_t child = fork_with_deadline();
      if (child == 0) return require(!fails, "this child is meant to fail");
      expect(exits_with(child, fails ? EXIT_FAILURE : EXIT_SUCCESS));
      comm::barrier(world.placement());
    }));
}

TEST_CASE("a child can allocate though another thread was doing so at the fork") {
  std::atomic<bool> done = false;
  CHECK(large_ops_work());
  std::thread other([&] {
    while (!done) static_cast<void>(detail::Scratch<Cpu, float>(1 << 16));
  });
  for (int round = 0; round < 30; ++round) CHECK(holds_in_child(large_ops_work));
  done = true;
  other.join();
}

}  // namespace tessera::test::comm_fork
