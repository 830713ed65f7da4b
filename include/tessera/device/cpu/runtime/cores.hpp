#pragma once

#include <sched.h>

#include <algorithm>
#include <cstddef>
#include <limits>
#include <thread>

#include <tessera/device/cpu/runtime/control_group.hpp>

namespace tessera::detail {

/// The cores' worth of time that this process's container may use.
[[gnu::cold]] inline int core_quota() {
  const std::size_t cores = cgroup_core_limit(start_of_file("/proc/self", "cgroup").data(), "/sys/fs/cgroup");
  return static_cast<int>(std::min<std::size_t>(cores, std::numeric_limits<int>::max()));
}

/// The cores that this process may run on, and has the time for.
inline int available_cores() {
  static const int quota = core_quota();
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return std::min(CPU_COUNT(&mask), quota);
#endif
  return std::clamp(static_cast<int>(std::thread::hardware_concurrency()), 1, quota);
}

/// The core that the calling thread is on, or -1 if the system does not say.
inline int current_core() {
#ifdef __linux__
  return sched_getcpu();
#else
  return -1;
#endif
}

/// Moves the calling thread off `core`, if it is there, and pins nothing. Linux tends to wake a thread on its waker's
/// core, and can then take tens of milliseconds to use the idle one beside it.
inline void step_off([[maybe_unused]] int core) {
#ifdef __linux__
  cpu_set_t allowed;
  if (core < 0 || core != current_core() || sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof(others), &others) == 0) sched_setaffinity(0, sizeof(allowed), &allowed);
#endif
}

}  // namespace tessera::detail
