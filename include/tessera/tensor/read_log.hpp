#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include <tessera/core/rank_context.hpp>
#include <tessera/device/storage.hpp>

namespace tessera::detail {

/// The memory that ops and conversions read while this is the rank's `current` one. It keeps none of it alive.
class ReadLog {
 public:
  static void note(const std::shared_ptr<Storage>& memory) {
    if (ReadLog* log = current<ReadLog>()) log->reads_.push_back({memory, memory->version(), memory.get()});
  }

  /// Forgets what has been freed or written since it was read, and all reads of `excluded`.
  void keep_unchanged(const Storage& excluded) {
    std::vector<const Storage*> dropped{&excluded};
    std::erase_if(reads_, [](const Read& read) { return read.memory.expired(); });
    for (const Read& read : reads_)
      if (read.changed()) dropped.push_back(read.address);
    std::erase_if(reads_, [&](const Read& read) {
      return std::find(dropped.begin(), dropped.end(), read.address) != dropped.end();
    });
  }

  void append(const ReadLog& other) { reads_.insert(reads_.end(), other.reads_.begin(), other.reads_.end()); }

  [[nodiscard]] bool any_changed() const {
    return std::any_of(reads_.begin(), reads_.end(), [](const Read& read) { return read.changed(); });
  }

 private:
  struct Read {
    std::weak_ptr<Storage> memory;
    std::uint64_t version;
    const Storage* address;

    [[nodiscard]] bool changed() const {
      const std::shared_ptr<Storage> alive = memory.lock();
      return alive && alive->version() != version;
    }
  };

  std::vector<Read> reads_;
};

}  // namespace tessera::detail
