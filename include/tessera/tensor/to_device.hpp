#pragma once

#include <concepts>

#include <tessera/array/array.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {

/// `X` on another device.
template <AnyTensor X, DevicePolicy D>
using WithDevice = Tensor<D, typename X::Dtype, typename X::Format, typename X::Sbp>;

namespace detail {

/// A copy of a shard as `elements` of another device. One of the two is the host.
inline ArrayPtr copy_to_device(const Array& source, const Elements& elements) {
  if (elements.device == Cpu::name) refuse_in_captured_step("to_device<Cpu>");
  ArrayPtr target = make_array({&elements, source.layout.order, source.distribution()});
  const auto copy = elements.device == Cpu::name ? source.elements().download : elements.upload;
  copy({source.count()}, {target->data(), {1}}, {source.data(), {1}});
  return target;
}

}  // namespace detail

/// The same tensor on device `D`; `x` itself if it is there already. Each rank copies its own shard, and gradients flow
/// back. A copy to a GPU does not wait for it, and `x` may be changed at once. A copy from one waits for its work.
template <DevicePolicy D, AnyTensor X>
WithDevice<X, D> to_device(const X& x) {
  using From = X::Device;
  using T = X::Dtype;
  if constexpr (std::same_as<D, From>) {
    return x;
  } else {
    constexpr bool one_is_host = std::same_as<D, Cpu> || std::same_as<From, Cpu>;
    static_assert(one_is_host, "to_device copies to or from the host. Call to_device<Cpu>(x) first.");
    return WithDevice<X, D>(
        detail::record_unary("to_device", detail::copy_to_device(detail::array_of(x), detail::elements_of<D, T>),
                             *variable_of(x), [](const detail::ArrayPtr& gradient) {
                               return detail::copy_to_device(*gradient, detail::elements_of<From, T>);
                             }));
  }
}

}  // namespace tessera
