#pragma once

#include <cstddef>
#include <initializer_list>
#include <new>
#include <utility>

namespace tessera::detail {

/// A `std::vector` for the library's own element types, with only what the library uses of one. Each vector type costs
/// every user's compiler some sixty functions, and a training program would have fifty such types. Moving a `T` must
/// not throw.
template <class T>
class List {
 public:
  List() = default;
  /// Value-initialised items, which need not be movable.
  [[gnu::noinline]] explicit List(std::size_t count) : List() {
    for (allocate(count); size_ < count; ++size_) new (end()) T();
  }
  List(std::size_t count, const T& item) : List() {
    for (allocate(count); size_ < count; ++size_) new (end()) T(item);
  }
  List(std::initializer_list<T> items) : List() {
    reserve(items.size());
    for (const T& item : items) push_back(item);
  }
  [[gnu::noinline]] List(const List& other) : List() {
    for (allocate(other.size_); size_ < other.size_; ++size_) new (end()) T(other[size_]);
  }
  List(List&& other) noexcept { swap(other); }
  List& operator=(List other) noexcept {
    swap(other);
    return *this;
  }
  ~List() {
    if (items_ != nullptr) destroy();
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
    List larger;
    for (larger.allocate(capacity); larger.size_ < size_; ++larger.size_)
      new (larger.end()) T(std::move(items_[larger.size_]));
    swap(larger);
  }

  /// Returns the item in its place.
  [[gnu::noinline]] T& push_back(T item) {
    if (size_ == capacity_) reserve(size_ < 2 ? 4 : 2 * size_);
    return *new (items_ + size_++) T(std::move(item));
  }
  void pop_back() { items_[--size_].~T(); }

  /// Puts `item` before the one at `index`, or at the end.
  [[gnu::noinline]] T& insert(std::size_t index, T item) {
    T held = std::move(push_back(std::move(item)));
    for (std::size_t i = size_ - 1; i > index; --i) items_[i] = std::move(items_[i - 1]);
    return items_[index] = std::move(held);
  }
  [[gnu::noinline]] void erase(std::size_t index) {
    for (std::size_t i = index + 1; i < size_; ++i) items_[i - 1] = std::move(items_[i]);
    pop_back();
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
  static constexpr bool is_over_aligned() { return alignof(T) > __STDCPP_DEFAULT_NEW_ALIGNMENT__; }

  void allocate(std::size_t capacity) {
    std::size_t bytes = 0;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the items may be pointers.
    if (__builtin_mul_overflow(capacity, sizeof(T), &bytes)) throw std::bad_alloc();
    items_ =
        static_cast<T*>(is_over_aligned() ? operator new(bytes, std::align_val_t{alignof(T)}) : operator new(bytes));
    capacity_ = capacity;
  }

  [[gnu::noinline]] void destroy() noexcept {
    for (std::size_t i = 0; i < size_; ++i) items_[i].~T();
    void* memory = static_cast<void*>(items_);
    is_over_aligned() ? operator delete(memory, std::align_val_t{alignof(T)}) : operator delete(memory);
  }

  void swap(List& other) noexcept {
    T* const items = items_;
    items_ = other.items_;
    other.items_ = items;
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

  T* items_ = nullptr;
  std::size_t size_ = 0;
  std::size_t capacity_ = 0;
};

}  // namespace tessera::detail
