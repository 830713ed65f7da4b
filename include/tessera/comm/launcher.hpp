#pragma once

#include <cstdlib>
#include <initializer_list>

namespace tessera::detail {

/// What the environment says of how this process was started.
struct Launcher {
  const char* variable = nullptr;  ///< The variable that tells; null without a launcher.
  long processes = 1;              ///< 0 if the launcher does not say.

  [[nodiscard]] bool started_several() const { return processes != 1; }
};

/// Knows Open MPI, MPICH and its kin, `srun`, and any PMIx launcher. A Slurm allocation alone starts no processes.
inline Launcher find_launcher() {
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"})
    if (const char* value = std::getenv(variable); value != nullptr && std::strtol(value, nullptr, 10) > 0)
      return {variable, std::strtol(value, nullptr, 10)};
  return std::getenv("PMIX_RANK") != nullptr ? Launcher{"PMIX_RANK", 0} : Launcher{};
}

}  // namespace tessera::detail
