#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/block.hpp>

// Kernels along dense rows. A group of threads takes a row, and passes over it as often as it needs: only the first
// pass reads memory, and the others find the row in the cache.

namespace tessera::detail {

/// How the threads of a launch take the rows of some arrays [rows, width].
struct RowGroups {
  static constexpr int most_threads = 512;
  static constexpr int vectors_in_flight = 4;  ///< For each thread and array.

  std::int64_t rows;
  std::int64_t width;
  bool aligned;  ///< Whether all arrays start at a multiple of 16 bytes.
  int group;     ///< Part of a warp, a warp, or else the whole block.
  int threads;

  RowGroups(std::int64_t rows, std::int64_t width, int vector, bool aligned)
      : rows(rows), width(width), aligned(aligned) {
    const std::int64_t vectors = ceil_div(width, vector);
    const auto wanted = static_cast<int>(std::clamp<std::int64_t>(
        std::max(ceil_div(vectors, vectors_in_flight), std::min<std::int64_t>(vectors, 4)), 1, most_threads));
    const auto whole_warps = [](std::int64_t count) {
      return static_cast<int>(ceil_div(count, warp_size) * warp_size);
    };
    group = wanted > warp_size ? whole_warps(wanted) : static_cast<int>(std::bit_ceil(static_cast<unsigned>(wanted)));
    threads = group > warp_size ? group : whole_warps(std::clamp<std::int64_t>(rows * group, 1, 128));
  }

  [[nodiscard]] TESSERA_HOST_DEVICE int rows_of_block() const { return threads / group; }
  /// With a group for each row.
  [[nodiscard]] BlockGrid grid() const { return {ceil_div(rows, rows_of_block()), threads}; }

  void compare(const auto& note) const { note(rows, width); }
};

template <class T, class... Arrays>
RowGroups group_rows(std::int64_t rows, std::int64_t width, const Arrays*... arrays) {
  return {rows, width, vector_width<T>, vector_aligned<vector_width<T>>(arrays...)};
}

/// A vector as it was loaded. Unpacking it would wait for the load, and keep the next one from starting.
template <class T>
struct LoadedVector {
  std::array<unsigned, 4> words{};

  TESSERA_DEVICE void load(const T* from) { words = load_vector<4>(reinterpret_cast<const unsigned*>(from)); }

  [[nodiscard]] TESSERA_DEVICE std::array<Wide<T>, vector_width<T>> values() const {
    std::array<T, vector_width<T>> elements;
    memcpy(static_cast<void*>(elements.data()), words.data(), sizeof(words));
    std::array<Wide<T>, vector_width<T>> wide;
    TESSERA_UNROLL
    for (std::size_t i = 0; i < wide.size(); ++i) wide[i] = widen(elements[i]);
    return wide;
  }
};

/// As many values as `like` has, from `from`.
template <class T, class W, std::size_t N>
TESSERA_DEVICE std::array<Wide<T>, N> load_like(const std::array<W, N>& /*like*/, const T* from) {
  const std::array<T, N> elements = load_vector<N>(from);
  std::array<Wide<T>, N> wide;
  TESSERA_UNROLL
  for (std::size_t i = 0; i < N; ++i) wide[i] = widen(elements[i]);
  return wide;
}

/// One thread's part of a row. It is the same in every pass, so a thread reads back only what it has stored itself.
template <class T>
class RowPart {
  static constexpr int width = vector_width<T>;
  static constexpr int in_flight = RowGroups::vectors_in_flight;

 public:
  /// For the rows of the block with number `index`. Past the last row a part is empty.
  TESSERA_DEVICE RowPart(ThreadBlock block, const RowGroups& groups, std::int64_t index)
      : group_(groups.group), member_(block.thread() % groups.group) {
    const std::int64_t own = index * groups.rows_of_block() + block.thread() / groups.group;
    exists_ = own < groups.rows;
    row_ = exists_ ? own : groups.rows - 1;
    start_ = row_ * groups.width;
    const std::int64_t length = exists_ ? groups.width : 0;
    head_ = static_cast<int>(-start_ & (width - 1));
    vectors_ = groups.aligned && length > head_ ? (length - head_) / width : 0;
    singles_ = length - vectors_ * width;
  }

  /// The row, or past the end the last one.
  [[nodiscard]] TESSERA_DEVICE std::int64_t row() const { return row_; }
  /// The offset of its first element.
  [[nodiscard]] TESSERA_DEVICE std::int64_t start() const { return start_; }
  /// True in one thread of each row.
  [[nodiscard]] TESSERA_DEVICE bool leads() const { return exists_ && member_ == 0; }

  /// Calls `use(at, values...)` with an array of widened elements from each of `arrays` at offset `at`. Those are whole
  /// vectors, but for single elements where the row starts or ends between two multiples of 16 bytes.
  template <class Use, class... Arrays>
  TESSERA_DEVICE void for_each(const Use& use, const Arrays*... arrays) const {
    TESSERA_ROLLED
    for (std::int64_t first = member_; first < vectors_; first += std::int64_t{in_flight} * group_)
      use_batch(use, first, load_batch(arrays, first)...);
    TESSERA_ROLLED
    for (std::int64_t i = member_; i < singles_; i += group_) {
      const std::int64_t at = start_ + (i < head_ ? i : i + vectors_ * width);
      use(at, std::array<Wide<T>, 1>{widen(arrays[at])}...);
    }
  }

 private:
  using Batch = std::array<LoadedVector<T>, in_flight>;

  [[nodiscard]] TESSERA_DEVICE Batch load_batch(const T* array, std::int64_t vector) const {
    Batch batch;
    TESSERA_UNROLL
    for (int i = 0; i < in_flight; ++i, vector += group_)
      if (vector < vectors_) batch[i].load(array + start_ + head_ + vector * width);
    return batch;
  }

  template <class Use, class... Batches>
  TESSERA_DEVICE void use_batch(const Use& use, std::int64_t vector, const Batches&... batches) const {
    TESSERA_UNROLL
    for (int i = 0; i < in_flight; ++i, vector += group_)
      if (vector < vectors_) use(start_ + head_ + vector * width, batches[i].values()...);
  }

  int group_;
  int member_;
  int head_;  // The elements before the first vector.
  bool exists_;
  std::int64_t row_;
  std::int64_t start_;
  std::int64_t vectors_;
  std::int64_t singles_;
};

/// A sum that keeps what its additions round off, so that long rows lose no more digits than short ones. Most GPUs
/// are too slow in `double` for that.
template <class W>
class CompensatedSum {
 public:
  template <std::size_t N>
  TESSERA_DEVICE void add(std::array<W, N> terms) {
    TESSERA_UNROLL
    for (std::size_t step = 1; step < N; step *= 2) {
      TESSERA_UNROLL
      for (std::size_t i = 0; i < N; i += 2 * step) terms[i] += terms[i + step];
    }
    const W next = sum_ + terms[0];
    lost_ += (sum_ - next) + terms[0];
    sum_ = next;
  }

  TESSERA_DEVICE void scale(W factor) { sum_ *= factor, lost_ *= factor; }

  [[nodiscard]] TESSERA_DEVICE W value() const { return std::isfinite(lost_) ? sum_ + lost_ : sum_; }

 private:
  W sum_ = 0;
  W lost_ = 0;
};

/// `function(arrays[i]...)` for each i.
template <class Function, class W, std::size_t N, class... Others>
TESSERA_DEVICE std::array<W, N> each_lane(const Function& function, const std::array<W, N>& first,
                                          const Others&... others) {
  std::array<W, N> results;
  TESSERA_UNROLL
  for (std::size_t i = 0; i < N; ++i) results[i] = function(first[i], others[i]...);
  return results;
}

}  // namespace tessera::detail
