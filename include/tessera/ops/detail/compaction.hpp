#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/list.hpp>
#include <tessera/ops/detail/indexing.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera::detail {

struct CountMarks {
  static constexpr std::int64_t lanes = 64;
  const std::uint8_t* marks;
  std::int64_t size;
  std::int64_t block;
  std::int64_t* counts;

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t end = (call + 1) * block < size ? (call + 1) * block : size;
    std::int64_t i = call * block, count = 0;
    for (; i + lanes <= end; i += lanes) {
      std::uint8_t some = 0;
      for (std::int64_t lane = 0; lane < lanes; ++lane) some += marks[i + lane];
      count += some;
    }
    for (; i < end; ++i) count += marks[i];
    counts[call] = count;
  }
};

/// It has no branch on a mark, which a processor could not predict: an unmarked element is visited with the number of
/// the next marked one, which then overwrites it.
template <class Visit>
struct VisitMarks {
  const std::uint8_t* marks;
  std::int64_t block;
  const std::int64_t* starts;
  Visit visit;

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const VisitMarks own = *this;  // A copy that the stores cannot alias.
    for (std::int64_t i = call * block, found = starts[call], end = starts[call + 1]; found < end; ++i) {
      const std::uint8_t mark = own.marks[i];
      own.visit(found, i, mark != 0);
      found += mark;
    }
  }
};

/// Numbers the marked elements of a `bool` shard in the order of memory. Constructing it waits for the device.
template <class D>
class Compaction {
 public:
  explicit Compaction(ArrayPtr marks) : marks_(std::move(marks)), starts_(Starts::empty({blocks() + 1})) {
    if (blocks() == 0) return;
    D::for_each(blocks(), CountMarks{bytes(), marks_->count(), block, starts_.data()}, block);
    List<std::int64_t> starts(static_cast<std::size_t>(blocks()) + 1);
    D::download({blocks()}, View<std::int64_t*>{starts.data(), {1}}, View<const std::int64_t*>{starts_.data(), {1}});
    for (std::int64_t& start : starts) count_ += std::exchange(start, count_);
    D::upload({blocks() + 1}, View<std::int64_t*>{starts_.data(), {1}}, View<const std::int64_t*>{starts.data(), {1}});
  }

  [[nodiscard]] std::int64_t count() const { return count_; }

  /// Calls `visit(number, offset, is_marked)` for each marked element, and before it perhaps for unmarked ones.
  template <class Visit>
  void for_each(const Visit& visit) const {
    if (count_ > 0) D::for_each(blocks(), VisitMarks<Visit>{bytes(), block, starts_.data(), visit}, block);
  }

 private:
  using Starts = Shard<D, std::int64_t, Contiguous<1>>;
  static constexpr std::int64_t block = loops_freely<D> ? 4096 : 128;

  [[nodiscard]] std::int64_t blocks() const { return ceil_div(marks_->count(), block); }
  [[nodiscard]] const std::uint8_t* bytes() const { return static_cast<const std::uint8_t*>(marks_->data()); }

  ArrayPtr marks_;
  Starts starts_;
  std::int64_t count_ = 0;
};

}  // namespace tessera::detail
