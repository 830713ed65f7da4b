#pragma once

#include <cstdint>
#include <vector>

#include <tessera/device/convolution.hpp>

namespace benchmark {

/// A square convolution, padded by half its kernel, that a network has `count` times.
struct Layer {
  std::int64_t pixels;
  std::int64_t in_channels;
  std::int64_t out_channels;
  std::int64_t kernel;
  std::int64_t stride;
  int count;
  std::int64_t groups = 1;

  [[nodiscard]] tessera::detail::ConvolutionShape shape(std::int64_t batch) const {
    const tessera::detail::WindowAxis side{pixels, (pixels - 1) / stride + 1, kernel, stride, kernel / 2, 1};
    return {batch, in_channels, out_channels, groups, {{{}, side, side}}};
  }
};

inline std::vector<Layer> resnet50_layers() {
  return {{224, 3, 64, 7, 2, 1},   {56, 64, 64, 1, 1, 1},    {56, 64, 64, 3, 1, 3},    {56, 64, 256, 1, 1, 4},
          {56, 256, 64, 1, 1, 2},  {56, 256, 128, 1, 1, 1},  {56, 128, 128, 3, 2, 1},  {56, 256, 512, 1, 2, 1},
          {28, 128, 512, 1, 1, 4}, {28, 512, 128, 1, 1, 3},  {28, 128, 128, 3, 1, 3},  {28, 512, 256, 1, 1, 1},
          {28, 256, 256, 3, 2, 1}, {28, 512, 1024, 1, 2, 1}, {14, 256, 1024, 1, 1, 6}, {14, 1024, 256, 1, 1, 5},
          {14, 256, 256, 3, 1, 5}, {14, 1024, 512, 1, 1, 1}, {14, 512, 512, 3, 2, 1},  {14, 1024, 2048, 1, 2, 1},
          {7, 512, 2048, 1, 1, 3}, {7, 2048, 512, 1, 1, 2},  {7, 512, 512, 3, 1, 2}};
}

inline std::vector<Layer> resnet8_layers() {
  return {{28, 1, 16, 3, 1, 1},  {28, 16, 16, 3, 1, 2}, {28, 16, 32, 3, 2, 1}, {28, 16, 32, 1, 2, 1},
          {14, 32, 32, 3, 1, 1}, {14, 32, 64, 3, 2, 1}, {14, 32, 64, 1, 2, 1}, {7, 64, 64, 3, 1, 1}};
}

/// The grouped layers of ResNeXt-50, and depthwise ones of MobileNetV2.
inline std::vector<Layer> grouped_layers() {
  return {{56, 128, 128, 3, 1, 1, 32},  {28, 256, 256, 3, 1, 1, 32}, {14, 512, 512, 3, 1, 1, 32},
          {7, 1024, 1024, 3, 1, 1, 32}, {112, 96, 96, 3, 2, 1, 96},  {56, 144, 144, 3, 1, 1, 144},
          {14, 576, 576, 3, 1, 1, 576}};
}

}  // namespace benchmark
