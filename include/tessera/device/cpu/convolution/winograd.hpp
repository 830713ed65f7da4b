#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include <tessera/core/function_ref.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/convolution/direct.hpp>
#include <tessera/device/cpu/convolution/image.hpp>
#include <tessera/device/cpu/convolution/winograd_correlation.hpp>
#include <tessera/device/cpu/convolution/winograd_tiling.hpp>
#include <tessera/device/cpu/convolution/winograd_weight_gradient.hpp>
#include <tessera/device/loops/window.hpp>

namespace tessera::detail::tiled {

/// A 3 x 3 convolution with stride 1, in 36 products for 16 outputs where the direct one takes 144. An extreme value
/// spoils each tile of 4 x 4 outputs that reads it, so an image or a weight gradient with one is computed again,
/// directly.
template <class T, class Simd>
class WinogradConvolution {
 public:
  /// Whether this can compute `shape`, and sooner than a direct convolution.
  static bool suits(const ConvolutionShape& shape) {
    const auto& [depth, height, width] = shape.window;
    const auto is_plain = [](const WindowAxis& axis, std::int64_t kernel) {
      return axis.kernel == kernel && axis.stride == 1 && axis.dilation == 1 && axis.padding < kernel;
    };
    const std::int64_t lanes = Simd::bytes() / std::int64_t{sizeof(T)};
    return is_plain(depth, 1) && is_plain(height, 3) && is_plain(width, 3) && shape.groups == 1 &&
           shape.in_channels % lanes == 0 && shape.out_channels % lanes == 0 && is_cheaper(shape);
  }

  explicit WinogradConvolution(const ConvolutionShape& shape) : shape_(shape) {}

  void forward(const T* x, const T* w, const T* bias, T* y) const {
    const std::int64_t length = 9 * shape_.in_channels;
    if (Correlation(shape_, {w, {length, 1}, {shape_.out_channels, length}}).run(x, bias, y)) return;
    redo_spoiled(y, y_size(), [&](const Direct& direct, std::int64_t first) {
      direct.forward(x + first * x_size(), w, bias, y + first * y_size());
    });
  }

  /// A forward convolution from dy to dx, with the taps reversed.
  void backward_input(const T* dy, const T* w, T* dx) const {
    const std::int64_t ins = shape_.in_channels;
    ConvolutionShape reversed = shape_;
    std::swap(reversed.in_channels, reversed.out_channels);
    for (WindowAxis& axis : reversed.window) {
      std::swap(axis.input, axis.output);
      axis.padding = axis.kernel - 1 - axis.padding;
    }
    const Matrix<const T> filters{w + 8 * ins, {{9, -ins}, {shape_.out_channels, 9 * ins}}, {ins, 1}};
    if (Correlation(reversed, filters).run(dy, nullptr, dx)) return;
    redo_spoiled(dx, x_size(), [&](const Direct& direct, std::int64_t first) {
      direct.backward_input(dy + first * y_size(), w, dx + first * x_size());
    });
  }

  void backward_weight(const T* dy, const T* x, T* dw) const {
    if (!winograd::WeightGradient<T, Simd>(shape_).run(dy, x, dw)) Direct(shape_).backward_weight(dy, x, dw);
  }

 private:
  using Correlation = winograd::Correlation<T, Simd>;
  using Direct = DirectConvolution<T, Simd>;

  [[nodiscard]] std::int64_t x_size() const { return input_layout(shape_).image_size(); }
  [[nodiscard]] std::int64_t y_size() const { return output_layout(shape_).image_size(); }

  /// Calls `redo(a convolution of some images, the first of them)` for each run of images that have an extreme result.
  /// The others keep their bits.
  [[gnu::cold]] void redo_spoiled(const T* results, std::int64_t size,
                                  FunctionRef<void(const Direct&, std::int64_t)> redo) const {
    const auto is_spoiled = [&](std::int64_t image) {
      for (std::int64_t i = image * size; i < (image + 1) * size; ++i)
        if (winograd::is_extreme(results[i] * results[i])) return true;
      return false;
    };
    ConvolutionShape part = shape_;
    for (std::int64_t first = 0; first < shape_.batch; first += part.batch + 1) {
      part.batch = 0;
      while (first + part.batch < shape_.batch && is_spoiled(first + part.batch)) ++part.batch;
      if (part.batch > 0) redo(Direct(part), first);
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
