#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include <tessera/comm/call.hpp>
#include <tessera/device/process.hpp>

namespace tessera::detail {

/// Calls `look` on a thread of its own every so many seconds, for as long as it lives.
class Watchdog {
 public:
  Watchdog(double seconds, std::function<void()> look) {
    state_->thread = std::thread([&state = *state_, seconds, look = std::move(look)] {
      std::unique_lock lock(state.mutex);
      while (!state.ending.wait_for(lock, std::chrono::duration<double>(seconds), [&] { return state.ends; })) look();
    });
  }
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog() {
    if (process_.was_forked()) {  // The thread is the parent's.
      std::ignore = state_.release();
      return;
    }
    {
      const std::scoped_lock lock(state_->mutex);
      state_->ends = true;
    }
    state_->ending.notify_one();
    state_->thread.join();
  }

 private:
  struct State {
    std::mutex mutex;
    std::condition_variable ending;
    bool ends = false;
    std::thread thread;
  };

  std::unique_ptr<State> state_ = std::make_unique<State>();
  OwningProcess process_;
};

/// For a thread that is stuck in another library, where nothing can make it throw.
[[noreturn]] inline void end_process(const std::string& message) {
  print_last_words(message);
  std::_Exit(EXIT_FAILURE);
}

/// Ends the process with `message`, unless it goes out of scope within `seconds`.
[[nodiscard]] inline Watchdog deadline(double seconds, std::string message) {
  return {seconds, [message = std::move(message)] { end_process(message); }};
}

}  // namespace tessera::detail
