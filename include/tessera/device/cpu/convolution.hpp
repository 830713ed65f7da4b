#pragma once

#include <tessera/core/dtype.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/convolution/direct.hpp>
#include <tessera/device/cpu/convolution/image.hpp>
#include <tessera/device/cpu/convolution/winograd.hpp>
#include <tessera/device/cpu/gemm/widened.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/simd.hpp>

namespace tessera::detail {

template <>
struct Convolution<Cpu> {
  template <FloatDtype T, class Simd = ActiveSimd>
  static void forward(const ConvolutionShape& shape, const T* x, const T* w, const T* bias, T* y);

  template <FloatDtype T, class Simd = ActiveSimd>
  static void backward_input(const ConvolutionShape& shape, const T* dy, const T* w, T* dx);

  template <FloatDtype T, class Simd = ActiveSimd>
  static void backward_weight(const ConvolutionShape& shape, const T* dy, const T* x, T* dw);

 private:
  /// Has `direction(algorithm, Wide<T>*)` write `result`.
  template <class Simd, class T, class Direction>
  static void compute(const ConvolutionShape& shape, T* result, const tiled::ImageLayout& layout,
                      const Direction& direction) {
    if (layout.size() == 0) return;
    tiled::write_wide(result, layout.size(), [&](Wide<T>* out) {
      using Winograd = tiled::WinogradConvolution<Wide<T>, Simd>;
      if (Winograd::suits(shape)) {
        direction(Winograd(shape), out);
      } else {
        direction(tiled::DirectConvolution<Wide<T>, Simd>(shape), out);
      }
    });
  }
};

template <FloatDtype T, class Simd>
void Convolution<Cpu>::forward(const ConvolutionShape& shape, const T* x, const T* w, const T* bias, T* y) {
  const tiled::WideInput<T> wide_x(x, tiled::input_layout(shape).size());
  const tiled::WideInput<T> wide_w(w, tiled::weight_layout(shape).size());
  const tiled::WideInput<T> wide_bias(bias, shape.out_channels);
  compute<Simd>(shape, y, tiled::output_layout(shape), [&](const auto& algorithm, Wide<T>* out) {
    algorithm.forward(wide_x.data(), wide_w.data(), wide_bias.data(), out);
  });
}

template <FloatDtype T, class Simd>
void Convolution<Cpu>::backward_input(const ConvolutionShape& shape, const T* dy, const T* w, T* dx) {
  const tiled::WideInput<T> wide_dy(dy, tiled::output_layout(shape).size());
  const tiled::WideInput<T> wide_w(w, tiled::weight_layout(shape).size());
  compute<Simd>(shape, dx, tiled::input_layout(shape), [&](const auto& algorithm, Wide<T>* out) {
    algorithm.backward_input(wide_dy.data(), wide_w.data(), out);
  });
}

template <FloatDtype T, class Simd>
void Convolution<Cpu>::backward_weight(const ConvolutionShape& shape, const T* dy, const T* x, T* dw) {
  const tiled::WideInput<T> wide_dy(dy, tiled::output_layout(shape).size());
  const tiled::WideInput<T> wide_x(x, tiled::input_layout(shape).size());
  compute<Simd>(shape, dw, tiled::weight_layout(shape), [&](const auto& algorithm, Wide<T>* out) {
    algorithm.backward_weight(wide_dy.data(), wide_x.data(), out);
  });
}

TESSERA_COMPILE_ONCE(Convolution<Cpu>::forward)
TESSERA_COMPILE_ONCE(Convolution<Cpu>::backward_input)
TESSERA_COMPILE_ONCE(Convolution<Cpu>::backward_weight)

}  // namespace tessera::detail
