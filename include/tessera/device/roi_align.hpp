#pragma once

#include <cmath>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/family.hpp>
#include <tessera/device/loops/taps.hpp>

namespace tessera::detail {

/// RoiAlign over dense data: x is [images, channels, height, width], and y is [boxes, channels, bin rows, bin columns].
/// Images, channels and boxes may be 0.
///
/// A bin's samples form a grid and bilinear weights are products, so a bin is a sum over some rows of x times a sum
/// over some columns. That also reads each pixel once, however many samples fall near it.
struct RoiAlignShape {
  std::int64_t images = 0;
  std::int64_t height = 0;
  std::int64_t width = 0;
  std::int64_t channels = 0;
  std::int64_t boxes = 0;
  std::int64_t bin_rows = 1;
  std::int64_t bin_columns = 1;
  bool channels_last = true;  ///< The format of both x and y.
  double spatial_scale = 1;   ///< These three are as in `RoiAlignOptions`.
  std::int64_t sampling_ratio = -1;
  bool aligned = false;
};

/// A box's bins along an axis of `extent` pixels. Which samples exist and count depends on rounding, so their positions
/// are computed in `W` and in torchvision's order.
template <class W>
class BoxAxis {
 public:
  TESSERA_HOST_DEVICE BoxAxis(W from, W to, std::int64_t bins, std::int64_t extent, const RoiAlignShape& shape)
      : extent_(extent), adaptive_(shape.sampling_ratio <= 0) {
    const W shift = shape.aligned ? W{0.5} : W{0};
    start_ = scaled(from, shape) - shift;
    const W length = (scaled(to, shape) - shift) - start_;
    bin_ = (shape.aligned || length > 1 ? length : 1) / static_cast<W>(bins);
    samples_ = adaptive_ ? std::ceil(bin_) : static_cast<W>(shape.sampling_ratio);
  }

  /// Calls `visit(pixel, weight)` for each of the two pixels around each sample of a bin.
  template <class Visit>
  TESSERA_HOST_DEVICE void for_each_tap(std::int64_t bin, const Visit& visit) const {
    const W edge = start_ + static_cast<W>(bin) * bin_;
    std::int64_t begin = 0;
    auto end = static_cast<std::int64_t>(samples_);
    if (adaptive_ && samples_ > 1) {  // Only those near the image, so that a huge box costs no more.
      const double per_pixel = static_cast<double>(samples_) / bin_;
      const auto near = static_cast<std::int64_t>((-3.0 - edge) * per_pixel);
      const auto far = static_cast<std::int64_t>((static_cast<double>(extent_) + 3 - edge) * per_pixel);
      begin = near > begin ? near : begin;
      end = far < end ? far : end;
    }
    TESSERA_ROLLED
    for (std::int64_t i = begin; i < end; ++i) {
      const W position = edge + (static_cast<W>(i) + W{0.5}) * bin_ / samples_;
      if (position >= -1 && position <= static_cast<W>(extent_))
        for_each_tap_between<W>(position, extent_, 1.0 / samples_, visit);
    }
  }

 private:
  /// Rounded on its own. A GPU would fuse a plain product with the subtraction that follows it.
  TESSERA_HOST_DEVICE static W scaled(W coordinate, const RoiAlignShape& shape) {
    return std::fma(coordinate, static_cast<W>(shape.spatial_scale), W{0});
  }

  std::int64_t extent_;
  bool adaptive_;
  W start_;
  W bin_;
  W samples_;
};

/// A row of the boxes. Only one that `is_sound` has rows and columns.
template <class W>
struct RoiBox {
  double image, x1, y1, x2, y2;

  template <class Coordinate>
  TESSERA_HOST_DEVICE static RoiBox at(const Coordinate* boxes, std::int64_t number) {
    const auto field = [&](int i) { return convert<double>(boxes[5 * number + i]); };
    return {field(0), field(1), field(2), field(3), field(4)};
  }

  [[nodiscard]] TESSERA_HOST_DEVICE bool has_image(const RoiAlignShape& shape) const {
    return image >= 0 && image < static_cast<double>(shape.images) && image == std::floor(image);
  }

  [[nodiscard]] TESSERA_HOST_DEVICE bool is_sound(const RoiAlignShape& shape) const {
    const auto fits = [&](double coordinate) {
      return std::abs(static_cast<W>(coordinate) * shape.spatial_scale) <= 0x1p31;
    };
    return has_image(shape) && fits(x1) && fits(y1) && fits(x2) && fits(y2);
  }

  [[nodiscard]] TESSERA_HOST_DEVICE BoxAxis<W> rows(const RoiAlignShape& shape) const {
    return {static_cast<W>(y1), static_cast<W>(y2), shape.bin_rows, shape.height, shape};
  }
  [[nodiscard]] TESSERA_HOST_DEVICE BoxAxis<W> columns(const RoiAlignShape& shape) const {
    return {static_cast<W>(x1), static_cast<W>(x2), shape.bin_columns, shape.width, shape};
  }
};

/// Each device defines, for every `FloatDtype` T, with sums in `Wide<T>`:
///
///     // What both directions need to know of the boxes, which are [boxes, 5] in the device's memory.
///     template <class W> struct Plan { Plan(const RoiAlignShape&, const Coordinate* boxes); };
///
///     static void forward(const Plan<Wide<T>>&, const T* x, T* y);
///     static void backward(const Plan<Wide<T>>&, const T* dy, T* dx);
///
/// Every element of the last argument is overwritten. The op checks the boxes first; a device whose checks are deferred
/// must survive unsound ones.
template <class Device>
struct RoiAlign : MissingKernels<Device> {};

}  // namespace tessera::detail
