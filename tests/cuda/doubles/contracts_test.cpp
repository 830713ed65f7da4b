// Where NCCL and CUDA are stricter than their headers say: calls that block, old versions, and the thread's current
// GPU.

#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>

#include <cuda/doubles/nccl.hpp>
#include <cuda/doubles/runtime.hpp>
#include <tessera/cuda.hpp>
#include <tessera/device/cuda/runtime/foreign_memory.hpp>

#include "cuda/ranks.hpp"

namespace tessera::test::cuda_contracts {

using cuda_ranks::Floats, cuda_ranks::Vector, cuda_ranks::message_of;
using doctest::Contains;
using doubles::NcclFault;

void nap() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

/// What a child process prints before `job` makes it exit with a failure.
doctest::String last_words_of(detail::FunctionRef<void()> job) {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    dup2(ends[1], STDERR_FILENO);
    std::signal(SIGALRM, SIG_DFL);
    alarm(30);
    (void)message_of(job);
    std::_Exit(EXIT_SUCCESS);
  }
  close(ends[1]);
  std::string words;
  for (char letter = 0; read(ends[0], &letter, 1) == 1;) words += letter;
  close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) && WEXITSTATUS(status) == EXIT_FAILURE ? words.c_str() : "it hung, or did not fail";
}

TEST_CASE("the job learns of a failure before an abort that waits for peers") {
  const doubles::Machine machine({.gpus = 2});
  for (const bool in_nccl : {true, false}) {
    CAPTURE(in_nccl);
    std::atomic<bool> peer_knows = false;
    bool knew_in_time = false;
    const doctest::String message = message_of([&] {
      launch({.ranks = 2, .threads = 1, .timeout = 60}, [&](World& world) {
        const auto start = [&] { (void)comm::all_reduce_async(full<Vector>({4}, 1), world.placement()); };
        if (world.rank() == 0) {
          peer_knows = message_of([&] {
                         start();
                         Cuda::synchronize();
                       }) != "no error";
          return;
        }
        doubles::set_nccl_fault(NcclFault::stall);
        start();
        doubles::set_nccl_abort_wait([&] {
          for (int i = 0; i < 10000 && !peer_knows; ++i) nap();
          knew_in_time = peer_knows;
        });
        if (!in_nccl) throw std::runtime_error("disk full");
        doubles::set_nccl_fault(NcclFault::remote_error);
      });
    });
    CHECK(message == Contains(in_nccl ? "remote process exited" : "disk full"));
    CHECK(knew_in_time);
  }
}

TEST_CASE("an abort that never returns ends the process, with the cause") {
  CHECK(last_words_of([] {
          doubles::set_nccl_abort_wait([] { pause(); });
          ncclUniqueId id{};
          ncclGetUniqueId(&id);
          detail::NcclCommunicators communicators(1);
          ncclCommInitRankConfig(&communicators.all.emplace_back(), 1, id, 0, nullptr);
          communicators.abort("disk full");
        }) == Contains("disk full\nncclCommAbort has not returned"));
}

TEST_CASE("a stalled collective times out while every rank is blocked in a kernel's launch") {
  const doubles::Machine machine({.gpus = 2, .queue = 8});
  CHECK(last_words_of([] {
          launch({.ranks = 2, .threads = 1, .timeout = 1}, [](World& world) {
            const Vector x = comm::all_reduce(full<Vector>({4}, 1), world.placement());
            doubles::set_nccl_fault(NcclFault::stall);
            const Vector sum = comm::all_reduce(x, world.placement());
            for (;;) (void)full<Vector>({4}, 1);
          });
        }) == Contains("for all_reduce (sum) of float [4] on Cuda in comm::all_reduce. Every rank has called it"));
}

TEST_CASE("an NCCL older than 2.27 is refused") {
  const doubles::Machine machine({.gpus = 2});
  const auto with_version = [](int code) {
    return message_of([&] {
      launch({.ranks = 2, .threads = 1}, [&](World& world) {
        doubles::set_nccl_version(code);
        (void)comm::all_reduce(full<Vector>({4}, 1), world.placement());
      });
    });
  };
  CHECK(with_version(22605) == Contains("has loaded NCCL 2.26, and Tessera needs 2.27"));
  CHECK(with_version(22703) == "no error");
}

TEST_CASE("a rank keeps its GPU when other code changes the thread's") {
  const doubles::Machine machine({.gpus = 3});
  CHECK(doubles::violations_of([] {
          on_ranks(2, [](World& world) {
            const auto x = full<Vector>({4}, 1);
            CHECK(cudaSetDevice(2) == cudaSuccess);
            const auto large = full<Vector>({1 << 22}, 1);
            CHECK(cudaSetDevice(2) == cudaSuccess);
            CHECK(to_vector(comm::all_reduce(x, world.placement())) == Floats(4, 2));
            CHECK(cudaSetDevice(2) == cudaSuccess);
          });
        }) == "");
}

TEST_CASE("a loan that ends on another thread makes no context on GPU 0, and leaves that thread's GPU alone") {
  const doubles::Machine machine({.gpus = 3});
  on_ranks(1, [](World&) {
    Cuda::use_gpu(1);
    std::thread(detail::ForeignMemory<Cuda>::lend(nullptr)).join();
    CHECK(doubles::contexts() == std::set{1});
    int gpu = 2;
    std::thread([&gpu, end_loan = detail::ForeignMemory<Cuda>::lend(nullptr)] {
      CHECK(cudaSetDevice(gpu) == cudaSuccess);
      end_loan();
      CHECK(cudaGetDevice(&gpu) == cudaSuccess);
    }).join();
    CHECK(gpu == 2);
  });
}

}  // namespace tessera::test::cuda_contracts
