#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include <tessera/device/attention.hpp>
#include <tessera/ops/detail/composed_attention.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `scaled_dot_product_attention` and `multi_head_attention`.
struct AttentionOptions {
  /// The chance that a weight is dropped. Give 0 when not training.
  double dropout_p = 0;
  /// Whether query i sees only the keys up to i.
  bool is_causal = false;
  /// Of the scores; by default 1 / sqrt(the width of a head).
  std::optional<double> scale{};
};

namespace detail {

/// What the ops of attention share. Its operands are [batch, heads, tokens, depth], or if `Merged`
/// [batch, tokens, heads * depth]. Heads are independent, so they and the batch may be split.
template <class D, class T, bool Merged>
class AttentionBase {
 protected:
  static constexpr int axes = Merged ? 3 : 4;
  static constexpr int token_axis = Merged ? 1 : 2;
  using X = Shard<D, T, Contiguous<axes>>;

 public:
  static constexpr std::string_view name = Merged ? "multi_head_attention" : "scaled_dot_product_attention";
  static constexpr bool floating_only = true;
  static constexpr int grouped_axis = Merged ? 2 : 1;

  /// `heads` counts only if `Merged`. `local` picks the stream of random numbers.
  AttentionBase(std::int64_t heads, const AttentionOptions& options, bool local, bool packed = false)
      : heads_(heads), scale_(options.scale) {
    require(heads > 0, name, ": there are ", heads, " heads. Give 1 or more");
    require(options.dropout_p >= 0 && options.dropout_p <= 1, name, ": dropout_p is ", options.dropout_p,
            ". Give a chance from 0 to 1");
    require(scale_.value_or(1) > 0, name, ": the scale is ", scale_.value_or(1), ". Give a positive one");
    shape_.tokens_first = Merged;
    shape_.packed = packed;
    shape_.causal = options.is_causal;
    shape_.dropout.p = options.dropout_p;
    if (options.dropout_p > 0) shape_.dropout.draw = next_draw(local);
  }

  [[nodiscard]] std::int64_t groups(std::int64_t extent) const { return Merged && extent > 0 ? heads_ : extent; }

  [[nodiscard]] Shape<axes> shape(const Shape<axes>& query, const Shape<axes>& key, const Shape<axes>& value) const {
    Shape<axes> fitting = query;
    fitting[token_axis] = key[token_axis];
    require(key == fitting && value == fitting, name, ": the query is ", query, ", the key ", key, " and the value ",
            value, ". Only the query's number of tokens, axis ", token_axis, ", may differ");
    require(!Merged || query[2] % heads_ == 0, name, ": the ", query[2], " features of ", query, " do not make ",
            heads_, " equal heads");
    return query;
  }

 protected:
  /// No size is 0.
  void attend([[maybe_unused]] const OpContext& context, X& y, std::int64_t keys, const AttentionOperands<const T>& x) {
    measure(y, keys);
    if constexpr (FusedAttention<D>) {
      statistics_ = Attention<D>::template forward<T>(shape_, x, y.data());
      // A lazy copy, so that the caller may still change the result in place.
      if (context.needs_gradient()) y_ = X(lazy_copy(*array_ptr_of(y), array_ptr_of(y)->layout));
    } else {
      AttentionKernels<D>::template forward<T>(shape_, x, y.data());
    }
  }

  void attend_backward(const X& dy, const AttentionOperands<const T>& x, const AttentionOperands<T>& dx) const {
    if constexpr (FusedAttention<D>) {
      Attention<D>::template backward<T>(shape_, x, y_.data(), statistics_, dy.data(), dx);
    } else {
      AttentionKernels<D>::template backward<T>(shape_, x, dy.data(), dx);
    }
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
    shape_.dropout.batch_stride = global[grouped_axis] / per_head * weights;
    shape_.dropout.first = y.offset()[0] * shape_.dropout.batch_stride + y.offset()[grouped_axis] / per_head * weights;
  }

  std::int64_t heads_;
  std::optional<double> scale_;
  AttentionShape shape_;
  AttentionStatistics statistics_;
  X y_;
};

template <class D, class T, bool Merged>
class DotProductAttention : public AttentionBase<D, T, Merged> {
  using Base = AttentionBase<D, T, Merged>;
  using X = typename Base::X;

 public:
  using Base::Base;

  static constexpr Signatures<3> signatures() {
    constexpr AxisSbp batch = sbp::split(0), heads = sbp::split(Base::grouped_axis);
    return {{{batch, batch, batch}, batch}, {{heads, heads, heads}, heads}};
  }

  void forward(const OpContext& context, X& y, const X& query, const X& key, const X& value) {
    query_ = query;
    key_ = key;
    value_ = value;
    if (is_empty()) return zero(y);
    this->attend(context, y, key.shape()[Base::token_axis], operands());
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dquery, X& dkey, X& dvalue) const {
    X for_query = dquery ? dquery : X::empty(query_.shape());
    X for_key = dkey ? dkey : X::empty(key_.shape());
    X for_value = dvalue ? dvalue : X::empty(key_.shape());
    if (is_empty()) {
      for (X* gradient : std::array{&for_query, &for_key, &for_value}) zero(*gradient);
    } else {
      this->attend_backward(dy, operands(), {for_query.data(), for_key.data(), for_value.data()});
    }
  }

 private:
  [[nodiscard]] bool is_empty() const { return query_.size() == 0 || key_.size() == 0; }
  [[nodiscard]] AttentionOperands<const T> operands() const { return {query_.data(), key_.data(), value_.data()}; }

  X query_;
  X key_;
  X value_;
};

template <class X, bool Merged>
using AttentionFor = DotProductAttention<typename X::Device, typename X::Dtype, Merged>;

}  // namespace detail

/// `softmax(scale * query key') value` for each head of `query` [batch, heads, queries, depth], and `key` and `value`
/// [batch, heads, keys, depth]. The scores are never stored whole, so memory grows with the tokens, not their square.
template <AnyTensor Q, AnyTensor K, AnyTensor V>
OpResult<detail::AttentionFor<Q, false>, Q, K, V> scaled_dot_product_attention(const Q& query, const K& key,
                                                                               const V& value,
                                                                               const AttentionOptions& options = {}) {
  constexpr bool local = LocalTensor<Q> || LocalTensor<K> || LocalTensor<V>;
  return apply(detail::AttentionFor<Q, false>(1, options, local), query, key, value);
}

/// The same for operands as linear layers give them, [batch, tokens, heads * depth], with no transposes. A split of the
/// last axis keeps whole heads; one that cuts a head is moved.
template <AnyTensor Q, AnyTensor K, AnyTensor V>
OpResult<detail::AttentionFor<Q, true>, Q, K, V> multi_head_attention(const Q& query, const K& key, const V& value,
                                                                      std::int64_t heads,
                                                                      const AttentionOptions& options = {}) {
  constexpr bool local = LocalTensor<Q> || LocalTensor<K> || LocalTensor<V>;
  return apply(detail::AttentionFor<Q, true>(heads, options, local), query, key, value);
}

}  // namespace tessera
