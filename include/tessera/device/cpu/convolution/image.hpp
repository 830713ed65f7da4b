#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/shape.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/gemm/product.hpp>

namespace tessera::detail::tiled {

/// The positions `first + i * step`, for i below `count`, along one spatial axis.
struct Sequence {
  std::int64_t first;
  std::int64_t count;
  std::int64_t step;
};

/// Positions in depth, height and width.
using Lattice = std::array<Sequence, 3>;

/// A box of positions.
using Region = std::array<Range, 3>;

/// The sizes of a dense channels-last array. Weights are one too, with an image for each output channel.
struct ImageLayout {
  std::int64_t batch;
  std::array<std::int64_t, 3> extents;
  std::int64_t channels;

  [[nodiscard]] std::int64_t stride(std::size_t axis) const {
    return channels * (axis < 2 ? extents[2] : 1) * (axis < 1 ? extents[1] : 1);
  }
  [[nodiscard]] std::int64_t image_size() const { return extents[0] * stride(0); }
  [[nodiscard]] std::int64_t size() const { return batch * image_size(); }

  [[nodiscard]] ImageLayout with_batch(std::int64_t images) const { return {images, extents, channels}; }

  [[nodiscard]] bool covers(const Region& positions) const {
    for (std::size_t axis = 0; axis < 3; ++axis)
      if (positions[axis].begin < 0 || positions[axis].end > extents[axis]) return false;
    return true;
  }

  /// The offset of the first point of `lattice`, from which the axes below count.
  [[nodiscard]] std::int64_t start(const Lattice& lattice) const {
    return lattice[0].first * stride(0) + lattice[1].first * stride(1) + lattice[2].first * stride(2);
  }

  /// The points of `lattice` in every image.
  [[nodiscard, gnu::noinline]] Axis pixels(const Lattice& lattice) const {
    return {{batch, image_size()}, loop(lattice, 0), loop(lattice, 1), loop(lattice, 2)};
  }

  /// The points of `lattice` in one image, with `inner` at each.
  [[nodiscard, gnu::noinline]] Axis patch(const Lattice& lattice, Axis::Loop inner) const {
    return {loop(lattice, 0), loop(lattice, 1), loop(lattice, 2), inner};
  }

 private:
  [[nodiscard]] Axis::Loop loop(const Lattice& lattice, std::size_t axis) const {
    return {lattice[axis].count, lattice[axis].step * stride(axis)};
  }
};

inline ImageLayout input_layout(const ConvolutionShape& shape) {
  const auto& [depth, height, width] = shape.window;
  return {shape.batch, {depth.input, height.input, width.input}, shape.in_channels};
}

inline ImageLayout output_layout(const ConvolutionShape& shape) {
  const auto& [depth, height, width] = shape.window;
  return {shape.batch, {depth.output, height.output, width.output}, shape.out_channels};
}

inline ImageLayout weight_layout(const ConvolutionShape& shape) {
  const auto& [depth, height, width] = shape.window;
  return {shape.out_channels, {depth.kernel, height.kernel, width.kernel}, shape.in_channels / shape.groups};
}

}  // namespace tessera::detail::tiled
