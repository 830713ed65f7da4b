#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <type_traits>

#include <tessera/core/error.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/elements.hpp>
#include <tessera/op/shard.hpp>

// How an op launches kernels on its shards. Operands are shards or strided windows, and broadcast as in NumPy.

namespace tessera {
namespace detail {

template <class X>
concept KernelOperand = requires(X& operand) { operand.view().raw(); };

/// The shape that `shapes` broadcast to, or nothing if they do not.
[[gnu::noinline]] inline std::optional<Dims> broadcast_shape(std::initializer_list<Dims> shapes) {
  int axes = 0;
  for (const Dims& shape : shapes) axes = std::max(axes, shape.size());
  Dims common = Dims::filled(axes, 1);
  for (const Dims& shape : shapes) {
    for (int axis = 0; axis < shape.size(); ++axis) {
      std::int64_t& extent = common[axes - shape.size() + axis];
      if (extent == 1) extent = shape[axis];
      if (shape[axis] != 1 && shape[axis] != extent) return std::nullopt;
    }
  }
  return common;
}

/// The shape that a reduction runs over. Its output's comes first.
[[gnu::noinline]] inline Dims reduced_shape(std::initializer_list<Dims> shapes) {
  const std::optional<Dims> common = broadcast_shape(shapes);
  if (!common) fail("a kernel's operands do not broadcast to ", *shapes.begin());
  return *common;
}

[[gnu::noinline]] inline Dims broadcast_strides(const Dims& shape, const Dims& strides, const Dims& to) {
  if (shape == to) return strides;
  const int lead = to.size() - shape.size();
  require(lead >= 0, "a kernel's operand ", shape, " does not broadcast to ", to);
  Dims wider = Dims::filled(to.size(), 0);
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    require(shape[axis] == to[lead + axis], "a kernel's operand ", shape, " does not broadcast to ", to);
    wider[lead + axis] = strides[axis];
  }
  return wider;
}

template <class D, class Cursor>
View<Cursor> broadcast_view(const Strided<D, Cursor>& window, const Dims& to) {
  return {window.raw().first, broadcast_strides(window.dims(), window.raw().strides, to)};
}

/// Inputs are read-only, so that a kernel is compiled once however its operands were obtained.
template <class D, class Cursor>
auto input_view(const Strided<D, Cursor>& window, const Dims& to) {
  using Input = std::conditional_t<std::is_pointer_v<Cursor>, const std::remove_pointer_t<Cursor>*, Cursor>;
  return View<Input>{window.raw().first, broadcast_strides(window.dims(), window.raw().strides, to)};
}

/// A shard's memory as one axis.
template <class S>
auto flat(S& shard) {
  return Strided<typename S::Device, decltype(shard.data())>({shard.size()}, {shard.data(), {1}});
}

}  // namespace detail

/// `out = kernel(in...)`, element by element. `out` may be one of the inputs.
template <class Kernel, detail::KernelOperand Out, detail::KernelOperand... In>
void map_elements(const Kernel& kernel, Out&& out, const In&... in) {
  const auto& target = out.view();
  std::remove_cvref_t<Out>::Device::map(target.dims(), kernel, target.raw(),
                                        detail::input_view(in.view(), target.dims())...);
}

/// Combines `kernel(in...)` along the axes that `out` lacks or has with extent 1. `out` is a whole shard, which may be
/// unsqueezed.
template <ReduceOp Op, class Kernel, detail::KernelOperand Out, detail::KernelOperand... In>
  requires(Op != ReduceOp::mean && sizeof...(In) > 0)
void reduce_elements(const Kernel& kernel, Out&& out, const In&... in) {
  const auto& target = out.view();
  const detail::Dims shape = detail::reduced_shape({target.dims(), in.view().dims()...});
  std::remove_cvref_t<Out>::Device::template reduce<Op>(shape, kernel, detail::broadcast_view(target, shape),
                                                        target.dims().product(),
                                                        detail::input_view(in.view(), shape)...);
}

namespace kit {

/// Copies `in`, which may broadcast, and converts it to the dtype and format of `out`.
template <detail::KernelOperand Out, detail::KernelOperand In>
void copy_into(Out&& out, const In& in) {
  map_elements(Identity{}, out, in);
}

/// An operand of `map_elements` that reads as the dot product of an element's coordinates and `strides`.
template <DevicePolicy D>
Strided<D, Counter> offsets(const Dims& shape, const Dims& strides) {
  return {shape, {Counter{}, strides}};
}

/// An operand that reads as `first[i]` at index i of `axis`. `first` is a pointer or a `Counter`.
template <DevicePolicy D, class Cursor>
Strided<D, Cursor> along(int axis, const Dims& shape, Cursor first) {
  Dims strides = Dims::filled(shape.size(), 0);
  strides[axis] = 1;
  return {shape, {first, strides}};
}

/// A shard's elements, or null if it is not set, or if an optional operand's pack is empty.
template <DtypePolicy T, class... Shards>
auto data_or_null(Shards&... shard) {
  std::conditional_t<(std::is_const_v<Shards> && ...), const T*, T*> data = nullptr;
  ((data = shard ? shard.data() : nullptr), ...);
  return data;
}

/// Sets every element to 0.
template <DevicePolicy D, DtypePolicy T, FormatPolicy F>
void zero(Shard<D, T, F>& shard) {
  detail::elements_of<D, T>.zero(shard.data(), shard.size());
}

/// The gradient of an operand that was broadcast: `kernel(dy, in...)`, summed down to the shape of `out`.
template <class Kernel, detail::KernelOperand Out, detail::KernelOperand Dy, detail::KernelOperand... In>
void map_or_sum(const Kernel& kernel, Out& out, const Dy& dy, const In&... in) {
  if (out.view().dims() == dy.view().dims()) {
    map_elements(kernel, out, dy, in...);
  } else {
    reduce_elements<ReduceOp::sum>(kernel, out, dy, in...);
  }
}

}  // namespace kit
}  // namespace tessera
