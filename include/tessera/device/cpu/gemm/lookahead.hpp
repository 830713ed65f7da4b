#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>

namespace tessera::detail::tiled {

/// Addresses for the micro-kernel to prefetch. It may read `Lookahead::slack` more of them, past `end`.
struct CacheLines {
  const void* const* begin;
  const void* const* end;

  [[nodiscard]] CacheLines share(std::int64_t shares, std::int64_t index) const {
    return {begin + (end - begin) * index / shares, begin + (end - begin) * (index + 1) / shares};
  }
};

/// Lists cache lines that will be needed soon, as far as there is room. The micro-kernel fetches one every few steps,
/// so that memory and arithmetic work at the same time: the hardware's own prefetcher follows short rows poorly.
class Lookahead {
 public:
  static constexpr std::int64_t slack = 192;

  template <class T>
  void add(const T* data, Range elements) {
    const std::int64_t count = std::min(ceil_div(elements.size(), cache_line<T>), capacity - size_);
    const void** out = lines_.data() + size_;
    for (std::int64_t i = 0; i < count; ++i) *out++ = data + elements.begin + i * cache_line<T>;
    size_ = out - lines_.data();
  }

  /// Adds share `index` of `shares` of a block of one group of `matrix`, unless it lies in runs shorter than a line.
  template <class T>
  [[gnu::noinline]] void add(const Matrix<const T>& matrix, std::int64_t group, Range rows, Range columns,
                             std::int64_t shares = 1, std::int64_t index = 0) {
    const bool row_major = matrix.columns.step() == 1;
    const Axis& outer = row_major ? matrix.rows : matrix.columns;
    const Axis& inner = row_major ? matrix.columns : matrix.rows;
    if (!row_major) std::swap(rows, columns);
    columns = piece(columns, columns.begin, max_extent);
    const std::int64_t run = ceil_div(columns.size(), cache_line<T>);
    if (columns.size() < cache_line<T> || !inner.dense_in(cache_line<T>)) return;
    rows = balanced_part(rows, shares, index);
    rows = piece(rows, rows.begin, std::min(max_extent, (capacity - size_) / run));
    std::array<std::int64_t, max_extent> row_offsets, column_offsets;
    outer.offsets(rows, row_offsets.data());
    inner.offsets(columns, column_offsets.data());
    const void** out = lines_.data() + size_;
    for (std::int64_t i = 0; i < rows.size(); ++i) {
      const T* row = matrix.data + group * matrix.group_stride + row_offsets.data()[i];
      for (std::int64_t j = 0; j < run; ++j) *out++ = row + column_offsets.data()[j * cache_line<T>];
    }
    size_ = out - lines_.data();
  }

  /// Hands over the list, which lasts until the next `add`, and starts another.
  CacheLines take() {
    std::fill_n(lines_.data() + size_, slack, this);
    return {lines_.data(), lines_.data() + std::exchange(size_, 0)};
  }

 private:
  static constexpr std::int64_t capacity = 4096;
  static constexpr std::int64_t max_extent = 1024;

  std::array<const void*, capacity + slack> lines_;
  std::int64_t size_ = 0;
};

}  // namespace tessera::detail::tiled
