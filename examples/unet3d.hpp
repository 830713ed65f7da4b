#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>
#include <vector>

#include <tessera/tessera.hpp>

#include "device.hpp"

/// A small 3-D U-Net that sorts the voxels of volumes into classes. It takes them split by sample or along the depth.
namespace unet3d {

using namespace tessera;

/// [batch, channels, depth, height, width].
template <class S>
using VolumesIn = Tensor<Device, float, ChannelsLast<5>, S>;
/// [batch, depth, height, width], for volumes that lie as `S`.
template <class S>
using LabelsIn =
    Tensor<Device, std::int64_t, Contiguous<4>, std::conditional_t<std::same_as<S, Split<2>>, Split<1>, S>>;
using Volumes = VolumesIn<Split<0>>;

template <class S>
struct Batch {
  VolumesIn<S> volumes;
  LabelsIn<S> labels;
};

/// A convolution, batch norm and a ReLU.
struct Layer : nn::Module<Device> {
  nn::Conv3d<Device, float> conv;
  nn::SyncBatchNorm<Device, float> norm;

  Layer(const Placement<1>& all, std::int64_t in, std::int64_t out)
      : conv(all, in, out, 3, {.padding = 1, .bias = false}), norm(all, out) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("conv", conv);
    members.child("norm", norm);
  }

  template <AnyTensor X>
  X operator()(const X& x) const {
    return norm.relu(conv, x);
  }
};

struct UNet : nn::Module<Device> {
  std::vector<Layer> down;
  std::vector<nn::ConvTranspose3d<Device, float>> widen;
  std::vector<Layer> up;
  nn::Conv3d<Device, float> classifier;

  explicit UNet(const Placement<1>& all, std::int64_t channels = 1, std::int64_t classes = 3)
      : down{{all, channels, 8}, {all, 8, 16}, {all, 16, 32}},
        widen{{all, 32, 16, 2, {.stride = 2}}, {all, 16, 8, 2, {.stride = 2}}},
        up{{all, 32, 16}, {all, 16, 8}},
        classifier(all, 8, classes, 1) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("down", down);
    members.child("widen", widen);
    members.child("up", up);
    members.child("classifier", classifier);
  }

  /// The extents of `x` are multiples of 4.
  template <AnyTensor X>
  X operator()(const X& x) const {
    const X full = down[0](x);
    const X half = down[1](max_pool3d(full));
    const X quarter = down[2](max_pool3d(half));
    const X merged = up[0](cat<1>(half, widen[0](quarter)));
    return classifier(up[1](cat<1>(full, widen[1](merged))));
  }
};

}  // namespace unet3d
