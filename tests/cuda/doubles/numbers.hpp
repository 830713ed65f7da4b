#pragma once

// What the doubles of cuBLAS and cuDNN share: they compute in `double`, whatever the dtype in memory.

#include <cmath>
#include <cstddef>
#include <cstdint>

#include <tessera/core/half.hpp>

namespace doubles {

enum class Dtype : std::uint8_t { unknown, half, bfloat16, single, wide };

/// Returns `body(T{})` for the type of `dtype`.
template <class Body>
auto with_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::half) return body(tessera::Half{});
  if (dtype == Dtype::bfloat16) return body(tessera::BFloat16{});
  return dtype == Dtype::single ? body(float{}) : body(double{});
}

inline std::size_t bytes_of(Dtype dtype, std::int64_t count = 1) {
  return with_type(dtype, [](auto value) { return sizeof(value); }) * static_cast<std::size_t>(count);
}

inline double load(Dtype dtype, const void* array, std::int64_t index) {
  return with_type(dtype, [&]<class T>(T) { return static_cast<double>(static_cast<const T*>(array)[index]); });
}

inline void store(Dtype dtype, void* array, std::int64_t index, double value) {
  with_type(dtype, [&]<class T>(T) { static_cast<T*>(array)[index] = static_cast<T>(value); });
}

/// As a tensor core takes a `float`: with so many significant bits, or whole if 0.
inline double rounded(double value, int bits) {
  if (bits == 0) return value;
  int exponent = 0;
  const double mantissa = std::frexp(value, &exponent);
  return std::ldexp(std::nearbyint(std::ldexp(mantissa, bits)), exponent - bits);
}

inline bool is_aligned(const void* address, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

}  // namespace doubles
