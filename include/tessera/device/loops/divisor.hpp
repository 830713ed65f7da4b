#pragma once

#include <bit>
#include <cstdint>

#include <tessera/core/host_device.hpp>

namespace tessera::detail {

/// A positive number to divide indices by, with a multiplication and a shift: a GPU has no integer divider. Exact for
/// every `int64_t` that is not negative (Granlund and Montgomery's method).
class Divisor {
 public:
  struct Result {
    std::int64_t quotient;
    std::int64_t remainder;
  };

  Divisor() = default;
  /// 0 counts as 1: an empty axis has no index to divide.
  explicit Divisor(std::int64_t value) : value_(value > 0 ? value : 1) {
    const auto divisor = static_cast<std::uint64_t>(value_);
    shift_ = static_cast<unsigned>(std::bit_width(divisor - 1));
    const __uint128_t excess = (std::uint64_t{1} << shift_) - divisor;
    multiplier_ = static_cast<std::uint64_t>((excess << 64U) / divisor) + 1;
  }

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t value() const { return value_; }

  [[nodiscard]] TESSERA_HOST_DEVICE Result divide(std::int64_t index) const {
    const auto n = static_cast<std::uint64_t>(index);
    const auto high = static_cast<std::uint64_t>((static_cast<__uint128_t>(n) * multiplier_) >> 64U);
    const auto quotient = static_cast<std::int64_t>((high + n) >> shift_);
    return {quotient, index - quotient * value_};
  }

  void compare(const auto& note) const { note(value_); }

 private:
  std::int64_t value_ = 1;
  std::uint64_t multiplier_ = 1;
  unsigned shift_ = 0;
};

}  // namespace tessera::detail
