#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include <tessera/sbp/collective.hpp>
#include <tessera/sbp/conversion.hpp>
#include <tessera/sbp/route.hpp>
#include <tessera/sbp/traced.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// One conversion along one mesh axis, or one op's communication inside.
struct PlanStep {
  static constexpr int inside = -1;  ///< The `operand` of a step that converts none.

  std::string_view op;                       ///< Its name, or "to_global".
  int operand = inside;                      ///< Which one is converted, from 0.
  MeshSbp from{};                            ///< Before the step.
  MeshSbp to{};                              ///< After it.
  Collective collective = Collective::none;  ///< `none` for a slice or a zero fill.
};

class Plan;

namespace detail {
class PlanWriter;
}  // namespace detail

/// What the forward pass of an expression converts and sends, in order. It holds for operands on one placement with
/// matching boundaries: other placements, other boundaries and a split axis of extent 1 add an exchange at run time.
class Plan {
 public:
  ///@{
  /// The steps, in the order that they run.
  [[nodiscard]] constexpr const PlanStep* begin() const { return steps_.data(); }
  [[nodiscard]] constexpr const PlanStep* end() const { return steps_.data() + size_; }
  [[nodiscard]] constexpr std::size_t size() const { return size_; }
  constexpr const PlanStep& operator[](std::size_t step) const {
    require(step < size_, "plan: no step ", step, " among ", size_);
    return steps_[step];
  }
  ///@}

  /// How many steps use the collective `kind`.
  [[nodiscard]] constexpr std::size_t count(Collective kind) const {
    std::size_t found = 0;
    for (const PlanStep& step : *this) found += step.collective == kind ? 1 : 0;
    return found;
  }
  /// How many steps send anything.
  [[nodiscard]] constexpr std::size_t collectives() const { return size_ - count(Collective::none); }
  /// Whether any does.
  [[nodiscard]] constexpr bool communicates() const { return collectives() > 0; }

  /// The plan of the backward pass, if every floating-point placeholder and weight requires a gradient. Its SBPs are
  /// those of the gradients. An optimizer's reduction of the weights' gradients is no part of it.
  [[nodiscard]] constexpr Plan backward() const {
    Plan plan;
    for (std::size_t step = size_; step < both_ways_; ++step) plan.steps_[plan.size_++] = steps_[step];
    plan.both_ways_ = plan.size_;
    return plan;
  }

  /// A line for each step.
  friend std::string to_string(const Plan& plan) {
    std::string out;
    for (const PlanStep& step : plan) {
      out += detail::text(out.empty() ? "" : "\n", step.op, ": ");
      out += step.operand == PlanStep::inside
                 ? detail::text("inside, across ", step.from)
                 : detail::text("operand ", step.operand, " from ", step.from, " to ", step.to);
      out += step.collective == Collective::none ? ", locally" : detail::text(", by ", step.collective);
    }
    return out.empty() ? "no conversions" : out;
  }

 private:
  /// How `plan_of` fills one in.
  friend class detail::PlanWriter;

  std::array<PlanStep, 256> steps_{};  // Those of backward follow.
  std::size_t size_ = 0;
  std::size_t both_ways_ = 0;
};

namespace detail {

class PlanWriter {
 public:
  Plan plan;

  constexpr void add(const PlanStep& step) {
    require(plan.both_ways_ < plan.steps_.size(), "plan: over ", plan.steps_.size(),
            " steps. Ask about a part of the expression, or mark a value's further uses with reuse(x)");
    plan.steps_[plan.both_ways_++] = step;
  }

  constexpr void end_forward() { plan.size_ = plan.both_ways_; }

  /// The steps that `redistribute` takes along this route.
  constexpr void follow(std::string_view op, std::size_t operand, const Route& route) {
    const auto index = static_cast<int>(operand);
    if (!route.found) add({op, index, route.from, route.to, Collective::exchange});
    MeshSbp now = route.from;
    for (const int k : route) {
      const MeshSbp before = now;
      now[k] = route.to[k];
      add({op, index, before, now, route.collective(k)});
    }
  }
};

/// Appends the steps behind a tensor with SBP `S`: those that compute it, or those that take its gradient back.
template <class S>
struct StepsBehind {
  static constexpr void forward(PlanWriter& /*out*/) {}
  static constexpr void backward(PlanWriter& /*out*/) {}
};

template <class S, class From>
struct StepsBehind<Traced<S, ConvertedFrom<From>>> {
  static constexpr const Conversion& conversion() { return conversion_for<encode(From::value), encode(S::value)>; }
  static constexpr bool stays_global = GlobalSbp<From> && GlobalSbp<S>;
  static constexpr bool spreads = !GlobalSbp<From> && broadcast_axes(S::value) != 0;

  static constexpr void forward(PlanWriter& out) {
    StepsBehind<From>::forward(out);
    if (stays_global) out.follow("to_global", 0, conversion().forward);
    if (!GlobalSbp<From> && GlobalSbp<S>) out.add({"to_global", 0, From::value, S::value, Collective::metadata});
    if (spreads) out.add({"to_global", 0, From::value, S::value, Collective::broadcast});
  }

  static constexpr void backward(PlanWriter& out) {
    if (stays_global) out.follow("to_global", 0, conversion().backward);
    if (spreads) out.add({"to_global", 0, gradient_of(S::value), From::value, Collective::reduce});
    StepsBehind<From>::backward(out);
  }
};

template <class S, class From>
struct StepsBehind<Traced<S, MovedFrom<From>>> {
  static constexpr void forward(PlanWriter& out) {
    StepsBehind<From>::forward(out);
    out.add({"to_global", 0, From::value, S::value, Collective::exchange});
  }

  static constexpr void backward(PlanWriter& out) {
    out.add({"to_global", 0, gradient_of(S::value), gradient_of(From::value), Collective::exchange});
    StepsBehind<From>::backward(out);
  }
};

template <class Op>
concept ReducesOnlyInForward = !Op::reduces_in_backward;

/// Whether a tensor with this SBP is a weight or a placeholder, and no op's result.
template <class S>
inline constexpr bool is_given = !is_traced<S>;
template <class S>
inline constexpr bool is_given<Traced<S, void>> = true;

template <class S, class Op, class... Xs>
struct StepsBehind<Traced<S, Inference<Op, Xs...>>> {
  using Call = Inference<Op, Xs...>;
  static constexpr std::size_t arity = sizeof...(Xs);

  static constexpr void forward(PlanWriter& out) {
    if (!Call::accepts()) return;
    (StepsBehind<typename Xs::Sbp>::forward(out), ...);
    for (std::size_t i = 0; i < arity; ++i) out.follow(Op::name, i, Call::conversions[i]->forward);
    add_inside(out, true, Collective::all_gather);
    for (std::size_t i = 0; i < arity; ++i)
      if (is_updated(i)) out.follow(Op::name, i, find_route(Call::choice.operands[i], Call::given[i]));
  }

  static constexpr void backward(PlanWriter& out) {
    if (!Call::accepts() || !Call::Shards::differentiable) return;
    constexpr std::array<bool, arity> floating{FloatDtype<typename Xs::Dtype>...};
    constexpr std::array<bool, arity> is_weight{(is_given<typename Xs::Sbp> && Xs::axes >= 2)...};
    constexpr std::array<void (*)(PlanWriter&), arity> behind{&StepsBehind<typename Xs::Sbp>::backward...};
    for (std::size_t i = 0; i < arity; ++i)
      if (floating[i] && is_weight[i] && !SavesNoWeights<Op> &&
          gathered_for_batch(Call::given[i], Call::choice.operands[i], Call::choice.operands[0]) != 0)
        out.follow(Op::name, i, Call::conversions[i]->forward);
    add_inside(out, !ReducesOnlyInForward<Op>, Collective::all_reduce);
    for (std::size_t i = arity; i-- > 0;)
      if (floating[i] && !is_updated(i)) out.follow(Op::name, i, Call::conversions[i]->backward);
    for (std::size_t i = arity; i-- > 0;)
      if (floating[i] && !is_updated(i)) behind[i](out);
  }

 private:
  static constexpr bool is_updated(std::size_t operand) {
    return contains(Call::Shards::updated, static_cast<int>(operand));
  }

  /// `gathers_by` serves the op's `gathers_across`.
  static constexpr void add_inside(PlanWriter& out, [[maybe_unused]] bool reduces,
                                   [[maybe_unused]] Collective gathers_by) {
    const MeshSbp first = Call::choice.operands[0];
    const auto add_if_split = [&](AxisSet axes, Collective kind) {
      if (axes_splitting(first, axes) != 0) out.add({Op::name, PlanStep::inside, first, S::value, kind});
    };
    if constexpr (requires { Op::reduces_across; })
      add_if_split(reduces ? Op::reduces_across : 0, Collective::all_reduce);
    if constexpr (requires { Op::gathers_across; }) add_if_split(reduces ? Op::gathers_across : 0, gathers_by);
    if constexpr (requires { Op::exchanges_across; }) add_if_split(Op::exchanges_across, Collective::exchange);
    add_if_split(halo_axes_of<Op>(), Collective::exchange);
    if constexpr (requires { &Op::operand_boundary; }) add_if_split(axis_bit(Op::shifted_axis), Collective::exchange);
  }
};

template <class Y>
constexpr Plan make_plan() {
  static_assert(is_traced<typename Y::Sbp>,
                "plan_of needs an expression on placeholders. Write plan_of<decltype(relu(placeholder<X>()))>.");
  PlanWriter out;
  StepsBehind<typename Y::Sbp>::forward(out);
  out.end_forward();
  if (FloatDtype<typename Y::Dtype>) StepsBehind<typename Y::Sbp>::backward(out);
  return out.plan;
}

}  // namespace detail

/// Stands for a tensor of type `X` inside `plan_of<decltype(...)>`. It is never called.
template <AnyTensor X>
Tensor<typename X::Device, typename X::Dtype, typename X::Format, detail::Traced<typename X::Sbp, void>> placeholder();

/// The plan of any expression of ops and modules, yours too:
///
///     constexpr Plan plan = plan_of<decltype(relu(matmul(placeholder<A>(), placeholder<B>())))>;
///     static_assert(plan.count(Collective::all_reduce) == 1);
template <AnyTensor Y>
inline constexpr Plan plan_of = detail::make_plan<Y>();

}  // namespace tessera
