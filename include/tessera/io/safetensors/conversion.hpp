#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/io/safetensors/dtypes.hpp>

// From a file's dtype to a tensor's. A real number may be rounded, but stays finite; an integer keeps its value.

namespace tessera::detail {

/// Magnitudes are compared as bits, which are in the same order, and which -ffast-math leaves alone.
inline std::uint64_t magnitude_bits(double value) { return std::bit_cast<std::uint64_t>(value) << 1U >> 1U; }

/// Fails if one of the finite `values` of the tensor `name` is infinite as `wanted`.
inline void check_stored_range(std::string_view name, const StoredDtype& stored, std::span<const double> values,
                               const StoredDtype& wanted) {
  constexpr std::uint64_t infinity = std::uint64_t{0x7ff} << 52U;
  std::uint64_t bits = 0;
  for (const double value : values)
    if (magnitude_bits(value) < infinity) bits = std::max(bits, magnitude_bits(value));
  const auto largest = std::bit_cast<double>(bits);
  std::vector<std::byte> narrowed(sizeof(double));
  double back = 0;
  wanted.from_reals({&largest, 1}, narrowed.data());
  wanted.to_reals(narrowed.data(), {&back, 1});
  require(magnitude_bits(back) < infinity, "\"", name, "\" has ", stored.name, " values that do not fit ", *wanted.own,
          ": a magnitude of ", largest, " would become infinite. Load it into a dtype with a wider range");
}

/// Whether the `wanted` floats at `converted` equal `integers`.
inline bool equal_as_reals(std::span<const std::int64_t> integers, const StoredDtype& wanted, const void* converted) {
  std::vector<double> reals(integers.size());
  wanted.to_reals(converted, reals);
  return std::equal(integers.begin(), integers.end(), reals.begin(), [](std::int64_t integer, double real) {
    const bool in_range =
        magnitude_bits(real) < magnitude_bits(0x1p63) + (integer < 0 ? 1 : 0);  // Of the two ends, only -2^63 is.
    return in_range && static_cast<std::int64_t>(real) == integer;
  });
}

/// Converts `count` values of the tensor `name`, or fails if one would be lost.
inline void convert_stored(std::string_view name, const StoredDtype& stored, const void* in, std::size_t count,
                           const StoredDtype& wanted, void* out) {
  if (!wanted.is_integer()) {
    std::vector<double> reals(count);
    stored.to_reals(in, reals);
    if (!stored.always_fits(wanted)) check_stored_range(name, stored, reals, wanted);
    wanted.from_reals(reals, out);
  }
  if (!stored.is_integer()) return;
  std::vector<std::int64_t> integers(count);
  require(stored.to_integers(in, integers) &&
              (wanted.is_integer() ? wanted.from_integers(integers, out) : equal_as_reals(integers, wanted, out)),
          "\"", name, "\" has ", stored.name, " values that do not fit ", *wanted.own,
          ". Load it into a dtype that holds them exactly");
}

}  // namespace tessera::detail
