#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <utility>

namespace tessera {

/// The bytes that one rank's tensors and kernels take from its memory pool.
struct MemoryUse {
  std::size_t in_use = 0;    ///< What is allocated now, in whole blocks.
  std::size_t peak = 0;      ///< The largest `in_use` so far.
  std::size_t reserved = 0;  ///< What the pool holds of the system's memory, in use or not.
};

namespace detail {

class Storage;

inline std::size_t round_bytes_up(std::size_t bytes, std::size_t unit) { return (bytes + unit - 1) / unit * unit; }

inline void count_allocation(MemoryUse& use, std::size_t bytes) {
  use.in_use += bytes;
  if (use.in_use > use.peak) use.peak = use.in_use;
}

/// A device's source of memory.
class Allocator {
 public:
  Allocator() = default;
  Allocator(const Allocator&) = delete;
  Allocator& operator=(const Allocator&) = delete;
  virtual ~Allocator() = default;

  /// Uninitialised memory, aligned to 64 bytes at least. Throws an `Error` when there is none.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* data, std::size_t bytes) noexcept = 0;
  /// The calling thread, which may be another rank's, is about to use one of this allocator's blocks.
  virtual void admit(const std::shared_ptr<Storage>& /*block*/) {}
};

using AllocatorSource = std::shared_ptr<Allocator> (*)();

/// A block of device memory. It keeps its allocator alive, so a tensor may outlive its `launch`.
class Storage {
 public:
  [[gnu::noinline]] Storage(std::shared_ptr<Allocator> allocator, std::size_t bytes)
      : allocator_(std::move(allocator)), data_(allocator_->allocate(bytes)), bytes_(bytes) {}
  /// From the allocator that `source` gives, such as a device's `allocator`.
  [[gnu::noinline]] Storage(AllocatorSource source, std::size_t bytes) : Storage(source(), bytes) {}
  /// Borrows memory that the caller keeps alive.
  explicit Storage(void* data) : data_(data) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  [[gnu::noinline]] ~Storage() {
    if (allocator_) allocator_->release(data_, bytes_);
  }

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] bool borrowed() const { return allocator_ == nullptr; }

  /// `data()` of a block that may have come from another thread.
  friend void* data_for_caller(const std::shared_ptr<Storage>& storage) {
    if (storage->allocator_) storage->allocator_->admit(storage);
    return storage->data_;
  }

  /// Each keeps its own version.
  [[gnu::noinline]] void swap_memory(Storage& other) {
    std::swap(allocator_, other.allocator_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
  }

  /// Counts in-place writes, so that backward can tell when a saved value was spoiled.
  [[nodiscard]] std::uint64_t version() const { return version_; }
  void mark_written() { ++version_; }

 private:
  std::shared_ptr<Allocator> allocator_;
  void* data_;
  std::size_t bytes_ = 0;
  std::uint64_t version_ = 0;
};

[[gnu::noinline]] inline std::shared_ptr<Storage> make_storage(AllocatorSource source, std::size_t bytes) {
  return std::make_shared<Storage>(source, bytes);
}

/// Uninitialised working memory of `count` elements from the rank's pool on `Device`. Take it on the rank's own thread,
/// before a parallel region.
template <class Device, class T>
class Scratch {
 public:
  explicit Scratch(std::int64_t count) : storage_(&Device::allocator, bytes(static_cast<std::size_t>(count))) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(storage_.data()); }

 private:
  /// A size that would overflow becomes one that no allocator has.
  static std::size_t bytes(std::size_t count) {
    constexpr std::size_t most = std::numeric_limits<std::ptrdiff_t>::max();
    return count <= most / sizeof(T) ? count * sizeof(T) : most;
  }

  Storage storage_;
};

}  // namespace detail
}  // namespace tessera
