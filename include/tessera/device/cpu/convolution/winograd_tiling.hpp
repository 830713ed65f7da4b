#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include <tessera/core/shape.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/convolution/winograd_spectra.hpp>
#include <tessera/device/cpu/convolution/winograd_transforms.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled::winograd {

/// Covers the output of a 3 x 3 convolution with tiles of 4 x 4 pixels, and moves runs of them to and from spectra.
template <class T, class Simd>
class Tiling {
  using W = Wide<T>;

 public:
  static constexpr std::int64_t tile = 4;

  static std::int64_t count(const ConvolutionShape& shape) {
    const auto& [depth, height, width] = shape.window;
    return shape.batch * depth.output * ceil_div(height.output, tile) * ceil_div(width.output, tile);
  }

  explicit Tiling(const ConvolutionShape& shape)
      : input_{shape.window[1].input, shape.window[2].input, shape.in_channels, shape.window[1].padding,
               shape.window[2].padding},
        output_{shape.window[1].output, shape.window[2].output, shape.out_channels, 0, 0},
        down_(ceil_div(output_.height, tile)),
        across_(ceil_div(output_.width, tile)),
        zeros_(longest_line(shape)),
        spare_(thread_count() * tile * tile * shape.out_channels) {
    std::fill_n(zeros_.data(), longest_line(shape), T(0.F));
  }

  void transform_input(const T* x, Range tiles, const Spectra<W>& to) const {
    transform<InputTransform<W>>(x, input_, tiles, to);
  }

  void transform_output_gradient(const T* dy, Range tiles, const Spectra<W>& to) const {
    transform<OutputGradientTransform<W>>(dy, output_, tiles, to);
  }

  /// Writes `channels` of `tiles` of y, with `bias` unless it is null. `extreme` has a flag for each plane of pixels.
  void restore_output(const Spectra<W>& from, const W* bias, Range tiles, Range channels, const Output<T>& y,
                      int thread, std::atomic<bool>* extreme) const {
    W* const spare = spare_.data() + thread * tile * tile * output_.channels;
    const std::int64_t line = tile * output_.channels;
    for (std::int64_t index = tiles.begin; index < tiles.end; ++index) {
      Square<W> home = square(y.sums() + channels.begin, output_, index, tile, spare);
      home.channels = channels.size();
      Square<W> pixels = home;
      if (y.if_unfinished()) pixels.rows = {spare, spare + line, spare + 2 * line, spare + 3 * line};
      Simd::template run<FromSpectrum<OutputTransform<W>>>(from.from(index - tiles.begin, 0),
                                                           bias ? bias + channels.begin : nullptr, pixels,
                                                           extreme + index / across_ / down_);
      if (y.if_unfinished()) finish(y, home, channels, spare);
    }
  }

  /// The elements of x, and of y, in the rows of pixels that `tiles` are the first to touch.
  [[nodiscard]] Range new_inputs(Range tiles) const { return new_elements(input_, tiles, side); }
  [[nodiscard]] Range new_outputs(Range tiles) const { return new_elements(output_, tiles, tile); }

 private:
  struct Plane {
    std::int64_t height;
    std::int64_t width;
    std::int64_t channels;
    std::int64_t top_padding;
    std::int64_t left_padding;
  };

  static std::int64_t longest_line(const ConvolutionShape& shape) {
    return static_cast<std::int64_t>(side) * std::max(shape.in_channels, shape.out_channels);
  }

  /// The tile is in `spare`, to which the rows of `home` that lie below the image point too.
  void finish(const Output<T>& y, const Square<W>& home, Range channels, const W* spare) const {
    std::array<std::int64_t, tile * tile> offsets, home_offsets;
    std::int64_t count = 0;
    for (std::int64_t i = 0; i < tile && home.rows.data()[i] != spare; ++i) {
      for (std::int64_t j = 0; j < home.columns.size(); ++j, ++count) {
        offsets.data()[count] = (i * tile + j) * output_.channels;
        home_offsets.data()[count] = (i * output_.width + j) * output_.channels;
      }
    }
    y.finish({count, channels, spare, offsets.data(), home.rows[0], home_offsets.data()});
  }

  template <class Transform>
  void transform(const T* images, const Plane& plane, Range tiles, const Spectra<W>& to) const {
    for (std::int64_t index = tiles.begin; index < tiles.end; ++index) {
      Simd::template run<ToSpectrum<Transform>>(square<const T>(images, plane, index, Transform::size, zeros_.data()),
                                                to.from(index - tiles.begin, 0));
    }
  }

  [[nodiscard]] Range new_elements(const Plane& plane, Range tiles, std::int64_t size) const {
    const auto touched_by = [&](std::int64_t count) {
      const std::int64_t last = ceil_div(count, across_) - 1;
      const std::int64_t bottom = std::min(last % down_ * tile - plane.top_padding + size, plane.height);
      return count == 0 ? 0 : (last / down_ * plane.height + bottom) * plane.width * plane.channels;
    };
    return {touched_by(tiles.begin), touched_by(tiles.end)};
  }

  /// The `size` x `size` pixels at the corner of tile `index`.
  template <class U>
  Square<U> square(U* images, const Plane& plane, std::int64_t index, std::int64_t size, U* spare_line) const {
    const std::int64_t image = index / across_ / down_;
    const std::int64_t top = index / across_ % down_ * tile - plane.top_padding;
    const std::int64_t left = index % across_ * tile - plane.left_padding;
    const Range columns{std::max<std::int64_t>(-left, 0), std::min(size, plane.width - left)};
    Square<U> result{{}, columns, plane.channels, plane.channels};
    for (std::int64_t i = 0; i < size; ++i) {
      const std::int64_t pixel = (image * plane.height + top + i) * plane.width + left + columns.begin;
      const bool inside = top + i >= 0 && top + i < plane.height && columns.size() > 0;
      result.rows[static_cast<std::size_t>(i)] = inside ? images + pixel * plane.channels : spare_line;
    }
    return result;
  }

  Plane input_;
  Plane output_;
  std::int64_t down_;
  std::int64_t across_;
  Scratch<Cpu, T> zeros_;  // A line to read above and below an image.
  Scratch<Cpu, W> spare_;  // A tile for each thread.
};

}  // namespace tessera::detail::tiled::winograd
