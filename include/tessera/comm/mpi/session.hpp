#pragma once

#include <sched.h>

#include <algorithm>
#include <array>
#include <bitset>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include <tessera/comm/launch.hpp>
#include <tessera/comm/mpi/deadline.hpp>
#include <tessera/comm/mpi/mpi_transport.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/device/process.hpp>

// How a process becomes a rank of an MPI job, and stops being one.

namespace tessera::detail {

/// Where a rank runs, and with what seed.
struct CpuBinding {
  std::uint64_t seed = 0;
  std::uint64_t node = 0;
  std::bitset<1024> cores;

  static CpuBinding own(std::uint64_t seed) {
    CpuBinding binding{seed, 0, {}};
    std::array<char, MPI_MAX_PROCESSOR_NAME> name{};
    int length = 0;
    check_mpi(MPI_Get_processor_name(name.data(), &length), "MPI_Get_processor_name");
    for (const char letter : name) binding.node = hash_combine(binding.node, letter);
#ifdef __linux__
    if (cpu_set_t mask; sched_getaffinity(0, sizeof(mask), &mask) == 0)
      for (std::size_t core = 0; core < binding.cores.size(); ++core) binding.cores[core] = CPU_ISSET(core, &mask) != 0;
#endif
    if (binding.cores.none()) binding.cores = ~(~binding.cores << static_cast<std::size_t>(available_cores()));
    return binding;
  }
};

/// The whole cores that fall to `own` when each core is divided among the ranks that may run on it. It can be 0.
inline int share_of_cores(const CpuBinding& own, std::span<const CpuBinding> all) {
  double share = 0;
  for (std::size_t core = 0; core < own.cores.size(); ++core) {
    if (!own.cores[core]) continue;
    int users = 0;
    for (const CpuBinding& binding : all) users += binding.node == own.node && binding.cores[core] ? 1 : 0;
    share += 1.0 / users;
  }
  return static_cast<int>(share + 1e-9);
}

/// What a `World` is made from.
struct MpiRank {
  RankContext context;
  int threads = 1;
  bool spin = false;
};

/// The first collective of a launch.
inline MpiRank join_job(MpiTransport& transport, const char* origin, const LaunchOptions& options) {
  int level = MPI_THREAD_SINGLE;
  check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
  require(level != MPI_THREAD_SINGLE || options.threads.value_or(1) == 1, origin,
          ": MPI was initialised for a process of one thread. Use MPI_Init_thread with MPI_THREAD_FUNNELED or more");

  const CpuBinding own = CpuBinding::own(options.seed);
  std::vector<CpuBinding> bindings(static_cast<std::size_t>(transport.size()), own);
  constexpr std::int64_t words = sizeof(CpuBinding) / sizeof(std::int64_t);
  transport.set_waiting(options.timeout, false);
  transport.run(transport.everyone(), {Collective::barrier, origin, &elements_of<Cpu, std::int64_t>},
                Payload::all_gather(&own, bindings.data(), {words}));
  for (std::size_t rank = 0; rank < bindings.size(); ++rank)
    require(bindings[rank].seed == bindings[0].seed, origin, ": .seed is ", bindings[0].seed, " on rank 0 and ",
            bindings[rank].seed, " on rank ", rank, ", so replicas would differ. Give every process the same seed");

  // After `attach` to a part of the job, only the launcher knows of the machine's other processes.
  const LocalPosition launched = find_local_position();
  const auto is_near = [&](const CpuBinding& binding) { return binding.node == own.node; };
  const auto near = static_cast<int>(std::count_if(bindings.begin(), bindings.end(), is_near));
  int cores = std::min(share_of_cores(own, bindings), core_quota() / near);
  if (launched.processes > near)
    cores = std::min(cores, static_cast<int>(std::thread::hardware_concurrency() / launched.processes));
  const int threads = options.threads.value_or(level == MPI_THREAD_SINGLE ? 1 : std::max(1, cores));
  transport.set_waiting(options.timeout, threads <= cores);
  const auto local_rank = launched.rank >= 0
                              ? launched.rank
                              : std::count_if(bindings.begin(), bindings.begin() + transport.rank(), is_near);
  const RankContext context{.rank = transport.rank(),
                            .ranks = transport.size(),
                            .local_rank = static_cast<int>(local_rank),
                            .seed = options.seed,
                            .timeout = options.timeout};
  return {context, threads, threads <= cores};
}

/// Whether MPI is initialised.
inline bool mpi_is_up(const char* origin) {
  int initialized = 0;
  int finalized = 0;
  check_mpi(MPI_Initialized(&initialized), "MPI_Initialized");
  check_mpi(MPI_Finalized(&finalized), "MPI_Finalized");
  require(finalized == 0, origin, ": MPI is finalised, and cannot start again. Call MPI_Finalize later");
  if (initialized == 0) return false;
  int level = MPI_THREAD_SINGLE;
  int is_main = 0;
  check_mpi(MPI_Query_thread(&level), "MPI_Query_thread");
  check_mpi(MPI_Is_thread_main(&is_main), "MPI_Is_thread_main");
  require(is_main != 0 || level >= MPI_THREAD_SERIALIZED, origin,
          ": only the thread that initialised MPI may use it. Call it there, or ask for MPI_THREAD_SERIALIZED");
  return true;
}

inline std::unique_ptr<MpiTransport> connect(MPI_Comm comm, double timeout) {
  std::unique_ptr<MpiTransport> transport;
  with_deadline("MPI_Comm_dup", timeout, [&] { transport = std::make_unique<MpiTransport>(comm); });
  return transport;
}

/// MPI for a program that leaves it to us: initialised by the first launch, finalised at exit. One transport serves
/// all launches, so a process that exits between two is reported like a rank that returns early.
class MpiProcess {
 public:
  static void launch(const LaunchOptions& options, FunctionRef<void(World&)> body) {
    require(!state().transport || !state().process.was_forked(),
            "launch: this process was forked from a rank of an MPI job, and is none itself. Call launch in the parent");
    if (!mpi_is_up("launch")) initialize(options.timeout);
    const std::unique_ptr<MpiTransport> borrowed =
        state().transport ? nullptr : connect(MPI_COMM_WORLD, options.timeout);
    MpiTransport& transport = borrowed ? *borrowed : *state().transport;
    const Launcher launcher = find_launcher();
    require(launcher.processes == 0 || launcher.processes == transport.size(), "launch: ", launcher.variable, " is ",
            launcher.processes, ", but MPI sees ", transport.size(),
            " processes. Use the mpirun of the MPI that this program links, or srun --mpi=pmix");

    const MpiRank rank = join_job(transport, "launch", options);
    state().running = true;
    const auto report = [&] { end_mpi_job(failure_message(rank.context)); };
    try {
      World world = make_world(transport, rank.context, rank.threads, rank.spin);
      run_body(body, world, report);
    } catch (...) {
      report();
    }
    state().running = false;
    transport.leave("returned");
  }

 private:
  struct State {
    std::unique_ptr<MpiTransport> transport;
    bool running = false;
    OwningProcess process;
  };

  TESSERA_PROCESS_WIDE static State& state() {
    static State only;
    return only;
  }

  static void initialize(double timeout) {
    with_deadline("MPI_Init", timeout, [] {
      int provided = 0;
      check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided), "MPI_Init_thread");
    });
    state().transport = connect(MPI_COMM_WORLD, timeout);
    require(std::atexit(finalize) == 0, "launch: no room for an exit handler");
  }

  static void finalize() {
    if (state().process.was_forked()) {  // MPI is the parent's.
      std::ignore = state().transport.release();
      return;
    }
    if (mpi_has_ended()) return;
    if (state().running) end_mpi_job(text("rank ", state().transport->rank(), " called exit inside launch"));
    state().transport->leave("exited");
    state().transport.reset();
    check_mpi(MPI_Finalize(), "MPI_Finalize");
  }
};

}  // namespace tessera::detail
