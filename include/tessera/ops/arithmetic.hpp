#pragma once

#include <cmath>
#include <concepts>
#include <string_view>
#include <type_traits>

#include <tessera/op/deferred_check.hpp>
#include <tessera/ops/elementwise.hpp>

namespace tessera {
namespace detail {

struct Add : Function {
  static constexpr std::string_view name = "add";
  static constexpr Linearity linearity = Linearity::additive;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T a, T b) const {
    return a + b;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T dy) {
    return dy;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T dy) {
    return dy;
  }
};

struct Sub : Function {
  static constexpr std::string_view name = "sub";
  static constexpr bool subtracts = true;
  static constexpr Linearity linearity = Linearity::additive;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T a, T b) const {
    return a - b;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T dy) {
    return dy;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T dy) {
    return -dy;
  }
};

struct Mul : Function {
  static constexpr std::string_view name = "mul";
  static constexpr Linearity linearity = Linearity::bilinear;
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T a, T b) const {
    return a * b;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T dy, T b) {
    return dy * b;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T dy, T a) {
    return dy * a;
  }
};

struct IsZero {
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T x) const {
    return x == T{0};
  }
};

struct Div : Function {
  static constexpr std::string_view name = "div";
  static constexpr bool divides = true;
  static constexpr Linearity linearity = Linearity::linear;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T a, T b) const {
    if constexpr (std::integral<T>) {  // A GPU gets here before `check_right` has thrown.
      if (b == T{0}) return b;
    }
    if constexpr (std::signed_integral<T>) {  // The lowest value over -1 would trap.
      if (b == -1) return static_cast<T>(-static_cast<std::make_unsigned_t<T>>(a));
    }
    return static_cast<T>(a / b);
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T dy, T b) {
    return dy / b;
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T dy, T a, T b) {
    return -dy * (a / b) / b;
  }

  static void check_right(std::integral auto divisor) {
    require(divisor != 0, "div: integer division by zero. Use cast<float>(x) first to get infinities");
  }
  template <class D, std::integral T, class F>
  static void check_right(const Shard<D, T, F>& divisors) {
    const DeferredCheck<D, bool> found;
    reduce_elements<ReduceOp::max>(IsZero{}, found[0], divisors);
    found.check([](const bool* has_zero) { check_right(*has_zero ? 0 : 1); });
  }
};

struct Pow : FloatFunction {
  static constexpr std::string_view name = "pow";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T a, T b) const {
    return std::pow(a, b);
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T dy, T a, T b) {
    return b == 0 ? T{0} : dy * b * std::pow(a, b - 1);
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T dy, T a, T b) {
    return a == 0 && b >= 0 ? T{0} : dy * std::pow(a, b) * std::log(a);
  }
};

/// Equal arguments share the gradient.
struct Maximum : Function {
  static constexpr std::string_view name = "maximum";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T a, T b) const {
    return Combine<ReduceOp::max, T>{}(a, b);
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T dy, T a, T b) {
    return a == b ? dy / 2 : (a < b ? T{0} : dy);
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T dy, T a, T b) {
    return left(dy, b, a);
  }
};

struct Minimum : Function {
  static constexpr std::string_view name = "minimum";
  template <class T>
  TESSERA_HOST_DEVICE auto operator()(T a, T b) const {
    return Combine<ReduceOp::min, T>{}(a, b);
  }
  template <class T>
  TESSERA_HOST_DEVICE static T left(T dy, T a, T b) {
    return Maximum::left(dy, b, a);
  }
  template <class T>
  TESSERA_HOST_DEVICE static T right(T dy, T a, T b) {
    return Maximum::left(dy, a, b);
  }
};

}  // namespace detail

///@{
/// Element by element, on two tensors of one dtype, which broadcast as in NumPy, or on a tensor and a plain number.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Add, A, B> add(const A& a, const B& b) {
  return kit::binary<detail::Add>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Sub, A, B> sub(const A& a, const B& b) {
  return kit::binary<detail::Sub>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Mul, A, B> mul(const A& a, const B& b) {
  return kit::binary<detail::Mul>(a, b);
}
///@}

/// Takes operands as `add` does. Integers divide as in C++, toward zero, and dividing one by zero is an error.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Div, A, B> div(const A& a, const B& b) {
  return kit::binary<detail::Div>(a, b);
}

/// `a` to the power `b`, for floating-point operands that are otherwise as for `add`.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Pow, A, B> pow(const A& a, const B& b) {
  return kit::binary<detail::Pow>(a, b);
}

///@{
/// The larger or the lesser of each pair, for operands as for `add`. Equal ones share the gradient.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Maximum, A, B> maximum(const A& a, const B& b) {
  return kit::binary<detail::Maximum>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Minimum, A, B> minimum(const A& a, const B& b) {
  return kit::binary<detail::Minimum>(a, b);
}
///@}

///@{
/// The same as `add`, `sub`, `mul` and `div`.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Add, A, B> operator+(const A& a, const B& b) {
  return kit::binary<detail::Add>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Sub, A, B> operator-(const A& a, const B& b) {
  return kit::binary<detail::Sub>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Mul, A, B> operator*(const A& a, const B& b) {
  return kit::binary<detail::Mul>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Div, A, B> operator/(const A& a, const B& b) {
  return kit::binary<detail::Div>(a, b);
}
///@}

///@{
/// In `a`'s own memory, so `b` must broadcast to its shape. It does not compile if it would have to convert `a` or
/// communicate.
template <AnyTensor A, class B>
  requires kit::BinaryOperands<A, B>
A& add_(A& a, const B& b) {
  return kit::binary_<detail::Add>(a, b);
}

template <AnyTensor A, class B>
  requires kit::BinaryOperands<A, B>
A& sub_(A& a, const B& b) {
  return kit::binary_<detail::Sub>(a, b);
}

template <AnyTensor A, class B>
  requires kit::BinaryOperands<A, B>
A& mul_(A& a, const B& b) {
  return kit::binary_<detail::Mul>(a, b);
}

template <AnyTensor A, class B>
  requires kit::BinaryOperands<A, B>
A& div_(A& a, const B& b) {
  return kit::binary_<detail::Div>(a, b);
}

template <AnyTensor A, class B>
  requires kit::BinaryOperands<A, B>
A& operator+=(A& a, const B& b) {
  return add_(a, b);
}

template <AnyTensor A, class B>
  requires kit::BinaryOperands<A, B>
A& operator-=(A& a, const B& b) {
  return sub_(a, b);
}

template <AnyTensor A, class B>
  requires kit::BinaryOperands<A, B>
A& operator*=(A& a, const B& b) {
  return mul_(a, b);
}

template <AnyTensor A, class B>
  requires kit::BinaryOperands<A, B>
A& operator/=(A& a, const B& b) {
  return div_(a, b);
}
///@}

}  // namespace tessera
