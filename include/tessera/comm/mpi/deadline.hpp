#pragma once

#include <tessera/comm/watchdog.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>

namespace tessera::detail {

/// Runs an MPI call that blocks until all processes make it, and ends this one if that takes too long.
inline void with_deadline(const char* function, double timeout, FunctionRef<void()> call) {
  const Watchdog watchdog =
      deadline(timeout, text("time-out after ", timeout, " s: some process has not reached ", function,
                             ". Every process must call launch or attach. If the wait is meant to be that long, raise "
                             ".timeout"));
  call();
}

}  // namespace tessera::detail
