#pragma once

#include <cstdint>
#include <optional>

#include <tessera/nn/weighted.hpp>
#include <tessera/ops/layer_norm.hpp>

namespace tessera::nn {

/// With PyTorch's defaults.
struct LayerNormOptions {
  double eps = 1e-5;  ///< Added to the variance.
  bool bias = true;   ///< Learn a bias beside the weight.
};

/// `layer_norm` with a learned `weight` and `bias`, laid out as `S`.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class LayerNorm : public Module<D> {
 public:
  using Weight = Tensor<D, T, Contiguous<1>, S>;  ///< [num_features].

  Weight weight;               ///< Starts as ones.
  std::optional<Weight> bias;  ///< Starts as zeros.

  /// For inputs [..., num_features].
  LayerNorm(const PlacementFor<S>& placement, std::int64_t num_features, const LayerNormOptions& options = {})
      : weight(parameter(ones<Weight>(placement, {num_features}))), eps_(options.eps) {
    if (options.bias) bias.emplace(parameter(zeros<Weight>(placement, {num_features})));
  }

  void describe(Members<D>& members) const override {
    members.parameter("weight", weight);
    members.parameter("bias", bias);
  }

  /// Normalises over the last axis.
  template <AnyTensor X>
  OpResult<detail::NormFor<true, X, Weight>, X, Weight, Weight> operator()(const X& x) const {
    using Y = OpResult<detail::NormFor<true, X, Weight>, X, Weight, Weight>;
    return bias ? layer_norm(x, weight, *bias, {.eps = eps_})
                : detail::with_sbp_of<Y>(layer_norm(x, weight, {.eps = eps_}));
  }

  /// `x + residual` and its norm. See `add_layer_norm`.
  template <AnyTensor X, AnyTensor R>
  detail::AddNormResult<true, X, R, Weight, Weight> operator()(const X& x, const R& residual) const {
    if (bias) return add_layer_norm(x, residual, weight, *bias, {.eps = eps_});
    const auto [sum, normed] = add_layer_norm(x, residual, weight, {.eps = eps_});
    return {sum, normed};
  }

 private:
  double eps_;
};

/// An RMS norm has no bias.
struct RmsNormOptions {
  double eps = 1e-5;  ///< Added to the mean square.
};

/// `rms_norm` with a learned `weight`, laid out as `S`.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class RmsNorm : public Module<D> {
 public:
  using Weight = Tensor<D, T, Contiguous<1>, S>;  ///< [num_features].

  Weight weight;  ///< Starts as ones.

  /// For inputs [..., num_features].
  RmsNorm(const PlacementFor<S>& placement, std::int64_t num_features, const RmsNormOptions& options = {})
      : weight(parameter(ones<Weight>(placement, {num_features}))), eps_(options.eps) {}

  void describe(Members<D>& members) const override { members.parameter("weight", weight); }

  /// Normalises over the last axis.
  template <AnyTensor X>
  OpResult<detail::NormFor<false, X>, X, Weight> operator()(const X& x) const {
    return rms_norm(x, weight, {.eps = eps_});
  }

  /// `x + residual` and its norm. See `add_rms_norm`.
  template <AnyTensor X, AnyTensor R>
  detail::AddNormResult<false, X, R, Weight> operator()(const X& x, const R& residual) const {
    return add_rms_norm(x, residual, weight, {.eps = eps_});
  }

 private:
  double eps_;
};

}  // namespace tessera::nn
