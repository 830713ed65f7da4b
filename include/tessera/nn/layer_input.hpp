#pragma once

#include <type_traits>

#include <tessera/tensor/tensor.hpp>

namespace tessera::detail {

/// The input that a layer with weight `W` takes, of `Least` to `Most` axes: `X` itself, unless that is a mistake. A
/// layer infers its result from this type, so that the sentence in `checked_input` is the only error.
template <class X, class W, int Least, int Most = max_axes, bool Fits = (X::axes >= Least && X::axes <= Most)>
using LayerInput =
    Tensor<typename W::Device, typename W::Dtype, std::conditional_t<Fits, typename X::Format, Contiguous<Least>>,
           std::conditional_t<Fits, typename X::Sbp, Replicated<W::Sbp::value.mesh_axes>>>;

template <class Wanted, class X>
Wanted checked_input(const X& x) {
  static_assert(std::is_same_v<typename X::Device, typename Wanted::Device>,
                "The input is on another device than the layer. Move it with to_device<D>(x).");
  static_assert(std::is_same_v<typename X::Dtype, typename Wanted::Dtype>,
                "The input's dtype is not the layer's. Convert it with cast<T>(x).");
  static_assert(X::axes == Wanted::axes,
                "The input has the wrong number of axes for this layer: Conv2d, for one, takes [N, C, H, W]. Add an "
                "axis with unsqueeze, or merge some with flatten.");
  return Wanted(variable_of(x));
}

}  // namespace tessera::detail
