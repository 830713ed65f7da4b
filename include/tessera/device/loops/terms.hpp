#pragma once

#include <tessera/core/host_device.hpp>

// Kernels for sums that the CPU runs in its widest registers.

namespace tessera::detail {

/// `Identity`, with `lanes`.
struct Element {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x) const {
    return x;
  }
  template <class V>
  [[gnu::always_inline]] void lanes(V& out, const V& x) const {
    out = x;
  }
};

/// The square of a kernel's result in `double`, where that of a `float` neither overflows nor vanishes.
template <class Kernel>
struct Squared {
  Kernel root;
  template <class... T>
  TESSERA_HOST_DEVICE double operator()(T... x) const {
    const double value = root(x...);
    return value * value;
  }
};

}  // namespace tessera::detail
