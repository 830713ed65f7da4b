#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <utility>

#include <tessera/core/function_ref.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/convolution/direct.hpp>
#include <tessera/device/cpu/convolution/image.hpp>
#include <tessera/device/cpu/convolution/winograd_correlation.hpp>
#include <tessera/device/cpu/convolution/winograd_tiling.hpp>
#include <tessera/device/cpu/convolution/winograd_weight_gradient.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/pair_kernels.hpp>
#include <tessera/device/loops/window.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled {

/// A 3 x 3 convolution with stride 1, in 36 products for 16 outputs where the direct one takes 144. An extreme value
/// spoils each tile of 4 x 4 outputs that reads it, so an image or a weight gradient with one is computed again,
/// directly.
template <class T, class Simd>
class WinogradConvolution {
  using W = Wide<T>;

 public:
  /// Whether this can compute `shape`, and sooner than a direct convolution.
  static bool suits(const ConvolutionShape& shape) {
    if constexpr (std::same_as<T, BFloat16>)
      if (pair_kernel<Simd>() != nullptr) return false;  // Spectra would lose too much in 16 bits.
    const auto& [depth, height, width] = shape.window;
    const auto is_plain = [](const WindowAxis& axis, std::int64_t kernel) {
      return axis.kernel == kernel && axis.stride == 1 && axis.dilation == 1 && axis.padding < kernel;
    };
    const std::int64_t lanes = Simd::bytes() / std::int64_t{sizeof(W)};
    return is_plain(depth, 1) && is_plain(height, 3) && is_plain(width, 3) && shape.groups == 1 &&
           shape.in_channels % lanes == 0 && shape.out_channels % lanes == 0 && is_cheaper(shape);
  }

  explicit WinogradConvolution(const ConvolutionShape& shape) : shape_(shape) {}

  /// It keeps no spectra of the filters: at four times their size, those take about as long to read as to compute.
  void forward(const T* x, const T* w, const W* bias, const Output<T>& y, Storage* /*home*/) const {
    const std::int64_t length = 9 * shape_.in_channels;
    const Correlation correlation(shape_, {w, {length, 1}, {shape_.out_channels, length}});
    if (correlation.run(x, bias, y)) return;
    redo_spoiled(correlation, [&](const Direct& direct) { direct.forward(x, w, bias, y); });
  }

  /// A forward convolution from dy to dx, with the taps reversed.
  void backward_input(const T* dy, const T* w, const Output<T>& dx) const {
    const std::int64_t ins = shape_.in_channels;
    ConvolutionShape reversed = shape_;
    std::swap(reversed.in_channels, reversed.out_channels);
    for (WindowAxis& axis : reversed.window) {
      std::swap(axis.input, axis.output);
      axis.padding = axis.kernel - 1 - axis.padding;
    }
    const Matrix<const T> filters{w + 8 * ins, {{9, -ins}, {shape_.out_channels, 9 * ins}}, {ins, 1}};
    const Correlation correlation(reversed, filters);
    if (correlation.run(dy, nullptr, dx)) return;
    redo_spoiled(correlation, [&](const Direct& direct) { direct.backward_input(dy, w, dx); });
  }

  void backward_weight(const T* dy, const T* x, const Output<T>& dw) const {
    if (!winograd::WeightGradient<T, Simd>(shape_).run(dy, x, dw)) Direct(shape_).backward_weight(dy, x, dw);
  }

 private:
  using Correlation = winograd::Correlation<T, Simd>;
  using Direct = DirectConvolution<T, Simd>;

  /// Calls `redo` with a convolution of each run of images that have an extreme result.
  /// The others keep their bits.
  [[gnu::cold]] void redo_spoiled(const Correlation& done, FunctionRef<void(const Direct&)> redo) const {
    ConvolutionShape part = shape_;
    for (std::int64_t first = 0; first < shape_.batch; first += part.batch + 1) {
      part.batch = 0;
      while (first + part.batch < shape_.batch && done.is_spoiled(first + part.batch)) ++part.batch;
      if (part.batch > 0) redo(Direct(part, first));
    }
  }

  /// Costs are in multiply-adds; those of the transforms were measured.
  static bool is_cheaper(const ConvolutionShape& shape) {
    constexpr double per_filter = 150;
    constexpr double per_tile_and_channel = 200;
    const auto& [depth, height, width] = shape.window;
    const auto pixels = static_cast<double>(shape.batch * depth.output * height.output * width.output);
    const auto tiles = static_cast<double>(std::max<std::int64_t>(winograd::Tiling<T, Simd>::count(shape), 4));
    const auto filters = static_cast<double>(shape.in_channels * shape.out_channels);
    const auto channels = static_cast<double>(shape.in_channels + shape.out_channels);
    return filters * (winograd::points * tiles + per_filter) + tiles * channels * per_tile_and_channel <
           filters * 9 * pixels;
  }

  ConvolutionShape shape_;
};

}  // namespace tessera::detail::tiled
