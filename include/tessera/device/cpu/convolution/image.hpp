#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/shape.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled {

/// The positions `first + i * step`, for i below `count`, along one spatial axis.
struct Sequence {
  std::int64_t first;
  std::int64_t count;
  std::int64_t step;
};

/// Positions in depth, height and width.
using Lattice = std::array<Sequence, 3>;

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
  [[nodiscard]] Lattice whole() const { return {{{0, extents[0], 1}, {0, extents[1], 1}, {0, extents[2], 1}}}; }

  [[nodiscard]] ImageLayout with_batch(std::int64_t images) const { return {images, extents, channels}; }

  [[nodiscard]] bool covers(const std::array<Range, 3>& positions) const {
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

/// Images that can be read at all positions within `reach`, where those outside are zero. They are copied only if
/// there are such positions.
template <class T>
class PaddedImages {
 public:
  PaddedImages(const T* data, const ImageLayout& layout, const std::array<Range, 3>& reach)
      : layout_(grown(layout, reach)), copy_(layout.covers(reach) ? 0 : layout_.size()), origin_(data) {
    if (layout.covers(reach)) return;
    Lattice inside = layout.whole();
    for (std::size_t axis = 0; axis < 3; ++axis) inside[axis].first = std::max<std::int64_t>(-reach[axis].begin, 0);
    origin_ = copy_.data() + layout_.start(inside);
    fill(data, inside);
  }

  /// The strides around `origin()`.
  [[nodiscard]] const ImageLayout& layout() const { return layout_; }

  /// Position (0, 0, 0) of the first image.
  [[nodiscard]] const T* origin() const { return origin_; }

 private:
  static ImageLayout grown(ImageLayout layout, const std::array<Range, 3>& reach) {
    for (std::size_t axis = 0; axis < 3; ++axis)
      layout.extents[axis] =
          std::max(layout.extents[axis], reach[axis].end) - std::min<std::int64_t>(reach[axis].begin, 0);
    return layout;
  }

  void fill(const T* data, const Lattice& inside) {
    const std::int64_t length = layout_.stride(1);
    const std::int64_t margin = inside[2].first * layout_.channels;
    const std::int64_t filled = inside[2].count * layout_.channels;
    const std::int64_t depth = layout_.extents[0];
    const std::int64_t height = layout_.extents[1];
    parallel_for(layout_.batch * depth * height, (1 << 14) / (length + 1) + 1, [&](Range lines) {
      for (std::int64_t line = lines.begin; line < lines.end; ++line) {
        const std::int64_t image = line / (depth * height);
        const std::int64_t z = line / height % depth - inside[0].first;
        const std::int64_t y = line % height - inside[1].first;
        T* const begin = copy_.data() + line * length;
        T* out = begin;
        if (z >= 0 && z < inside[0].count && y >= 0 && y < inside[1].count) {
          const T* in = data + ((image * inside[0].count + z) * inside[1].count + y) * filled;
          out = std::copy_n(in, filled, std::fill_n(out, margin, T{}));
        }
        std::fill(out, begin + length, T{});
      }
    });
  }

  ImageLayout layout_;
  Scratch<Cpu, T> copy_;
  const T* origin_;
};

}  // namespace tessera::detail::tiled
