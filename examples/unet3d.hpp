#pragma once

#include <vector>

#include <tessera/tessera.hpp>

#include "device.hpp"

/// A small 3-D U-Net that sorts the voxels of grey volumes into three classes.
namespace unet3d {

using namespace tessera;

using Volumes = Tensor<Device, float, ChannelsLast<5>, Split<0>>;

/// A convolution, batch norm and a ReLU.
struct Layer : nn::Module<Device> {
  nn::Conv3d<Device, float> conv;
  nn::SyncBatchNorm<Device, float> norm;

  Layer(const Placement<1>& all, int in, int out)
      : conv(all, in, out, 3, {.padding = 1, .bias = false}), norm(all, out) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("conv", conv);
    members.child("norm", norm);
  }

  Volumes operator()(const Volumes& x) const { return norm.relu(conv(x)); }
};

struct UNet : nn::Module<Device> {
  std::vector<Layer> down;
  std::vector<nn::ConvTranspose3d<Device, float>> widen;
  std::vector<Layer> up;
  nn::Conv3d<Device, float> classifier;

  explicit UNet(const Placement<1>& all)
      : down{{all, 1, 8}, {all, 8, 16}, {all, 16, 32}},
        widen{{all, 32, 16, 2, {.stride = 2}}, {all, 16, 8, 2, {.stride = 2}}},
        up{{all, 32, 16}, {all, 16, 8}},
        classifier(all, 8, 3, 1) {}

  void describe(nn::Members<Device>& members) const override {
    members.child("down", down);
    members.child("widen", widen);
    members.child("up", up);
    members.child("classifier", classifier);
  }

  Volumes operator()(const Volumes& x) const {
    const Volumes full = down[0](x);
    const Volumes half = down[1](max_pool3d(full));
    const Volumes quarter = down[2](max_pool3d(half));
    const Volumes merged = up[0](cat<1>(half, widen[0](quarter)));
    return classifier(up[1](cat<1>(full, widen[1](merged))));
  }
};

}  // namespace unet3d
