#pragma once

#include <cmath>
#include <cstdint>

#include <tessera/core/host_device.hpp>
#include <tessera/device/loops/vector_math.hpp>

namespace tessera::detail {

struct ShiftedExp {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x, T largest) const {
    return std::exp(x - largest);
  }
  template <class V>
  [[gnu::always_inline]] void lanes(V& out, const V& x, const V& largest) const {
    exp_nonpositive(out, x - largest);
  }
};

/// The gradient of a logit that is not the label's.
struct LogitGradient {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W x, W largest, W gain, W spread, W weight = 1) const {
    return std::exp(x - largest) * gain - spread * weight;
  }
  template <class V, class... Weight>
  [[gnu::always_inline]] void lanes(V& dx, const V& x, const V& largest, const V& gain, const V& spread,
                                    const Weight&... weight) const {
    exp_nonpositive(dx, x - largest);
    dx = dx * gain - (spread * ... * weight);
  }
};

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
