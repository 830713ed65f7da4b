#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>

namespace tessera {
namespace kit {

/// How a function treats partial sums, which pass only through what is linear in them.
enum class Linearity : std::uint8_t {
  none,      ///< A partial sum is added up first. That is right for any function.
  linear,    ///< In its first or only argument.
  bilinear,  ///< In each argument, with the other fixed.
  additive,  ///< In both arguments together.
};

/// What a unary function's `gradient(dy, ...)` reads besides `dy`, and so what forward saves.
enum class Reads : std::uint8_t { nothing, input, output };

/// The base of a functor for `unary` or `binary`, which make a whole op of it. The functor may hold options, and may
/// hide the constants here with its own. It declares a `static constexpr std::string_view name`, and these `const`
/// functions, marked `TESSERA_HOST_DEVICE`. They get 16-bit elements as `float`.
///
///     T operator()(T x);         T gradient(T dy, T x);                           // unary
///     T operator()(T a, T b);    T left(T dy, T a, T b);  T right(T dy, T a, T b);   // binary
///
/// `left` is the gradient of `a`, and `right` that of `b`. Only what they read is saved, so take no more than you need:
/// `left(dy, b)`, `right(dy, a)`, or `dy` alone. A function whose result is not floating-point needs no gradients.
///
/// To refuse bad values, a unary function may have `prepare(context, shard)`, which runs first, on the host. A binary
/// one may have a static `check_right`, for a shard and for a number.
struct Function {
  static constexpr Linearity linearity = Linearity::none;  ///< `testing::sweep` finds a wrong claim.
  static constexpr Reads reads = Reads::input;             ///< The second argument of `gradient`.
  static constexpr bool floating_only = false;             ///< Refuses integer and `bool` tensors.
  static constexpr bool subtracts = false;                 ///< Refuses `bool` tensors, which have no subtraction.
  static constexpr bool divides = false;     ///< It is `a / b`, which on a scalar counts as a mean over `b` samples.
  static constexpr bool overwrites = false;  ///< In place, it does not read its first argument.
  /// The result's dtype for operands of `T`.
  template <class T>
  using Result = T;
};

/// A `Function` of floating-point tensors only.
struct FloatFunction : Function {
  static constexpr bool floating_only = true;  ///< See `Function`.
};

/// A `Function` whose result is `bool`.
struct Predicate : Function {
  /// See `Function`.
  template <class T>
  using Result = bool;
};

}  // namespace kit

namespace detail {

/// The kernel for the gradient of a binary functor's first argument if `Left`, or else its second.
template <class Fn, bool Left>
struct SideGradient {
  Fn function;

  template <class... T>
    requires(Left ? requires(const Fn& f, T... x) { f.left(x...); } : requires(const Fn& f, T... x) { f.right(x...); })
  TESSERA_HOST_DEVICE auto operator()(T... values) const {
    if constexpr (Left) {
      return function.left(values...);
    } else {
      return function.right(values...);
    }
  }
};

template <class Fn, bool Left>
inline constexpr bool reads_own = std::is_invocable_v<SideGradient<Fn, Left>, float, float, float>;
template <class Fn, bool Left>
inline constexpr bool reads_other = reads_own<Fn, Left> || std::is_invocable_v<SideGradient<Fn, Left>, float, float>;
template <class Fn, bool Left>
inline constexpr bool has_side = reads_other<Fn, Left> || std::is_invocable_v<SideGradient<Fn, Left>, float>;

/// The first way in which a functor departs from the protocol of `Function`.
enum class FunctionFault : std::uint8_t { none, base, name, copy, call, gradient, sides };

template <class Fn, class T, int Arity>
constexpr FunctionFault function_fault() {
  using W = Wide<T>;
  if constexpr (!std::is_base_of_v<Function, Fn>) {
    return FunctionFault::base;
  } else if constexpr (!requires { std::string_view(Fn::name); }) {
    return FunctionFault::name;
  } else if constexpr (!std::is_trivially_copyable_v<Fn>) {
    return FunctionFault::copy;
  } else if constexpr (Fn::floating_only && !FloatDtype<T>) {  // NOLINT(bugprone-branch-clone): order matters.
    return FunctionFault::none;                                // The call is at fault, as `apply` will say.
  } else if constexpr (!(Arity == 1 ? requires(const Fn& f, W x) { f(x); } : requires(const Fn& f, W x) { f(x, x); })) {
    return FunctionFault::call;
  } else if constexpr (!FloatDtype<T> || !FloatDtype<typename Fn::template Result<T>>) {
    return FunctionFault::none;
  } else if constexpr (Arity == 2) {
    return has_side<Fn, true> && has_side<Fn, false> ? FunctionFault::none : FunctionFault::sides;
  } else if constexpr (Fn::reads == Reads::nothing) {
    return requires(const Fn& f, W x) { f.gradient(x); } ? FunctionFault::none : FunctionFault::gradient;
  } else {
    return requires(const Fn& f, W x) { f.gradient(x, x); } ? FunctionFault::none : FunctionFault::gradient;
  }
}

/// Stands in for a faulty functor in the type of the result, so that one sentence is all that the compiler says.
struct FaultyFunction : Function {
  static constexpr std::string_view name = "a faulty function";
};

template <class Fn, class T, int Arity>
struct CheckedFunction {
  static constexpr FunctionFault fault = function_fault<Fn, T, Arity>();
  using Type = std::conditional_t<fault == FunctionFault::none, Fn, FaultyFunction>;

  static constexpr bool accepts() {
    static_assert(fault != FunctionFault::base,
                  "This functor is no Function. Derive it from kit::Function, kit::FloatFunction or kit::Predicate.");
    static_assert(fault != FunctionFault::name,
                  "This function has no name. Declare static constexpr std::string_view name.");
    static_assert(fault != FunctionFault::copy,
                  "A function is copied to the device byte by byte. Let it hold only numbers and device pointers.");
    static_assert(fault != FunctionFault::call,
                  "This function cannot be called on the elements. Declare T operator()(T x) const for unary, or "
                  "T operator()(T a, T b) const for binary.");
    static_assert(fault != FunctionFault::gradient,
                  "This function has no gradient of the right form. Declare T gradient(T dy, T x) const, or "
                  "T gradient(T dy) const with Reads::nothing.");
    static_assert(fault != FunctionFault::sides,
                  "This function lacks the gradient of an argument. Declare T left(T dy, T a, T b) const, and right "
                  "likewise.");
    return fault == FunctionFault::none;
  }
};

}  // namespace detail
}  // namespace tessera
