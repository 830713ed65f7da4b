#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/testing/values.hpp>

namespace tessera::testing {

/// Distinct values between `low` and `high`, in an order that `seed` decides. They have few bits, so that sums of them
/// are exact, and in the default range none is whole or half, where kinks tend to lie.
inline Values sample(const kit::Dims& shape, std::uint64_t seed = 0, double low = -2, double high = 2) {
  kit::check_shape("sample", shape);
  const auto count = static_cast<std::size_t>(shape.product());
  const std::size_t slots = std::bit_ceil(std::max<std::size_t>(2 * count, 64));
  std::vector<double> grid(slots);
  for (std::size_t i = 0; i < slots; ++i)
    grid[i] = low + (high - low) * (static_cast<double>(i) + 0.5) / static_cast<double>(slots);
  std::mt19937_64 engine(seed);
  for (std::size_t i = 0; i < count; ++i) std::swap(grid[i], grid[i + engine() % (slots - i)]);
  grid.resize(count);
  return {shape, std::move(grid)};
}

/// Seeded integers from `low` to `high`, both included: labels, indices and masks.
inline Values integers(const kit::Dims& shape, int low, int high, std::uint64_t seed = 0) {
  kit::check_shape("integers", shape);
  require(low <= high, "integers: no value lies from ", low, " to ", high, ". Give the lower bound first");
  Values values{shape, std::vector<double>(static_cast<std::size_t>(shape.product()))};
  std::mt19937_64 engine(seed);
  const auto choices = static_cast<std::uint64_t>(std::int64_t{high} - low + 1);
  for (double& value : values.data) value = low + static_cast<double>(engine() % choices);
  return values;
}

}  // namespace tessera::testing
