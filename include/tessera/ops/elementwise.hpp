#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/core/host_device.hpp>
#include <tessera/tensor/op.hpp>

// The two ops behind everything that works element by element. Each takes a functor, which is all that `relu` or `add`
// consists of.

namespace tessera::detail {

/// How a function treats partial sums, which pass only through what is linear in them.
enum class Linearity : std::uint8_t {
  none,
  linear,    ///< In its first or only argument.
  bilinear,  ///< In each argument, with the other fixed.
  additive,  ///< In both arguments together.
};

/// What a unary function's `gradient(dy, ...)` reads besides `dy`.
enum class Reads : std::uint8_t { nothing, input, output };

/// The defaults of an elementwise functor.
struct Function {
  static constexpr Linearity linearity = Linearity::none;
  static constexpr Reads reads = Reads::input;
  static constexpr bool floating_only = false;
  static constexpr bool subtracts = false;
  static constexpr bool divides = false;
  static constexpr bool overwrites = false;
  /// The result's dtype for operands of `T`.
  template <class T>
  using Result = T;
};

struct FloatFunction : Function {
  static constexpr bool floating_only = true;
};

struct Predicate : Function {
  template <class T>
  using Result = bool;
};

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

template <class Fn, class X>
using UnaryFor = Unary<Fn, typename X::Device, typename X::Dtype, typename X::Format>;

template <class Fn, class X>
using UnaryResult = OpResult<UnaryFor<Fn, X>, X>;

template <class Fn, class X>
UnaryResult<Fn, X> unary(const X& x, Fn function = {}) {
  return apply(UnaryFor<Fn, X>(function), x);
}

/// The format of a broadcast result: that of the first operand with the most axes.
template <class F, class... Others>
struct WidestFormat {
  using Type = F;
};
template <class F, class G, class... Others>
struct WidestFormat<F, G, Others...> : WidestFormat<std::conditional_t<(G::axes > F::axes), G, F>, Others...> {};

template <int N, class... Shapes>
Shape<N> broadcast_or_fail(std::string_view op, const Shapes&... shapes) {
  const auto common = broadcast_shape({Dims(shapes)...});
  if (!common) {
    const std::string all = text(text(" and ", shapes)...);
    fail(op, ": shapes ", all.substr(5), " do not broadcast. From the last axis on, extents must be equal or 1");
  }
  return common->template as_shape<N>();
}

/// A binary functor gives the gradient of its first argument as `left(dy)`, `left(dy, b)` or `left(dy, a, b)`, and that
/// of its second as `right(dy)`, `right(dy, a)` or `right(dy, a, b)`. Only what those read is saved.
template <class Fn, bool Left>
struct SideGradient {
  template <class... T>
    requires(Left ? requires(T... x) { Fn::left(x...); } : requires(T... x) { Fn::right(x...); })
  TESSERA_HOST_DEVICE auto operator()(T... values) const {
    if constexpr (Left) {
      return Fn::left(values...);
    } else {
      return Fn::right(values...);
    }
  }
};

template <class Fn, bool Left>
inline constexpr bool reads_own = std::is_invocable_v<SideGradient<Fn, Left>, float, float, float>;
template <class Fn, bool Left>
inline constexpr bool reads_other = reads_own<Fn, Left> || std::is_invocable_v<SideGradient<Fn, Left>, float, float>;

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

  Binary() { check_subtraction<Fn, T>(); }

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
    map_elements(Fn{}, y, a, b);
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
    const SideGradient<Fn, Left> kernel;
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

  TESSERA_HOST_DEVICE auto operator()(Wide<T> x) const { return Left ? Fn{}(x, number) : Fn{}(number, x); }

  TESSERA_HOST_DEVICE Wide<T> gradient(Wide<T> dy, [[maybe_unused]] Wide<T> x = {}) const {
    const SideGradient<Fn, Left> side;
    if constexpr (reads_own<Fn, Left>) {
      return Left ? side(dy, x, number) : side(dy, number, x);
    } else if constexpr (reads_other<Fn, Left>) {
      return side(dy, number);
    } else {
      return side(dy);
    }
  }
};

/// Two tensors, or a tensor and a plain number in either order.
template <class A, class B>
concept BinaryOperands = (AnyTensor<A> && (AnyTensor<B> || Number<B>)) || (Number<A> && AnyTensor<B>);

template <class Fn, AnyTensor A, AnyTensor B>
using BinaryFor = Binary<Fn, typename A::Device, typename A::Dtype, typename A::Format, typename B::Format>;

/// Arithmetic keeps the number at `Wide` precision. A comparison rounds it as the tensor's elements were, or no `Half`
/// would equal 0.1.
template <class Fn, bool Left, class X, class V>
WithNumber<Fn, typename X::Dtype, Left> with_number(V number) {
  using T = typename X::Dtype;
  const Wide<T> wide = scalar_as<T>(Fn::name, number);
  return {{}, std::derived_from<Fn, Predicate> ? widen(convert<T>(wide)) : wide};
}

template <class Fn, AnyTensor A, AnyTensor B>
OpResult<BinaryFor<Fn, A, B>, A, B> binary(const A& a, const B& b) {
  return apply(BinaryFor<Fn, A, B>{}, a, b);
}

template <class Fn, AnyTensor A, Number V>
UnaryResult<WithNumber<Fn, typename A::Dtype, true>, A> binary(const A& a, V b) {
  return unary(a, with_number<Fn, true, A>(b));
}

template <class Fn, Number V, AnyTensor B>
UnaryResult<WithNumber<Fn, typename B::Dtype, false>, B> binary(V a, const B& b) {
  return unary(b, with_number<Fn, false, B>(a));
}

template <class Fn, class A, class B>
using BinaryResult = decltype(binary<Fn>(std::declval<const A&>(), std::declval<const B&>()));

template <class Fn, class A, class B>
A& binary_(A& a, const B& b) {
  if constexpr (AnyTensor<B>) {
    return apply_(BinaryFor<Fn, A, B>{}, a, b);
  } else {
    return apply_(UnaryFor<WithNumber<Fn, typename A::Dtype, true>, A>(with_number<Fn, true, A>(b)), a);
  }
}

}  // namespace tessera::detail
