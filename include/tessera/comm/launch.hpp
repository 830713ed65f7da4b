#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include <tessera/comm/launcher.hpp>
#include <tessera/comm/threads/job.hpp>
#include <tessera/comm/threads/thread_transport.hpp>
#include <tessera/comm/world.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/device/cpu/runtime/cores.hpp>
#include <tessera/device/cpu/runtime/memory_pool.hpp>
#include <tessera/device/cpu/runtime/numa.hpp>
#include <tessera/device/process.hpp>

namespace tessera {

/// How `launch` runs a job.
struct LaunchOptions {
  /// How many ranks to run as threads of this process. If left out, each process is one rank: of an MPI job where
  /// `<tessera/mpi.hpp>` is included and `mpirun` or `srun` started the program, and otherwise the only one.
  std::optional<int> ranks = std::nullopt;
  /// Decides every random number, whatever the number of ranks.
  std::uint64_t seed = 0;
  /// Threads for each rank's CPU kernels. If left out, the ranks share the cores equally.
  std::optional<int> threads = std::nullopt;
  /// Seconds that a rank waits in a collective for the others.
  double timeout = 1800;
};

namespace detail {

/// The exception in flight, as a message that ends in the rank.
[[gnu::cold]] inline std::string failure_message(const RankContext& context) {
  std::string message = "unknown exception";
  try {
    throw;
  } catch (const std::bad_alloc&) {
    message = text("out of memory", out_of_memory_remedy);
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the default message stands.
  }
  const std::string suffix = rank_suffix(context);
  return message.ends_with(suffix) ? message : text(message, suffix);
}

[[noreturn, gnu::cold]] inline void throw_failure(const std::string& message, const std::exception_ptr& cause) {
  if (!cause) throw Error(message);
  try {
    std::rethrow_exception(cause);
  } catch (...) {
    std::throw_with_nested(Error(message));
  }
}

/// `exit` runs its handlers on the calling thread, so one can tell when that is a rank, which would end the others
/// silently.
inline void refuse_exit_of_a_rank() {
  static const int status = std::atexit([] {
    const RankContext* context = current<RankContext>();
    const Communicator* communicator = current<Communicator>();
    if (context == nullptr || context->ranks == 1 || (communicator != nullptr && communicator->in_forked_child()))
      return;
    print_last_words(text("rank ", context->rank, " called exit inside launch"));
    std::_Exit(EXIT_FAILURE);
  });
  require(status == 0, "launch: no room for an exit handler");
}

/// A child that was forked inside `body` has no `launch` to return from, so it ends with `body`.
///
/// An exception goes to `report` first, since the end of `world` can wait for ranks that do not know of it.
inline void run_body(FunctionRef<void(World&)> body, World& world, FunctionRef<void()> report) {
  const OwningProcess process;
  int status = EXIT_SUCCESS;
  try {
    body(world);
  } catch (...) {
    if (!process.was_forked()) {
      report();
      throw;
    }
    print_last_words(failure_message(*current<RankContext>()));
    status = EXIT_FAILURE;
  }
  if (!process.was_forked()) return;
  std::fflush(nullptr);
  std::_Exit(status);
}

[[gnu::cold]] inline void launch_threads(const LaunchOptions& options, FunctionRef<void(World&)> body) {
  const int ranks = options.ranks.value_or(1);
  refuse_exit_of_a_rank();
  const int cores = available_cores();
  const int threads = options.threads.value_or(std::max(1, cores / ranks));
  const bool spin = threads <= cores / ranks;
  ThreadJob job(ranks, options.timeout, spin);

  const auto run_rank = [&](int rank) {
    const RankContext context{
        .rank = rank, .ranks = ranks, .local_rank = rank, .seed = options.seed, .timeout = options.timeout};
    const auto report = [&] { job.fail(failure_message(context), std::current_exception()); };
    stay_near_memory(rank, ranks, threads);
    try {
      ThreadTransport transport(job);
      World world = make_world(transport, context, threads, spin);
      run_body(body, world, report);
    } catch (...) {
      report();
    }
    job.finish(rank);
  };

  List<std::thread> started;
  try {
    started.reserve(static_cast<std::size_t>(ranks));
    for (int rank = 0; rank < ranks; ++rank) started.push_back(start_thread(run_rank, rank));
  } catch (const std::exception& error) {
    job.fail(text("launch: cannot start ", ranks, " ranks: ", error.what(), ". Ask for fewer"));
    for (auto rank = static_cast<int>(started.size()); rank < ranks; ++rank) job.finish(rank);
  }

  // A thread that is stuck outside the library cannot be stopped, and it uses the caller's stack: all that is left is
  // to end the process.
  const double grace = std::clamp(options.timeout, 2.0, 30.0);
  if (const std::vector<int> stuck = job.await_ranks(grace); !stuck.empty()) {
    print_last_words(text(job.failure(), "\n", ranks_text(stuck), " did not stop within ", grace, " s"));
    std::_Exit(EXIT_FAILURE);
  }
  for (std::thread& thread : started) thread.join();
  if (job.failed()) throw_failure(job.failure(), job.cause());
}

/// Runs this process as one rank of several. `<tessera/mpi.hpp>` sets it before `main`.
TESSERA_PROCESS_WIDE inline void (*launch_process)(const LaunchOptions&, FunctionRef<void(World&)>) = nullptr;

inline void check_options(const char* op, const LaunchOptions& options) {
  require(current<RankContext>() == nullptr, op, ": called inside another launch. Use world.placement({...})");
  require(options.ranks.value_or(1) >= 1, op, ": .ranks is ", options.ranks.value_or(1), ". Ask for 1 or more");
  require(options.threads.value_or(1) >= 1, op, ": .threads is ", options.threads.value_or(1), ". Ask for 1 or more");
  require(options.timeout > 0 && options.timeout <= 1e9, op, ": .timeout is ", options.timeout,
          ". Give seconds above 0 and up to 1e9");
}

/// Never inlined: g++ optimises for size whatever surely leads to a cold call, and that must not be the user's code.
[[gnu::noinline]] inline void launch_erased(const LaunchOptions& options, FunctionRef<void(World&)> body) {
  check_options("launch", options);
  const Launcher launcher = find_launcher();
  if (!launcher.started_several()) return launch_threads(options, body);
  require(launcher.serves_mpi, "launch: torchrun or its like started this as one of ", launcher.processes,
          " processes (", launcher.variable, " is set), and each would run a copy of the whole job. Start it with ",
          "mpirun or srun, or once with .ranks");
  require(launch_process != nullptr && !options.ranks, "launch: this is one of several processes (", launcher.variable,
          " is set), and each would run a copy of the whole job. To make each a rank, ",
          launch_process != nullptr ? "" : "include <tessera/mpi.hpp>, link tessera::mpi and ", "leave .ranks out");
  launch_process(options, body);
}

}  // namespace detail

/// Runs `body(world)` once for each rank, at the same time, and returns when all have.
///
/// If a rank throws, the others stop at their next op, and `launch` throws one `Error` that names the rank, with the
/// original exception nested in it. Under MPI, that rank prints the same message and ends every process.
template <std::invocable<World&> Body>
void launch(const LaunchOptions& options, Body&& body) {
  detail::launch_erased(options, [&](World& world) { body(world); });
}

/// With the default options: one rank, or under `mpirun` one for each process.
template <std::invocable<World&> Body>
void launch(Body&& body) {
  launch({}, body);
}

}  // namespace tessera
