#pragma once

#include <concepts>
#include <string_view>

#include <tessera/ops/elementwise.hpp>

namespace tessera {
namespace detail {

/// Only widening a float is exact, and so linear: parts 0.6 and 0.6 cast to an integer are 1, not 0.
template <class From, class To>
struct Cast : Function {
  static constexpr std::string_view name = "cast";
  static constexpr bool exact =
      std::same_as<From, To> || (FloatDtype<From> && FloatDtype<To> && sizeof(From) < sizeof(To));
  static constexpr Linearity linearity = exact && Summable<To> ? Linearity::linear : Linearity::none;
  static constexpr Reads reads = Reads::nothing;
  template <class T>
  using Result = To;

  TESSERA_HOST_DEVICE Wide<From> operator()(Wide<From> x) const { return x; }
  TESSERA_HOST_DEVICE Wide<To> gradient(Wide<To> dy) const { return dy; }
};

}  // namespace detail

/// A copy with elements of type `T`. Floats become integers by rounding toward zero, and must fit.
template <DtypePolicy T, AnyTensor X>
detail::UnaryResult<detail::Cast<typename X::Dtype, T>, X> cast(const X& x) {
  return detail::unary<detail::Cast<typename X::Dtype, T>>(x);
}

}  // namespace tessera
