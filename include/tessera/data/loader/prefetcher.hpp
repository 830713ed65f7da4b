#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/device/process.hpp>

namespace tessera::detail {

/// Works ahead through a queue of jobs, each of which is `job.tasks()` calls of `job.run(task)`, which never throws.
/// All workers share the oldest job, so the first is ready as soon as it can be.
template <class Job>
class Prefetcher {
 public:
  /// Without workers, `pop` does the work.
  explicit Prefetcher(int workers) {
    try {
      for (int i = 0; i < workers; ++i) threads_.emplace_back([this] { work(); });
    } catch (const std::system_error& error) {
      stop();
      fail("loader: cannot start ", workers, " workers: ", error.what(), ". Ask for fewer");
    }
  }
  Prefetcher(const Prefetcher&) = delete;
  Prefetcher& operator=(const Prefetcher&) = delete;
  /// Waits for the tasks in hand, and drops the rest.
  ~Prefetcher() { stop(); }

  /// A forked child has none of the workers, so it must neither wait for them nor destroy what they had locked.
  struct Deleter {
    void operator()(Prefetcher* prefetcher) const {
      if (!prefetcher->process_.was_forked()) delete prefetcher;
    }
  };

  [[nodiscard]] std::int64_t size() const { return std::ssize(queue_); }

  void push(std::unique_ptr<Job> job) {
    const std::scoped_lock lock(mutex_);
    queue_.push_back({std::move(job)});
    wanted_.notify_all();
  }

  /// The oldest job if it is done, or else null.
  [[nodiscard]] const Job* ready() {
    const std::scoped_lock lock(mutex_);
    return !queue_.empty() && queue_.front().finished == queue_.front().job->tasks() ? queue_.front().job.get()
                                                                                     : nullptr;
  }

  /// The oldest job, once it is done. While it waits it calls `check` now and then, which may throw.
  std::unique_ptr<Job> pop(FunctionRef<void()> check) {
    std::unique_lock lock(mutex_);
    Entry& oldest = queue_.front();
    const auto done = [&] { return oldest.finished == oldest.job->tasks(); };
    while (threads_.empty() && !done()) run_task(oldest, lock);
    while (!done_.wait_for(lock, std::chrono::milliseconds(100), done)) check();
    std::unique_ptr<Job> job = std::move(oldest.job);
    queue_.pop_front();
    return job;
  }

 private:
  struct Entry {
    std::unique_ptr<Job> job;
    std::int64_t started = 0;
    std::int64_t finished = 0;
  };

  Entry* next_entry() {
    for (Entry& entry : queue_)
      if (entry.started < entry.job->tasks()) return &entry;
    return nullptr;
  }

  void run_task(Entry& entry, std::unique_lock<std::mutex>& lock) {
    const std::int64_t task = entry.started++;
    lock.unlock();
    entry.job->run(task);
    lock.lock();
    if (++entry.finished == entry.job->tasks()) done_.notify_one();
  }

  void work() {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      if (Entry* entry = next_entry()) {
        run_task(*entry, lock);
      } else {
        wanted_.wait(lock);
      }
    }
  }

  void stop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    wanted_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  OwningProcess process_;
  std::mutex mutex_;
  std::condition_variable wanted_;
  std::condition_variable done_;
  std::deque<Entry> queue_;  // Its entries never move.
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace tessera::detail
