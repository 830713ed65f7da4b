#pragma once

#include <sched.h>

#include <algorithm>
#include <thread>

namespace tessera::detail {

/// The cores that this process may run on.
inline int available_cores() {
#ifdef __linux__
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) return CPU_COUNT(&mask);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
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
