#pragma once

#include <cstdint>

#include <tessera/device/taps.hpp>

namespace tessera::detail {

/// RoiAlign over dense data: x is [images, channels, height, width], and y is [boxes, channels, bin rows, bin columns].
/// Images, channels and boxes may be 0.
///
/// A bin's samples form a grid and bilinear weights are products, so a bin is a sum over some rows of x times a sum
/// over some columns. That also reads each pixel once, however many samples fall near it.
template <class W>
struct RoiAlignPlan {
  std::int64_t images = 0;
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::int64_t channels = 0;
  std::int64_t bin_rows = 1;
  std::int64_t bin_columns = 1;
  bool channels_last = true;  ///< The format of both x and y.
  Taps<W> rows;               ///< From [images * height] to [boxes * bin_rows].
  Taps<W> columns;            ///< From [width] to [boxes * bin_columns].
};

/// Each device defines, for every `FloatDtype` T, with sums in `Wide<T>`:
///
///     static void forward(const RoiAlignPlan<Wide<T>>&, const T* x, T* y);
///     static void backward(const RoiAlignPlan<Wide<T>>&, const T* dy, T* dx);
///
/// Every element of the last argument is overwritten.
template <class Device>
struct RoiAlign;

}  // namespace tessera::detail
