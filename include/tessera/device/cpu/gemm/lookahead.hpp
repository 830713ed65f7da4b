#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/loops/vector.hpp>

namespace tessera::detail::tiled {

/// How many lines the micro-kernel prefetches from each address, with registers of `bytes`: wide tiles use up their
/// operands sooner.
constexpr std::int64_t lines_a_turn(std::int64_t bytes) { return bytes == 64 ? 2 : 1; }

/// Addresses for the micro-kernel to prefetch.
struct CacheLines {
  const void** begin;
  const void** end;

  [[nodiscard]] std::int64_t size() const { return end - begin; }

  [[nodiscard]] CacheLines share(std::int64_t shares, std::int64_t index) const {
    return {begin + size() * index / shares, begin + size() * (index + 1) / shares};
  }

  template <int Bytes>
  [[gnu::always_inline]] void fetch() {
    const auto* line = static_cast<const char*>(*begin++);
    __builtin_prefetch(line, 0, 2);
    if constexpr (lines_a_turn(Bytes) == 2) prefetch<2>(line, 64);
  }

  /// Overwrites an address that has had its turn. There is room for `Lookahead::headroom` from the start.
  [[gnu::always_inline]] void push_front(const void* address) { *--begin = address; }
};

/// Lists memory that will be needed soon, as far as there is room. The micro-kernel fetches some every few steps, so
/// that memory and arithmetic work at the same time: the hardware's own prefetcher follows short rows poorly.
class Lookahead {
 public:
  static constexpr std::int64_t headroom = 12;

  /// For a micro-kernel with registers of `bytes`.
  explicit Lookahead(std::int64_t bytes) : lines_(lines_a_turn(bytes)) {}

  template <class T>
  void add(const T* data, Range elements) {
    const std::int64_t length = lines_ * cache_line<T>;
    const std::int64_t count = std::min(ceil_div(elements.size(), length), capacity - size_);
    const void** out = first() + size_;
    for (std::int64_t i = 0; i < count; ++i) *out++ = data + elements.begin + i * length;
    size_ += count;
  }

  /// Adds share `index` of `shares` of the first `rows` and `columns` of `panels`.
  template <class T>
  [[gnu::noinline]] void add(const Panels<const T>& panels, std::int64_t rows, std::int64_t columns,
                             std::int64_t shares, std::int64_t index) {
    const Range mine = balanced_part({0, ceil_div(columns, panels.width)}, shares, index);
    for (std::int64_t panel = mine.begin; panel < mine.end; ++panel)
      add(panels.data + panel * panels.stride, {0, rows * panels.width});
  }

  /// Adds share `index` of `shares` of a block of one group of `matrix`, unless it lies in runs shorter than a line.
  template <class T>
  [[gnu::noinline]] void add(const Matrix<const T>& matrix, std::int64_t group, Range rows, Range columns,
                             std::int64_t shares = 1, std::int64_t index = 0) {
    const bool row_major = matrix.columns.step() == 1;
    const Axis& outer = row_major ? matrix.rows : matrix.columns;
    const Axis& inner = row_major ? matrix.columns : matrix.rows;
    if (!row_major) std::swap(rows, columns);
    if (columns.size() < cache_line<T> || !inner.dense_in(cache_line<T>)) return;
    const std::int64_t length = lines_ * cache_line<T>;
    const std::int64_t run = std::min(ceil_div(columns.size(), length), max_run);
    rows = balanced_part(rows, shares, index);
    rows = piece(rows, rows.begin, std::min(max_rows, (capacity - size_) / run));
    std::array<std::int64_t, max_rows> row_offsets;
    std::array<std::uintptr_t, max_run + 1> column_bytes;
    outer.offsets(rows, row_offsets.data());
    for (std::int64_t j = 0; j < run; ++j)
      column_bytes.data()[j] = static_cast<std::uintptr_t>(inner.offset(columns.begin + j * length)) * sizeof(T);
    column_bytes.data()[run] = 0;
    // Two at a time, as these lists are 1% of a training step. An odd run spills into the next, or the spare entry.
    auto* out = reinterpret_cast<std::uintptr_t*>(first() + size_);
    for (std::int64_t i = 0; i < rows.size(); ++i, out += run) {
      const T* row = matrix.data + group * matrix.group_stride + row_offsets.data()[i];
      for (std::int64_t j = 0; j < run; j += 2) {
        Vector<std::uintptr_t, 2 * sizeof(void*)> pair;
        load(pair, column_bytes.data() + j), store(out + j, pair + reinterpret_cast<std::uintptr_t>(row));
      }
    }
    size_ += rows.size() * run;
  }

  /// Hands over the list, which lasts until the next `add`, and starts another.
  CacheLines take() { return {first(), first() + std::exchange(size_, 0)}; }

 private:
  static constexpr std::int64_t capacity = 4096;
  static constexpr std::int64_t max_rows = 1024;
  static constexpr std::int64_t max_run = 64;

  const void** first() { return list_.data() + headroom; }

  std::int64_t lines_;
  std::int64_t size_ = 0;
  std::array<const void*, headroom + capacity + 1> list_;
};

}  // namespace tessera::detail::tiled
