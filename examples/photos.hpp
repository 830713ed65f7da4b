#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include <tessera/io/reader.hpp>
#include <tessera/tensor/tensor.hpp>

// What classify and finetune share.

template <class Device, class T = float>
using PhotoBatch = tessera::Tensor<Device, T, tessera::ChannelsLast<4>, tessera::Split<0>>;

/// Which ResNet: the blocks in each stage, and their kind.
struct Architecture {
  std::array<int, 4> depths{};
  bool bottleneck = false;
};

/// Tells the ResNet from the names of its weights, as torchvision and timm give them.
inline Architecture architecture_of(const tessera::io::Reader& weights) {
  Architecture found{.bottleneck = weights.contains("layer1.0.conv3.weight")};
  for (std::size_t stage = 0; stage < found.depths.size(); ++stage) {
    int& depth = found.depths[stage];
    const std::string layer = "layer" + std::to_string(stage + 1) + ".";
    while (weights.contains(layer + std::to_string(depth) + ".conv1.weight")) ++depth;
    tessera::require(depth > 0, weights.path().string(), " has no ", layer,
                     "0.conv1.weight. Give the weights of a ResNet from torchvision, timm or finetune");
  }
  return found;
}
