#pragma once

#include <string_view>

#include <tessera/ops/elementwise.hpp>

namespace tessera {
namespace detail {

template <bool Fills>
struct Assign : Function {
  static constexpr std::string_view name = Fills ? "fill_" : "copy_";
  static constexpr bool overwrites = true;
  static constexpr Linearity linearity = Linearity::additive;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T /*old*/, T value) const {
    return value;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T /*dy*/) {
    return 0;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T dy) {
    return dy;
  }
};

}  // namespace detail

/// Overwrites `x` with `source`, which may broadcast to its shape.
template <AnyTensor X, AnyTensor Source>
X& copy_(X& x, const Source& source) {
  return kit::binary_<detail::Assign<false>>(x, source);
}

/// Overwrites every element of `x` with `value`.
template <AnyTensor X, Number V>
X& fill_(X& x, V value) {
  return kit::binary_<detail::Assign<true>>(x, value);
}

}  // namespace tessera
