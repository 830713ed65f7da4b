#pragma once

#include <cstdint>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/dtype.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/op/strided.hpp>

namespace tessera {
namespace detail {

[[noreturn, gnu::cold, gnu::noinline]] inline void fail_without_shard() {
  fail("an op used a shard that it did not save, or a gradient that is not needed");
}

/// The elements of a shard, which must not have been written since `version`.
[[gnu::noinline]] inline void* checked_data(const ArrayPtr& array, std::uint64_t version) {
  if (!array) fail_without_shard();
  if (array->storage->version() != version) throw SpoiledValue();
  return data_for_caller(array->storage);
}

[[gnu::noinline]] inline ArrayPtr local_array(const Elements& elements, const Dims& order, const Dims& shape) {
  return make_array({&elements, &order, {shape, nullptr, Local::value}});
}

[[gnu::noinline]] inline ArrayPtr reshaped_array(const Array& array, const Dims& order, const Dims& shape) {
  check_shape("reshaped", shape);
  require(shape.product() == array.count(), "reshaped: a shard of ", array.box.shape, " cannot become ", shape,
          ". Compute the new shape from the shard's own");
  return make_array({&array.elements(), &order, {shape, nullptr, Local::value}}, array.storage);
}

template <class F>
constexpr bool is_row_major() {
  int expected = 0;
  for (const int axis : F::order)
    if (axis != expected++) return false;
  return true;
}

}  // namespace detail

/// What an op's forward and backward see of a tensor: this rank's part, dense in format `F`. It knows nothing of SBP.
///
/// A shard is a shared handle, so an op saves one for backward by keeping a copy. Reading it after an in-place op has
/// changed its memory is an error.
template <DevicePolicy D, DtypePolicy T, FormatPolicy F>
class Shard {
 public:
  ///@{
  /// Those of the tensor, with the format that the op asked for.
  using Device = D;
  using Dtype = T;
  using Format = F;
  static constexpr int axes = F::axes;
  ///@}

  /// No shard: a gradient that is not needed, or a value not saved.
  Shard() = default;
  /// Made by `apply`. An op makes its own with `empty`.
  [[gnu::noinline]] explicit Shard(detail::ArrayPtr array)
      : array_(std::move(array)), version_(array_ ? array_->storage->version() : 0) {}

  /// Uninitialised working memory.
  [[gnu::noinline]] static Shard empty(const Shape<axes>& shape) {
    return Shard(detail::local_array(detail::elements_of<D, T>, detail::order_of<F>, shape));
  }

  /// Whether there is a shard. In `backward`, that says whether a gradient is needed.
  explicit operator bool() const { return array_ != nullptr; }

  /// Of this rank's part.
  [[nodiscard]] Shape<axes> shape() const { return array().box.shape.template as_shape<axes>(); }
  /// The number of elements in this rank's part, which may be 0.
  [[nodiscard]] std::int64_t size() const { return array().count(); }
  /// Of the whole tensor.
  [[nodiscard]] Shape<axes> global_shape() const { return array().shape().template as_shape<axes>(); }
  /// Where the shard starts in the global tensor.
  [[nodiscard]] Shape<axes> offset() const { return array().box.offset.template as_shape<axes>(); }
  /// In elements, by logical axis.
  [[nodiscard]] Shape<axes> strides() const { return array().strides.template as_shape<axes>(); }

  ///@{
  /// The first element, in the device's memory.
  [[nodiscard]] T* data() { return static_cast<T*>(detail::checked_data(array_, version_)); }
  [[nodiscard]] const T* data() const { return static_cast<T*>(detail::checked_data(array_, version_)); }
  ///@}
  ///@{
  /// A window on all of it, to narrow, transpose or unsqueeze.
  [[nodiscard, gnu::noinline]] Strided<D, T*> view() { return {array().box.shape, {data(), array().strides}}; }
  [[nodiscard, gnu::noinline]] Strided<D, const T*> view() const {
    return {array().box.shape, {data(), array().strides}};
  }
  ///@}

  /// An operand of `map_elements` that reads as each element's row-major position in the global tensor, counting only
  /// the axes `along`: with one axis, that is the index along it.
  [[nodiscard]] Strided<D, kit::Counter> positions(unsigned along = ~0U) const {
    return {array().box.shape, detail::positions_of(array(), along)};
  }

  /// Takes the values of a shard of the same local shape and format by sharing its memory: a gradient that passes
  /// through unchanged costs nothing.
  [[gnu::noinline]] void share(const Shard& other) {
    require(other.shape() == shape(), "share: the shards are ", shape(), " and ", other.shape());
    *this = Shard(detail::make_array(array().layout, other.array().storage));
  }

  /// For the library: the shard below the types.
  friend const detail::ArrayPtr& array_ptr_of(const Shard& shard) { return shard.array_; }

 private:
  [[nodiscard]] const detail::Array& array() const {
    if (!array_) detail::fail_without_shard();
    return *array_;
  }

  detail::ArrayPtr array_;
  std::uint64_t version_ = 0;
};

namespace kit {

/// The memory of a `Contiguous` shard under another local shape, as in `reshaped<2>(x, {rows, columns})`. Writing one
/// writes the other. The result is a tensor by itself: ask the original where it lies in the global one.
template <int N, DevicePolicy D, DtypePolicy T, FormatPolicy F>
Shard<D, T, Contiguous<N>> reshaped(const Shard<D, T, F>& shard, const Shape<N>& shape) {
  constexpr bool row_major = detail::is_row_major<F>();
  static_assert(row_major, "reshaped needs row-major memory. Let forward take this shard as Contiguous.");
  static_cast<void>(shard.data());  // Throws if it is not set, or has been changed in place.
  return Shard<D, T, Contiguous<N>>(
      detail::reshaped_array(*array_ptr_of(shard), detail::order_of<Contiguous<N>>, shape));
}

}  // namespace kit
}  // namespace tessera
