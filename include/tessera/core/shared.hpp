#pragma once

#include <atomic>
#include <cstddef>
#include <utility>

namespace tessera::detail {

/// Counts the handles to the object that derives from it.
class Counted {
 public:
  explicit Counted(void (*destroy)(Counted*)) : destroy_(destroy) {}

  [[nodiscard]] int count() const { return count_.load(std::memory_order_acquire); }
  void retain() { count_.fetch_add(1, std::memory_order_relaxed); }
  /// `held` may be null.
  [[gnu::noinline]] static void release(Counted* held) noexcept {
    if (held != nullptr && (held->count() == 1 || held->count_.fetch_sub(1, std::memory_order_acq_rel) == 1))
      held->destroy_(held);
  }

 private:
  std::atomic<int> count_ = 1;
  void (*destroy_)(Counted*);
};

/// A `std::shared_ptr` without conversions or weak pointers, for the handles that every op copies and drops. Dropping
/// one is a call, where compilers would inline that of the standard into each scope and each path of an exception.
template <class T>
class Shared {
 public:
  Shared() = default;
  Shared(std::nullptr_t) {}
  Shared(const Shared& other) noexcept : held_(other.held_) {
    if (held_ != nullptr) held_->retain();
  }
  Shared(Shared&& other) noexcept : held_(std::exchange(other.held_, nullptr)) {}
  Shared& operator=(Shared other) noexcept {
    std::swap(held_, other.held_);
    return *this;
  }
  ~Shared() { Counted::release(held_); }

  /// The first handle to a new `T(arguments...)`.
  template <class... Arguments>
  static Shared make(Arguments&&... arguments) {
    Shared first;
    first.held_ = new Held(std::forward<Arguments>(arguments)...);
    return first;
  }

  T& operator*() const { return static_cast<Held*>(held_)->object; }
  T* operator->() const { return &static_cast<Held*>(held_)->object; }
  [[nodiscard]] T* get() const { return held_ != nullptr ? &**this : nullptr; }
  [[nodiscard]] int use_count() const { return held_ != nullptr ? held_->count() : 0; }
  explicit operator bool() const { return held_ != nullptr; }
  friend bool operator==(const Shared& a, const Shared& b) { return a.held_ == b.held_; }
  friend bool operator==(const Shared& a, std::nullptr_t) { return a.held_ == nullptr; }

 private:
  struct Held final : Counted {
    template <class... Arguments>
    explicit Held(Arguments&&... arguments) : Counted(&destroy), object(std::forward<Arguments>(arguments)...) {}
    static void destroy(Counted* held) { delete static_cast<Held*>(held); }

    T object;
  };

  Counted* held_ = nullptr;
};

}  // namespace tessera::detail
