#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <new>
#include <thread>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/cpu/runtime/cores.hpp>
#include <tessera/device/process.hpp>

namespace tessera::detail {

/// Polls `ready` for some hundred microseconds, which is cheaper than a sleep when the wait is short. It yields now and
/// then, in case the thread it waits for needs this core.
template <class Ready>
bool spin_until(const Ready& ready) {
  for (int poll = 1; poll <= 1 << 14; ++poll) {
    if (ready()) return true;
    if (poll % 256 == 0) std::this_thread::yield();
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#endif
  }
  return false;
}

/// Calls `body(index)` on a new thread. Each type of callable that is given to `std::thread` is slow to compile.
[[gnu::noinline]] inline std::thread start_thread(FunctionRef<void(int)> body, int index) {
  return std::thread([body, index] { body(index); });
}

/// A rank's fork-join pool. The rank's own thread is thread 0.
class ThreadPool {
 public:
  /// Idle threads poll before they sleep only if `spin`, which is right when each has a core to itself.
  [[gnu::noinline]] ThreadPool(int threads, bool spin) : spin_(spin) {
    try {
      workers_.reserve(static_cast<std::size_t>(std::max(threads - 1, 0)));
      for (int thread = 1; thread < threads; ++thread) workers_.push_back(start_thread(work_, thread));
    } catch (const std::exception& error) {
      stop();
      fail("launch: cannot start ", threads, " threads: ", error.what(), ". Ask for fewer");
    }
  }
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() { stop(); }

  [[nodiscard]] int size() const { return static_cast<int>(workers_.size()) + 1; }
  /// Whether `run` may be called: not from within a job, nor in a forked child, which lacks the workers.
  [[nodiscard]] bool available() const { return job_ == nullptr && !process_.was_forked(); }

  /// Calls `job(thread)` on every thread and waits for all. The first exception is thrown here.
  [[gnu::noinline]] void run(FunctionRef<void(int)> job) {
    job_ = &job;
    callers_core_ = spin_ ? current_core() : -1;
    pending_.store(size() - 1);
    start_round();
    attempt(0);
    for (int left = pending_.load(); left != 0; left = pending_.load()) await_change(pending_, left);
    job_ = nullptr;
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  struct Work {
    ThreadPool* pool;
    void operator()(int thread) const { pool->work(thread); }
  };

  template <class T>
  void await_change(const std::atomic<T>& value, T old) const {
    if (!spin_ || !spin_until([&] { return value.load(std::memory_order_acquire) != old; })) value.wait(old);
  }

  void start_round() {
    round_.fetch_add(1);
    round_.notify_all();
  }

  void attempt(int thread) {
    try {
      (*job_)(thread);
    } catch (...) {
      if (!failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  void work(int thread) {
    for (std::uint32_t seen = 0;; ++seen) {
      await_change(round_, seen);
      if (job_ == nullptr) return;
      step_off(callers_core_);
      attempt(thread);
      if (pending_.fetch_sub(1) == 1) pending_.notify_one();
    }
  }

  /// A round without a job ends the workers.
  [[gnu::noinline]] void stop() {
    if (process_.was_forked()) {
      for (std::thread& worker : workers_) new (&worker) std::thread;  // There is nothing to join or to detach.
      return;
    }
    start_round();
    for (std::thread& worker : workers_) worker.join();
  }

  bool spin_;
  OwningProcess process_;
  int callers_core_ = -1;
  const FunctionRef<void(int)>* job_ = nullptr;
  std::atomic<std::uint32_t> round_ = 0;
  std::atomic<int> pending_ = 0;
  std::atomic<bool> failed_ = false;
  std::exception_ptr error_;
  Work work_{this};
  List<std::thread> workers_;
};

}  // namespace tessera::detail
