#pragma once

#include <cstdint>

#include <tessera/device/family.hpp>
#include <tessera/device/loops/window.hpp>

namespace tessera::detail {

/// Pooling over dense channels-last data: x is [batch, depth, height, width, channels] in memory, and y likewise. The
/// batch and the channels may be 0. The last window of an axis may reach past the padding, as `ceil_mode` asks.
struct PoolingShape {
  std::int64_t batch = 0;
  std::int64_t channels = 0;
  Window window{};
  bool count_include_pad = true;  ///< Whether an average counts padding; what lies past the padding never counts.
};

/// Whether averages are summed in `double`: each term of a `float` sum may lose half a unit in the last place.
inline bool has_large_windows(const PoolingShape& shape) {
  return shape.window[0].kernel * shape.window[1].kernel * shape.window[2].kernel > 32;
}

/// Each device defines, for every `FloatDtype` T, with other sums in `Wide<T>`:
///
///     static void max_forward(const PoolingShape&, const T* x, T* y, std::int32_t* taps);
///     static void max_backward(const PoolingShape&, const T* dy, const std::int32_t* taps, T* dx);
///     static void average_forward(const PoolingShape&, const T* x, T* y);
///     static void average_backward(const PoolingShape&, const T* dy, T* dx);
///
/// `taps`, shaped like y and null when no backward follows, says which tap of the window won: the first of equals, and
/// a NaN over any number. Every element of an output is overwritten. A device that also defines `takes_contiguous` is
/// given contiguous tensors as they are, each plane as an image of one channel.
template <class Device>
struct Pooling : MissingKernels<Device> {};

}  // namespace tessera::detail
