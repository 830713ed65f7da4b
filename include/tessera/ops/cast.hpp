#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <string_view>

#include <tessera/op/deferred_check.hpp>
#include <tessera/ops/elementwise.hpp>

namespace tessera {
namespace detail {

/// Whether a value rounds into the integer type `To`. A NaN does not.
template <class To>
bool rounds_into(double x) {
  using Limits = std::numeric_limits<To>;
  return std::trunc(x) >= static_cast<double>(Limits::lowest()) && x < static_cast<double>(Limits::max()) + 1;
}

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
    requires(FloatDtype<From> && std::integral<To> && !std::same_as<To, bool>)
  void prepare(const OpContext& /*context*/, const X& x) const {
    check_extremes<Wide<From>>(x, [](double least, double largest) {
      require(rounds_into<To>(least) && rounds_into<To>(largest), "cast: values from ", least, " to ", largest,
              " do not all fit ", dtype_name<To>(), ". Use clamp first");
    });
  }

  TESSERA_HOST_DEVICE Wide<From> operator()(Wide<From> x) const { return x; }
  TESSERA_HOST_DEVICE Wide<To> gradient(Wide<To> dy) const { return dy; }
};

}  // namespace detail

/// A copy with elements of type `T`. Floats become integers by rounding toward zero, and must fit.
template <DtypePolicy T, AnyTensor X>
kit::UnaryResult<detail::Cast<typename X::Dtype, T>, X> cast(const X& x) {
  return kit::unary<detail::Cast<typename X::Dtype, T>>(x);
}

}  // namespace tessera
