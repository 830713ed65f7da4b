#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/device/memory/elements.hpp>

namespace tessera::detail {

static_assert(std::endian::native == std::endian::little, "tessera::io needs a little-endian machine.");

/// A dtype of the safetensors format. Values change dtype by way of `double` or `int64_t`; a function is null where
/// that way is closed, and the integer ones return whether every value fits.
struct StoredDtype {
  std::string_view name;
  int bits;
  std::optional<DtypeId> own{};  ///< Ours, if a tensor can have it.
  void (*to_reals)(const void* in, std::span<double> out) = nullptr;
  void (*from_reals)(std::span<const double> in, void* out) = nullptr;
  bool (*to_integers)(const void* in, std::span<std::int64_t> out) = nullptr;
  bool (*from_integers)(std::span<const std::int64_t> in, void* out) = nullptr;

  [[nodiscard]] bool is_integer() const { return to_integers != nullptr; }
  [[nodiscard]] bool converts_to(const StoredDtype& other) const {
    return other.is_integer() ? is_integer() : to_reals != nullptr;
  }
  /// Whether it converts to `other` whatever its values are.
  [[nodiscard]] bool always_fits(const StoredDtype& other) const {
    return this == &other || (!is_integer() && !other.is_integer() && bits < other.bits);
  }
};

template <class T>
struct StoredValues {
  /// A file's byte may be neither 0 nor 1, which a `bool` must never be.
  using Raw = std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>;

  static T at(const void* in, std::size_t i) { return static_cast<T>(static_cast<const Raw*>(in)[i]); }

  static void to_reals(const void* in, std::span<double> out) {
    for (std::size_t i = 0; i < out.size(); ++i) out[i] = convert<double>(at(in, i));
  }

  static void from_reals(std::span<const double> in, void* out) {
    for (std::size_t i = 0; i < in.size(); ++i) static_cast<T*>(out)[i] = convert<T>(in[i]);
  }

  static bool to_integers(const void* in, std::span<std::int64_t> out) {
    for (std::size_t i = 0; i < out.size(); ++i) {
      out[i] = convert<std::int64_t>(at(in, i));
      if (std::is_unsigned_v<T> && out[i] < 0) return false;
    }
    return true;
  }

  static bool from_integers(std::span<const std::int64_t> in, void* out) {
    for (std::size_t i = 0; i < in.size(); ++i) {
      if (in[i] < std::numeric_limits<T>::min() || in[i] > std::numeric_limits<T>::max()) return false;
      static_cast<T*>(out)[i] = static_cast<T>(in[i]);
    }
    return true;
  }

  static constexpr StoredDtype named(std::string_view name) {
    StoredDtype dtype{.name = name, .bits = 8 * sizeof(T), .to_reals = &to_reals};
    if constexpr (DtypePolicy<T>) dtype.own = dtype_id<T>;
    if constexpr (FloatDtype<T>) dtype.from_reals = &from_reals;
    if constexpr (!FloatDtype<T>) dtype.to_integers = &to_integers;
    if constexpr (!FloatDtype<T> && DtypePolicy<T>) dtype.from_integers = &from_integers;
    return dtype;
  }
};

/// The last ones cannot be read, but a file that has some still opens, and they can be skipped.
inline constexpr auto stored_dtypes = std::to_array<StoredDtype>({
    StoredValues<double>::named("F64"),
    StoredValues<float>::named("F32"),
    StoredValues<Half>::named("F16"),
    StoredValues<BFloat16>::named("BF16"),
    StoredValues<std::int64_t>::named("I64"),
    StoredValues<std::int32_t>::named("I32"),
    StoredValues<std::int16_t>::named("I16"),
    StoredValues<std::int8_t>::named("I8"),
    StoredValues<std::uint64_t>::named("U64"),
    StoredValues<std::uint32_t>::named("U32"),
    StoredValues<std::uint16_t>::named("U16"),
    StoredValues<std::uint8_t>::named("U8"),
    StoredValues<bool>::named("BOOL"),
    {"C64", 64},
    {"F8_E4M3", 8},
    {"F8_E4M3FNUZ", 8},
    {"F8_E5M2", 8},
    {"F8_E5M2FNUZ", 8},
    {"F8_E8M0", 8},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F4", 4},
});

/// Null if the format has no such dtype.
inline const StoredDtype* find_stored_dtype(std::string_view name) {
  for (const StoredDtype& each : stored_dtypes)
    if (each.name == name) return &each;
  return nullptr;
}

inline const StoredDtype& stored_dtype_of(const Elements& elements) {
  for (const StoredDtype& each : stored_dtypes)
    if (each.own == elements.dtype) return each;
  fail("safetensors has no dtype for ", elements.dtype);
}

}  // namespace tessera::detail
