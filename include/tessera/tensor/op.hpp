#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include <tessera/op/context.hpp>
#include <tessera/op/fault.hpp>
#include <tessera/op/kernels.hpp>
#include <tessera/op/shard.hpp>
#include <tessera/op/typed_op.hpp>
#include <tessera/sbp/choice.hpp>
#include <tessera/sbp/conversion.hpp>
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
/// For several results, `Result` is a `std::tuple` of shards, `shape` gives a tuple of shapes, and `signatures` gives
/// `Signatures<Arity, Results>`. `apply` then returns a tuple of tensors. In `backward`, the gradient of a result that
/// the loss did not use is zeros, and that of one which is not floating-point is not set.
///
/// An operand that `forward` takes without `const` is state that it updates, such as a running mean. The caller's
/// tensor gets the new values, under whatever SBP it has, and no gradient. A step that loss scaling skips undoes the
/// update, and `recompute` repeats the call on a copy of the old values.
///
/// With `static constexpr bool broadcasts = true`, an operand of extent 1 on a split axis is used whole. An op that
/// shifts indices along an axis that it lets stay split names it `shifted_axis`, and maps boundaries along it with
/// either `result_boundary(first_operand_boundary)` or `operand_boundary(operand, result_boundary)`. An op that
/// uses the context's collectives says over which axes, as `reduces_across` or `gathers_across`, for `plan_of`, and one
/// that sends elements to other ranks as `exchanges_across`. A plan expects a reduction in backward too, unless
/// `reduces_in_backward` is false. An op that needs whole heads or the like names the
/// result's `grouped_axis`, and says how many `groups(extent)` it has.
///
/// An op that reads around each element along axes that may be split names them as `halo_axes`, and fetches what it
/// needs with a `kit::Halo`. Along those the extents need not match. The result is balanced if the first operand is,
/// and otherwise has its boundaries, to scale.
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

template <std::size_t Arity>
constexpr bool updates_stay_equal(const std::array<MeshSbp, Arity>& given, unsigned updated) {
  bool any_local = false;
  bool updates_global = false;
  for (std::size_t i = 0; i < Arity; ++i) {
    any_local = any_local || given[i].is_local();
    updates_global = updates_global || (contains(updated, static_cast<int>(i)) && !given[i].is_local());
  }
  return !any_local || !updates_global;
}

template <class Op, class... Xs>
struct Inference;

template <class Op, class... Xs>
inline constexpr auto choice_for = choose(Op::signatures(), std::array<MeshSbp, sizeof...(Xs)>{sbp_of<Xs>...});

template <class Op, class... Xs, std::size_t... I>
constexpr std::array<const Conversion*, sizeof...(Xs)> conversions_of(std::index_sequence<I...> /*operands*/) {
  return {&conversion_for<encode(sbp_of<Xs>), encode(choice_for<Op, Xs...>.operands[I])>...};
}

/// The tensor type of result `Index` of a call, whose shard is `Y`; or the tuple of all.
template <class Y, std::size_t Index, class Op, class... Xs>
struct ResultType {
  static constexpr int code = encode(choice_for<Op, Xs...>.results[Index]);
  using Type = Tensor<typename Y::Device, typename Y::Dtype, typename Y::Format,
                      TracedLike<PolicyOf<code>, Inference<Op, Xs...>, typename Xs::Sbp...>>;
};

template <class Ys, class Indices, class Op, class... Xs>
struct ResultTuple;
template <class... Ys, std::size_t... Index, class Op, class... Xs>
struct ResultTuple<std::tuple<Ys...>, std::index_sequence<Index...>, Op, Xs...> {
  using Type = std::tuple<typename ResultType<Ys, Index, Op, Xs...>::Type...>;
};

template <class... Ys, class Op, class... Xs>
struct ResultType<std::tuple<Ys...>, 0, Op, Xs...>
    : ResultTuple<std::tuple<Ys...>, std::index_sequence_for<Ys...>, Op, Xs...> {};

/// What the compiler works out for an op on tensors `Xs`, and the mistakes that it refuses.
template <class Op, class... Xs>
struct Inference {
  using Shards = Typed<Op>;
  static constexpr std::array<MeshSbp, sizeof...(Xs)> given{sbp_of<Xs>...};

  static constexpr auto choice = choice_for<Op, Xs...>;
  static constexpr std::array<const Conversion*, sizeof...(Xs)> conversions =
      conversions_of<Op, Xs...>(std::index_sequence_for<Xs...>{});
  using Result = typename ResultType<typename Shards::Result, 0, Op, Xs...>::Type;

  /// Fails to compile at the first mistake. An assertion of the class itself would make clang discard the class, and
  /// bury the sentence under what follows from that.
  static constexpr bool accepts() {
    constexpr bool devices = Shards::template takes_devices<Xs...>;
    constexpr bool floating = !FloatingOnly<Op> || Shards::Results::any_floating;
    constexpr bool dtypes = Shards::template takes_dtypes<Xs...>;
    constexpr bool axes = Shards::template takes_axes<Xs...>;
    constexpr bool mixes = local_mixes_well(given);
    constexpr bool meshes = meshes_agree(given);
    constexpr bool updates = Shards::updated == 0 || updates_stay_equal(given, Shards::updated);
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
    } else if constexpr (!updates) {
      static_assert(
          updates,
          "Each rank would update this global operand from its own Local data. Make both global, or both Local.");
    } else {
      static_assert(
          meshes, "The operands are on meshes with different numbers of axes. Move one with to_global<Sbp>(x, mesh).");
    }
    return devices && floating && dtypes && axes && mixes && updates && meshes;
  }

  static constexpr bool communicates() {
    for (std::size_t i = 0; i < given.size(); ++i)
      if (detail::communicates(given[i], choice.operands[i])) return true;
    return false;
  }

  static typename Shards::Results::Variables run(Op& op, bool in_place, const Xs&... operands) {
    return Shards::run(op, {variable_of(operands)...}, choice, conversions, in_place);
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
  } else if constexpr (Typed<Op>::Results::count > 1 && (Reshapes<Op> || requires { Op::shifted_axis; })) {
    return OpFault::one_result;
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

/// The tensor type that the `Operation` `Op` gives for operands `Xs`, or the tuple of them for several results.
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
    __builtin_unreachable();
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
