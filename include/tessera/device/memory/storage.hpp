#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/process.hpp>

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

/// A cheap way to compute the values of a block again, from what an op has saved for its backward anyway.
struct Recipe {
  virtual void make(void* block) const = 0;
  /// Only such a one becomes a part of another, so that no chain of them grows with a model's depth.
  [[nodiscard]] virtual bool is_one_pass() const = 0;

 protected:
  ~Recipe() = default;
};

/// A copy of a block's values, in the order in which a kernel reads them.
struct Packing {
  Dims key;                ///< Which order that is.
  Shared<Storage> memory;  ///< Null if the kernel has only asked for it so far.
};

/// A block of device memory. It keeps its allocator alive, so a tensor may outlive its `launch`.
///
/// Arrays with one storage see each other's writes. Storages that `share` a block do not: whichever is written first
/// gets a copy.
class Storage {
 public:
  [[gnu::noinline]] Storage(std::shared_ptr<Allocator> allocator, std::size_t bytes)
      : allocator_(std::move(allocator)), data_(allocator_->allocate(bytes)), bytes_(bytes) {}
  /// From the allocator that `source` gives, such as a device's `allocator`.
  [[gnu::noinline]] Storage(AllocatorSource source, std::size_t bytes) : Storage(source(), bytes) {}
  /// Borrows memory that the caller keeps alive.
  explicit Storage(void* data, std::size_t bytes = 0) : data_(data), bytes_(bytes) {}
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  [[gnu::noinline]] ~Storage() {
    if (allocator_ && !owner_) allocator_->release(data_, bytes_);
  }

  [[nodiscard]] void* data() const { return data_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }
  [[nodiscard]] bool borrowed() const { return allocator_ == nullptr; }

  /// `data()` of a block that may have come from another thread.
  friend void* data_for_caller(const std::shared_ptr<Storage>& storage) {
    storage->check_set();
    if (storage->allocator_) storage->allocator_->admit(storage);
    return storage->data_;
  }

  /// Each keeps its own version.
  [[gnu::noinline]] void swap_memory(Storage& other) {
    std::swap(allocator_, other.allocator_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(owner_, other.owner_);
    forget_values(), other.forget_values();
  }

  /// The versions too.
  void swap_contents(Storage& other) {
    swap_memory(other);
    std::swap(version_, other.version_);
  }

  /// Another storage with the same block, or null if someone outside the library may write the block.
  [[nodiscard, gnu::noinline]] std::shared_ptr<Storage> share() {
    check_set();
    if (!counts_all_writes()) return nullptr;
    auto other = std::make_shared<Storage>(data_, bytes_);
    const std::lock_guard lock(sharing());  // Threads that only read a tensor may share it at the same time.
    if (!owner_) {
      owner_ = Shared<Storage>::make(data_, bytes_);
      owner_->allocator_ = allocator_;
    }
    other->allocator_ = allocator_;
    other->owner_ = owner_;
    return other;
  }

  [[nodiscard]] bool is_shared() const { return owner_.use_count() > 1; }
  /// Another library has the block's address from now on.
  void mark_lent() {
    lent_ = true;
    forget_values();
  }
  /// False if someone outside the library may write the block.
  [[nodiscard]] bool counts_all_writes() const { return !borrowed() && !lent_; }

  /// Counts in-place writes, so that backward can tell when a saved value was spoiled.
  [[nodiscard]] std::uint64_t version() const { return version_; }
  /// See `Array::mark_written`.
  void count_write() {
    ++version_;
    unset_ = false;
    forget_values();
  }

  /// It holds until the block is written, or its owner drops it.
  void set_recipe(const std::shared_ptr<const Recipe>& recipe) { recipe_ = recipe; }
  [[nodiscard]] std::shared_ptr<const Recipe> recipe() const { return recipe_.lock(); }

  ///@{
  /// It holds until the block is written. Threads that only read a tensor may call these at the same time.
  void set_packing(Shared<const Packing> packing) {
    const std::lock_guard lock(sharing());
    std::swap(packing_, packing);
  }
  [[nodiscard]] Shared<const Packing> packing() const {
    const std::lock_guard lock(sharing());
    return packing_;
  }
  ///@}
  /// For the only user of the block.
  [[nodiscard]] bool has_packing() const { return packing_ && packing_->memory; }

  /// The `id` of the watch over the captured step that made it, or 0.
  [[nodiscard]] std::uint64_t made_in() const { return made_in_; }
  /// Counts the changes that make a step which uses it another step: a handle to it is given another tensor, or it is
  /// frozen.
  [[nodiscard]] std::uint32_t outer_changes() const { return outer_changes_.load(std::memory_order_relaxed); }
  void count_outer_change() { outer_changes_.fetch_add(1, std::memory_order_relaxed); }

  /// Until the next write, reading is an error.
  void mark_unset() { unset_ = true; }
  [[nodiscard]] bool is_unset() const { return unset_; }
  void check_set(std::string_view op = "skip_init") const {
    require(!unset_, op,
            ": a weight that was made under nn::skip_init has no values. Load it, or initialise it with nn::init");
  }

 private:
  [[gnu::noinline]] void forget_values() {
    recipe_.reset();
    packing_ = nullptr;
  }

  TESSERA_PROCESS_WIDE static ForkSafeMutex& sharing() {
    static ForkSafeMutex mutex;
    return mutex;
  }

  std::shared_ptr<Allocator> allocator_;
  void* data_;
  std::size_t bytes_ = 0;
  Shared<Storage> owner_;  // Releases the block, once that has been shared.
  std::weak_ptr<const Recipe> recipe_;
  Shared<const Packing> packing_;
  std::uint64_t version_ = 0;
  std::uint64_t made_in_ = current<StepWatch>() != nullptr ? current<StepWatch>()->id() : 0;
  std::atomic<std::uint32_t> outer_changes_ = 0;
  bool lent_ = false;
  bool unset_ = false;
};

[[gnu::noinline]] inline std::shared_ptr<Storage> make_storage(AllocatorSource source, std::size_t bytes) {
  auto made = std::make_shared<Storage>(source, bytes);
  if (StepWatch* watch = current<StepWatch>()) [[unlikely]]
    watch->add_block(made);
  return made;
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
