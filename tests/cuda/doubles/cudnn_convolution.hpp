#pragma once

// The arithmetic of the cuDNN double: a convolution by plain loops over strided tensors.

#include <array>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

#include <cuda/doubles/numbers.hpp>
#include <cuda/doubles/runtime.hpp>

namespace doubles {

using Integers = std::vector<std::int64_t>;

/// Of 5 axes; one of 4 has a depth of 1.
struct CudnnTensor {
  Dtype dtype;
  std::int64_t id;
  std::size_t alignment;
  Integers sizes;
  Integers strides;

  [[nodiscard]] std::int64_t span() const {
    std::int64_t last = 0;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
    return last + 1;
  }

  /// Whether it is dense with its axes in this order, outermost first.
  [[nodiscard]] bool is_packed(const std::array<std::size_t, 5>& order) const {
    std::int64_t expected = 1;
    for (auto axis = order.rbegin(); axis != order.rend(); expected *= sizes[*axis++])
      if (sizes[*axis] > 1 && strides[*axis] != expected) return false;
    return true;
  }

  [[nodiscard]] std::int64_t pixels() const { return sizes[2] * sizes[3] * sizes[4]; }

  /// Calls `visit(offset)` for each element, the channels fastest.
  template <class Visit>
  void for_each(const Visit& visit) const {
    for (std::int64_t n = 0; n < sizes[0]; ++n)
      for (std::int64_t d = 0; d < sizes[2]; ++d)
        for (std::int64_t h = 0; h < sizes[3]; ++h)
          for (std::int64_t w = 0; w < sizes[4]; ++w)
            for (std::int64_t c = 0; c < sizes[1]; ++c)
              visit(n * strides[0] + c * strides[1] + d * strides[2] + h * strides[3] + w * strides[4]);
  }
};

struct CudnnConvolution {
  std::array<CudnnTensor, 3> tensors;  ///< x, w and y.
  std::size_t written;
  Integers padding;
  Integers stride;
  Integers dilation;
  bool flips;
  double alpha;
  double beta;

  /// Inputs are rounded to `bits`.
  void run(const std::array<void*, 3>& memory, const Touch& workspace, int bits) const {
    const auto range = [&](std::size_t i, bool write) {
      const bool used = write || i != written || beta != 0;
      return Touch{memory[i], used ? bytes_of(tensors[i].dtype, tensors[i].span()) : 0, write};
    };
    if (!touches({workspace, range(0, false), range(1, false), range(2, false), range(written, true)})) return;
    std::array<std::vector<double>, 3> values;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const CudnnTensor& tensor = tensors[i];
      tensor.for_each([&](std::int64_t at) {
        values[i].push_back(i == written ? 0 : rounded(load(tensor.dtype, memory[i], at), bits));
      });
    }
    accumulate(values[0].data(), values[1].data(), values[2].data());
    const CudnnTensor& result = tensors[written];
    const double* sum = values[written].data();
    result.for_each([&](std::int64_t at) {
      const double kept = beta != 0 ? beta * load(result.dtype, memory[written], at) : 0;
      store(result.dtype, memory[written], at, alpha * *sum++ + kept);
    });
  }

 private:
  /// The pixel of x that a tap reads for a pixel of y, or -1 in the padding.
  [[nodiscard]] std::int64_t source(std::int64_t pixel, std::int64_t tap) const {
    const auto& [x, w, y] = tensors;
    if (flips) tap = w.pixels() - 1 - tap;
    std::int64_t found = 0;
    std::int64_t step = 1;
    for (std::size_t axis = 4; axis >= 2; --axis) {
      const std::int64_t at =
          pixel % y.sizes[axis] * stride[axis - 2] - padding[axis - 2] + tap % w.sizes[axis] * dilation[axis - 2];
      if (at < 0 || at >= x.sizes[axis]) return -1;
      found += at * step;
      step *= x.sizes[axis];
      pixel /= y.sizes[axis];
      tap /= w.sizes[axis];
    }
    return found;
  }

  /// Each product links an element of each tensor; two of them add to the third.
  void accumulate(double* xs, double* ws, double* ys) const {
    const auto& [x, w, y] = tensors;
    const std::int64_t inputs = w.sizes[1];
    const std::int64_t outputs = y.sizes[1] / (x.sizes[1] / inputs);
    for (std::int64_t pixel = 0; pixel < y.pixels(); ++pixel) {
      for (std::int64_t tap = 0; tap < w.pixels(); ++tap) {
        const std::int64_t from = source(pixel, tap);
        for (std::int64_t k = 0; k < y.sizes[1] && from >= 0; ++k) {
          double* filter = ws + (k * w.pixels() + tap) * inputs;
          for (std::int64_t n = 0; n < x.sizes[0]; ++n) {
            double* in = xs + (n * x.pixels() + from) * x.sizes[1] + k / outputs * inputs;
            double& out = ys[(n * y.pixels() + pixel) * y.sizes[1] + k];
            if (written == 2) {
              out = std::transform_reduce(in, in + inputs, filter, out);
            } else {
              add_multiple(written == 0 ? in : filter, out, written == 0 ? filter : in, inputs);
            }
          }
        }
      }
    }
  }

  static void add_multiple(double* sums, double factor, const double* values, std::int64_t count) {
    for (std::int64_t i = 0; i < count; ++i) sums[i] += factor * values[i];
  }
};

}  // namespace doubles
