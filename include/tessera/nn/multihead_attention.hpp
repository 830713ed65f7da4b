#pragma once

#include <concepts>
#include <cstdint>
#include <optional>

#include <tessera/nn/init.hpp>
#include <tessera/nn/layer_input.hpp>
#include <tessera/nn/linear.hpp>
#include <tessera/ops/attention.hpp>
#include <tessera/ops/slice.hpp>

namespace tessera::nn {

/// With PyTorch's defaults.
struct MultiheadAttentionOptions {
  double dropout = 0;     ///< Of the attention weights, while training.
  bool bias = true;       ///< Of all projections.
  std::int64_t kdim = 0;  ///< The features of a key; 0 means `embed_dim`.
  std::int64_t vdim = 0;  ///< Those of a value.
};

/// PyTorch's layer with `batch_first`, under its names. Every weight is laid out as `Row`. For tensor parallelism give
/// a strategy's `Column` and `Row`: each call then deals whole heads of the input weights to the ranks, and the result
/// is a partial sum.
template <DevicePolicy D, FloatDtype T, GlobalSbp Column = Broadcast, GlobalSbp Row = Column>
class MultiheadAttention : public Module<D> {
  static constexpr bool splits_heads = !std::same_as<Column, Row>;

 public:
  using Weight = typename Linear<D, T, Row>::Weight;  ///< [outputs, inputs].
  using Bias = typename Linear<D, T, Row>::Bias;      ///< [outputs].

  /// [3 * embed_dim, embed_dim], for the query, the key and the value. Empty if `kdim` or `vdim` differs.
  std::optional<Weight> in_proj_weight;
  ///@{
  /// In its place.
  std::optional<Weight> q_proj_weight;
  std::optional<Weight> k_proj_weight;
  std::optional<Weight> v_proj_weight;
  ///@}
  std::optional<Bias> in_proj_bias;  ///< [3 * embed_dim].
  Linear<D, T, Row> out_proj;        ///< Follows the heads.

  /// `num_heads` divides `embed_dim`. The initial weights are drawn as in PyTorch.
  MultiheadAttention(const PlacementFor<Row>& placement, std::int64_t embed_dim, std::int64_t num_heads,
                     const MultiheadAttentionOptions& options = {})
      : out_proj(placement, embed_dim, embed_dim,
                 {.bias = options.bias, .split_multiple = unit(embed_dim, num_heads, options)}),
        width_(embed_dim),
        heads_(num_heads),
        dropout_(options.dropout) {
    const auto make = [&](std::optional<Weight>& weight, std::int64_t outputs, std::int64_t inputs) {
      weight.emplace(zeros<Weight>(placement, {outputs, inputs != 0 ? inputs : embed_dim})).set_requires_grad(true);
      init::xavier_uniform_(*weight);
    };
    if ((options.kdim == 0 || options.kdim == embed_dim) && (options.vdim == 0 || options.vdim == embed_dim)) {
      make(in_proj_weight, 3 * embed_dim, embed_dim);
    } else {
      make(q_proj_weight, embed_dim, embed_dim);
      make(k_proj_weight, embed_dim, options.kdim);
      make(v_proj_weight, embed_dim, options.vdim);
    }
    if (!options.bias) return;
    in_proj_bias.emplace(zeros<Bias>(placement, {3 * embed_dim})).set_requires_grad(true);
    init::constant_(*out_proj.bias, 0);
  }

  void describe(Members<D>& members) const override {
    members.parameter("in_proj_weight", in_proj_weight);
    members.parameter("q_proj_weight", q_proj_weight);
    members.parameter("k_proj_weight", k_proj_weight);
    members.parameter("v_proj_weight", v_proj_weight);
    members.parameter("in_proj_bias", in_proj_bias);
    members.child("out_proj", out_proj);
  }

  /// Self-attention of `x` [batch, tokens, embed_dim]. `options` and `masks` are those of `multi_head_attention`, but
  /// the dropout is the layer's.
  template <AnyTensor X>
  auto operator()(const X& x, const AttentionOptions& options = {}, const AttentionMasks<D, T>& masks = {}) const {
    if constexpr (splits_heads) {
      return (*this)(x, x, x, options, masks);
    } else {
      require(in_proj_weight.has_value(), "MultiheadAttention: kdim or vdim is not embed_dim, ", width_,
              ". Pass a query, a key and a value");
      return out_proj(multi_head_attention(project(x, *in_proj_weight, in_proj_bias), heads_, own(options), masks));
    }
  }

  /// Each token of `query` attends to `key` [batch, keys, kdim] and `value` [batch, keys, vdim].
  template <AnyTensor Q, AnyTensor K, AnyTensor V>
  auto operator()(const Q& query, const K& key, const V& value, const AttentionOptions& options = {},
                  const AttentionMasks<D, T>& masks = {}) const {
    const auto q = third(0, query, q_proj_weight);
    const auto k = third(1, key, k_proj_weight);
    const auto v = third(2, value, v_proj_weight);
    return out_proj(multi_head_attention(q, k, v, heads_, own(options), masks));
  }

 private:
  /// Checks the sizes, and gives the multiple at which `out_proj` is split.
  static std::int64_t unit(std::int64_t width, std::int64_t heads, const MultiheadAttentionOptions& options) {
    require(width > 0 && heads > 0 && width % heads == 0, "MultiheadAttention: an embed_dim of ", width,
            " does not make ", heads, " equal heads. Give a multiple");
    require(options.dropout >= 0 && options.dropout <= 1, "MultiheadAttention: dropout is ", options.dropout,
            ". Give a chance from 0 to 1");
    return splits_heads ? width / heads : 1;
  }

  [[nodiscard]] AttentionOptions own(AttentionOptions options) const {
    require(options.dropout_p == 0, "MultiheadAttention: a call has dropout_p ", options.dropout_p,
            ". Give the layer .dropout instead, which eval() turns off");
    options.dropout_p = dropout_ > 0 && this->is_training() ? dropout_ : 0;
    return options;
  }

  template <class X, class W>
  static auto project(const X& input, const W& weight, const std::optional<Bias>& bias) {
    const auto x = detail::checked_input<detail::LayerInput<X, W, 3, 3>>(input);
    using Y = decltype(linear(x, weight, *bias));
    return bias ? linear(x, weight, *bias) : detail::with_sbp_of<Y>(linear(x, weight));
  }

  template <class X>
  auto third(std::int64_t index, const X& x, const std::optional<Weight>& separate) const {
    const std::int64_t start = index * width_;
    const Weight weight = separate ? *separate : slice<0>(*in_proj_weight, start, start + width_);
    std::optional<Bias> bias;
    if (in_proj_bias) bias.emplace(slice<0>(*in_proj_bias, start, start + width_));
    if constexpr (splits_heads) {
      detail::Layout by_heads = detail::array_of(weight).layout.with_sbp(Column::value);
      by_heads.distribution.keep_multiple("MultiheadAttention", 0, width_ / heads_);
      return project(x, WithSbp<Weight, Column>(detail::convert_variable(variable_of(weight), by_heads, "to_global")),
                     bias);
    } else {
      return project(x, weight, bias);
    }
  }

  std::int64_t width_;
  std::int64_t heads_;
  double dropout_;
};

}  // namespace tessera::nn
