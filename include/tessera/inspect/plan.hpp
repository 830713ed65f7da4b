#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

#include <tessera/sbp/collective.hpp>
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
constexpr void add_step(Plan& plan, const PlanStep& step);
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
  /// Whether any step sends anything.
  [[nodiscard]] constexpr bool communicates() const { return count(Collective::none) < size_; }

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
  friend constexpr void detail::add_step(Plan& plan, const PlanStep& step);

  std::array<PlanStep, 64> steps_{};
  std::size_t size_ = 0;
};

namespace detail {

constexpr void add_step(Plan& plan, const PlanStep& step) {
  require(plan.size_ < plan.steps_.size(), "plan: over ", plan.steps_.size(),
          " steps. Ask about a part of the expression");
  plan.steps_[plan.size_++] = step;
}

constexpr void plan_conversion(Plan& plan, std::string_view op, int operand, MeshSbp from, const MeshSbp& to) {
  if (from.is_local() || to.is_local()) {
    if (!to.is_local()) add_step(plan, {op, operand, from, to, Collective::metadata});
    if (broadcast_axes(to) != 0) add_step(plan, {op, operand, from, to, Collective::broadcast});
    return;
  }
  const Route route = from.mesh_axes == to.mesh_axes ? find_route(from, to) : Route{};
  if (!route.found) add_step(plan, {op, operand, from, to, Collective::exchange});
  for (const int k : route) {
    MeshSbp next = from;
    next[k] = to[k];
    add_step(plan, {op, operand, from, next, collective_between(from[k], to[k])});
    from = next;
  }
}

/// Appends the steps behind a tensor with SBP `S`.
template <class S>
struct StepsBehind {
  static constexpr void add_to(Plan& /*plan*/) {}
};

template <class S, class From>
struct StepsBehind<Traced<S, ConvertedFrom<From>>> {
  static constexpr void add_to(Plan& plan) {
    StepsBehind<From>::add_to(plan);
    plan_conversion(plan, "to_global", 0, From::value, S::value);
  }
};

template <class S, class From>
struct StepsBehind<Traced<S, MovedFrom<From>>> {
  static constexpr void add_to(Plan& plan) {
    StepsBehind<From>::add_to(plan);
    add_step(plan, {"to_global", 0, From::value, S::value, Collective::exchange});
  }
};

template <class S, class Op, class... Xs>
struct StepsBehind<Traced<S, Inference<Op, Xs...>>> {
  static constexpr void add_to(Plan& plan) {
    using Call = Inference<Op, Xs...>;
    if (!Call::accepts()) return;
    (StepsBehind<typename Xs::Sbp>::add_to(plan), ...);
    for (std::size_t i = 0; i < sizeof...(Xs); ++i)
      plan_conversion(plan, Op::name, static_cast<int>(i), Call::given[i], Call::choice.operands[i]);
    const MeshSbp first = Call::choice.operands[0];
    const auto add_if_split = [&](AxisSet axes, Collective kind) {
      if (axes_splitting(first, axes) != 0) add_step(plan, {Op::name, PlanStep::inside, first, S::value, kind});
    };
    if constexpr (requires { Op::reduces_across; }) add_if_split(Op::reduces_across, Collective::all_reduce);
    if constexpr (requires { Op::gathers_across; }) add_if_split(Op::gathers_across, Collective::all_gather);
    if constexpr (requires { Op::exchanges_across; }) add_if_split(Op::exchanges_across, Collective::exchange);
    if constexpr (requires { &Op::operand_boundary; }) add_if_split(axis_bit(Op::shifted_axis), Collective::exchange);
    for (std::size_t i = 0; i < sizeof...(Xs); ++i)
      if (contains(Call::Shards::updated, static_cast<int>(i)))
        plan_conversion(plan, Op::name, static_cast<int>(i), Call::choice.operands[i], Call::given[i]);
  }
};

template <class Y>
constexpr Plan make_plan() {
  static_assert(is_traced<typename Y::Sbp>,
                "plan_of needs an expression on placeholders. Write plan_of<decltype(relu(placeholder<X>()))>.");
  Plan plan;
  StepsBehind<typename Y::Sbp>::add_to(plan);
  return plan;
}

}  // namespace detail

/// Stands for a tensor of type `X` inside `plan_of<decltype(...)>`. It is never called.
template <AnyTensor X>
Tensor<typename X::Device, typename X::Dtype, typename X::Format, detail::Traced<typename X::Sbp, void>> placeholder();

/// The plan of any expression of ops, yours too:
///
///     constexpr Plan plan = plan_of<decltype(relu(matmul(placeholder<A>(), placeholder<B>())))>;
///     static_assert(plan.count(Collective::all_reduce) == 1);
template <AnyTensor Y>
inline constexpr Plan plan_of = detail::make_plan<Y>();

}  // namespace tessera
