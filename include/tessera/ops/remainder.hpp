#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/lanes_exponential.hpp>
#include <tessera/op/deferred_check.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/elementwise.hpp>

// Division with a whole quotient.

namespace tessera {
namespace detail {

/// What is left with the sign of `a`. It is exact.
template <class T>
TESSERA_HOST_DEVICE T truncated_rest(T a, T b) {
  if constexpr (std::integral<T>) {  // A GPU gets here before `check_right` has thrown, and -1 could trap.
    if constexpr (std::is_signed_v<T>) b = b == -1 ? 1 : b;
    return b == T{0} ? b : static_cast<T>(a % b);
  } else {
    if constexpr (std::same_as<T, float>) {  // Below 2^28, a double holds the quotient's product exactly.
      if (const double quotient = double{a} / b; std::abs(quotient) < 0x1p28 && std::abs(b) < INFINITY)
        return std::copysign(static_cast<float>(a - static_cast<std::int32_t>(quotient) * double{b}), a);
    }
    return std::fmod(a, b);
  }
}

/// The same for a register. A quotient below 2^12 times either half of the digits of `b` is exact.
template <int B>
[[gnu::always_inline]] inline math::Lanes<B> truncated_rests(const math::Lanes<B>& a, const math::Lanes<B>& b) {
  using L = math::Lanes<B>;
  const L size = abs(a), divisor = abs(b), ratio = size / divisor;
  if ((!(ratio < 4095 && size < 0x1p127F && divisor < INFINITY)).any()) [[unlikely]] {
    L each = a;
    for (int lane = 0; lane < L::size; ++lane) each.raw[lane] = truncated_rest<float>(a.raw[lane], b.raw[lane]);
    return each;
  }
  const L upper(reinterpret_cast<typename L::Floats>(reinterpret_cast<typename L::Bits>(divisor.raw) & ~0xfff));
  const L quotient = math::Nearest<B>(ratio).value, rest = (size - quotient * upper) - quotient * (divisor - upper);
  return copysign(where(size < divisor, size, where(rest < 0, rest + divisor, rest)), a);
}

template <int B>
[[gnu::always_inline]] inline math::Mask<B> overshot(const math::Lanes<B>& rest, const math::Lanes<B>& b) {
  return (rest < 0 && b > 0) || (rest > 0 && b < 0);
}

/// Whether the quotient was rounded up.
template <class T>
TESSERA_HOST_DEVICE bool overshot([[maybe_unused]] T rest, [[maybe_unused]] T b) {
  if constexpr (std::is_signed_v<T>) {
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0));
  } else {
    return false;
  }
}

template <class Self>
struct WholeDivision : Function {  // NOLINT(bugprone-crtp-constructor-accessibility): its heirs stay aggregates.
  static void check_right(std::integral auto divisor) {
    require(divisor != 0, Self::name, ": integer division by zero. Use cast<float>(x) first to get NaN or infinities");
  }
  template <class D, std::integral T, class F>
  static void check_right(const Shard<D, T, F>& divisors) {
    const DeferredCheck<D, bool> found;
    reduce_elements<ReduceOp::max>(IsZero{}, found[0], divisors);
    found.check([](const bool* has_zero) { check_right(*has_zero ? 0 : 1); });
  }
};

struct FloorDivide : WholeDivision<FloorDivide> {
  static constexpr std::string_view name = "floor_divide";
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    const T rest = truncated_rest(a, b);
    if constexpr (std::integral<T>) {
      return static_cast<T>(Div{}(a, b) - overshot(rest, b));
    } else {
      return b == 0 ? a / b : std::rint((a - rest) / b) - overshot(rest, b);
    }
  }
  template <class V>
  [[gnu::always_inline]] void lanes(V& y, const V& dividend, const V& divisor) const {
    using L = math::Lanes<sizeof(V)>;
    const L a(dividend), b(divisor), rest = truncated_rests(a, b), near = (a - rest) / b;
    const L whole = where(abs(near) < 0x1p23F, copysign((abs(near) + 0x1p23F) - 0x1p23F, near), near);
    y = where(b == 0, a / b, where(overshot(rest, b), whole - 1, whole)).raw;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T /*dy*/) {
    return 0;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T /*dy*/) {
    return 0;
  }
};

template <bool Floors>
struct Remainder : WholeDivision<Remainder<Floors>> {
  static constexpr std::string_view name = Floors ? "remainder" : "fmod";
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    const T rest = truncated_rest(a, b);
    return Floors && overshot(rest, b) ? static_cast<T>(rest + b) : rest;
  }
  template <class V>
  [[gnu::always_inline]] void lanes(V& y, const V& dividend, const V& divisor) const {
    const math::Lanes<sizeof(V)> a(dividend), b(divisor), rest = truncated_rests(a, b);
    y = (Floors ? where(overshot(rest, b), rest + b, rest) : rest).raw;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T dy) {
    return dy;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T dy, T a, T b) {
    return -dy * (Floors ? FloorDivide{}(a, b) : std::trunc(a / b));
  }
};

}  // namespace detail

/// Python's `a % b`, which has the sign of `b`. Operands are as for `add`, and an integer `b` of 0 is an error.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Remainder<true>, A, B> remainder(const A& a, const B& b) {
  return kit::binary<detail::Remainder<true>>(a, b);
}

/// C's `a % b`, which has the sign of `a`. Otherwise as `remainder`.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Remainder<false>, A, B> fmod(const A& a, const B& b) {
  return kit::binary<detail::Remainder<false>>(a, b);
}

/// Python's `a // b`: the quotient that goes with `remainder`. The gradient is 0.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::FloorDivide, A, B> floor_divide(const A& a, const B& b) {
  return kit::binary<detail::FloorDivide>(a, b);
}

}  // namespace tessera
