#pragma once

#include <concepts>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/core/host_device.hpp>
#include <tessera/op/broadcast.hpp>
#include <tessera/op/function.hpp>
#include <tessera/tensor/op.hpp>

// The two ops behind everything that works element by element. Each takes a functor, which is all that `relu` or `add`
// consists of.

namespace tessera::detail {

template <class Fn, class T>
constexpr void check_subtraction() {
  constexpr bool defined = !Fn::subtracts || !std::same_as<T, bool>;
  static_assert(defined, "bool has no subtraction. Use logical_not(x) or ne(a, b), or cast it first.");
}

template <class Fn>
struct GradientOf {
  Fn function;
  template <class... T>
  TESSERA_HOST_DEVICE auto operator()(T... values) const {
    return function.gradient(values...);
  }
  template <class V, class... In>
    requires requires(const Fn& f, V& out, const In&... in) { f.gradient_lanes(out, in...); }
  [[gnu::always_inline]] void lanes(V& out, const In&... in) const {
    function.gradient_lanes(out, in...);
  }
};

template <class Fn, class D, class T, class F>
class Unary {
  using X = Shard<D, T, F>;
  using Y = Shard<D, typename Fn::template Result<T>, F>;

 public:
  static constexpr std::string_view name = Fn::name;
  static constexpr bool floating_only = Fn::floating_only;
  static constexpr bool overwrites = Fn::overwrites;

  explicit Unary(Fn function = {}) : function_(function) { check_subtraction<Fn, T>(); }

  static constexpr Signatures<1> signatures() {
    return Fn::linearity != Linearity::none ? linear_signatures(F::axes) : elementwise_signatures<1>({F::axes});
  }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x) const { return x; }

  void forward(const OpContext& context, Y& y, const X& x) {
    if constexpr (requires { function_.prepare(context, x); }) function_.prepare(context, x);
    map_elements(function_, y, x);
    if constexpr (Fn::reads == Reads::input) saved_ = x;
    if constexpr (Fn::reads == Reads::output) saved_ = y;
  }

  /// A scalar that is divided by a number is a mean written by hand.
  [[nodiscard]] double mean_count(const Shape<F::axes>& /*x*/) const
    requires(F::axes == 0 && Fn::divides && Fn::linearity == Linearity::linear)
  {
    return function_.number;
  }

  void backward(const OpContext& /*context*/, const Y& dy, X& dx) const {
    if constexpr (Fn::reads == Reads::nothing) {
      map_elements(GradientOf<Fn>{function_}, dx, dy);
    } else {
      map_elements(GradientOf<Fn>{function_}, dx, dy, saved_);
    }
  }

 private:
  Fn function_;
  X saved_;
};

/// Integer division rounds, so it is not linear; the types without partial sums have nothing to pass.
template <class Fn, class T>
inline constexpr Linearity linearity_for =
    Summable<T> && (FloatDtype<T> || Fn::linearity != Linearity::linear) ? Fn::linearity : Linearity::none;

template <class Fn, class D, class T, class Fa, class Fb>
class Binary {
  using A = Shard<D, T, Fa>;
  using B = Shard<D, T, Fb>;
  using Y = Shard<D, typename Fn::template Result<T>, typename WidestFormat<Fa, Fb>::Type>;
  static constexpr bool may_average = Fn::divides && FloatDtype<T> && Y::axes == 0;
  using Count = Shard<D, double, Contiguous<0>>;

 public:
  static constexpr std::string_view name = Fn::name;
  static constexpr bool floating_only = Fn::floating_only;
  static constexpr bool overwrites = Fn::overwrites;
  static constexpr bool broadcasts = true;

  explicit Binary(Fn function = {}) : function_(function) { check_subtraction<Fn, T>(); }

  static constexpr Signatures<2> signatures() {
    using sbp::broadcast, sbp::partial_sum;
    constexpr Linearity linearity = linearity_for<Fn, T>;
    Signatures<2> list = elementwise_signatures<2>({Fa::axes, Fb::axes});
    if (linearity == Linearity::additive) list.add({partial_sum, partial_sum}, partial_sum);
    if (linearity == Linearity::linear || linearity == Linearity::bilinear)
      list.add({partial_sum, broadcast}, partial_sum);
    if (linearity == Linearity::bilinear) list.add({broadcast, partial_sum}, partial_sum);
    return list;
  }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<Fa::axes>& a, const Shape<Fb::axes>& b) const {
    return broadcast_or_fail<Y::axes>(name, a, b);
  }

  void forward(const OpContext& context, Y& y, const A& a, const B& b) {
    if constexpr (requires { Fn::check_right(b); }) Fn::check_right(b);
    map_elements(function_, y, a, b);
    const bool left = context.needs_gradient(0);
    const bool right = context.needs_gradient(1);
    if ((left && reads_own<Fn, true>) || (right && reads_other<Fn, false>)) a_ = a;
    if ((right && reads_own<Fn, false>) || (left && reads_other<Fn, true>)) b_ = b;
    if constexpr (may_average) {
      if (left && !right) copy_into(count_ = Count::empty({}), b);
    }
  }

  /// So is one that is divided by a scalar without a gradient, as in `sum(terms * mask) / sum(mask)`.
  [[nodiscard]] std::optional<Count> mean_count(const OpContext& context) const
    requires may_average
  {
    return context.needs_gradient(1) ? std::nullopt : std::optional(count_);
  }

  void backward(const OpContext& /*context*/, const Y& dy, A& da, B& db) const {
    if (da) side<true>(da, dy, b_);
    if (db) side<false>(db, dy, a_);
  }

 private:
  template <bool Left, class Own, class Other>
  void side(Own& gradient, const Y& dy, const Other& other) const {
    const SideGradient<Fn, Left> kernel{function_};
    if constexpr (reads_own<Fn, Left>) {
      map_or_sum(kernel, gradient, dy, a_, b_);
    } else if constexpr (reads_other<Fn, Left>) {
      map_or_sum(kernel, gradient, dy, other);
    } else {
      if constexpr (std::same_as<Own, Y>) {
        const bool passes_through = kernel(1.0F) == 1.0F;
        if (passes_through && gradient.shape() == dy.shape()) return gradient.share(dy);
      }
      map_or_sum(kernel, gradient, dy);
    }
  }

  Fn function_;
  A a_;
  B b_;
  [[no_unique_address]] std::conditional_t<may_average, Count, Function> count_;
};

/// A binary functor with a plain number for one argument, as a unary one. The tensor is on the left if `Left`.
template <class Fn, class T, bool Left>
struct WithNumber : Fn {
  static constexpr Linearity linearity =
      linearity_for<Fn, T> == Linearity::linear && !Left ? Linearity::none : linearity_for<Fn, T>;
  static constexpr Reads reads = reads_own<Fn, Left> ? Reads::input : Reads::nothing;

  Wide<T> number{};

  template <class X>
  void prepare(const OpContext& context, [[maybe_unused]] const X& x) {
    if (linearity == Linearity::additive && !context.is_first_summand()) number = 0;
    if constexpr (Left && requires { Fn::check_right(number); }) Fn::check_right(number);
    if constexpr (!Left && requires { Fn::check_right(x); }) Fn::check_right(x);
  }

  TESSERA_HOST_DEVICE auto operator()(Wide<T> x) const {
    return Left ? Fn::operator()(x, number) : Fn::operator()(number, x);
  }

  template <class V>
    requires requires(const Fn& f, V& out, const V& in) { f.lanes(out, in, in); }
  [[gnu::always_inline]] void lanes(V& y, const V& x) const {
    const V each = number - V{};
    Fn::lanes(y, Left ? x : each, Left ? each : x);
  }

  TESSERA_HOST_DEVICE Wide<T> gradient(Wide<T> dy, [[maybe_unused]] Wide<T> x = {}) const {
    const SideGradient<Fn, Left> side{*this};
    if constexpr (reads_own<Fn, Left>) {
      return Left ? side(dy, x, number) : side(dy, number, x);
    } else if constexpr (reads_other<Fn, Left>) {
      return side(dy, number);
    } else {
      return side(dy);
    }
  }
};

/// Arithmetic keeps the number at `Wide` precision. A comparison rounds it as the tensor's elements were, or no `Half`
/// would equal 0.1.
template <class Fn, bool Left, class X, class V>
WithNumber<Fn, typename X::Dtype, Left> with_number(V number, const Fn& function = {}) {
  using T = typename X::Dtype;
  const Wide<T> wide = scalar_as<T>(Fn::name, number);
  return {function, std::derived_from<Fn, Predicate> ? widen(convert<T>(wide)) : wide};
}

template <class Fn, class X, int Arity>
using Checked = CheckedFunction<Fn, typename X::Dtype, Arity>;

/// The op for a binary functor and the operands `A` and `B`, one of which may be a number.
template <class Fn, class A, class B>
struct BinaryCall {
  using Check = Checked<Fn, A, 2>;
  using Op =
      Binary<typename Check::Type, typename A::Device, typename A::Dtype, typename A::Format, typename B::Format>;
  using Result = OpResult<Op, A, B>;
};

template <class Fn, class X, bool Left>
struct CallWithNumber {
  using Check = Checked<Fn, X, 2>;
  using Op = Unary<WithNumber<typename Check::Type, typename X::Dtype, Left>, typename X::Device, typename X::Dtype,
                   typename X::Format>;
  using Result = OpResult<Op, X>;
};

template <class Fn, class A, Number B>
struct BinaryCall<Fn, A, B> : CallWithNumber<Fn, A, true> {};
template <class Fn, Number A, class B>
struct BinaryCall<Fn, A, B> : CallWithNumber<Fn, B, false> {};

}  // namespace tessera::detail

namespace tessera::kit {

///@{
/// The op that a `Function` makes for such tensors or shards. `testing::sweep` takes it.
template <std::copy_constructible Fn, class X>
using UnaryFor =
    detail::Unary<typename detail::Checked<Fn, X, 1>::Type, typename X::Device, typename X::Dtype, typename X::Format>;
template <std::copy_constructible Fn, class A, class B>
using BinaryFor = detail::Binary<typename detail::Checked<Fn, A, 2>::Type, typename A::Device, typename A::Dtype,
                                 typename A::Format, typename B::Format>;
///@}

/// Two tensors, or a tensor and a plain number in either order.
template <class A, class B>
concept BinaryOperands = (AnyTensor<A> && (AnyTensor<B> || Number<B>)) || (Number<A> && AnyTensor<B>);

///@{
/// The tensor type that `unary` or `binary` gives.
template <std::copy_constructible Fn, AnyTensor X>
using UnaryResult = OpResult<UnaryFor<Fn, X>, X>;
template <std::copy_constructible Fn, class A, class B>
  requires BinaryOperands<A, B>  // Clang forms the return type of `operator+` for any operands.
using BinaryResult = typename detail::BinaryCall<Fn, A, B>::Result;
///@}

/// Applies a `Function` of one argument to each element. If `Fn` is none, the error says what it lacks.
template <std::copy_constructible Fn, AnyTensor X>
UnaryResult<Fn, X> unary(const X& x, Fn function = {}) {
  if constexpr (detail::Checked<Fn, X, 1>::accepts()) {
    return apply(UnaryFor<Fn, X>(function), x);
  } else {
    __builtin_unreachable();
  }
}

/// Applies a `Function` of two arguments to each pair of elements. Tensors broadcast as in NumPy.
template <std::copy_constructible Fn, class A, class B>
  requires BinaryOperands<A, B>
BinaryResult<Fn, A, B> binary(const A& a, const B& b, Fn function = {}) {
  using Call = detail::BinaryCall<Fn, A, B>;
  if constexpr (!Call::Check::accepts()) {
    __builtin_unreachable();
  } else if constexpr (Number<A>) {
    return apply(typename Call::Op(detail::with_number<Fn, false, B>(a, function)), b);
  } else if constexpr (Number<B>) {
    return apply(typename Call::Op(detail::with_number<Fn, true, A>(b, function)), a);
  } else {
    return apply(typename Call::Op(function), a, b);
  }
}

/// `unary` in `x`'s own memory.
template <std::copy_constructible Fn, AnyTensor X>
X& unary_(X& x, Fn function = {}) {
  if constexpr (detail::Checked<Fn, X, 1>::accepts()) apply_(UnaryFor<Fn, X>(function), x);
  return x;
}

/// `binary` in `a`'s own memory.
template <std::copy_constructible Fn, AnyTensor A, class B>
  requires BinaryOperands<A, B>
A& binary_(A& a, const B& b, Fn function = {}) {
  using Call = detail::BinaryCall<Fn, A, B>;
  if constexpr (!Call::Check::accepts()) {
    return a;
  } else if constexpr (Number<B>) {
    return apply_(typename Call::Op(detail::with_number<Fn, true, A>(b, function)), a);
  } else {
    return apply_(typename Call::Op(function), a, b);
  }
}

}  // namespace tessera::kit
