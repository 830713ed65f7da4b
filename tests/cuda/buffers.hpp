#pragma once

// For tests of the Cuda device's tuned kernels, below the ops.

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <type_traits>
#include <vector>

#include <tessera/device/cuda/convolution.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/gemm.hpp>

#include "support/exact_values.hpp"

namespace tessera::test::cuda_buffers {

using detail::ConvolutionDirection, detail::ConvolutionShape, detail::Window, detail::WindowAxis;
using Index = std::int64_t;

inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// A runtime of its own, so that options and plans do not outlive a test.
struct Gpu {
  detail::CudaRuntime runtime{std::nullopt};
};

/// Values on the GPU, `shift` elements past an aligned address, and followed by NaN that no kernel may touch.
template <class T>
class Buffer {
 public:
  explicit Buffer(Doubles values, Index shift = 0) : size_(std::ssize(values)), shift_(shift) {
    values.resize(values.size() + margin, not_a_number);
    const std::vector<T> host = converted<T>(values);
    Cuda::upload({size_ + margin}, detail::View<T*>{data(), {1}}, detail::View<const T*>{host.data(), {1}});
  }
  explicit Buffer(Index size, Index shift = 0) : Buffer(Doubles(size, not_a_number), shift) {}

  [[nodiscard]] T* data() const { return memory_.data() + shift_; }

  [[nodiscard]] Doubles values() const {
    std::vector<T> host(size_ + margin);
    Cuda::download({size_ + margin}, detail::View<T*>{host.data(), {1}}, detail::View<const T*>{data(), {1}});
    Doubles all = converted<double>(host);
    CHECK(std::all_of(all.end() - margin, all.end(), [](double value) { return std::isnan(value); }));
    all.resize(size_);
    return all;
  }

  /// Against `want`, to T's rounding and `slack`.
  [[nodiscard]] std::size_t faults(const Doubles& want, double slack = 0) const {
    const double rounding = std::is_same_v<T, Half> ? 0x1p-10 : (std::is_same_v<T, BFloat16> ? 0x1p-7 : 0);
    return mismatches(values(), want, rounding + slack);
  }

 private:
  static constexpr Index margin = 16;
  Index size_;
  Index shift_;
  detail::Scratch<Cuda, T> memory_{shift_ + size_ + margin};
};

inline WindowAxis axis(Index input, Index kernel, Index stride = 1, Index padding = 0, Index dilation = 1) {
  return {input, (input + 2 * padding - (kernel - 1) * dilation - 1) / stride + 1, kernel, stride, padding, dilation};
}

inline Index volume(const Window& window, Index WindowAxis::* size) {
  return window[0].*size * window[1].*size * window[2].*size;
}

/// A 1 x 1 convolution, or the same as a product, of values that TF32 rounds to 1.
struct FineValues : Gpu {
  static constexpr Index size = 64;
  static constexpr double exact = size * (1 + 0x1p-12);
  ConvolutionShape shape{size, size, size};
  Buffer<float> x{Doubles(size * size, 1 + 0x1p-12)};
  Buffer<float> w{Doubles(size * size, 1)};
  Buffer<float> y{size * size};

  double convolve() const {
    detail::Convolution<Cuda>::backward_input<float>(shape, x.data(), w.data(), y.data());
    return y.values().back();
  }
  double multiply() const {
    detail::Gemm<Cuda>::run<float>({size, size, size}, x.data(), w.data(), nullptr, y.data());
    return y.values().back();
  }
};

}  // namespace tessera::test::cuda_buffers
