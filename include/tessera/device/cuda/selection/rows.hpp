#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/loops/rows.hpp>
#include <tessera/device/loops/divisor.hpp>
#include <tessera/device/selection.hpp>

namespace tessera::detail {

/// Calls `kernel(row, column, at)` in a thread of its own for each vector of [rows, width], whose offset is `at`.
template <class Kernel, class T>
struct EachRowVector {
  static constexpr int threads = 256;
  std::int64_t vectors;
  Divisor per_row;
  Kernel kernel;

  static void launch(std::int64_t rows, std::int64_t width, const Kernel& kernel) {
    const std::int64_t vectors = rows * width / vector_width<T>;
    const auto warps = static_cast<int>(ceil_div(std::min<std::int64_t>(vectors, threads), warp_size));
    launch_blocks({ceil_div(vectors, threads), warps * warp_size},
                  EachRowVector{vectors, Divisor(width / vector_width<T>), kernel});
  }

  TESSERA_DEVICE void operator()(ThreadBlock block) const {
    const std::int64_t vector = block.index() * threads + block.thread();
    if (vector >= vectors) return;
    const Divisor::Result place = per_row.divide(vector);
    kernel(place.quotient, place.remainder * vector_width<T>, vector * vector_width<T>);
  }
};

template <class T>
struct PickRowVector {
  const T* table;
  Range held;
  std::int64_t width;
  const std::int64_t* index;
  T* y;

  TESSERA_DEVICE void operator()(std::int64_t row, std::int64_t column, std::int64_t at) const {
    const std::int64_t picked = index[row];
    LoadedVector<T> vector;
    if (picked >= held.begin && picked < held.end) vector.load(table + (picked - held.begin) * width + column);
    store_vector(reinterpret_cast<unsigned*>(y + at), vector.words);
  }
};

/// A frequent index makes a long chain, so several of its rows are loaded at once.
template <class T>
struct SumRowVectors {
  static constexpr int in_flight = 8;
  const T* dy;
  const std::int64_t* order;
  const std::int64_t* starts;
  std::int64_t width;
  T* dtable;

  TESSERA_DEVICE void operator()(std::int64_t row, std::int64_t column, std::int64_t at) const {
    const std::int64_t begin = starts[row], end = starts[row + 1];
    std::array<Wide<T>, vector_width<T>> sum{};
    TESSERA_ROLLED
    for (std::int64_t rank = begin; rank < end; rank += in_flight) {
      std::array<LoadedVector<T>, in_flight> terms;
      TESSERA_UNROLL
      for (int i = 0; i < in_flight; ++i)
        if (rank + i < end) terms[i].load(dy + order[rank + i] * width + column);
      TESSERA_UNROLL
      for (int i = 0; i < in_flight; ++i) sum = each_lane(Plus{}, sum, terms[i].values());
    }
    store_vector(dtable + at, sum);
  }
};

template <>
struct SelectedRows<Cuda> {
  static constexpr bool exists = true;

  template <FloatDtype T>
  static bool suits(std::int64_t width, const T* from, const T* to) {
    return width % vector_width<T> == 0 && vector_aligned<vector_width<T>>(from, to);
  }

  template <FloatDtype T>
  static void pick(const T* table, Range held, std::int64_t width, const std::int64_t* index, std::int64_t count,
                   T* y) {
    EachRowVector<PickRowVector<T>, T>::launch(count, width, {table, held, width, index, y});
  }

  template <FloatDtype T>
  static void sum(const T* dy, const std::int64_t* order, const std::int64_t* starts, std::int64_t rows,
                  std::int64_t width, T* dtable) {
    EachRowVector<SumRowVectors<T>, T>::launch(rows, width, {dy, order, starts, width, dtable});
  }
};

}  // namespace tessera::detail
