#pragma once

#include <cstdint>
#include <optional>

#include <tessera/nn/weighted.hpp>
#include <tessera/ops/layer_norm.hpp>

namespace tessera::nn {

struct LayerNormOptions {
  double eps = 1e-5;
  bool bias = true;
};

/// `layer_norm` with a learned `weight` and `bias` [features], laid out as `S`. They start as ones and zeros.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class LayerNorm : public Module<D> {
 public:
  using Weight = Tensor<D, T, Contiguous<1>, S>;

  Weight weight;
  std::optional<Weight> bias;

  LayerNorm(const PlacementFor<S>& placement, std::int64_t features, const LayerNormOptions& options = {})
      : weight(parameter(ones<Weight>(placement, {features}))), options_{options.eps} {
    if (options.bias) bias.emplace(parameter(zeros<Weight>(placement, {features})));
  }

  void describe(Members<D>& members) const override {
    members.parameter("weight", weight);
    members.parameter("bias", bias);
  }

  template <AnyTensor X>
  OpResult<detail::NormFor<true, X, Weight>, X, Weight, Weight> operator()(const X& x) const {
    using Y = OpResult<detail::NormFor<true, X, Weight>, X, Weight, Weight>;
    return bias ? layer_norm(x, weight, *bias, options_) : detail::with_sbp_of<Y>(layer_norm(x, weight, options_));
  }

 private:
  NormOptions options_;
};

/// `rms_norm` with a learned `weight` [features], laid out as `S`. It starts as ones.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class RmsNorm : public Module<D> {
 public:
  using Weight = Tensor<D, T, Contiguous<1>, S>;

  Weight weight;

  RmsNorm(const PlacementFor<S>& placement, std::int64_t features, const NormOptions& options = {})
      : weight(parameter(ones<Weight>(placement, {features}))), options_(options) {}

  void describe(Members<D>& members) const override { members.parameter("weight", weight); }

  template <AnyTensor X>
  OpResult<detail::NormFor<false, X>, X, Weight> operator()(const X& x) const {
    return rms_norm(x, weight, options_);
  }

 private:
  NormOptions options_;
};

}  // namespace tessera::nn
