#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <tessera/core/dtype.hpp>

// For kernels whose results can be checked to the bit, given inputs on which their arithmetic is exact.

namespace tessera::test {

using Doubles = std::vector<double>;

/// Seeded multiples of 1/16 in [-4, 4), which every dtype holds exactly. Zeros and ties are common.
inline Doubles sixteenths(std::int64_t count, std::uint64_t seed) {
  Doubles values(static_cast<std::size_t>(count));
  for (double& value : values) {
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    value = static_cast<double>(seed >> 57U) / 16 - 4;
  }
  return values;
}

template <class To, class From>
std::vector<To> converted(const std::vector<From>& values) {
  std::vector<To> result(values.size());
  for (std::size_t i = 0; i < values.size(); ++i) result[i] = detail::convert<To>(values[i]);
  return result;
}

/// An output full of NaN, so that an element left unwritten shows.
template <class T>
std::vector<T> unwritten(std::size_t count) {
  return std::vector<T>(count, detail::convert<T>(std::numeric_limits<double>::quiet_NaN()));
}

/// How many elements are further from `want` than `tolerance`, relative to the larger of 1 and the wanted value.
inline std::size_t mismatches(const Doubles& got, const Doubles& want, double tolerance = 0) {
  REQUIRE(got.size() == want.size());
  std::size_t count = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    const bool same = got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]));
    const bool near = std::abs(got[i] - want[i]) < tolerance * std::max(1.0, std::abs(want[i]));
    if (!same && !near) ++count;
  }
  return count;
}

/// How many elements differ from `want` rounded to T.
template <class T>
std::size_t rounding_mismatches(const std::vector<T>& got, const Doubles& want) {
  return mismatches(converted<double>(got), converted<double>(converted<T>(want)));
}

}  // namespace tessera::test
