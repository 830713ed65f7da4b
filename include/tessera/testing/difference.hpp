#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdio>
#include <string>

#include <tessera/core/error.hpp>
#include <tessera/testing/values.hpp>

namespace tessera::detail::checks {

/// What first differs, or nothing if shapes are equal and values within `tolerance` times the larger of 1 and the
/// wanted one. NaN equals NaN.
inline std::string difference(const testing::Values& got, const testing::Values& want, double tolerance) {
  if (got.shape != want.shape || got.data.size() != want.data.size())
    return text(got.data.size(), " values as ", got.shape, ", not ", want.data.size(), " as ", want.shape);
  for (std::size_t i = 0; i < want.data.size(); ++i) {
    const double a = got.data[i];
    const double b = want.data[i];
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    if (std::isfinite(b) && std::abs(a - b) <= tolerance * std::max(1.0, std::abs(b))) continue;
    std::array<char, 64> digits{};
    std::snprintf(digits.data(), digits.size(), "%.15g, not %.15g", a, b);
    return text("element ", i, " of ", want.shape, " is ", std::string(digits.data()));
  }
  return {};
}

}  // namespace tessera::detail::checks
