#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/convolution/image.hpp>
#include <tessera/device/cpu/gemm/lanewise.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/multiply.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/loops/window.hpp>

namespace tessera::detail::tiled {

/// The inputs along one axis that are equal modulo the stride. The same taps reach all of them, from neighbouring
/// outputs, so their gradient is a convolution with stride 1 that multiplies no inserted zeros.
struct Phase {
  Sequence inputs;
  Sequence taps;
  Sequence outputs;  ///< For the first input, the output behind each tap.

  Phase(const WindowAxis& axis, std::int64_t first) {
    const std::int64_t common = std::gcd(axis.stride, axis.dilation);
    std::int64_t tap = 0;
    while (tap < axis.kernel && (first + axis.padding - tap * axis.dilation) % axis.stride != 0) ++tap;
    const std::int64_t count = ceil_div(axis.kernel - tap, axis.stride / common);
    inputs = {first, ceil_div(axis.input - first, axis.stride), axis.stride};
    taps = {count > 0 ? tap : 0, count, axis.stride / common};
    outputs = {count > 0 ? (first + axis.padding - tap * axis.dilation) / axis.stride : 0, count,
               -axis.dilation / common};
  }
};

/// Any convolution, as products of matrices that are views of the operands.
template <class T, class Simd>
class DirectConvolution {
 public:
  explicit DirectConvolution(const ConvolutionShape& shape)
      : window_(shape.window),
        groups_(shape.groups),
        ins_(shape.in_channels / shape.groups),
        outs_(shape.out_channels / shape.groups),
        x_(input_layout(shape)),
        w_(weight_layout(shape)),
        y_(output_layout(shape)) {}

  /// y[pixel, out] = patches[pixel, (tap, in)] x w[(tap, in), out].
  void forward(const T* x, const T* w, const T* bias, T* y) const {
    for_each_padded(x, x_, input_reach(), [&](const PaddedImages<T>& images, std::int64_t first) {
      run({patches(images), filters(w).transposed(), outputs(y, first, images), bias, groups_});
    });
  }

  /// For each phase, dx[pixel, in] = patches of dy[pixel, (tap, out)] x w[(tap, out), in].
  void backward_input(const T* dy, const T* w, T* dx) const {
    const auto phases = [&](std::size_t axis) { return std::min(window_[axis].stride, window_[axis].input); };
    for_each_padded(dy, y_, output_reach(), [&](const PaddedImages<T>& images, std::int64_t first) {
      for (std::int64_t z = 0; z < phases(0); ++z)
        for (std::int64_t y = 0; y < phases(1); ++y)
          for (std::int64_t x = 0; x < phases(2); ++x)
            backward_phase({{{window_[0], z}, {window_[1], y}, {window_[2], x}}}, images, w,
                           dx + first * x_.image_size());
    });
  }

  /// dw[out, (tap, in)] = dy[out, pixel] x patches[pixel, (tap, in)].
  void backward_weight(const T* dy, const T* x, T* dw) const {
    for_each_padded(x, x_, input_reach(), [&](const PaddedImages<T>& images, std::int64_t first) {
      const Product<T> product{
          outputs(dy, first, images).transposed(), patches(images), filters(dw), nullptr, groups_, first > 0};
      // Short runs of channels are slow to pack.
      if (ins_ <= 32) {
        multiply_transposed(product, run);
      } else {
        run(product);
      }
    });
  }

 private:
  /// Calls `body(images, first image)` on runs of the batch, at least once. Where padding takes a copy, the runs are
  /// short enough for it to stay in the cache, yet long enough to pay for packing the weights again.
  void for_each_padded(const T* data, const ImageLayout& layout, const std::array<Range, 3>& reach,
                       FunctionRef<void(const PaddedImages<T>&, std::int64_t)> body) const {
    const std::int64_t batch = layout.batch;
    const std::int64_t pixels = y_.extents[0] * y_.extents[1] * y_.extents[2];
    const std::int64_t enough = std::max(4 * cached_elements<T> / (layout.image_size() + 1), ceil_div(1024, pixels));
    const std::int64_t length = piece_length(batch, layout.covers(reach) ? batch : enough * thread_count(), 1);
    for (std::int64_t first = 0; first == 0 || first < batch; first += length) {
      body(PaddedImages<T>(data + first * layout.image_size(), layout.with_batch(std::min(length, batch - first)),
                           reach),
           first);
    }
  }

  static void run(const Product<T>& product) {
    using Lanes = Lanewise<T, Simd>;
    if (!is_lanewise(product)) return multiply<Simd>(product);
    multiply_in_parts(product, {&Lanes::multiply, nullptr, Lanes::workspace(), 16 * cache_line<T>, 1});
  }

  /// The positions of x that the outputs read.
  [[nodiscard]] std::array<Range, 3> input_reach() const {
    std::array<Range, 3> reach{};
    for (std::size_t i = 0; i < 3; ++i) {
      const WindowAxis& axis = window_[i];
      reach[i] = {-axis.padding,
                  (axis.output - 1) * axis.stride - axis.padding + (axis.kernel - 1) * axis.dilation + 1};
    }
    return reach;
  }

  /// The positions of dy that the phases read.
  [[nodiscard]] std::array<Range, 3> output_reach() const {
    std::array<Range, 3> reach{};
    for (std::size_t i = 0; i < 3; ++i) {
      const WindowAxis& axis = window_[i];
      reach[i] = {(axis.padding - (axis.kernel - 1) * axis.dilation) / axis.stride,
                  (axis.input - 1 + axis.padding) / axis.stride + 1};
    }
    return reach;
  }

  /// [pixel, (tap, in)]
  [[nodiscard]] Matrix<const T> patches(const PaddedImages<T>& x) const {
    Lattice corners{};
    Lattice taps{};
    for (std::size_t i = 0; i < 3; ++i) {
      corners[i] = {-window_[i].padding, window_[i].output, window_[i].stride};
      taps[i] = {0, window_[i].kernel, window_[i].dilation};
    }
    const ImageLayout& layout = x.layout();
    return {x.origin() + layout.start(corners), layout.pixels(corners), layout.patch(taps, {ins_, 1}), ins_};
  }

  /// [out, (tap, in)]
  template <class U>
  [[nodiscard]] Matrix<U> filters(U* w) const {
    return {w, {outs_, w_.image_size()}, {w_.image_size(), 1}, outs_ * w_.image_size()};
  }

  /// [pixel, out] for as many images as `images` has, from `first` on.
  template <class U>
  [[nodiscard]] Matrix<U> outputs(U* y, std::int64_t first, const PaddedImages<T>& images) const {
    return {y + first * y_.image_size(), y_.with_batch(images.layout().batch).pixels(y_.whole()), {outs_, 1}, outs_};
  }

  void backward_phase(const std::array<Phase, 3>& phases, const PaddedImages<T>& dy, const T* w, T* dx) const {
    Lattice inputs{}, taps{}, patch{}, corners{};
    for (std::size_t i = 0; i < 3; ++i) {
      inputs[i] = phases[i].inputs;
      taps[i] = phases[i].taps;
      patch[i] = phases[i].outputs;
      corners[i] = {0, inputs[i].count, 1};
    }
    const ImageLayout& layout = dy.layout();
    run({.a = {dy.origin() + layout.start(patch), layout.pixels(corners), layout.patch(patch, {outs_, 1}), outs_},
         .b = {w + w_.start(taps), w_.patch(taps, {outs_, w_.image_size()}), {ins_, 1}, outs_ * w_.image_size()},
         .c = {dx + x_.start(inputs), x_.with_batch(layout.batch).pixels(inputs), {ins_, 1}, ins_},
         .groups = groups_});
  }

  Window window_;
  std::int64_t groups_;
  std::int64_t ins_;   // Input channels of a group.
  std::int64_t outs_;  // Output channels of a group.
  ImageLayout x_;
  ImageLayout w_;
  ImageLayout y_;
};

}  // namespace tessera::detail::tiled
