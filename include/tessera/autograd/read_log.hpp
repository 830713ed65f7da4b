#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// The memory that ops and conversions read while this is the rank's `current` one. It keeps none of it alive.
class TESSERA_VISIBLE ReadLog {
 public:
  static void note(const std::shared_ptr<Storage>& memory) {
    if (ReadLog* log = current<ReadLog>()) (log->*log->add_)(memory);
  }

  /// Forgets what has been freed or written since it was read, and all reads of `excluded`.
  template <class = OnDemand>
  void keep_unchanged(const Storage& excluded) {
    List<const Storage*> dropped{&excluded};
    for (const Read& read : reads_)
      if (read.changed()) dropped.push_back(read.address);
    List<Read> kept;
    for (const Read& read : reads_) {
      bool keeps = !read.memory.expired();
      for (const Storage* address : dropped) keeps = keeps && address != read.address;
      if (keeps) kept.push_back(read);
    }
    reads_ = std::move(kept);
  }

  void append(const ReadLog& other) {
    for (const Read& read : other.reads_) reads_.push_back(read);
  }

  [[nodiscard]] bool any_changed() const {
    for (const Read& read : reads_)
      if (read.changed()) return true;
    return false;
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

  void add(const std::shared_ptr<Storage>& memory) { reads_.push_back({memory, memory->version(), memory.get()}); }

  List<Read> reads_;
  // A pointer, so that only a program which makes a log compiles it.
  void (ReadLog::*add_)(const std::shared_ptr<Storage>&) = &ReadLog::add;
};

}  // namespace tessera::detail
