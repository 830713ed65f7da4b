#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include <tessera/core/on_demand.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/op/deferred_check.hpp>
#include <tessera/ops/attention_masks.hpp>
#include <tessera/tensor/op.hpp>

// Masks are the last five operands of an op of attention, in the order of `AttentionMasks`. Which of them there are,
// and which broadcast, is known only at run time. So they have no say in the signature, and are fitted to it.

namespace tessera::detail {

inline constexpr std::size_t mask_count = 5;
inline constexpr std::array<std::string_view, mask_count> mask_names{"mask", "bias", "key_lengths", "documents",
                                                                     "query_offsets"};

/// The masks' shards. Those that were not given are not set.
template <class D, class T>
struct MaskShards {
  using Mask = Shard<D, bool, Contiguous<4>>;
  using Bias = Shard<D, T, Contiguous<4>>;
  using PerSample = Shard<D, std::int64_t, Contiguous<1>>;
  using Documents = Shard<D, std::int64_t, Contiguous<2>>;

  /// `Op<Arguments..., the five types>`.
  template <template <class, class, bool, class...> class Op, bool Flag>
  using Masked = Op<D, T, Flag, Mask, Bias, PerSample, Documents, PerSample>;

  Mask mask{};
  Bias bias{};
  PerSample lengths{};
  Documents documents{};
  PerSample offsets{};

  /// Bit i of `given` says whether there is mask i. `scores` is [batch, heads, queries, keys].
  static void check_shapes(std::string_view op, unsigned given, const Shape<4>& scores, const Dims& mask,
                           const Dims& bias, const Dims& lengths, const Dims& documents, const Dims& offsets) {
    const std::array shapes{mask, bias, lengths, documents, offsets};
    for (std::size_t i = 0; i < mask_count; ++i) {
      if (!contains(given, static_cast<int>(i))) continue;
      const Dims& shape = shapes[i];
      if (i >= 2) {
        const Dims wanted = i == 3 ? Dims{scores[0], scores[3]} : Dims{scores[0]};
        require(shape == wanted, op, ": ", mask_names[i], " is ", shape, ", but the scores are ", scores, ". Give ",
                wanted);
        continue;
      }
      bool fits = shape[0] == scores[0] || (shape[0] > 0 && scores[0] % shape[0] == 0);
      for (int axis = 1; axis < 4; ++axis) fits = fits && (shape[axis] == 1 || shape[axis] == scores[axis]);
      require(fits, op, ": the ", mask_names[i], " ", shape, " does not broadcast to [batch, heads, queries, keys], ",
              scores, ". Give each axis that extent or 1; the first may also be a divisor");
    }
    require(!contains(given, 3) || scores[2] <= scores[3], op, ": documents number the ", scores[3],
            " keys, so they do not cover ", scores[2], " queries. Give a mask instead");
  }

  void check_values(std::string_view op, std::int64_t queries, std::int64_t keys) const {
    if (lengths)
      check_extremes<std::int64_t>(lengths, [=](std::int64_t least, std::int64_t most) {
        require(least >= 0 && most <= keys, op, ": key_lengths has ", least < 0 ? least : most, ". Give 0 to the ",
                keys, " keys");
      });
    if (offsets)
      check_extremes<std::int64_t>(offsets, [=](std::int64_t least, std::int64_t most) {
        require(least >= 0 && most <= keys - queries, op, ": query_offsets has ", least < 0 ? least : most, ", so ",
                queries, " queries do not lie among the ", keys,
                " keys. Give 0 or more, and a cache that is long enough");
      });
  }

  [[nodiscard]] KeyLimits limits() const {
    using Index = std::int64_t;
    return {data_or_null<Index>(lengths), data_or_null<Index>(documents), data_or_null<Index>(offsets)};
  }

  /// For a result whose shard starts at `first_sample`, and is not empty.
  [[nodiscard]] AttentionMasking<T> masking(std::int64_t first_sample) const {
    AttentionMasking<T> all{limits()};
    if (mask) all.mask = PerScore<bool>::of(mask.data(), mask.shape(), first_sample - mask.offset()[0]);
    if (bias) all.bias = PerScore<T>::of(bias.data(), bias.shape(), first_sample - bias.offset()[0]);
    return all;
  }
};

/// How mask `index` lies beside a result that is split along `axis`, unless it broadcasts there.
constexpr AxisSbp mask_split(std::size_t index, int axis, int token_axis) {
  if (axis == 0) return sbp::split(0);
  return index < 2 ? sbp::split(axis == token_axis ? 2 : 1) : sbp::broadcast;
}

/// The signatures of an op whose last operands are masks, if it has any. They hold for masks that do not broadcast.
template <std::size_t Masks, std::size_t Arity>
constexpr Signatures<Arity + Masks> with_masks(const Signatures<Arity>& plain, int token_axis) {
  Signatures<Arity + Masks> list;
  for (const Signature<Arity>& signature : plain) {
    std::array<AxisSbp, Arity + Masks> operands{};
    for (std::size_t i = 0; i < Arity + Masks; ++i)
      operands[i] = i < Arity ? signature.operands[i] : mask_split(i - Arity, signature.result.axis, token_axis);
    list.add(operands, signature.result);
  }
  return list;
}

/// The operand for a mask, with leading axes of extent 1 up to `Axes`. For none it is an empty `Local` tensor.
template <int Axes, class D, class T, int Least>
VariablePtr mask_operand(std::string_view op, const OptionalTensor<D, T, Least, Axes>& given) {
  if (!given) return make_variable(local_array(elements_of<D, T>, order_of<Contiguous<Axes>>, Dims::filled(Axes, 0)));
  const Distribution& from = given.variable->array->distribution();
  const int lead = Axes - from.shape.size();
  if (lead == 0) return given.variable;
  Distribution to(Dims::filled(lead, 1), from.mesh, from.sbp);
  for (const std::int64_t extent : from.shape) to.shape.push_back(extent);
  for (int k = 0; k < to.sbp.mesh_axes; ++k)
    if (to.sbp[k].is_split()) to.sbp[k].axis += lead;
  for (int axis = lead; axis < Axes; ++axis)
    if (!from.balanced(axis - lead)) to.set_boundaries(axis, from.boundaries(axis - lead));
  const VariablePtr dense = convert_variable(given.variable, {&elements_of<D, T>, given.row_major, from}, op);
  return record_unary(
      op, lazy_copy(*dense->array, layout_of<D, T, Contiguous<Axes>>(std::move(to))), *dense,
      [back = dense->array->layout.gradient()](const ArrayPtr& gradient) { return lazy_copy(*gradient, back); });
}

/// The SBP under which mask `index` goes with a result that has `batch` samples.
template <class = OnDemand>
MeshSbp mask_sbp(std::string_view op, std::size_t index, const Distribution& mask, MeshSbp result, std::int64_t batch,
                 int token_axis) {
  const bool fits = result.is_local() ? is_whole(mask.sbp) : mask.sbp.mesh_axes == result.mesh_axes;
  require(fits, op, ": ", mask_names[index], " is ", mask.sbp, ", but the result is ", result,
          result.is_local() ? ". Make it Local or Broadcast" : ". Use to_global<Sbp>(x, query.placement())");
  if (result.is_local()) return mask.sbp;
  for (int k = 0; k < result.mesh_axes; ++k) {
    if (!result[k].is_split()) continue;
    const AxisSbp split = mask_split(index, result[k].axis, token_axis);
    const bool broadcasts =
        split.is_split() && (split.axis == 0 ? mask.shape[0] != batch : mask.shape[split.axis] == 1);
    result[k] = broadcasts ? sbp::broadcast : split;
  }
  return result;
}

/// Runs `op`, which is `Plain` with masks, under the signature that `Plain` has for `operands`.
template <class Plain, class Op, class D, class T, class... Xs>
OpResult<Plain, Xs...> apply_masked(Op op, const AttentionMasks<D, T>& masks, const Xs&... operands) {
  using Inferred = InferenceFor<Plain, Xs...>;
  if constexpr (Inferred::accepts()) {
    constexpr std::size_t plain = sizeof...(Xs);
    constexpr auto chosen = Inferred::choice;
    const std::array<VariablePtr, plain + mask_count> all{variable_of(operands)...,
                                                          mask_operand(Op::name, masks.mask),
                                                          mask_operand(Op::name, masks.bias),
                                                          mask_operand(Op::name, masks.key_lengths),
                                                          mask_operand(Op::name, masks.documents),
                                                          mask_operand(Op::name, masks.query_offsets)};
    const unsigned given =
        bits_of({!!masks.mask, !!masks.bias, !!masks.key_lengths, !!masks.documents, !!masks.query_offsets});
    op.set_given_masks(given);
    Choice<plain + mask_count, 1> choice{{}, chosen.results};
    for (std::size_t i = 0; i < plain; ++i) choice.operands[i] = chosen.operands[i];
    for (std::size_t i = 0; i < mask_count; ++i)
      if (contains(given, static_cast<int>(i)))
        choice.operands[plain + i] = mask_sbp(Op::name, i, all[plain + i]->array->distribution(), chosen.results[0],
                                              all[0]->array->shape()[0], Op::token_axis);
    return OpResult<Plain, Xs...>(Typed<Op>::run(op, all, choice, {}, false));
  } else {
    __builtin_unreachable();
  }
}

}  // namespace tessera::detail
