#pragma once

#include <cstdint>

namespace tessera::detail {

/// The gradient of a cross-entropy along one row is `exp(x - largest) * gain - spread`, less `hit` at `column`.
template <class W>
struct RowSlope {
  W largest;
  W gain;
  W spread;
  W hit;
  std::int64_t column;  ///< It may be outside the row.
};

/// Kernels for a softmax over dense rows [rows, width], where a device has them. Otherwise ops use `map` and `reduce`.
///
/// - `suits(rows, width)`: whether they serve that size.
/// - `forward<Kernels>(rows, width, x, y)` and `backward<Kernels>(rows, width, dy, y, dx)`: see `SoftmaxKernels`.
/// - `measure(rows, width, x, largest, total, also)`: each row's largest value and its sum of exp(x - largest), which
///   is 0 if the largest is -infinity. It calls `also(row)` too.
/// - `loss_gradient(rows, width, slopes, x, dx)`, where `slopes(row)` is a `RowSlope`.
template <class D>
struct SoftmaxRows {
  static constexpr bool exists = false;
};

}  // namespace tessera::detail
