#pragma once

#include <optional>
#include <string_view>

#include <tessera/core/reduce_op.hpp>
#include <tessera/ops/elementwise.hpp>

namespace tessera {

/// A bound that is left out does not apply.
struct ClampOptions {
  std::optional<double> min = std::nullopt;  ///< Lesser values become this.
  std::optional<double> max = std::nullopt;  ///< Greater values become this.
};

namespace detail {

template <class T>
struct Clamp : Function {
  static constexpr std::string_view name = "clamp";
  using Value = Wide<T>;
  Value low = Combine<ReduceOp::max, Value>::lowest;
  Value high = Combine<ReduceOp::max, Value>::highest;

  explicit Clamp(const ClampOptions& options = {}) {
    if (options.min) low = scalar_as<T>(name, *options.min);
    if (options.max) high = scalar_as<T>(name, *options.max);
    require(low <= high, "clamp: min ", low, " is not at or below max ", high);
  }

  TESSERA_HOST_DEVICE Value operator()(Value x) const { return x < low ? low : (x > high ? high : x); }
  TESSERA_HOST_DEVICE Value gradient(Value dy, Value x) const { return x >= low && x <= high ? dy : Value{0}; }

  void compare(const auto& note) const { note(low, high); }
};

template <class X>
using ClampResult = UnaryResult<Clamp<typename X::Dtype>, X>;

}  // namespace detail

///@{
/// Moves each element into [min, max]. The gradient passes where it was there already, on a bound too.
template <AnyTensor X>
detail::ClampResult<X> clamp(const X& x, const ClampOptions& options) {
  return kit::unary(x, detail::Clamp<typename X::Dtype>(options));
}

template <AnyTensor X>
detail::ClampResult<X> clamp(const X& x, double min, double max) {
  return clamp(x, {.min = min, .max = max});
}
///@}

///@{
/// `clamp` in `x`'s own memory.
template <AnyTensor X>
X& clamp_(X& x, const ClampOptions& options) {
  return kit::unary_(x, detail::Clamp<typename X::Dtype>(options));
}

template <AnyTensor X>
X& clamp_(X& x, double min, double max) {
  return clamp_(x, {.min = min, .max = max});
}
///@}

}  // namespace tessera
