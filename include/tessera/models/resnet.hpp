#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include <tessera/device/cpu/cpu.hpp>
#include <tessera/nn/batch_norm.hpp>
#include <tessera/nn/convolution.hpp>
#include <tessera/nn/init.hpp>
#include <tessera/nn/linear.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/ops/pooling.hpp>

// The ResNets of He et al. (2015), with torchvision's structure, parameter names and initialisation.

namespace tessera::models {

/// \cond
namespace resnet_parts {

/// A convolution that keeps the image's size but for its stride, and has no bias since a batch norm follows.
template <class D, class T, class S>
nn::Conv2d<D, T, S> make_conv(const PlacementFor<S>& placement, std::int64_t in, std::int64_t out, std::int64_t kernel,
                              std::int64_t stride, std::int64_t groups = 1) {
  nn::Conv2d<D, T, S> conv(placement, in, out, kernel,
                           {.stride = stride, .padding = kernel / 2, .groups = groups, .bias = false});
  nn::init::kaiming_normal_(conv.weight, {.mode = nn::init::Fan::out});
  return conv;
}

/// A batch norm that is split where the outputs of such a convolution are, as its bias would be.
template <class D, class T, class S>
using Norm = nn::BatchNorm<D, T, typename nn::Conv2d<D, T, S>::Bias::Sbp>;

}  // namespace resnet_parts
/// \endcond

/// The defaults give a BasicBlock that keeps the size of the image.
struct ResidualBlockOptions {
  std::int64_t stride = 1;  ///< Of the first 3x3 convolution and the shortcut.
  /// With 0, two 3x3 convolutions. Otherwise a bottleneck: 1x1 down to this many channels, 3x3, and 1x1 up.
  std::int64_t bottleneck = 0;
  std::int64_t groups = 1;      ///< Of the first 3x3 convolution.
  bool sync_batch_norm = true;  ///< See `nn::BatchNormOptions::sync`.
  /// Start the last batch norm's weight at 0, so that the block starts as its shortcut.
  bool zero_init_residual = false;
};

/// torchvision's BasicBlock or Bottleneck. The shortcut is a 1x1 convolution where the shape changes.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class ResidualBlock : public nn::Module<D> {
 public:
  /// A convolution and its batch norm.
  struct Layer {
    nn::Conv2d<D, T, S> conv;          ///< It has no bias.
    resnet_parts::Norm<D, T, S> norm;  ///< Split where the convolution's outputs are.
  };

  std::vector<Layer> layers;        ///< Two or three, named conv1, bn1, conv2 and so on.
  std::optional<Layer> downsample;  ///< The shortcut, unless that is the identity.

  /// With torchvision's initial weights.
  ResidualBlock(const PlacementFor<S>& placement, std::int64_t in_channels, std::int64_t out_channels,
                const ResidualBlockOptions& options = {}) {
    const auto layer = [&](std::int64_t in, std::int64_t out, std::int64_t kernel, std::int64_t stride,
                           std::int64_t groups) {
      return Layer{resnet_parts::make_conv<D, T, S>(placement, in, out, kernel, stride, groups),
                   {placement, out, {.sync = options.sync_batch_norm}}};
    };
    if (const std::int64_t width = options.bottleneck; width != 0) {
      layers.push_back(layer(in_channels, width, 1, 1, 1));
      layers.push_back(layer(width, width, 3, options.stride, options.groups));
      layers.push_back(layer(width, out_channels, 1, 1, 1));
    } else {
      layers.push_back(layer(in_channels, out_channels, 3, options.stride, options.groups));
      layers.push_back(layer(out_channels, out_channels, 3, 1, 1));
    }
    if (options.stride != 1 || in_channels != out_channels)
      downsample.emplace(layer(in_channels, out_channels, 1, options.stride, 1));
    if (options.zero_init_residual) nn::init::constant_(layers.back().norm.weight, 0);
  }

  void describe(nn::Members<D>& members) const override {
    for (std::size_t i = 0; i < layers.size(); ++i) {
      members.child(kit::text("conv", i + 1), layers[i].conv);
      members.child(kit::text("bn", i + 1), layers[i].norm);
    }
    if (!downsample) return;
    members.child("downsample.0", downsample->conv);
    members.child("downsample.1", downsample->norm);
  }

  /// `x` is laid out as this block's convolutions would leave it.
  template <AnyTensor X>
  X operator()(const X& x) const {
    X y = x;
    for (std::size_t i = 0; i + 1 < layers.size(); ++i) y = layers[i].norm.relu(layers[i].conv, y);
    const X shortcut = downsample ? downsample->norm(downsample->conv, x) : x;
    return layers.back().norm.add_relu(layers.back().conv, y, shortcut);
  }
};

/// With torchvision's defaults.
struct ResNetOptions {
  std::int64_t classes = 1000;  ///< The outputs of `fc`.
  /// Without it, each rank normalises by its own statistics, as DistributedDataParallel does.
  bool sync_batch_norm = true;
  std::int64_t in_channels = 3;  ///< Of the images.
  /// For ResNeXt and Wide ResNet; bottleneck networks only.
  std::int64_t groups = 1;
  std::int64_t width_per_group = 64;  ///< The channels of a group in the first stage's bottlenecks.
  bool zero_init_residual = false;    ///< Start each block as its shortcut.
};

/// Maps images [N, in_channels, H, W] to logits [N, classes]. Convolution and classifier weights are laid out as `S`.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class ResNet : public nn::Module<D> {
 public:
  nn::Conv2d<D, T, S> conv1;                                  ///< 7x7, with stride 2.
  resnet_parts::Norm<D, T, S> bn1;                            ///< Follows `conv1`.
  std::array<std::vector<ResidualBlock<D, T, S>>, 4> layers;  ///< The stages, named layer1 to layer4.
  nn::Linear<D, T, S> fc;                                     ///< The classifier.

  /// `depths` are the blocks in each of the four stages.
  ResNet(const PlacementFor<S>& placement, const std::array<int, 4>& depths, bool bottleneck,
         const ResNetOptions& options = {})
      : conv1(resnet_parts::make_conv<D, T, S>(placement, options.in_channels, 64, 7, 2)),
        bn1(placement, 64, {.sync = options.sync_batch_norm}),
        fc(placement, bottleneck ? 2048 : 512, options.classes) {
    require(bottleneck || (options.groups == 1 && options.width_per_group == 64),
            "ResNet: groups and width_per_group are for bottleneck networks. Use resnet50 or deeper");
    std::int64_t in = 64;
    for (std::size_t stage = 0; stage < layers.size(); ++stage) {
      require(depths[stage] >= 1, "ResNet: the depths are ", kit::list_text(depths), ". Give each stage a block");
      const std::int64_t scale = std::int64_t{1} << stage;
      const std::int64_t out = scale * (bottleneck ? 256 : 64);
      for (int block = 0; block < depths[stage]; ++block, in = out) {
        const ResidualBlockOptions shape{
            .stride = stage > 0 && block == 0 ? 2 : 1,
            .bottleneck = bottleneck ? scale * options.width_per_group * options.groups : 0,
            .groups = options.groups,
            .sync_batch_norm = options.sync_batch_norm,
            .zero_init_residual = options.zero_init_residual};
        layers[stage].emplace_back(placement, in, out, shape);
      }
    }
  }

  void describe(nn::Members<D>& members) const override {
    members.child("conv1", conv1);
    members.child("bn1", bn1);
    for (std::size_t stage = 0; stage < layers.size(); ++stage)
      members.child(kit::text("layer", stage + 1), layers[stage]);
    members.child("fc", fc);
  }

  /// The last stage's feature maps, in `ChannelsLast<4>`.
  template <AnyTensor X>
  auto features(const X& images) const {
    auto x =
        max_pool2d(bn1.relu(conv1, to_format<ChannelsLast<4>>(images)), {.kernel_size = 3, .stride = 2, .padding = 1});
    for (const auto& stage : layers)
      for (const auto& block : stage) x = block(x);
    return x;
  }

  /// Images in any format are taken; `ChannelsLast<4>` needs no conversion.
  template <AnyTensor X>
  auto operator()(const X& images) const {
    return fc(global_avg_pool(features(images)));
  }
};

///@{
/// torchvision's network of that name, with random weights. `io::load` reads trained ones.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
ResNet<D, T, S> resnet18(const PlacementFor<S>& placement, const ResNetOptions& options = {}) {
  return {placement, {2, 2, 2, 2}, false, options};
}

template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
ResNet<D, T, S> resnet34(const PlacementFor<S>& placement, const ResNetOptions& options = {}) {
  return {placement, {3, 4, 6, 3}, false, options};
}

template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
ResNet<D, T, S> resnet50(const PlacementFor<S>& placement, const ResNetOptions& options = {}) {
  return {placement, {3, 4, 6, 3}, true, options};
}

template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
ResNet<D, T, S> resnet101(const PlacementFor<S>& placement, const ResNetOptions& options = {}) {
  return {placement, {3, 4, 23, 3}, true, options};
}
///@}

}  // namespace tessera::models
