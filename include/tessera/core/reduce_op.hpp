#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

#include <tessera/core/host_device.hpp>
#include <tessera/core/kit_namespace.hpp>

namespace tessera {

/// How values are combined, within a shard or across ranks.
enum class ReduceOp : std::uint8_t { sum, min, max, product, mean };

/// The name of the enumerator, such as "sum".
constexpr std::string_view to_string(ReduceOp op) {
  switch (op) {
    case ReduceOp::sum: return "sum";
    case ReduceOp::min: return "min";
    case ReduceOp::max: return "max";
    case ReduceOp::product: return "product";
    case ReduceOp::mean: break;
  }
  return "mean";
}

namespace kit {

/// Combines two values as a `ReduceOp` does. A NaN wins `min` and `max`. `mean` adds; the caller divides.
template <ReduceOp Op, class T>
struct Combine {
  using Limits = std::numeric_limits<T>;  ///< Of the values.
  /// Infinity, or else the largest value.
  static constexpr T highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
  /// Minus infinity, or else the least value.
  static constexpr T lowest = Limits::has_infinity ? static_cast<T>(-Limits::infinity()) : Limits::lowest();
  /// The result for no values.
  static constexpr T identity = Op == ReduceOp::min   ? highest
                                : Op == ReduceOp::max ? lowest
                                                      : static_cast<T>(Op == ReduceOp::product);

  /// The sum, the least, the largest or the product.
  TESSERA_HOST_DEVICE constexpr T operator()(T a, T b) const {
    if constexpr (Op == ReduceOp::min) {
      return b < a || __builtin_isnan(static_cast<double>(b)) ? b : a;
    } else if constexpr (Op == ReduceOp::max) {
      return b > a || __builtin_isnan(static_cast<double>(b)) ? b : a;
    } else if constexpr (Op == ReduceOp::product) {
      const auto product = a * b;
      return static_cast<T>(product);
    } else {
      return static_cast<T>(a + b);
    }
  }
};

}  // namespace kit
}  // namespace tessera
