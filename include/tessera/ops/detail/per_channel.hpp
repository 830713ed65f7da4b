#pragma once

#include <tessera/ops/reshape.hpp>

namespace tessera::detail {

/// A vector as [C, 1, ...], which broadcasts along axis 1 of a tensor with `Axes` axes.
template <int Axes, AnyTensor W>
auto per_channel(const W& weight) {
  static_assert(W::axes == 1, "This weight has one value for each channel or class. Give a vector, or use flatten.");
  if constexpr (Axes <= 2) {
    return weight;
  } else {
    Dims extents = Dims::filled(Axes - 1, 1);
    extents[0] = weight.shape()[0];
    return unflatten<0>(weight, extents.as_shape<Axes - 1>());
  }
}

}  // namespace tessera::detail
