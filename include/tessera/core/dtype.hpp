#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/core/half.hpp>
#include <tessera/core/host_device.hpp>

namespace tessera {
namespace detail {

template <class T, class... Options>
concept OneOf = (std::same_as<T, Options> || ...);

template <class T>
concept Narrow = OneOf<T, Half, BFloat16>;

}  // namespace detail

/// The element types that carry gradients.
template <class T>
concept FloatDtype = detail::OneOf<T, float, double, Half, BFloat16>;

/// The element types of a tensor.
template <class T>
concept DtypePolicy = FloatDtype<T> || detail::OneOf<T, std::int32_t, std::int64_t, std::uint8_t, bool>;

/// A plain number, as an operand beside a tensor.
template <class T>
concept Number = std::is_arithmetic_v<T> || detail::Narrow<T>;

/// The type that kernels compute in: `float` for the 16-bit types, otherwise `T`.
template <class T>
using Wide = std::conditional_t<detail::Narrow<T>, float, T>;

namespace detail {

/// `bool` and `uint8_t` overflow too soon to be held as partial sums.
template <class T>
concept Summable = DtypePolicy<T> && !OneOf<T, std::uint8_t, bool>;

template <class T>
TESSERA_HOST_DEVICE constexpr Wide<T> widen(T value) {
  return static_cast<Wide<T>>(value);
}

template <class To, class From>
TESSERA_HOST_DEVICE constexpr To convert(From value) {
  return static_cast<To>(static_cast<Wide<To>>(widen(value)));
}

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

template <DtypePolicy T>
constexpr std::string_view dtype_name() {
  return to_string(dtype_id<T>);
}

}  // namespace detail
}  // namespace tessera
