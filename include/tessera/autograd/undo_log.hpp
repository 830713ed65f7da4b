#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/process_wide.hpp>

namespace tessera::detail {

/// What forward passes have overwritten since the last step, such as running statistics, so that a step which is
/// skipped can put it back. A rank has one while some optimizer scales its loss.
class UndoLog {
 public:
  struct Entry {
    ArrayPtr array;
    ArrayPtr before;        ///< Its values at the end of the last step.
    std::uint64_t version;  ///< That of the array's memory, unless someone else has written it.
    bool written;
  };

  /// The calling rank's, which is made if there is none.
  template <class = OnDemand>
  static std::shared_ptr<UndoLog> share() {
    std::shared_ptr<UndoLog> log = active().lock();
    if (!log) active() = log = std::make_shared<UndoLog>();
    return log;
  }

  /// Call it before one in-place write. A pass that records no gradients begins no step, so it starts no entry.
  [[gnu::noinline]] static void note(const ArrayPtr& array) {
    const std::shared_ptr<UndoLog> log = active().lock();
    if (!log) return;
    Entry* entry = log->entries_.begin();
    while (entry != log->entries_.end() && entry->array->storage != array->storage) ++entry;
    if (entry == log->entries_.end()) entry = &log->entries_.push_back({array, nullptr, 0, false});
    if (!entry->before || entry->version != array->storage->version()) *entry = {array, nullptr, 0, false};
    if (!entry->written && !recording_enabled()) return;
    if (!entry->before) entry->before = copy_of(*array);
    entry->written = true;
    entry->version = array->storage->version() + 1;
  }

  /// Ends a step. For each entry returned, the caller copies `before` to `array` or the other way round.
  const List<Entry>& close() {
    List<Entry> kept;
    for (Entry& entry : entries_) {
      if (!entry.written || entry.version != entry.array->storage->version()) continue;
      entry.array->mark_written();
      kept.push_back({std::move(entry.array), std::move(entry.before), entry.version + 1, false});
    }
    return entries_ = std::move(kept);
  }

  /// Equal where the next `note` and `close` would queue the same copies.
  static std::uint64_t state() {
    const std::shared_ptr<UndoLog> log = active().lock();
    std::uint64_t hash = log ? 1 : 0;
    for (std::size_t i = 0; log && i < log->entries_.size(); ++i) {
      const Entry& entry = log->entries_[i];
      const auto before = reinterpret_cast<std::intptr_t>(entry.before ? entry.before->storage->data() : nullptr);
      hash = hash_combine(hash, before + (entry.written ? 1 : 0) + (is_current(entry) ? 2 : 0));
    }
    return hash;
  }

  /// `count_writes` counts those of a replayed step, whose recording left `state()` as it found it.
  template <class = OnDemand>
  static void repeat(FunctionRef<void()> count_writes) {
    const std::shared_ptr<UndoLog> log = active().lock();
    List<Entry*> current;
    for (std::size_t i = 0; log && i < log->entries_.size(); ++i)
      if (is_current(log->entries_[i])) current.push_back(&log->entries_[i]);
    count_writes();
    for (Entry* entry : current) entry->version = entry->array->storage->version();
  }

 private:
  static bool is_current(const Entry& entry) { return entry.version == entry.array->storage->version(); }

  TESSERA_PROCESS_WIDE static std::weak_ptr<UndoLog>& active() {
    static thread_local std::weak_ptr<UndoLog> log;
    return log;
  }

  List<Entry> entries_;
};

}  // namespace tessera::detail
