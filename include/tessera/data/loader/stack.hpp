#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <iterator>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/image/values.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera::detail {

/// Numbers in row-major order with their extents, such as an `IdxArray`.
template <class V>
concept ShapedNumbers = Numbers<decltype(V::shape)> && Numbers<decltype(V::values)>;

/// The shape of a sample's input or label, which has `Axes` axes.
template <int Axes, class V>
Dims field_shape(const V& field) {
  if constexpr (std::same_as<V, data::Image>) {
    static_assert(Axes == 3, "A batch of images is [N, C, H, W]. Ask for a tensor with 4 axes.");
    return {field.channels(), field.height(), field.width()};
  } else if constexpr (Number<V>) {
    static_assert(Axes == 0, "A batch of numbers has one axis. Ask for a tensor with 1 axis.");
    return {};
  } else if constexpr (Numbers<V>) {
    static_assert(Axes == 1, "A batch of lists has two axes. Name such a tensor, as in loader<Inputs, Labels>.");
    return {std::ssize(field)};
  } else {
    static_assert(ShapedNumbers<V>,
                  "The loader stacks images, numbers, lists of numbers, and structs of `shape` and `values`. For other "
                  "samples, pass your own collation.");
    require(std::ssize(field.shape) == Axes, "its shape is ", list_text(field.shape), ", but the tensor has ", Axes,
            " axes after the first");
    Dims shape;
    for (const auto extent : field.shape) shape.push_back(static_cast<std::int64_t>(extent));
    check_shape("the sample", shape);
    require(shape.product() == std::ssize(field.values), "its shape is ", shape, ", but it has ",
            std::ssize(field.values), " values");
    return shape;
  }
}

template <class T, class V>
void write_field(const V& field, const Dims& shape, T* to, const Dims& strides) {
  if constexpr (std::same_as<V, data::Image>) {
    write_values(field, to, strides);
  } else if constexpr (std::same_as<V, T>) {
    *to = field;
  } else if constexpr (Number<V>) {
    *to = convert<T>(scalar_as<T>("the sample", field));
  } else if constexpr (Numbers<V>) {
    Dims at = Dims::filled(shape.size(), 0);
    for (const ValueIn<V> value : field) {
      write_field(value, shape, to + dot(at, strides), strides);
      for (int axis = at.size() - 1; axis >= 0 && ++at[axis] == shape[axis]; --axis) at[axis] = 0;
    }
  } else {
    write_field(field.values, shape, to, strides);
  }
}

/// One rank's shard of a batch tensor, in host memory, which workers write their samples into. The first to arrive
/// sets the shape. On `Cpu`, this memory becomes the tensor's.
template <DevicePolicy D, DtypePolicy T, FormatPolicy F>
class Stack {
 public:
  static_assert(F::axes > 0 && F::order[0] == 0, "A batch has its samples outermost. Use Contiguous or ChannelsLast.");

  /// Make it on the rank's thread, whose memory pool it takes from.
  explicit Stack(std::int64_t slots) : slots_(slots), pool_(Cpu::allocator()) {}

  [[nodiscard]] const std::optional<Dims>& sample_shape() const { return shape_; }

  template <class V>
  void write(std::int64_t slot, const V& field) {
    const Dims shape = field_shape<F::axes - 1>(field);
    {
      const std::scoped_lock lock(mutex_);
      if (!shape_) {
        check_shape("the batch", batch_shape(slots_, shape));
        memory_ = std::make_shared<Storage>(pool_, static_cast<std::size_t>(slots_ * shape.product()) * sizeof(T));
        shape_ = shape;
      }
    }
    require(shape == *shape_, "it is ", shape, ", but another of its batch is ", *shape_,
            ". Resize the samples, or collate them yourself");
    const Dims all = dense_strides(batch_shape(slots_, shape), order_of<F>);
    Dims strides;
    for (int axis = 1; axis < F::axes; ++axis) strides.push_back(all[axis]);
    write_field(field, shape, sample_at(slot), strides);
  }

  /// The samples in the slots `kept`, as this rank's part of `rows`. The other ranks' samples have the same `shape`.
  VariablePtr finish(std::span<const std::int64_t> kept, Distribution rows, const Dims& shape) {
    rows.shape = batch_shape(rows.shape[0], shape);
    const Layout layout = layout_of<D, T, F>(std::move(rows));
    if (kept.empty()) return make_variable(make_array(layout));
    for (std::int64_t row = 0; const std::int64_t slot : kept) {
      if (slot != row) std::copy_n(sample_at(slot), shape.product(), sample_at(row));
      ++row;
    }
    if constexpr (std::same_as<D, Cpu>) {
      return make_variable(make_array(layout, std::exchange(memory_, nullptr)));
    } else {
      ArrayPtr array = make_array(layout);
      D::upload({array->count()}, View<T*>{static_cast<T*>(array->data()), {1}}, View<const T*>{sample_at(0), {1}});
      return make_variable(std::move(array));
    }
  }

 private:
  static Dims batch_shape(std::int64_t rows, const Dims& sample) {
    Dims shape{rows};
    for (const std::int64_t extent : sample) shape.push_back(extent);
    return shape;
  }

  T* sample_at(std::int64_t slot) const { return static_cast<T*>(memory_->data()) + slot * shape_->product(); }

  std::int64_t slots_;
  std::shared_ptr<Allocator> pool_;
  std::mutex mutex_;
  std::optional<Dims> shape_;
  std::shared_ptr<Storage> memory_;
};

template <AnyTensor X>
using StackOf = Stack<typename X::Device, typename X::Dtype, typename X::Format>;

}  // namespace tessera::detail
