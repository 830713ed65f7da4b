#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <string_view>

#include <tessera/ops/elementwise.hpp>

namespace tessera {
namespace detail {

/// True for a value that does not round into the integer type `To`, such as a NaN.
template <class To>
struct Overflows {
  static constexpr auto lowest = static_cast<double>(std::numeric_limits<To>::lowest());
  static constexpr double past_highest = static_cast<double>(std::numeric_limits<To>::max()) + 1;
  TESSERA_HOST_DEVICE bool operator()(double x) const { return !(std::trunc(x) >= lowest && x < past_highest); }
};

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

  template <class X>
    requires(FloatDtype<From> && OneOf<To, std::int32_t, std::int64_t, std::uint8_t>)
  void prepare(const OpContext& /*context*/, const X& x) const {
    if (!reduce_to_host<ReduceOp::max, bool>(Overflows<To>{}, x)) return;
    fail("cast: values from ", reduce_to_host<ReduceOp::min, double>(Identity{}, x), " to ",
         reduce_to_host<ReduceOp::max, double>(Identity{}, x), " do not all fit ", dtype_name<To>(),
         ". Use clamp first");
  }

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
