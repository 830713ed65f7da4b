#pragma once

#include <cstdint>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/view.hpp>
#include <tessera/tensor/array.hpp>
#include <tessera/tensor/autograd.hpp>
#include <tessera/tensor/creation.hpp>

namespace tessera {

/// A strided window on device memory, which it does not own. `Cursor` is `T*` or `const T*`, or for
/// `Shard::positions()` a counter. Reshaping a window moves no data.
template <DevicePolicy D, class Cursor>
class Strided {
 public:
  using Device = D;

  Strided(const detail::Dims& shape, const detail::View<Cursor>& view) : shape_(shape), view_(view) {}

  /// Every `step`-th index of `axis`, `count` of them from `start` on.
  [[nodiscard]] Strided narrow(int axis, std::int64_t start, std::int64_t count, std::int64_t step = 1) const {
    Strided part = *this;
    if (count > 0) part.view_.first = view_.first + start * view_.strides[axis];
    part.shape_[axis] = count;
    part.view_.strides[axis] *= step;
    return part;
  }

  [[nodiscard]] Strided transpose(int a, int b) const {
    Strided swapped = *this;
    std::swap(swapped.shape_[a], swapped.shape_[b]);
    std::swap(swapped.view_.strides[a], swapped.view_.strides[b]);
    return swapped;
  }

  /// With a new axis of extent 1 at each position whose bit is set in `positions`.
  [[nodiscard]] Strided unsqueeze(unsigned positions) const {
    Strided wider({}, {view_.first, {}});
    for (int old = 0; old < shape_.size() || detail::contains(positions, wider.shape_.size());) {
      const bool inserted = detail::contains(positions, wider.shape_.size());
      wider.view_.strides.push_back(inserted ? 0 : view_.strides[old]);
      wider.shape_.push_back(inserted ? 1 : shape_[old++]);
    }
    return wider;
  }

  [[nodiscard]] const Strided& view() const { return *this; }
  [[nodiscard]] const detail::Dims& dims() const { return shape_; }
  [[nodiscard]] const detail::View<Cursor>& raw() const { return view_; }

 private:
  detail::Dims shape_;
  detail::View<Cursor> view_;
};

/// What an op's forward and backward see of a tensor: this rank's part, dense in format `F`. It knows nothing of SBP.
///
/// A shard is a shared handle, so an op saves one for backward by keeping a copy. Reading it after an in-place op has
/// changed its memory is an error.
template <DevicePolicy D, DtypePolicy T, FormatPolicy F>
class Shard {
 public:
  using Device = D;
  using Dtype = T;
  using Format = F;
  static constexpr int axes = F::axes;

  /// No shard: a gradient that is not needed, or a value not saved.
  Shard() = default;
  explicit Shard(detail::ArrayPtr array)
      : array_(std::move(array)), version_(array_ ? array_->storage->version() : 0) {}

  /// Uninitialised working memory.
  static Shard empty(const Shape<axes>& shape) {
    return Shard(detail::make_array(detail::layout_of<D, T, F>({shape, nullptr, Local::value})));
  }

  explicit operator bool() const { return array_ != nullptr; }

  [[nodiscard]] Shape<axes> shape() const { return array().box.shape.template as_shape<axes>(); }
  [[nodiscard]] std::int64_t size() const { return array().count(); }
  [[nodiscard]] Shape<axes> global_shape() const { return array().shape().template as_shape<axes>(); }
  /// Where the shard starts in the global tensor.
  [[nodiscard]] Shape<axes> offset() const { return array().box.offset.template as_shape<axes>(); }
  /// In elements, by logical axis.
  [[nodiscard]] Shape<axes> strides() const { return array().strides.template as_shape<axes>(); }

  [[nodiscard]] T* data() { return checked_data(); }
  [[nodiscard]] const T* data() const { return checked_data(); }
  [[nodiscard]] Strided<D, T*> view() { return {array().box.shape, {data(), array().strides}}; }
  [[nodiscard]] Strided<D, const T*> view() const { return {array().box.shape, {data(), array().strides}}; }

  /// An operand of `map_elements` that reads as each element's row-major position in the global tensor, counting only
  /// the axes `along`: with one axis, that is the index along it.
  [[nodiscard]] Strided<D, detail::Counter> positions(unsigned along = ~0U) const {
    return {array().box.shape, detail::positions_of(array(), along)};
  }

  /// Takes the values of a shard of the same local shape and format by sharing its memory: a gradient that passes
  /// through unchanged costs nothing.
  void share(const Shard& other) {
    require(other.shape() == shape(), "share: the shards are ", shape(), " and ", other.shape());
    *this = Shard(detail::make_array(array().layout, other.array().storage));
  }

  friend const detail::ArrayPtr& array_ptr_of(const Shard& shard) { return shard.array_; }

 private:
  [[nodiscard]] const detail::Array& array() const {
    require(array_ != nullptr, "an op used a shard that it did not save, or a gradient that is not needed");
    return *array_;
  }

  [[nodiscard]] T* checked_data() const {
    if (array().storage->version() != version_) throw detail::SpoiledValue();
    return static_cast<T*>(array_->data());
  }

  detail::ArrayPtr array_;
  std::uint64_t version_ = 0;
};

/// The shard of a tensor type.
template <AnyTensor X>
using ShardOf = Shard<typename X::Device, typename X::Dtype, typename X::Format>;

}  // namespace tessera
