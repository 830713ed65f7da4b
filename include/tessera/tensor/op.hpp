#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/op/call.hpp>
#include <tessera/op/context.hpp>
#include <tessera/op/fault.hpp>
#include <tessera/op/kernels.hpp>
#include <tessera/op/shard.hpp>
#include <tessera/sbp/choice.hpp>
#include <tessera/sbp/route.hpp>
#include <tessera/sbp/signatures.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {

/// The protocol that every op follows, ours and yours. An op is a small object with its options and what it saves:
///
///     static constexpr std::string_view name;
///     static constexpr Signatures<Arity> signatures();
///     Shape<N> shape(const Shape<Ni>&...) const;                               // global shapes; throws if they misfit
///     void forward(const OpContext&, Result& y, const Operand&... x);          // writes all of y
///     void backward(const OpContext&, const Result& dy, Operand&... dx) const; // writes all of each dx that is set
///
/// `Result` and the `Operand`s are `Shard` types. Operands arrive in the formats that `forward` names, under one of the
/// signatures, so both functions are plain one-device code. Without `backward` the result requires no gradient.
///
/// With `static constexpr bool broadcasts = true`, an operand of extent 1 on a split axis is used whole. An op that
/// shifts indices along an axis that it lets stay split names it `shifted_axis`, and maps boundaries along it with
/// either `result_boundary(first_operand_boundary)` or `operand_boundary(operand, result_boundary)`. An op that
/// uses the context's collectives says over which axes, as `reduces_across` or `gathers_across`, for `plan_of`. An op
/// that needs whole heads or the like names the result's `grouped_axis`, and says how many `groups(extent)` it has.
///
/// With `static constexpr bool floating_only = true`, a call whose result would not be floating-point is refused.
///
/// With `static constexpr bool reshapes = true`, the result's shard is the operand's elements in the same order. It
/// shares their memory until one of the two is written, so `forward` and `backward` have nothing to do.
///
/// With `static constexpr bool overwrites = true`, an op in place does not read its first operand.
///
/// An op that averages over samples says how many, so that micro-batches get their weights. `mean_count(shapes...)`
/// gives a number, or else `mean_count(context)` gives a `double` shard without axes that forward has filled.
///
/// A split parameter that is gathered for forward is gathered again for backward, so keep it as a shard, not a pointer.
/// An op whose backward reads none spares that with `static constexpr bool saves_weights = false`.
template <class Op>
concept Operation = requires {
  { Op::name } -> std::convertible_to<std::string_view>;
  Op::signatures();
  &Op::forward;
} && std::movable<Op>;

namespace detail {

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

  /// The op may point a gradient at other memory, so each is read back.
  void fill(const OpContext& context, const Result& dy, ArrayPtr* out, Operands... dx) {
    op_.backward(context, dy, dx...);
    ((*out++ = array_ptr_of(dx)), ...);
  }

  Op op_;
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

/// An op with the shard types of its `forward`. Nothing from here on depends on SBP types.
template <class Op, class Y, class... Xs>
struct TypedOp {
  using Result = Y;
  static constexpr std::size_t arity = sizeof...(Xs);
  using Variables = std::array<VariablePtr, arity>;

  static constexpr bool has_signatures = requires {
    { Op::signatures() } -> std::same_as<Signatures<arity>>;
  };
  static constexpr bool has_shape_rule = requires(Op& op, const Shape<Xs::axes>&... shapes) {
    { op.shape(shapes...) } -> std::convertible_to<Shape<Y::axes>>;
  };
  static constexpr bool may_differentiate = FloatDtype<typename Y::Dtype> && (FloatDtype<typename Xs::Dtype> || ...);
  static constexpr bool differentiable = may_differentiate && requires(Op& op, const OpContext& context, const Y& dy,
                                                                       Xs&... dx) { op.backward(context, dy, dx...); };

  template <class... Given>
  static constexpr bool takes_devices = (std::same_as<typename Xs::Device, typename Given::Device> && ...);
  template <class... Given>
  static constexpr bool takes_dtypes = (std::same_as<typename Xs::Dtype, typename Given::Dtype> && ...);
  template <class... Given>
  static constexpr bool takes_axes = ((Xs::axes == Given::axes) && ...);

  [[gnu::noinline]] static VariablePtr run(Op& op, Variables operands, const ChosenSbps& sbps, bool in_place) {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      const Dims shape = op.shape(operands[I]->array->shape().template as_shape<Xs::axes>()...);
      OpCall call = begin(op, operands, sbps, shape, in_place);
      if (call.runs_here()) {
        Y result(call.result());
        op.forward(call.context(), result, Xs(operands[I]->array)...);
      }
      if constexpr (differentiable) {
        if (call.needs_gradient()) {
          report_count(op, call, operands[I]->array->shape().template as_shape<Xs::axes>()...);
          return call.finish(PullbackPtr(new TypedPullback<Op, Y, Xs...>(call, std::move(op))));
        }
      }
      return call.finish(nullptr);
    }(std::index_sequence_for<Xs...>{});
  }

 private:
  static constexpr std::array<const Dims*, arity> orders{&order_of<typename Xs::Format>...};
  static constexpr OpInfo info{Op::name,
                               Broadcasts<Op>,
                               differentiable,
                               !SavesNoWeights<Op>,
                               Reshapes<Op>,
                               Overwrites<Op>,
                               LinearOperands::of(Op::signatures()),
                               &elements_of<typename Y::Device, typename Y::Dtype>,
                               &order_of<typename Y::Format>,
                               orders};

  static void report_count(const Op& op, OpCall& call, const Shape<Xs::axes>&... shapes) {
    if constexpr (requires { op.mean_count(shapes...); }) {
      call.set_count(static_cast<double>(op.mean_count(shapes...)));
    } else if constexpr (requires { op.mean_count(call.context()); }) {
      const std::optional<Shard<typename Y::Device, double, Contiguous<0>>> count = op.mean_count(call.context());
      if (count) call.set_count(elements_of<typename Y::Device, double>, array_ptr_of(*count));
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

template <class Op, class Owner, AnyShard Y, AnyShard... Xs>
TypedOp<Op, Y, Xs...> typed_op(void (Owner::*)(const OpContext&, Y&, const Xs&...));
template <class Op, class Owner, AnyShard Y, AnyShard... Xs>
TypedOp<Op, Y, Xs...> typed_op(void (Owner::*)(const OpContext&, Y&, const Xs&...) const);
template <class Op, AnyShard Y, AnyShard... Xs>
TypedOp<Op, Y, Xs...> typed_op(void (*)(const OpContext&, Y&, const Xs&...));

template <class Op>
using Typed = decltype(typed_op<Op>(&Op::forward));

/// Whether the SBPs can meet in one op: all on meshes with as many axes, or `Local` beside nothing but `Broadcast`.
template <std::size_t Arity>
constexpr bool local_mixes_well(const std::array<MeshSbp, Arity>& given) {
  bool any_local = false;
  bool all_whole = true;
  for (const MeshSbp& each : given) {
    any_local = any_local || each.is_local();
    all_whole = all_whole && is_whole(each);
  }
  return !any_local || all_whole;
}

template <std::size_t Arity>
constexpr bool meshes_agree(const std::array<MeshSbp, Arity>& given) {
  int mesh_axes = 0;
  for (const MeshSbp& each : given) {
    if (each.is_local()) continue;
    if (mesh_axes != 0 && each.mesh_axes != mesh_axes) return false;
    mesh_axes = each.mesh_axes;
  }
  return true;
}

/// What the compiler works out for an op on tensors `Xs`, and the mistakes that it refuses.
template <class Op, class... Xs>
struct Inference {
  using Shards = Typed<Op>;
  static constexpr std::array<MeshSbp, sizeof...(Xs)> given{sbp_of<Xs>...};

  static constexpr Choice<sizeof...(Xs)> choice = choose(Op::signatures(), given);
  using Result =
      Tensor<typename Shards::Result::Device, typename Shards::Result::Dtype, typename Shards::Result::Format,
             TracedLike<PolicyOf<encode(choice.result)>, Inference, typename Xs::Sbp...>>;

  /// Fails to compile at the first mistake. An assertion of the class itself would make clang discard the class, and
  /// bury the sentence under what follows from that.
  static constexpr bool accepts() {
    constexpr bool devices = Shards::template takes_devices<Xs...>;
    constexpr bool floating = !FloatingOnly<Op> || FloatDtype<typename Shards::Result::Dtype>;
    constexpr bool dtypes = Shards::template takes_dtypes<Xs...>;
    constexpr bool axes = Shards::template takes_axes<Xs...>;
    constexpr bool mixes = local_mixes_well(given);
    constexpr bool meshes = meshes_agree(given);
    if constexpr (!devices) {
      static_assert(devices, "The operands are on different devices. Move one with to_device<D>(x).");
    } else if constexpr (!floating) {
      static_assert(floating, "This op needs a floating-point tensor. Use cast<float>(x) first.");
    } else if constexpr (!dtypes) {
      static_assert(dtypes,
                    "An operand has the wrong dtype, and dtypes never mix silently. Convert it with cast<T>(x); labels "
                    "and indices are std::int64_t.");
    } else if constexpr (!axes) {
      static_assert(axes,
                    "An operand has the wrong number of axes for this op. Reshape it with unsqueeze, squeeze, flatten "
                    "or unflatten.");
    } else if constexpr (!mixes) {
      static_assert(mixes,
                    "A Local tensor mixes only with Broadcast ones. Use to_local(x) or to_global<Sbp>(x, placement).");
    } else {
      static_assert(
          meshes, "The operands are on meshes with different numbers of axes. Move one with to_global<Sbp>(x, mesh).");
    }
    return devices && floating && dtypes && axes && mixes && meshes;
  }

  static constexpr bool communicates() {
    for (std::size_t i = 0; i < given.size(); ++i)
      if (detail::communicates(given[i], choice.operands[i])) return true;
    return false;
  }

  static VariablePtr run(Op& op, bool in_place, const Xs&... operands) {
    return Shards::run(op, {variable_of(operands)...}, {choice.operands, choice.result}, in_place);
  }
};

template <class Op, std::size_t Operands>
constexpr OpFault fault_of() {
  if constexpr (!requires { std::string_view(Op::name); }) {
    return OpFault::name;
  } else if constexpr (!requires { typename Typed<Op>; }) {
    return OpFault::forward;
  } else if constexpr (!Typed<Op>::has_signatures) {
    return OpFault::signatures;
  } else if constexpr (!Typed<Op>::has_shape_rule) {
    return OpFault::shape;
  } else if constexpr (Typed<Op>::may_differentiate && !Typed<Op>::differentiable && requires { &Op::backward; }) {
    return OpFault::backward;
  } else {
    return Typed<Op>::arity == Operands ? OpFault::none : OpFault::operands;
  }
}

/// A class, because nvcc rejects variadic ops whose return type has this condition in it.
template <class Op, class... Xs>
struct CheckedOp {
  static constexpr OpFault fault = fault_of<Op, sizeof...(Xs)>();
  using Type = std::conditional_t<fault == OpFault::none, Inference<Op, Xs...>, FaultyOp<fault, Xs...>>;
};

template <class Op, class... Xs>
using InferenceFor = typename CheckedOp<Op, Xs...>::Type;

}  // namespace detail

/// The shard of a tensor type.
template <AnyTensor X>
using ShardOf = Shard<typename X::Device, typename X::Dtype, typename X::Format>;

/// The tensor type that the `Operation` `Op` gives for operands `Xs`.
template <std::movable Op, AnyTensor... Xs>
using OpResult = typename detail::InferenceFor<Op, Xs...>::Result;

/// Runs an op: converts the operands to the signature that the compiler chose, calls forward, and records backward.
/// If `Op` is no `Operation`, the error says what it lacks.
template <std::movable Op, AnyTensor... Xs>
OpResult<Op, Xs...> apply(Op op, const Xs&... operands) {
  using Inferred = detail::InferenceFor<Op, Xs...>;
  if constexpr (Inferred::accepts()) {
    return OpResult<Op, Xs...>(Inferred::run(op, false, operands...));
  } else {
    return OpResult<Op, Xs...>(detail::VariablePtr());
  }
}

/// Runs an elementwise op with `x` as its first operand and its result.
template <std::movable Op, AnyTensor X, AnyTensor... Xs>
X& apply_(Op op, X& x, const Xs&... others) {
  using Inferred = detail::InferenceFor<Op, X, Xs...>;
  if constexpr (Inferred::accepts()) {
    constexpr bool converts_nothing = std::same_as<typename Inferred::Result, X> &&
                                      Inferred::choice.operands[0] == detail::sbp_of<X> && !Inferred::communicates();
    static_assert(converts_nothing,
                  "An in-place op never converts, and this one would have to. Use the op without the underscore, or "
                  "call to_global first.");
    if constexpr (converts_nothing) Inferred::run(op, true, x, others...);
  }
  return x;
}

}  // namespace tessera
