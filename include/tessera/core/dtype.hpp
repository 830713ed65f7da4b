#pragma once

#include <concepts>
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

/// The type as a user spells it.
template <DtypePolicy T>
constexpr std::string_view dtype_name() {
  if (std::same_as<T, float>) return "float";
  if (std::same_as<T, double>) return "double";
  if (std::same_as<T, Half>) return "Half";
  if (std::same_as<T, BFloat16>) return "BFloat16";
  if (std::same_as<T, std::int32_t>) return "int32_t";
  if (std::same_as<T, std::int64_t>) return "int64_t";
  return std::same_as<T, bool> ? "bool" : "uint8_t";
}

}  // namespace detail
}  // namespace tessera
