#pragma once

#include <cstddef>
#include <cstring>
#include <initializer_list>
#include <new>
#include <type_traits>
#include <utility>

namespace tessera::detail {

[[gnu::noinline]] inline void* allocate_items(std::size_t count, std::size_t size, std::size_t alignment) {
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(count, size, &bytes)) throw std::bad_alloc();
  return alignment > alignof(std::max_align_t) ? operator new(bytes, std::align_val_t{alignment}) : operator new(bytes);
}

inline void free_items(void* items, std::size_t alignment) noexcept {
  // Not `?:`, of which clang 19 would run both branches.
  if (alignment > alignof(std::max_align_t)) return operator delete(items, std::align_val_t{alignment});
  operator delete(items);
}

/// A `std::vector` for the library's own element types, with only what the library uses of one. Each vector type costs
/// every user's compiler some sixty functions, and a training program would have fifty such types. Moving a `T` must
/// not throw.
template <class T>
class List {
 public:
  List() = default;
  /// Value-initialised items, which need not be movable.
  [[gnu::noinline]] explicit List(std::size_t count) : List(allocate(count), count) {
    for (; size_ < count; ++size_) new (vacancy()) T();
  }
  [[gnu::noinline]] List(std::size_t count, const T& item) : List(allocate(count), count) {
    for (; size_ < count; ++size_) new (vacancy()) T(item);
  }
  List(std::initializer_list<T> items) : List() {
    for (const T& item : items) push_back(item);
  }
  [[gnu::noinline]] List(const List& other) : List(allocate(other.size_), other.size_) {
    for (; size_ < other.size_; ++size_) new (vacancy()) T(other.items_[size_]);
  }
  List(List&& other) noexcept : items_(other.items_), size_(other.size_), capacity_(other.capacity_) {
    other.items_ = nullptr;
    other.size_ = other.capacity_ = 0;
  }
  [[gnu::noinline]] List& operator=(List other) noexcept {
    destroy();
    items_ = other.items_;
    size_ = other.size_;
    capacity_ = other.capacity_;
    other.items_ = nullptr;
    return *this;
  }
  ~List() {
    if constexpr (std::is_trivially_destructible_v<T>) {
      free_items(static_cast<void*>(items_), alignof(T));
    } else if (items_ != nullptr) {
      destroy();
    }
  }

  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  [[nodiscard]] T* data() { return items_; }
  [[nodiscard]] T* begin() { return items_; }
  [[nodiscard]] T* end() { return items_ + size_; }
  [[nodiscard]] T& back() { return items_[size_ - 1]; }
  T& operator[](std::size_t i) { return items_[i]; }
  [[nodiscard]] const T* data() const { return items_; }
  [[nodiscard]] const T* begin() const { return items_; }
  [[nodiscard]] const T* end() const { return items_ + size_; }
  [[nodiscard]] const T& back() const { return items_[size_ - 1]; }
  const T& operator[](std::size_t i) const { return items_[i]; }

  [[gnu::noinline]] void reserve(std::size_t capacity) {
    if (capacity <= capacity_) return;
    T* larger = allocate(capacity);
    if constexpr (is_plain()) {
      if (size_ > 0) move_bytes(larger, items_, size_);
      free_items(static_cast<void*>(items_), alignof(T));
    } else {
      for (std::size_t i = 0; i < size_; ++i) new (static_cast<void*>(larger + i)) T(std::move(items_[i]));
      destroy();
    }
    items_ = larger;
    capacity_ = capacity;
  }

  /// Returns the item in its place.
  [[gnu::noinline]] T& push_back(T item) {
    if (size_ == capacity_) reserve(size_ < 2 ? 4 : 2 * size_);
    new (vacancy()) T(std::move(item));
    return items_[size_++];
  }
  void pop_back() { items_[--size_].~T(); }

  /// Puts `item` before the one at `index`, or at the end.
  [[gnu::noinline]] T& insert(std::size_t index, T item) {
    T held = std::move(push_back(std::move(item)));
    if constexpr (is_plain()) {
      move_bytes(items_ + index + 1, items_ + index, size_ - 1 - index);
    } else {
      for (std::size_t i = size_ - 1; i > index; --i) items_[i] = std::move(items_[i - 1]);
    }
    return items_[index] = std::move(held);
  }

  [[gnu::noinline]] void erase(std::size_t index) {
    if constexpr (is_plain()) {
      move_bytes(items_ + index, items_ + index + 1, size_ - 1 - index);
    } else {
      for (std::size_t i = index + 1; i < size_; ++i) items_[i - 1] = std::move(items_[i]);
    }
    pop_back();
  }

  friend bool operator==(const List& a, const List& b) {
    for (std::size_t i = 0; i < a.size_ && i < b.size_; ++i)
      if (a[i] != b[i]) return false;
    return a.size_ == b.size_;
  }

  /// The number of items that are `before`, which must all come first: where an item belongs in a sorted list.
  template <class Before>
  [[nodiscard]] std::size_t partition_point(const Before& before) const {
    std::size_t low = 0;
    for (std::size_t high = size_; low < high;) {
      if (const std::size_t middle = (low + high) / 2; before(items_[middle])) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

 private:
  /// The public constructors delegate to this, so that an exception in them destroys the items made so far.
  List(T* memory, std::size_t capacity) : items_(memory), capacity_(capacity) {}

  void* vacancy() { return static_cast<void*>(items_ + size_); }
  static constexpr bool is_plain() { return std::is_trivially_copyable_v<T>; }

  // NOLINTBEGIN(bugprone-sizeof-expression): the items may be pointers.
  static void move_bytes(T* to, const T* from, std::size_t count) {
    std::memmove(static_cast<void*>(to), static_cast<const void*>(from), count * sizeof(T));
  }
  static T* allocate(std::size_t count) { return static_cast<T*>(allocate_items(count, sizeof(T), alignof(T))); }
  // NOLINTEND(bugprone-sizeof-expression)

  [[gnu::noinline]] void destroy() noexcept {
    for (std::size_t i = 0; i < size_; ++i) items_[i].~T();
    free_items(static_cast<void*>(items_), alignof(T));
  }

  T* items_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

}  // namespace tessera::detail
