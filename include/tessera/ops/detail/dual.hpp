#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>
#include <utility>

#include <tessera/device/loops/lanes.hpp>

// The numbers that a fused function computes with. Argument-dependent lookup finds their functions in this namespace,
// and nothing else of `detail`.

namespace tessera::detail::dual {

template <class V>
inline constexpr bool never = false;

/// One function for all dual types, so that the mistake is reported once.
template <class Plain>
TESSERA_HOST_DEVICE void refuse_plain_number() {
  static_assert(never<Plain>,
                "A fused function computes with its own type T, which carries the gradient. Call exp(x) and the like "
                "without std::, and keep values in T or auto.");
}

/// The result of a comparison.
template <class V, std::size_t... I>
struct Condition {
  decltype(std::declval<V>() < std::declval<V>()) holds;

  TESSERA_FORMULA explicit operator bool() const { return math::branch_on(holds); }
  TESSERA_FORMULA Condition operator!() const { return {!holds}; }
  TESSERA_FORMULA Condition operator&&(const Condition& other) const { return {holds && other.holds}; }
  TESSERA_FORMULA Condition operator||(const Condition& other) const { return {holds || other.holds}; }
};

/// The derivative by operand `I`. One that is not `live` is 0 and takes part in no arithmetic, so it costs nothing
/// once the function is inlined, and an infinite factor cannot make a NaN of it.
template <class V, std::size_t I>
struct Slope {
  V value = 0;
  bool live = false;

  [[nodiscard]] TESSERA_FORMULA Slope times(const V& factor) const {
    return live ? Slope{value * factor, true} : *this;
  }
  [[nodiscard]] TESSERA_FORMULA Slope plus(const Slope& other) const {
    return live && other.live ? Slope{value + other.value, true} : (live ? *this : other);
  }
  template <class Fn>
  [[nodiscard]] TESSERA_FORMULA Slope through(const Fn& function, const V& x) const {
    return live ? Slope{function.gradient(value, x), true} : *this;
  }
};

/// A value with its derivatives by the operands `I`, of which forward has none. `V` is `float`, `double` or `Lanes`.
template <class V, std::size_t... I>
struct Dual {
  struct Slopes : Slope<V, I>... {};  // g++ would copy an array in a loop, and then keep it in memory.
  using Holds = Condition<V, I...>;
  V value;
  Slopes slopes;

  TESSERA_FORMULA Dual() : Dual(0) {}
  template <class N>
    requires std::is_arithmetic_v<N>
  TESSERA_FORMULA Dual(N constant) : value(static_cast<V>(constant)), slopes{} {}
  // NOLINTNEXTLINE(modernize-pass-by-value): a register passed by value would depend on the instruction set.
  TESSERA_FORMULA Dual(const V& given, const Slopes& all) : value(given), slopes(all) {}

  template <std::size_t Operand>
  [[nodiscard]] TESSERA_FORMULA const Slope<V, Operand>& by() const {
    return slopes;
  }

  /// Operand number `index` itself.
  TESSERA_FORMULA static Dual operand(const V& x, [[maybe_unused]] std::size_t index) {
    return {x, {Slope<V, I>{I == index ? 1.F : 0.F, I == index}...}};
  }

  /// Never compiles; it is here to name the remedy. The functions of <cmath> all take this type.
  template <std::same_as<long double> Plain>
  TESSERA_HOST_DEVICE operator Plain() const {
    refuse_plain_number<Plain>();
    return {};
  }

  /// `result` of this alone, whose derivative is `slope`.
  [[nodiscard]] TESSERA_FORMULA Dual chain(const V& result, [[maybe_unused]] const V& slope) const {
    return {result, {by<I>().times(slope)...}};
  }
  /// `result` of this and `other`.
  [[nodiscard]] TESSERA_FORMULA Dual chain(const V& result, [[maybe_unused]] const V& slope,
                                           [[maybe_unused]] const Dual& other,
                                           [[maybe_unused]] const V& other_slope) const {
    return {result, {by<I>().times(slope).plus(other.template by<I>().times(other_slope))...}};
  }
  /// A `Function` of this, whose gradient reads its input.
  template <class Fn>
  [[nodiscard]] TESSERA_FORMULA Dual through(const Fn& function) const {
    return {function(value), {by<I>().through(function, value)...}};
  }

  /// `result` of this alone, by a function that may be infinitely steep. It is flat wherever this is, so that
  /// `sqrt(relu(x))` has no 0 times infinity in it.
  [[nodiscard]] TESSERA_FORMULA Dual steeply(const Dual& result) const {
    return {result.value,
            {Slope<V, I>{math::where(by<I>().value == 0, V(0), result.template by<I>().value), by<I>().live}...}};
  }

  TESSERA_FORMULA static Dual either(const Holds& first, const Dual& a, const Dual& b) {
    return {math::where(first.holds, a.value, b.value),
            {Slope<V, I>{math::where(first.holds, a.template by<I>().value, b.template by<I>().value),
                         a.template by<I>().live || b.template by<I>().live}...}};
  }

  TESSERA_FORMULA Dual operator+() const { return *this; }
  TESSERA_FORMULA Dual operator-() const { return chain(-value, -1); }
  TESSERA_FORMULA Dual& operator+=(const Dual& other) { return *this = chain(value + other.value, 1, other, 1); }
  TESSERA_FORMULA Dual& operator-=(const Dual& other) { return *this = chain(value - other.value, 1, other, -1); }
  TESSERA_FORMULA Dual& operator*=(const Dual& other) {
    return *this = chain(value * other.value, other.value, other, value);
  }
  TESSERA_FORMULA Dual& operator/=(const Dual& other) {
    const V quotient = value / other.value, inverse = 1 / other.value;
    return *this = chain(quotient, inverse, other, -quotient * inverse);
  }
};

template <class T>
inline constexpr bool is_dual = false;
template <class V, std::size_t... I>
inline constexpr bool is_dual<Dual<V, I...>> = true;

template <class T>
concept AnyDual = is_dual<T>;

/// The type of two operands, of which one may be a plain number.
template <class A, class B>
  requires(is_dual<A> && (std::same_as<A, B> || std::is_arithmetic_v<B>)) || (std::is_arithmetic_v<A> && is_dual<B>)
using Common = std::conditional_t<is_dual<A>, A, B>;

template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA T operator+(const A& a, const B& b) {
  return T(a) += b;
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA T operator-(const A& a, const B& b) {
  return T(a) -= b;
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA T operator*(const A& a, const B& b) {
  return T(a) *= b;
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA T operator/(const A& a, const B& b) {
  return T(a) /= b;
}

template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA typename T::Holds operator<(const A& a, const B& b) {
  return {T(a).value < T(b).value};
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA typename T::Holds operator<=(const A& a, const B& b) {
  return {T(a).value <= T(b).value};
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA typename T::Holds operator>(const A& a, const B& b) {
  return {T(a).value > T(b).value};
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA typename T::Holds operator>=(const A& a, const B& b) {
  return {T(a).value >= T(b).value};
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA typename T::Holds operator==(const A& a, const B& b) {
  return {T(a).value == T(b).value};
}
template <class A, class B, class T = Common<A, B>>
TESSERA_FORMULA typename T::Holds operator!=(const A& a, const B& b) {
  return {T(a).value != T(b).value};
}

}  // namespace tessera::detail::dual
