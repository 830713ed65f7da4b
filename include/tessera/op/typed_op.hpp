#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include <tessera/op/call.hpp>
#include <tessera/op/context.hpp>
#include <tessera/op/several_results.hpp>
#include <tessera/op/shard.hpp>
#include <tessera/op/updated_operands.hpp>
#include <tessera/sbp/choice.hpp>
#include <tessera/sbp/signatures.hpp>

// Joins an op's own functions, which take typed shards, to `OpCall`, which works below the types.

namespace tessera::detail {

// An op may point a shard that it should write at other memory, by `share` or by assignment. Each of these two takes
// the array that the op was `given`, and the one that it `left` in the shard.

inline void check_replacement(std::string_view op, const Array& given, const Array& left) {
  require(left.box.shape == given.box.shape, op, ": a shard of ", given.box.shape, " was replaced with one of ",
          left.box.shape, ". Take the shape from the shard that it replaces");
}

/// A result or an updated operand keeps its own memory, so the values are copied.
[[gnu::noinline]] inline void keep_written(std::string_view op, const Array& given, const ArrayPtr& left) {
  if (!left || left->storage == given.storage) return;
  check_replacement(op, given, *left);
  copy_shard(given, *left);
}

/// A gradient takes the other memory, and keeps its layout.
[[gnu::noinline]] inline void keep_gradient(std::string_view op, ArrayPtr& given, const ArrayPtr& left) {
  if (!given || left == given) return;
  if (left) check_replacement(op, *given, *left);
  given = !left || left->layout.same_as(given->layout) ? left : make_array(given->layout, left->storage);
}

template <class Op, class Result, class... Operands>
class TypedPullback final : public OpPullback {
 public:
  TypedPullback(OpCall& call, Op&& op) : OpPullback(call), op_(std::move(op)) {}

  [[nodiscard]] unsigned added_gradients() const override {
    if constexpr (requires { Op::added_gradients; }) return Op::added_gradients;
    return 0;
  }

 private:
  void backward(const OpContext& context, const ArrayPtr& gradient, std::span<ArrayPtr> gradients) override {
    [&]<std::size_t... I>(std::index_sequence<I...>) {
      fill(context, Result(gradient), gradients.data(), Operands(gradients[I])...);
    }(std::index_sequence_for<Operands...>{});
  }

  void fill(const OpContext& context, const Result& dy, ArrayPtr* out, Operands... dx) {
    op_.backward(context, dy, dx...);
    (keep_gradient(Op::name, *out++, array_ptr_of(dx)), ...);
  }

  Op op_;
};

template <class Op, class Results, class... Operands>
class SeveralResultsPullback final : public OpPullback {
 public:
  SeveralResultsPullback(OpCall& call, Op&& op, Shared<ResultGradients> gradients)
      : OpPullback(call), op_(std::move(op)), gradients_(std::move(gradients)) {}

  void run(ArrayPtr /*none*/, std::span<ArrayPtr> operand_gradients) override {
    taken_ = gradients_->take();
    const ArrayPtr* any = taken_.begin();
    while (!*any) ++any;
    OpPullback::run(*any, operand_gradients);
    taken_ = {};
  }

 private:
  void backward(const OpContext& context, const ArrayPtr& /*any*/, std::span<ArrayPtr> gradients) override {
    [&]<std::size_t... I>(std::index_sequence<I...>) {
      fill(context, gradients.data(), Operands(gradients[I])...);
    }(std::index_sequence_for<Operands...>{});
  }

  void fill(const OpContext& context, ArrayPtr* out, Operands... dx) {
    const auto dy = Results::shards(taken_.data());
    op_.backward(context, dy, dx...);
    (keep_gradient(Op::name, *out++, array_ptr_of(dx)), ...);
  }

  Op op_;
  Shared<ResultGradients> gradients_;
  List<ArrayPtr> taken_;
};

/// What `forward` writes: one shard, or a tuple of them.
template <class Y>
struct ResultShards {
  using First = Y;
  using Shapes = Shape<Y::axes>;
  using Variables = VariablePtr;
  static constexpr std::size_t count = 1;
  static constexpr bool any_floating = FloatDtype<typename Y::Dtype>;

  static void keep(std::string_view op, const ArrayPtr* given, const Y& left) {
    keep_written(op, **given, array_ptr_of(left));
  }
};

template <class Y, class... Ys>
struct ResultShards<std::tuple<Y, Ys...>> {
  using First = Y;
  using Shapes = std::tuple<Shape<Y::axes>, Shape<Ys::axes>...>;
  using Variables = std::tuple<VariablePtr, std::conditional_t<true, VariablePtr, Ys>...>;
  static constexpr std::size_t count = 1 + sizeof...(Ys);
  static constexpr bool any_floating = (FloatDtype<typename Y::Dtype> || ... || FloatDtype<typename Ys::Dtype>);

  /// Of all but the first, without a mesh so far.
  static std::array<Layout, count - 1> further_layouts(std::string_view op, const Shapes& shapes,
                                                       const std::array<MeshSbp, count>& sbps) {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      (check_shape(op, std::get<I + 1>(shapes)), ...);
      return std::array{layout_of<typename Ys::Device, typename Ys::Dtype, typename Ys::Format>(
          {std::get<I + 1>(shapes), nullptr, sbps[I + 1]})...};
    }(std::index_sequence_for<Ys...>{});
  }

  static std::tuple<Y, Ys...> shards(const ArrayPtr* arrays) {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return std::tuple<Y, Ys...>(Y(arrays[0]), Ys(arrays[I + 1])...);
    }(std::index_sequence_for<Ys...>{});
  }

  static void keep(std::string_view op, const ArrayPtr* given, const std::tuple<Y, Ys...>& left) {
    std::apply([&](const auto&... each) { (keep_written(op, **given++, array_ptr_of(each)), ...); }, left);
  }

  static Variables record(const NodePtr& op, const Shared<ResultGradients>& gradients, const ArrayPtr* arrays) {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return Variables{record_one_result(op, gradients, I, arrays[I])...};
    }(std::make_index_sequence<count>{});
  }
};

template <class Op>
concept Broadcasts = Op::broadcasts;

template <class Op>
concept FloatingOnly = Op::floating_only;

template <class Op>
concept Reshapes = Op::reshapes;

template <class Op>
concept Overwrites = Op::overwrites;

template <class Op>
concept SavesNoWeights = !Op::saves_weights;

template <class Op>
constexpr AxisSet halo_axes_of() {
  if constexpr (requires { Op::halo_axes; }) {
    return Op::halo_axes;
  } else {
    return 0;
  }
}

/// An op with the shard types of its `forward`. Nothing from here on depends on SBP types. Bit i of `Updated`
/// says that `forward` writes operand i.
template <class Op, class Y, unsigned Updated, class... Xs>
struct TypedOp {
  using Result = Y;
  using Results = ResultShards<Y>;
  static constexpr unsigned updated = Updated;
  static constexpr std::size_t arity = sizeof...(Xs);
  using Variables = std::array<VariablePtr, arity>;

  static constexpr bool has_signatures = requires {
    { Op::signatures() } -> std::same_as<Signatures<arity, Results::count>>;
  };
  static constexpr bool has_shape_rule = requires(Op& op, const Shape<Xs::axes>&... shapes) {
    { op.shape(shapes...) } -> std::convertible_to<typename Results::Shapes>;
  };
  static constexpr bool may_differentiate = Results::any_floating && (FloatDtype<typename Xs::Dtype> || ...);
  static constexpr bool differentiable = may_differentiate && requires(Op& op, const OpContext& context, const Y& dy,
                                                                       Xs&... dx) { op.backward(context, dy, dx...); };

  template <class... Given>
  static constexpr bool takes_devices = (std::same_as<typename Xs::Device, typename Given::Device> && ...);
  template <class... Given>
  static constexpr bool takes_dtypes = (std::same_as<typename Xs::Dtype, typename Given::Dtype> && ...);
  template <class... Given>
  static constexpr bool takes_axes = ((Xs::axes == Given::axes) && ...);

  [[gnu::noinline]] static typename Results::Variables run(Op& op, Variables operands,
                                                           const Choice<arity, Results::count>& choice,
                                                           std::span<const Conversion* const> conversions,
                                                           bool in_place) {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      const typename Results::Shapes shapes = op.shape(operands[I]->array->shape().template as_shape<Xs::axes>()...);
      [[maybe_unused]] const Updates updates(Op::name, Updated, operands);
      if constexpr (Results::count == 1) {
        OpCall call = begin(op, operands, {choice.operands, conversions, choice.results[0]}, shapes, in_place);
        if constexpr (Updated != 0) updates.prepare();
        if (call.runs_here()) {
          Y result(call.result());
          forward(op, call.context(), &call.result(), result, Xs(operands[I]->array)...);
        }
        if constexpr (Updated != 0) updates.write_back();
        if constexpr (differentiable) {
          if (call.needs_gradient()) {
            report_count(op, call, operands[I]->array->shape().template as_shape<Xs::axes>()...);
            return call.finish(PullbackPtr(new TypedPullback<Op, Y, Xs...>(call, std::move(op))));
          }
        }
        return call.finish(nullptr);
      } else {
        auto further = Results::further_layouts(Op::name, shapes, choice.results);
        OpCall call =
            begin(op, operands, {choice.operands, conversions, choice.results[0], further}, std::get<0>(shapes), false);
        List<ArrayPtr> arrays{call.result()};
        for (const Layout& layout : further) arrays.push_back(make_array(layout))->note_use();
        if constexpr (Updated != 0) updates.prepare();
        if (call.runs_here()) {
          Y results = Results::shards(arrays.data());
          forward(op, call.context(), arrays.data(), results, Xs(operands[I]->array)...);
        }
        if constexpr (Updated != 0) updates.write_back();
        if constexpr (differentiable) {
          if (call.needs_gradient()) {
            report_count(op, call, operands[I]->array->shape().template as_shape<Xs::axes>()...);
            const auto gradients = Shared<ResultGradients>::make(arrays);
            PullbackPtr pullback(new SeveralResultsPullback<Op, Results, Xs...>(call, std::move(op), gradients));
            return Results::record(call.finish(std::move(pullback))->node, gradients, arrays.data());
          }
        }
        return Results::record(nullptr, nullptr, arrays.data());
      }
    }(std::index_sequence_for<Xs...>{});
  }

 private:
  using First = typename Results::First;
  using Updates = std::conditional_t<Updated != 0, UpdatedOperands, NoUpdatedOperands>;

  [[gnu::always_inline]] static void forward(Op& op, const OpContext& context, const ArrayPtr* results, Y& y,
                                             Xs&&... operands) {
    if constexpr (Updated == 0) {
      op.forward(context, y, operands...);
      Results::keep(Op::name, results, y);
    } else {
      const List<ArrayPtr> arrays{array_ptr_of(operands)...};
      op.forward(context, y, operands...);
      Results::keep(Op::name, results, y);  // First, since a result may share an operand's old values.
      const ArrayPtr* given = arrays.data();
      (keep_written(Op::name, **given++, array_ptr_of(operands)), ...);
    }
  }

  static constexpr std::array<const Dims*, arity> orders{&order_of<typename Xs::Format>...};
  static constexpr OpInfo info{Op::name,
                               Broadcasts<Op>,
                               differentiable,
                               !SavesNoWeights<Op>,
                               Reshapes<Op>,
                               Overwrites<Op>,
                               halo_axes_of<Op>(),
                               LinearOperands::of(Op::signatures()),
                               &elements_of<typename First::Device, typename First::Dtype>,
                               &order_of<typename First::Format>,
                               orders};

  static void report_count(const Op& op, OpCall& call, const Shape<Xs::axes>&... shapes) {
    if constexpr (requires { op.mean_count(shapes...); }) {
      call.set_count(static_cast<double>(op.mean_count(shapes...)));
    } else if constexpr (requires { op.mean_count(call.context()); }) {
      const std::optional<Shard<typename First::Device, double, Contiguous<0>>> count = op.mean_count(call.context());
      if (count) call.set_count(elements_of<typename First::Device, double>, array_ptr_of(*count));
    }
  }

  static OpCall begin(const Op& op, Variables& operands, const ChosenSbps& sbps, const Dims& shape, bool in_place) {
    if constexpr (requires { op.result_boundary(0); }) {
      const auto function = [&](std::int64_t cut) { return op.result_boundary(cut); };
      const FunctionRef<std::int64_t(std::int64_t)> erased = function;
      return {info, sbps, shape, {Op::shifted_axis, &erased, nullptr}, operands, in_place};
    } else if constexpr (requires { op.operand_boundary(0, 0); }) {
      const auto function = [&](std::size_t operand, std::int64_t cut) { return op.operand_boundary(operand, cut); };
      const FunctionRef<std::int64_t(std::size_t, std::int64_t)> erased = function;
      return {info, sbps, shape, {Op::shifted_axis, nullptr, &erased}, operands, in_place};
    } else if constexpr (requires { op.groups(Op::grouped_axis); }) {
      return {info,     sbps,    shape, {.axis = Op::grouped_axis, .groups = op.groups(shape[Op::grouped_axis])},
              operands, in_place};
    } else {
      return {info, sbps, shape, {}, operands, in_place};
    }
  }
};

template <class S>
concept AnyShard = std::same_as<S, Shard<typename S::Device, typename S::Dtype, typename S::Format>>;

template <class Y>
inline constexpr bool is_result = AnyShard<Y>;
template <class... Ys>
inline constexpr bool is_result<std::tuple<Ys...>> = sizeof...(Ys) > 1 && (AnyShard<Ys> && ...);

template <class Y, class... Xs>
concept ForwardArguments = is_result<Y> && (AnyShard<std::remove_const_t<Xs>> && ...);

constexpr unsigned bits_of(std::initializer_list<bool> flags) {
  unsigned bits = 0;
  int i = 0;
  for (const bool flag : flags) bits |= static_cast<unsigned>(flag) * axis_bit(i++);
  return bits;
}

template <class Op, class Y, class... Xs>
struct TypedFor {
  static constexpr unsigned updated = bits_of({!std::is_const_v<Xs>...});
  using Type = TypedOp<Op, Y, updated, std::remove_const_t<Xs>...>;
};

template <class Op, class Owner, class Y, class... Xs>
  requires ForwardArguments<Y, Xs...>
TypedFor<Op, Y, Xs...> typed_op(void (Owner::*)(const OpContext&, Y&, Xs&...));
template <class Op, class Owner, class Y, class... Xs>
  requires ForwardArguments<Y, Xs...>
TypedFor<Op, Y, Xs...> typed_op(void (Owner::*)(const OpContext&, Y&, Xs&...) const);
template <class Op, class Y, class... Xs>
  requires ForwardArguments<Y, Xs...>
TypedFor<Op, Y, Xs...> typed_op(void (*)(const OpContext&, Y&, Xs&...));

template <class Op>
using Typed = typename decltype(typed_op<Op>(&Op::forward))::Type;

}  // namespace tessera::detail
