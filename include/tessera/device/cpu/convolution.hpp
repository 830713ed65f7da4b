#pragma once

#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/convolution/direct.hpp>
#include <tessera/device/cpu/convolution/image.hpp>
#include <tessera/device/cpu/convolution/winograd.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/wide_bias.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/simd.hpp>
#include <tessera/device/epilogue.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

template <>
struct Convolution<Cpu> {
  static constexpr bool adds = true;
  static constexpr bool has_epilogue = true;

  template <FloatDtype T, class Simd = ActiveSimd>
  static void forward(const ConvolutionShape& shape, const T* x, const T* w, const T* bias, T* y,
                      const Epilogue<T>& epilogue = {}, Storage* home = nullptr);

  template <FloatDtype T, class Simd = ActiveSimd>
  static void backward_input(const ConvolutionShape& shape, const T* dy, const T* w, T* dx);

  template <FloatDtype T, class Simd = ActiveSimd>
  static bool add_input_gradient(const ConvolutionShape& shape, const T* dy, const T* w, T* sum);

  template <FloatDtype T, class Simd = ActiveSimd>
  static void backward_weight(const ConvolutionShape& shape, const T* dy, const T* x, T* dw);

 private:
  /// Has `direction(algorithm, output)` write `result`.
  template <class Simd, class T, class Direction>
  static void compute(const ConvolutionShape& shape, T* result, const tiled::ImageLayout& layout,
                      const Epilogue<T>& epilogue, const Direction& direction) {
    using Winograd = tiled::WinogradConvolution<T, Simd>;
    if (layout.size() == 0) return;
    const tiled::Output<T> output(result, layout.size(), epilogue);
    if (Winograd::suits(shape)) {
      direction(Winograd(shape), output);
    } else {
      direction(tiled::DirectConvolution<T, Simd>(shape), output);
    }
  }
};

template <FloatDtype T, class Simd>
void Convolution<Cpu>::forward(const ConvolutionShape& shape, const T* x, const T* w, const T* bias, T* y,
                               const Epilogue<T>& epilogue, Storage* home) {
  const tiled::WideBias<T> wide_bias(bias, shape.out_channels);
  compute<Simd>(shape, y, tiled::output_layout(shape), epilogue, [&](const auto& algorithm, const auto& output) {
    algorithm.forward(x, w, wide_bias.data(), output, home);
  });
}

template <FloatDtype T, class Simd>
void Convolution<Cpu>::backward_input(const ConvolutionShape& shape, const T* dy, const T* w, T* dx) {
  compute<Simd>(shape, dx, tiled::input_layout(shape), {},
                [&](const auto& algorithm, const auto& output) { algorithm.backward_input(dy, w, output); });
}

/// Winograd's method may have to compute an image again, so it cannot add.
template <FloatDtype T, class Simd>
bool Convolution<Cpu>::add_input_gradient(const ConvolutionShape& shape, const T* dy, const T* w, T* sum) {
  if (tiled::WinogradConvolution<T, Simd>::suits(shape)) return false;
  if (const std::int64_t size = tiled::input_layout(shape).size(); size > 0)
    tiled::DirectConvolution<T, Simd>(shape).backward_input(dy, w, tiled::Output<T>(sum, size, {.addend = sum}));
  return true;
}

template <FloatDtype T, class Simd>
void Convolution<Cpu>::backward_weight(const ConvolutionShape& shape, const T* dy, const T* x, T* dw) {
  compute<Simd>(shape, dw, tiled::weight_layout(shape), {},
                [&](const auto& algorithm, const auto& output) { algorithm.backward_weight(dy, x, output); });
}

TESSERA_COMPILE_ONCE(Convolution<Cpu>::forward)
TESSERA_COMPILE_ONCE(Convolution<Cpu>::backward_input)
TESSERA_COMPILE_ONCE(Convolution<Cpu>::add_input_gradient)
TESSERA_COMPILE_ONCE(Convolution<Cpu>::backward_weight)

}  // namespace tessera::detail
