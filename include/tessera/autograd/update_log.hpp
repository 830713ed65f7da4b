#pragma once

#include <tessera/array/array.hpp>
#include <tessera/autograd/undo_log.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera::detail {

/// The state that ops update while this is the rank's `current` one, with the values that it had before. `recompute`
/// repeats a call from those.
class TESSERA_VISIBLE UpdateLog {
 public:
  struct Entry {
    ArrayPtr array;
    ArrayPtr before;
  };

  /// While one lives, the state is a copy of what it was, and what is written to it is dropped afterwards.
  class Rewind {
   public:
    explicit Rewind(const UpdateLog& log) {
      for (const Entry& entry : log.entries_) swapped_.push_back({entry.array, copy_of(*entry.before)});
      swap();
    }
    Rewind(const Rewind&) = delete;
    Rewind& operator=(const Rewind&) = delete;
    ~Rewind() { swap(); }

   private:
    void swap() const {
      for (const auto& [array, other] : swapped_) array->storage->swap_contents(*other->storage);
    }

    List<Entry> swapped_;
  };

  void note(const ArrayPtr& array) {
    if (!has(*array)) entries_.push_back({array, copy_of(*array)});
  }

  void append(const UpdateLog& later) {
    for (const Entry& entry : later.entries_)
      if (!has(*entry.array)) entries_.push_back(entry);
  }

  [[nodiscard]] bool has(const Array& array) const {
    for (const Entry& entry : entries_)
      if (entry.array->storage == array.storage) return true;
    return false;
  }

  [[nodiscard]] const List<Entry>& entries() const { return entries_; }

 private:
  List<Entry> entries_;
};

/// Call it before a forward pass writes state, such as running statistics, and take `data()` afterwards. A skipped step
/// then undoes the write, and `recompute` does not repeat it.
[[gnu::noinline]] inline void begin_update(const ArrayPtr& array) {
  if (!is_recomputing()) UndoLog::note(array);
  if (UpdateLog* log = current<UpdateLog>()) log->note(array);
  array->mark_written();
}

}  // namespace tessera::detail
