#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <numeric>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>

// The one problem that the tuned CPU code solves: a product of matrices whose element (i, j) lies at
// `offset(i) + offset(j)`. That covers transposes, and also the patches of a padded image, where i counts pixels and j
// taps and channels. A convolution is thus a product that reads its input in place.

namespace tessera::detail::tiled {

/// A list of offsets that falls into runs of `run`, within which they are `step` apart. The last run may be shorter.
struct Spacing {
  std::int64_t step = 0;
  std::int64_t run = 1;
};

/// The same where the first run may be shorter too.
struct Runs {
  std::int64_t step;
  std::int64_t first;
  std::int64_t length;
};

/// The rows or the columns of a matrix, as up to four nested loops over memory.
class Axis {
 public:
  struct Loop {
    std::int64_t extent;
    std::int64_t stride;
  };

  /// `loops` start with the outermost. Those that continue each other in memory are merged.
  [[gnu::noinline]] Axis(std::initializer_list<Loop> loops) {
    for (const Loop* loop = loops.end(); loop-- != loops.begin();) {
      size_ *= loop->extent;
      if (loop->extent == 1) continue;
      if (count_ > 0 && loop->stride == loops_[count_ - 1].extent * loops_[count_ - 1].stride) {
        loops_[count_ - 1].extent *= loop->extent;
      } else {
        loops_[count_++] = *loop;
      }
    }
  }
  Axis(std::int64_t extent, std::int64_t stride) : Axis({Loop{extent, stride}}) {}

  [[nodiscard]] std::int64_t size() const { return size_; }

  /// The stride of the innermost loop.
  [[nodiscard]] std::int64_t step() const { return loops_[0].stride; }

  [[nodiscard]] bool is_evenly_spaced() const { return count_ <= 1; }

  /// Whether each whole run of `length` indices that starts at a multiple of `length` is contiguous.
  [[nodiscard]] bool dense_in(std::int64_t length) const {
    return step() == 1 && (is_evenly_spaced() || loops_[0].extent % length == 0);
  }

  /// How the offsets of `range` are spaced.
  [[nodiscard]] Spacing spacing(Range range) const {
    const std::int64_t extent = loops_[0].extent;
    const bool unbroken = is_evenly_spaced() || range.begin % extent + range.size() <= extent;
    return {step(), unbroken ? range.size() : std::gcd(range.begin, extent)};
  }

  [[nodiscard]] Runs runs(Range range) const {
    const std::int64_t extent = std::max<std::int64_t>(loops_[0].extent, 1);
    return {step(), extent - range.begin % extent, extent};
  }

  [[nodiscard]] std::int64_t offset(std::int64_t index) const {
    std::int64_t result = index * step();
    if (!is_evenly_spaced()) offsets({index, index + 1}, &result);
    return result;
  }

  /// Writes the offset of each index of `range`.
  [[gnu::noinline]] void offsets(Range range, std::int64_t* out) const {
    if (range.size() <= 0) return;
    if (is_evenly_spaced()) {
      for (std::int64_t i = 0, stride = step(); i < range.size(); ++i) out[i] = (range.begin + i) * stride;
      return;
    }
    std::array<std::int64_t, max_loops> position{};
    std::int64_t rest = range.begin;
    for (std::size_t loop = 0; loop < count_; ++loop) {
      position[loop] = rest % loops_[loop].extent;
      rest /= loops_[loop].extent;
    }
    const auto [extent, stride] = loops_[0];
    for (std::int64_t left = range.size(); left > 0;) {
      std::int64_t offset = 0;
      for (std::size_t loop = 0; loop < count_; ++loop) offset += position[loop] * loops_[loop].stride;
      const std::int64_t run = std::min(left, extent - position[0]);
      for (std::int64_t i = 0; i < run; ++i) *out++ = offset + i * stride;
      left -= run;
      position[0] = 0;
      for (std::size_t loop = 1; loop < count_ && ++position[loop] == loops_[loop].extent; ++loop) position[loop] = 0;
    }
  }

 private:
  static constexpr std::size_t max_loops = 4;

  std::array<Loop, max_loops> loops_{{{1, 1}}};  // The innermost first.
  std::size_t count_ = 0;
  std::int64_t size_ = 1;
};

/// One matrix for each group. Element (i, j) of group g is `data[g * group_stride + rows(i) + columns(j)]`.
template <class T>
struct Matrix {
  T* data;
  Axis rows;
  Axis columns;
  std::int64_t group_stride = 0;

  [[nodiscard]] Matrix transposed() const { return {data, columns, rows, group_stride}; }
};

template <class T>
class Output;

/// c = a x b + bias, for each group. The columns of `c` are contiguous, and `bias` is [groups, columns] or null.
template <class T>
struct Product {
  Matrix<const T> a;
  Matrix<const T> b;
  Matrix<Wide<T>> c;
  const Wide<T>* bias = nullptr;
  std::int64_t groups = 1;
  bool accumulate = false;            ///< Adds to `c`, with no bias.
  double* row_sums = nullptr;         ///< Receives the sum of each row of `a`, unless it is null. For one group only.
  const Output<T>* output = nullptr;  ///< If given, `c` lies in its sums, and it finishes them.
  const Wide<T>* packed_b = nullptr;  ///< If given, all of `b` from `KeptPanels`. For one group only.

  [[nodiscard]] std::int64_t rows() const { return a.rows.size(); }
  [[nodiscard]] std::int64_t columns() const { return b.columns.size(); }
  [[nodiscard]] std::int64_t depth() const { return a.columns.size(); }
};

/// The share of a product that one thread computes.
struct Part {
  Range groups;
  Range rows;
  Range columns;
  Range depth;
};

/// The length that cuts `count` into the fewest, nearly equal pieces of about `limit` at most, in whole `unit`s.
constexpr std::int64_t piece_length(std::int64_t count, std::int64_t limit, std::int64_t unit) {
  return count == 0 ? unit : round_up(ceil_div(count, ceil_div(count, std::max(limit, unit))), unit);
}

/// The piece of `whole` that starts at `begin`: `length` long, or what is left.
constexpr Range piece(Range whole, std::int64_t begin, std::int64_t length) {
  return {begin, std::min(begin + length, whole.end)};
}

/// Part `index` of [0, count) cut into `parts`, with boundaries at multiples of `unit`.
constexpr Range aligned_part(std::int64_t count, std::int64_t unit, std::int64_t parts, std::int64_t index) {
  const Range units = balanced_part({0, ceil_div(count, unit)}, parts, index);
  return {std::min(units.begin * unit, count), std::min(units.end * unit, count)};
}

}  // namespace tessera::detail::tiled
