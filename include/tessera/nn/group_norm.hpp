#pragma once

#include <cstdint>
#include <optional>

#include <tessera/nn/layer_input.hpp>
#include <tessera/nn/weighted.hpp>
#include <tessera/ops/group_norm.hpp>

namespace tessera {
namespace nn {

/// With PyTorch's defaults.
struct GroupNormOptions {
  double eps = 1e-5;   ///< Added to the variance.
  bool affine = true;  ///< Learn a weight and a bias.
};

/// With PyTorch's defaults. There are no running statistics.
struct InstanceNormOptions {
  double eps = 1e-5;    ///< Added to the variance.
  bool affine = false;  ///< Learn a weight and a bias.
};

}  // namespace nn

namespace detail {

template <bool Instance, class D, class T, class S>
class GroupNormLayer : public nn::Module<D> {
 public:
  using Weight = Tensor<D, T, Contiguous<1>, S>;

  std::optional<Weight> weight;
  std::optional<Weight> bias;

  void describe(nn::Members<D>& members) const override {
    members.parameter("weight", weight);
    members.parameter("bias", bias);
  }

  template <AnyTensor X, class Input = LayerInput<X, Weight, Instance ? 3 : 2>>
  GroupNormResult<Instance, Input, Weight, Weight> operator()(const X& input) const {
    const auto x = checked_input<Input>(input);
    require(x.shape()[1] == channels_, name, ": the input ", x.shape(), " has ", x.shape()[1],
            " channels, but the layer takes ", channels_);
    if (weight) return normalize_groups<Instance>(groups_, options_, x, *weight, *bias);
    return with_sbp_of<GroupNormResult<Instance, Input, Weight, Weight>>(
        normalize_groups<Instance>(groups_, options_, x));
  }

 protected:
  GroupNormLayer(const PlacementFor<S>& placement, std::int64_t groups, std::int64_t channels, double eps, bool affine)
      : groups_(groups), channels_(channels), options_{eps} {
    require(groups >= 1 && channels >= 1 && channels % groups == 0, name, ": ", channels, " channels do not form ",
            groups, " equal groups. Give a number that divides them");
    if (!affine) return;
    weight.emplace(nn::parameter(ones<Weight>(placement, {channels})));
    bias.emplace(nn::parameter(zeros<Weight>(placement, {channels})));
  }

 private:
  static constexpr const char* name = Instance ? "InstanceNorm" : "GroupNorm";

  std::int64_t groups_;
  std::int64_t channels_;
  GroupNormOptions options_;
};

}  // namespace detail

namespace nn {

/// `group_norm` of [N, C, ...]. It is a `Module` whose public members `weight` and `bias` are optional vectors, laid
/// out as `S`, which start as ones and zeros.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class GroupNorm : public detail::GroupNormLayer<false, D, T, S> {
 public:
  /// `num_groups` divides `num_channels`.
  GroupNorm(const PlacementFor<S>& placement, std::int64_t num_groups, std::int64_t num_channels,
            const GroupNormOptions& options = {})
      : detail::GroupNormLayer<false, D, T, S>(placement, num_groups, num_channels, options.eps, options.affine) {}
};

/// `instance_norm` of [N, C, ...], for any number of spatial axes, with the members of `GroupNorm`.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class InstanceNorm : public detail::GroupNormLayer<true, D, T, S> {
 public:
  /// For inputs with `num_features` channels.
  InstanceNorm(const PlacementFor<S>& placement, std::int64_t num_features, const InstanceNormOptions& options = {})
      : detail::GroupNormLayer<true, D, T, S>(placement, num_features, num_features, options.eps, options.affine) {}
};

}  // namespace nn
}  // namespace tessera
