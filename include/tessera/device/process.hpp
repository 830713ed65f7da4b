#pragma once

#include <pthread.h>
#include <sys/types.h>
#include <unistd.h>

#include <mutex>
#include <utility>

// A forked child has copies of all objects, but only the thread that forked. It has no workers, no other ranks and no
// GPU, and a mutex that another thread held stays locked for good.

namespace tessera::detail {

/// A mutex that no thread holds while the process forks, so that what it guards is whole and free in the child.
class ForkSafeMutex : public std::mutex {
 public:
  [[gnu::noinline]] ForkSafeMutex() {
    const std::scoped_lock lock(all_->mutex);
    next_ = std::exchange(all_->first, this);
  }
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;
  [[gnu::noinline]] ~ForkSafeMutex() {
    const std::scoped_lock lock(all_->mutex);
    ForkSafeMutex** link = &all_->first;
    while (*link != this) link = &(*link)->next_;
    *link = next_;
  }

 private:
  struct Registry {
    std::mutex mutex;
    ForkSafeMutex* first = nullptr;
  };

  static Registry& registry() {
    static Registry only;
    return only;
  }

  static void lock_all() {
    registry().mutex.lock();
    for (ForkSafeMutex* each = registry().first; each != nullptr; each = each->next_) each->lock();
  }

  static void unlock_all() {
    for (ForkSafeMutex* each = registry().first; each != nullptr; each = each->next_) each->unlock();
    registry().mutex.unlock();
  }

  static inline const int handlers = pthread_atfork(lock_all, unlock_all, unlock_all);

  Registry* all_ = &registry();
  ForkSafeMutex* next_ = nullptr;
};

/// Remembers the process in which its holder was made.
class OwningProcess {
 public:
  /// Whether the caller is in a child of that process. It makes no system call.
  [[nodiscard]] bool was_forked() const { return last_child != 0 && last_child != id_; }

 private:
  static inline pid_t last_child = 0;  // This process, if it is a child.
  static inline const int handler = pthread_atfork(nullptr, nullptr, [] { last_child = getpid(); });

  pid_t id_ = getpid();
};

}  // namespace tessera::detail
