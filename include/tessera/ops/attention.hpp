#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

#include <tessera/device/attention.hpp>
#include <tessera/ops/attention_masks.hpp>
#include <tessera/ops/detail/mask_operands.hpp>
#include <tessera/ops/detail/ring_attention.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `scaled_dot_product_attention` and `multi_head_attention`.
struct AttentionOptions {
  /// The chance that a weight is dropped. Give 0 when not training.
  double dropout_p = 0;
  /// Whether a query sees only the keys up to its own position. That of query i is i, unless masks give offsets.
  bool is_causal = false;
  /// Of the scores; by default 1 / sqrt(the width of a head).
  std::optional<double> scale{};
  /// A query sees only keys less than this far from its position. With `is_causal` that is the last `window` keys.
  std::optional<std::int64_t> window{};
};

namespace detail {

/// What the ops of attention share. Its operands are [batch, heads, tokens, depth], or if `Merged`
/// [batch, tokens, heads * depth]. The batch and the tokens may be split, and so may the heads, between those of the
/// key.
template <class D, class T, bool Merged>
class AttentionBase {
 protected:
  static constexpr int axes = Merged ? 3 : 4;
  using X = Shard<D, T, Contiguous<axes>>;
  using Masks = MaskShards<D, T>;

 public:
  static constexpr std::string_view name = Merged ? "multi_head_attention" : "scaled_dot_product_attention";
  static constexpr bool floating_only = true;
  static constexpr int grouped_axis = Merged ? 2 : 1;
  static constexpr int token_axis = Merged ? 1 : 2;
  static constexpr AxisSet halo_axes = axis_bit(token_axis);

  /// `heads` counts only if `Merged`. `local` picks the stream of random numbers.
  AttentionBase(std::int64_t heads, const AttentionOptions& options, bool local, bool packed = false)
      : heads_(heads), scale_(options.scale) {
    require(heads > 0, name, ": there are ", heads, " heads. Give 1 or more");
    require(options.dropout_p >= 0 && options.dropout_p <= 1, name, ": dropout_p is ", options.dropout_p,
            ". Give a chance from 0 to 1");
    require(scale_.value_or(1) > 0, name, ": the scale is ", scale_.value_or(1), ". Give a positive one");
    require(options.window.value_or(1) > 0, name, ": the window is ", options.window.value_or(1),
            ". Give 1 or more, or none");
    shape_.tokens_first = Merged;
    shape_.packed = packed;
    shape_.causal = options.is_causal;
    shape_.window = options.window.value_or(0);
    shape_.dropout.p = options.dropout_p;
    if (options.dropout_p > 0) shape_.dropout.draw = next_draw(local);
  }

  /// Bit i says whether there is mask i.
  void set_given_masks(unsigned given) { given_ = given; }

  [[nodiscard]] std::int64_t groups(std::int64_t extent) const { return extent > 0 ? heads_ / shape_.group : 0; }

 protected:
  /// The result's shape. It also finds how the heads are grouped.
  template <class... MaskShapes>
  Shape<axes> fit(const Shape<axes>& query, const Shape<axes>& key, const Shape<axes>& value,
                  const MaskShapes&... masks) {
    Shape<axes> fitting = query;
    for (const int axis : {token_axis, grouped_axis}) fitting[axis] = key[axis];
    require(key == fitting && value == fitting, name, ": the query is ", query, ", the key ", key, " and the value ",
            value, ". Only the query's number of tokens, axis ", token_axis, ", and of heads may differ");
    require(!Merged || query[2] % heads_ == 0, name, ": the ", query[2], " features of ", query, " do not make ",
            heads_, " equal heads");
    if (!Merged) heads_ = query[1];
    const std::int64_t all = query[grouped_axis], shared = key[grouped_axis];
    shape_.group = shared > 0 ? all / shared : 1;
    require(shape_.group > 0 && shape_.group * shared == all && heads_ % shape_.group == 0, name, ": the ", heads_,
            " heads of the query ", query, " do not share those of the key ", key,
            " equally. Give the key heads of the same depth, whose number divides ", heads_);
    const Shape<4> scores{query[0], heads_, query[token_axis], key[token_axis]};
    for (const int axis : {0, 2, 3})
      require(scores[axis] < std::numeric_limits<std::int32_t>::max() / 2, name, ": the scores are ", scores,
              ". Give fewer than 2^30 samples and tokens");
    if constexpr (sizeof...(masks) > 0) Masks::check_shapes(name, given_, scores, masks...);
    return query;
  }

  /// Keeps those of the masks that were given.
  template <class... Shards>
  void keep_masks([[maybe_unused]] const X& y, [[maybe_unused]] std::int64_t keys, const Shards&... masks) {
    if constexpr (sizeof...(masks) > 0) {
      int index = 0;
      masks_ = {(contains(given_, index++) ? masks : Shards())...};
      masks_.check_values(name, y.global_shape()[token_axis], keys);
    }
  }

  /// No size is 0.
  void attend(const OpContext& context, X& y, std::int64_t keys, const AttentionOperands<const T>& x) {
    measure(y, keys);
    if (const std::int64_t first = y.offset()[token_axis]; y.shape()[token_axis] < shape_.queries) {
      shape_.within = {first, 0, shape_.queries, keys};
      shape_.queries = y.shape()[token_axis];
      shape_.dropout.first += first * keys;
    }
    statistics_ =
        Attention<D>::template forward<T>(shape_, x, masks_.masking(y.offset()[0]), y.data(), context.needs_gradient());
    // A lazy copy, so that the caller may still change the result in place.
    if (context.needs_gradient()) y_ = X(lazy_copy(*array_ptr_of(y), array_ptr_of(y)->layout));
  }

  /// Does nothing and returns false, unless the keys are split among several ranks that have something to compute.
  bool attend_in_ring(const OpContext& context, X& y, const X& key, const AttentionOperands<const T>& x) {
    const Array& result = *array_ptr_of(y);
    const MeshSbp& of_key = array_ptr_of(key)->distribution().sbp;
    if (axes_splitting(of_key, halo_axes) == 0) return false;
    check_reduction_allowed(name, of_key, halo_axes, "passing keys");
    Shape<axes> share = y.shape();
    share[token_axis] = y.global_shape()[token_axis];
    const std::int64_t keys = key.global_shape()[token_axis];
    if (context.ranks_splitting(halo_axes) == 1 || Dims(share).product() == 0 || keys == 0) return false;
    measure(y, keys);
    ring_.emplace(name, shape_, result, *array_ptr_of(key), token_axis).forward(x, masks_, y.data());
    if (context.needs_gradient()) y_ = X(lazy_copy(result, result.layout));
    return true;
  }

  /// The same for backward. Gradients that are null are not wanted.
  bool attend_back_in_ring(const X& dy, const AttentionOperands<T>& dx, typename Masks::Bias& dbias) const {
    if (ring_) ring_->backward(masks_, {y_.data(), dy.data(), dx, data_or_null<T>(dbias)}, static_cast<bool>(dbias));
    return ring_.has_value();
  }

  void attend_backward(const X& dy, const AttentionOperands<const T>& x, const AttentionOperands<T>& dx,
                       T* dbias = nullptr) const {
    Attention<D>::template backward<T>(shape_, x, masks_.masking(y_.offset()[0]), statistics_,
                                       {y_.data(), dy.data(), dx, dbias});
  }

  /// Among the gradients of the masks, that of the bias.
  static typename Masks::Bias bias_among() { return {}; }
  static typename Masks::Bias bias_among(auto& /*mask*/, typename Masks::Bias& bias, auto&... /*others*/) {
    return bias;
  }

 private:
  void measure(const X& y, std::int64_t keys) {
    const Shape<axes> global = y.global_shape();
    shape_.batch = y.shape()[0];
    shape_.queries = global[token_axis];
    shape_.keys = keys;
    shape_.depth = global[axes - 1] / (Merged ? heads_ : 1);
    shape_.scale = scale_.value_or(1 / std::sqrt(static_cast<double>(shape_.depth)));
    const std::int64_t per_head = Merged ? shape_.depth : 1;
    shape_.heads = y.shape()[grouped_axis] / per_head;
    const std::int64_t weights = shape_.queries * shape_.keys;
    shape_.dropout.batch_stride = heads_ * weights;
    shape_.dropout.first = y.offset()[0] * shape_.dropout.batch_stride + y.offset()[grouped_axis] / per_head * weights;
  }

  std::int64_t heads_;
  std::optional<double> scale_;
  unsigned given_ = ~0U;
  AttentionShape shape_;
  AttentionStatistics statistics_;
  Masks masks_;
  std::optional<RingAttention<D, T>> ring_;
  X y_;
};

/// `Masks` are the shards of all five masks, or of none.
template <class D, class T, bool Merged, class... Masks>
class DotProductAttention : public AttentionBase<D, T, Merged> {
  using Base = AttentionBase<D, T, Merged>;
  using X = typename Base::X;
  using Sizes = Shape<Base::axes>;

 public:
  using Base::Base;

  static constexpr Signatures<3 + sizeof...(Masks)> signatures() {
    constexpr AxisSbp batch = sbp::split(0), heads = sbp::split(Base::grouped_axis);
    constexpr AxisSbp tokens = sbp::split(Base::token_axis);
    const Signatures<3> list{{{batch, batch, batch}, batch},
                             {{heads, heads, heads}, heads},
                             {{tokens, tokens, tokens}, tokens},
                             {{tokens, sbp::broadcast, sbp::broadcast}, tokens}};
    return with_masks<sizeof...(Masks)>(list, Base::token_axis);
  }

  Sizes shape(const Sizes& query, const Sizes& key, const Sizes& value, const Shape<Masks::axes>&... masks) {
    return this->fit(query, key, value, masks...);
  }

  void forward(const OpContext& context, X& y, const X& query, const X& key, const X& value, const Masks&... masks) {
    this->keep_masks(y, key.global_shape()[Base::token_axis], masks...);
    if (this->attend_in_ring(context, y, key, {query.data(), key.data(), value.data()})) return;
    query_ = query;
    key_ = key;
    value_ = value;
    if (is_empty()) return zero(y);
    this->attend(context, y, key.shape()[Base::token_axis], operands());
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dquery, X& dkey, X& dvalue, Masks&... dmasks) const {
    auto dbias = Base::bias_among(dmasks...);
    if (this->attend_back_in_ring(dy, {data_or_null<T>(dquery), data_or_null<T>(dkey), data_or_null<T>(dvalue)}, dbias))
      return;
    X for_query = dquery ? dquery : X::empty(query_.shape());
    X for_key = dkey ? dkey : X::empty(key_.shape());
    X for_value = dvalue ? dvalue : X::empty(key_.shape());
    if (is_empty()) {
      for (X* gradient : std::array{&for_query, &for_key, &for_value}) zero(*gradient);
      if (dbias) zero(dbias);
    } else {
      this->attend_backward(dy, operands(), {for_query.data(), for_key.data(), for_value.data()},
                            data_or_null<T>(dbias));
    }
  }

 private:
  [[nodiscard]] bool is_empty() const { return query_.size() == 0 || key_.size() == 0; }
  [[nodiscard]] AttentionOperands<const T> operands() const { return {query_.data(), key_.data(), value_.data()}; }

  X query_;
  X key_;
  X value_;
};

/// Its operand is the query, the key and the value side by side.
template <class D, class T, bool Merged, class... Masks>
class JoinedAttention : public AttentionBase<D, T, Merged> {
  using Base = AttentionBase<D, T, Merged>;
  using X = typename Base::X;

 public:
  JoinedAttention(std::int64_t heads, const AttentionOptions& options, bool local)
      : Base(heads, options, local, true) {}

  static constexpr Signatures<1 + sizeof...(Masks)> signatures() {
    return with_masks<sizeof...(Masks)>(elementwise_signatures<1>({2}), Base::token_axis);
  }

  Shape<3> shape(const Shape<3>& joined, const Shape<Masks::axes>&... masks) {
    require(joined[2] % 3 == 0, Base::name, ": the ", joined[2], " features of ", joined,
            " are not a query, a key and a value of one width. Pass the three apart");
    const Shape<3> third{joined[0], joined[1], joined[2] / 3};
    return this->fit(third, third, third, masks...);
  }

  void forward(const OpContext& context, X& y, const X& joined, const Masks&... masks) {
    width_ = y.shape()[2];
    this->keep_masks(y, y.global_shape()[1], masks...);
    if (this->attend_in_ring(context, y, joined, thirds(joined.data()))) return;
    joined_ = joined;
    if (y.size() > 0) this->attend(context, y, y.shape()[1], thirds(joined.data()));
  }

  void backward(const OpContext& /*context*/, const X& dy, X& djoined, Masks&... dmasks) const {
    auto dbias = Base::bias_among(dmasks...);
    if (this->attend_back_in_ring(dy, thirds(data_or_null<T>(djoined)), dbias)) return;
    X gradient = djoined ? djoined : X::empty(joined_.shape());
    if (dy.size() > 0) {
      this->attend_backward(dy, thirds(joined_.data()), thirds(gradient.data()), data_or_null<T>(dbias));
    } else if (dbias) {
      zero(dbias);
    }
  }

 private:
  template <class E>
  [[nodiscard]] AttentionOperands<E> thirds(E* first) const {
    return AttentionOperands<E>::thirds(first, width_);
  }

  std::int64_t width_ = 0;
  X joined_;
};

template <class X, bool Merged>
using AttentionFor = DotProductAttention<typename X::Device, typename X::Dtype, Merged>;
template <class X>
using JoinedAttentionFor = JoinedAttention<typename X::Device, typename X::Dtype, true>;
template <class X, bool Merged, template <class, class, bool, class...> class Op = DotProductAttention>
using MaskedAttentionFor = typename MaskShards<typename X::Device, typename X::Dtype>::template Masked<Op, Merged>;

template <class... Xs>
inline constexpr bool any_local = (LocalTensor<Xs> || ...);

}  // namespace detail

///@{
/// `softmax(scale * query key' + bias) value` for each head of `query` [batch, heads, queries, depth], and `key` and
/// `value` [batch, key heads, keys, depth]. If the key has fewer heads, equal runs of the query's share one each. The
/// scores are never stored whole, so memory grows with the tokens, not their square. The batch, the heads and the
/// tokens may be split.
template <AnyTensor Q, AnyTensor K, AnyTensor V>
OpResult<detail::AttentionFor<Q, false>, Q, K, V> scaled_dot_product_attention(const Q& query, const K& key,
                                                                               const V& value,
                                                                               const AttentionOptions& options = {}) {
  return apply(detail::AttentionFor<Q, false>(1, options, detail::any_local<Q, K, V>), query, key, value);
}

template <AnyTensor Q, AnyTensor K, AnyTensor V>
OpResult<detail::AttentionFor<Q, false>, Q, K, V> scaled_dot_product_attention(const Q& query, const K& key,
                                                                               const V& value,
                                                                               const AttentionOptions& options,
                                                                               const AttentionMasksFor<Q>& masks) {
  return detail::apply_masked<detail::AttentionFor<Q, false>>(
      detail::MaskedAttentionFor<Q, false>(1, options, detail::any_local<Q, K, V>), masks, query, key, value);
}
///@}

///@{
/// The same for operands as linear layers give them, [batch, tokens, heads * depth], with no transposes. `heads` are
/// the query's, and a narrower key and value have fewer. A split of the last axis keeps each head of the key on one
/// rank with those of the query that share it.
template <AnyTensor Q, AnyTensor K, AnyTensor V>
OpResult<detail::AttentionFor<Q, true>, Q, K, V> multi_head_attention(const Q& query, const K& key, const V& value,
                                                                      std::int64_t heads,
                                                                      const AttentionOptions& options = {}) {
  return apply(detail::AttentionFor<Q, true>(heads, options, detail::any_local<Q, K, V>), query, key, value);
}

template <AnyTensor Q, AnyTensor K, AnyTensor V>
OpResult<detail::AttentionFor<Q, true>, Q, K, V> multi_head_attention(const Q& query, const K& key, const V& value,
                                                                      std::int64_t heads,
                                                                      const AttentionOptions& options,
                                                                      const AttentionMasksFor<Q>& masks) {
  return detail::apply_masked<detail::AttentionFor<Q, true>>(
      detail::MaskedAttentionFor<Q, true>(heads, options, detail::any_local<Q, K, V>), masks, query, key, value);
}
///@}

///@{
/// The same for the result of one linear layer, [batch, tokens, 3 * heads * depth], whose thirds are the query, the key
/// and the value. They are read where they lie. The batch and the tokens stay split.
template <AnyTensor X>
OpResult<detail::JoinedAttentionFor<X>, X> multi_head_attention(const X& qkv, std::int64_t heads,
                                                                const AttentionOptions& options = {}) {
  return apply(detail::JoinedAttentionFor<X>(heads, options, LocalTensor<X>), qkv);
}

template <AnyTensor X>
OpResult<detail::JoinedAttentionFor<X>, X> multi_head_attention(const X& qkv, std::int64_t heads,
                                                                const AttentionOptions& options,
                                                                const AttentionMasksFor<X>& masks) {
  return detail::apply_masked<detail::JoinedAttentionFor<X>>(
      detail::MaskedAttentionFor<X, true, detail::JoinedAttention>(heads, options, LocalTensor<X>), masks, qkv);
}
///@}

}  // namespace tessera
