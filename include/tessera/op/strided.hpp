#pragma once

#include <cstdint>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera {

/// A strided window on device memory, which it does not own. `Cursor` is `T*` or `const T*`, or for
/// `Shard::positions()` a counter. Reshaping a window moves no data.
template <DevicePolicy D, class Cursor>
class Strided {
 public:
  using Device = D;  ///< Where kernels on it run.

  /// Made by `Shard::view()` and `Shard::positions()`.
  Strided(const kit::Dims& shape, const detail::View<Cursor>& view) : shape_(shape), view_(view) {}

  /// Every `step`-th index of `axis`, `count` of them from `start` on.
  [[nodiscard, gnu::noinline]] Strided narrow(int axis, std::int64_t start, std::int64_t count,
                                              std::int64_t step = 1) const {
    Strided part = *this;
    if (count > 0) part.view_.first = view_.first + start * view_.strides[axis];
    part.shape_[axis] = count;
    part.view_.strides[axis] *= step;
    return part;
  }

  /// With axes `a` and `b` swapped.
  [[nodiscard]] Strided transpose(int a, int b) const {
    Strided swapped = *this;
    std::swap(swapped.shape_[a], swapped.shape_[b]);
    std::swap(swapped.view_.strides[a], swapped.view_.strides[b]);
    return swapped;
  }

  /// With a new axis of extent 1 at each position whose bit is set in `positions`.
  [[nodiscard, gnu::noinline]] Strided unsqueeze(unsigned positions) const {
    Strided wider({}, {view_.first, {}});
    for (int old = 0; old < shape_.size() || kit::contains(positions, wider.shape_.size());) {
      const bool inserted = kit::contains(positions, wider.shape_.size());
      wider.view_.strides.push_back(inserted ? 0 : view_.strides[old]);
      wider.shape_.push_back(inserted ? 1 : shape_[old++]);
    }
    return wider;
  }

  /// Itself, so that kernels take shards and windows alike.
  [[nodiscard]] const Strided& view() const { return *this; }
  /// The extents, by logical axis.
  [[nodiscard]] const kit::Dims& dims() const { return shape_; }
  /// The cursor at the first element, and the strides in elements.
  [[nodiscard]] const detail::View<Cursor>& raw() const { return view_; }

 private:
  kit::Dims shape_;
  detail::View<Cursor> view_;
};

}  // namespace tessera
