#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/core/half.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/kit_namespace.hpp>

namespace tessera {
namespace detail {

template <class T, class... Options>
concept OneOf = (std::same_as<T, Options> || ...);

}  // namespace detail

namespace kit {

/// The 16-bit types, which kernels see as `float`.
template <class T>
concept Narrow = detail::OneOf<T, Half, BFloat16>;

}  // namespace kit

/// The element types that carry gradients.
template <class T>
concept FloatDtype = detail::OneOf<T, float, double, Half, BFloat16>;

/// The element types of a tensor.
template <class T>
concept DtypePolicy = FloatDtype<T> || detail::OneOf<T, std::int32_t, std::int64_t, std::uint8_t, bool>;

/// A plain number, as an operand beside a tensor.
template <class T>
concept Number = std::is_arithmetic_v<T> || kit::Narrow<T>;

/// The type that kernels compute in: `float` for the 16-bit types, otherwise `T`.
template <class T>
using Wide = std::conditional_t<kit::Narrow<T>, float, T>;

namespace detail {

/// A dtype as a value. The floating-point ones come first.
enum class DtypeId : std::uint8_t { float32, float64, half, bfloat16, int32, int64, uint8, boolean };

template <DtypePolicy T>
inline constexpr DtypeId dtype_id = std::same_as<T, float>          ? DtypeId::float32
                                    : std::same_as<T, double>       ? DtypeId::float64
                                    : std::same_as<T, Half>         ? DtypeId::half
                                    : std::same_as<T, BFloat16>     ? DtypeId::bfloat16
                                    : std::same_as<T, std::int32_t> ? DtypeId::int32
                                    : std::same_as<T, std::int64_t> ? DtypeId::int64
                                    : std::same_as<T, bool>         ? DtypeId::boolean
                                                                    : DtypeId::uint8;

/// Calls `visit(T{})` for each `FloatDtype`.
template <class Visit>
void for_each_float_dtype(const Visit& visit) {
  visit(float{});
  visit(double{});
  visit(Half{});
  visit(BFloat16{});
}

constexpr bool is_floating(DtypeId dtype) { return dtype <= DtypeId::bfloat16; }
constexpr bool is_summable(DtypeId dtype) { return dtype <= DtypeId::int64; }

/// The type as a user spells it.
constexpr std::string_view to_string(DtypeId dtype) {
  constexpr std::array names{"float", "double", "Half", "BFloat16", "int32_t", "int64_t", "uint8_t", "bool"};
  return names[static_cast<std::size_t>(dtype)];
}

}  // namespace detail

namespace kit {

/// The types that can be held as partial sums. `bool` and `uint8_t` overflow too soon.
template <class T>
concept Summable = DtypePolicy<T> && !detail::OneOf<T, std::uint8_t, bool>;

/// An element as the type to compute in, for a kernel that reads memory itself.
template <class T>
TESSERA_HOST_DEVICE constexpr Wide<T> widen(T value) {
  return static_cast<Wide<T>>(value);
}

/// A `static_cast` that also works between the 16-bit types and the others.
template <class To, class From>
TESSERA_HOST_DEVICE constexpr To convert(From value) {
  return static_cast<To>(static_cast<Wide<To>>(widen(value)));
}

/// As it is spelled in code, for messages.
template <DtypePolicy T>
constexpr std::string_view dtype_name() {
  return detail::to_string(detail::dtype_id<T>);
}

}  // namespace kit
}  // namespace tessera
