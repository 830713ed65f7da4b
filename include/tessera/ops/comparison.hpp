#pragma once

#include <string_view>

#include <tessera/ops/elementwise.hpp>

namespace tessera {
namespace detail {

struct Eq : Predicate {
  static constexpr std::string_view name = "eq";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T a, T b) const {
    return a == b;
  }
};

struct Ne : Predicate {
  static constexpr std::string_view name = "ne";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T a, T b) const {
    return a != b;
  }
};

struct Lt : Predicate {
  static constexpr std::string_view name = "lt";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T a, T b) const {
    return a < b;
  }
};

struct Le : Predicate {
  static constexpr std::string_view name = "le";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T a, T b) const {
    return a <= b;
  }
};

struct Gt : Predicate {
  static constexpr std::string_view name = "gt";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T a, T b) const {
    return a > b;
  }
};

struct Ge : Predicate {
  static constexpr std::string_view name = "ge";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T a, T b) const {
    return a >= b;
  }
};

struct LogicalAnd : Predicate {
  static constexpr std::string_view name = "logical_and";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T a, T b) const {
    return a != T{0} && b != T{0};
  }
};

struct LogicalOr : Predicate {
  static constexpr std::string_view name = "logical_or";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T a, T b) const {
    return a != T{0} || b != T{0};
  }
};

}  // namespace detail

///@{
/// Compares element by element, and gives a tensor of `bool`. Operands are as for `add`. There is no `==`, since C++
/// expects that to give one `bool`.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Eq, A, B> eq(const A& a, const B& b) {
  return kit::binary<detail::Eq>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Ne, A, B> ne(const A& a, const B& b) {
  return kit::binary<detail::Ne>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Lt, A, B> lt(const A& a, const B& b) {
  return kit::binary<detail::Lt>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Le, A, B> le(const A& a, const B& b) {
  return kit::binary<detail::Le>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Gt, A, B> gt(const A& a, const B& b) {
  return kit::binary<detail::Gt>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Ge, A, B> ge(const A& a, const B& b) {
  return kit::binary<detail::Ge>(a, b);
}
///@}

///@{
/// Counts all but 0 as true, and gives a tensor of `bool`.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::LogicalAnd, A, B> logical_and(const A& a, const B& b) {
  return kit::binary<detail::LogicalAnd>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::LogicalOr, A, B> logical_or(const A& a, const B& b) {
  return kit::binary<detail::LogicalOr>(a, b);
}

template <AnyTensor X>
kit::BinaryResult<detail::Eq, X, int> logical_not(const X& x) {
  return eq(x, 0);
}
///@}

///@{
/// The same as `lt`, `le`, `gt` and `ge`.
template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Lt, A, B> operator<(const A& a, const B& b) {
  return kit::binary<detail::Lt>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Le, A, B> operator<=(const A& a, const B& b) {
  return kit::binary<detail::Le>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Gt, A, B> operator>(const A& a, const B& b) {
  return kit::binary<detail::Gt>(a, b);
}

template <class A, class B>
  requires kit::BinaryOperands<A, B>
kit::BinaryResult<detail::Ge, A, B> operator>=(const A& a, const B& b) {
  return kit::binary<detail::Ge>(a, b);
}
///@}

/// Never compiles; it is here to name the remedy.
template <AnyTensor A, class B>
  requires kit::BinaryOperands<A, B>
bool operator==(const A& /*a*/, const B& /*b*/) {
  static_assert(!AnyTensor<A>, "Tensors have no == or !=. Use eq(a, b) or ne(a, b), which give a tensor of bool.");
  return false;
}

}  // namespace tessera
