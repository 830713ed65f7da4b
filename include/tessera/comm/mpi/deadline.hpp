#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include <tessera/comm/call.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>

namespace tessera::detail {

/// Runs an MPI call that blocks until all processes make it, and ends this one if that takes too long.
inline void with_deadline(const char* function, double timeout, FunctionRef<void()> call) {
  std::mutex mutex;
  std::condition_variable returned;
  bool done = false;
  std::thread watchdog([&] {
    std::unique_lock lock(mutex);
    if (returned.wait_for(lock, std::chrono::duration<double>(timeout), [&] { return done; })) return;
    print_last_words(text("time-out after ", timeout, " s: some process has not reached ", function,
                          ". Every process must call launch or attach. If the wait is meant to be that long, raise "
                          ".timeout"));
    std::_Exit(EXIT_FAILURE);
  });
  call();
  {
    const std::scoped_lock lock(mutex);
    done = true;
  }
  returned.notify_one();
  watchdog.join();
}

}  // namespace tessera::detail
