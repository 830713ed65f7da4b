#pragma once

#include <cstdlib>
#include <cstring>
#include <initializer_list>

namespace tessera::detail {

/// What the environment says of how this process was started.
struct Launcher {
  const char* variable = nullptr;  ///< The variable that tells; null without a launcher.
  long processes = 1;              ///< 0 if the launcher does not say.
  bool serves_mpi = true;          ///< Whether MPI can join its processes.

  [[nodiscard]] bool started_several() const { return processes != 1; }
};

/// 0 if it is not set.
inline long count_in_environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::strtol(value, nullptr, 10) : 0;
}

/// Knows Open MPI, MPICH and its kin, `srun`, and any PMIx launcher. A Slurm allocation alone starts no processes.
inline Launcher find_mpi_launcher() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"})
    if (const long processes = count_in_environment(variable); processes > 0) return {variable, processes};
  // In a process that no launcher started, Open MPI's MPI_Init sets both of these.
  const char* start = std::getenv("OMPI_MCA_ess");
  const bool alone = std::getenv("PMIX_RANK") == nullptr || (start != nullptr && std::strcmp(start, "singleton") == 0);
  return alone ? Launcher{} : Launcher{"PMIX_RANK", 0};
}

/// A process among those that its launcher has started on one machine.
struct LocalPosition {
  long rank = -1;      ///< -1 if the launcher does not say.
  long processes = 0;  ///< 0 if it does not say.
};

/// The tasks of `node` in a list of Slurm's, such as "4(x2),3".
inline long slurm_tasks_on(long node, const char* list) {
  for (char* end = nullptr; list != nullptr; list = *end == ',' ? end + 1 : nullptr) {
    const long tasks = std::strtol(list, &end, 10);
    node -= std::strncmp(end, "(x", 2) == 0 ? std::strtol(end + 2, &end, 10) : 1;
    if (node < 0) return tasks;
    if (*end == ')') ++end;
  }
  return 0;
}

/// Slurm comes last: under an `mpirun` in an allocation, its variables describe that launcher's daemons.
inline LocalPosition find_local_position() {
  if (const long processes = count_in_environment("OMPI_COMM_WORLD_LOCAL_SIZE"); processes > 0)
    return {count_in_environment("OMPI_COMM_WORLD_LOCAL_RANK"), processes};
  if (const long processes = count_in_environment("MPI_LOCALNRANKS"); processes > 0)
    return {count_in_environment("MPI_LOCALRANKID"), processes};
  const long tasks = count_in_environment("SLURM_STEP_NUM_TASKS");
  if (tasks == 0 || tasks != find_mpi_launcher().processes || std::getenv("SLURM_LOCALID") == nullptr) return {};
  return {count_in_environment("SLURM_LOCALID"),
          slurm_tasks_on(count_in_environment("SLURM_NODEID"), std::getenv("SLURM_STEP_TASKS_PER_NODE"))};
}

/// Knows `torchrun` too, and the launchers that set its variables.
[[gnu::cold]] inline Launcher find_launcher() {
  const Launcher mpi = find_mpi_launcher();
  const long processes = count_in_environment("WORLD_SIZE");
  if (processes <= 1 || (std::getenv("RANK") == nullptr && std::getenv("LOCAL_RANK") == nullptr)) return mpi;
  // Job scripts export PyTorch's variables under srun too. But a torchrun that srun starts multiplies its processes.
  const bool multiplied = std::getenv("TORCHELASTIC_RUN_ID") != nullptr && processes != mpi.processes;
  return mpi.started_several() && !multiplied ? mpi : Launcher{"WORLD_SIZE", processes, false};
}

}  // namespace tessera::detail
