#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include <tessera/core/dtype.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/vendor/convolution_plans.hpp>
#include <tessera/device/memory/elements.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// One direction of a convolution. It reduces what cuDNN refuses to what cuDNN takes.
struct CudnnConvolution {
  ConvolutionDirection direction;
  const Elements& elements;
  cudnnDataType_t dtype;
  /// Most engines index with 32 bits, so a larger batch runs in parts.
  std::int64_t most_elements = std::numeric_limits<std::int32_t>::max();

  void run(const ConvolutionShape& shape, const ConvolutionOperands& operands) const {
    const std::array<DenseLayout, 3> layouts = layouts_of(shape);
    if (std::any_of(layouts.begin(), layouts.end(), [](const DenseLayout& one) { return one.shape.product() == 0; }))
      return elements.zero(operands[written()], layouts[written()].shape.product());

    const std::int64_t image = std::max(layouts[0].strides[0], layouts[2].strides[0]);
    const std::int64_t most_images = std::max<std::int64_t>(most_elements / image, 1);
    if (shape.batch > most_images) return run_in_parts(shape, operands, ceil_div(shape.batch, most_images));

    // A transposed convolution's output_padding may leave room for more windows than y has.
    ConvolutionShape other = shape;
    for (WindowAxis& axis : other.window)
      axis.output = (axis.input + 2 * axis.padding - (axis.kernel - 1) * axis.dilation - 1) / axis.stride + 1;
    if (other != shape) return run_on_copies(shape, operands, other);

    auto& plans = cuda_runtime().state<ConvolutionPlans>();
    if (plans.run(problem(shape, operands), operands)) return;
    require(shape.channels_last, "convolution: no engine of cuDNN takes ", elements.dtype, " images ", layouts[0].shape,
            " with filters ", layouts[1].shape, " (", plans.refusal(),
            "). Try smaller images, another dtype, or no deterministic option");
    other.channels_last = false;  // Some dtypes have engines for this format only.
    run_on_copies(shape, operands, other);
  }

  /// Adds to the written operand. False, with nothing done, unless one engine takes the problem as it is.
  [[nodiscard]] bool add(const ConvolutionShape& shape, const ConvolutionOperands& operands) const {
    const std::array<DenseLayout, 3> layouts = layouts_of(shape);
    const auto fits = [&](const DenseLayout& one) {
      return one.shape.product() > 0 && one.shape.product() <= most_elements;
    };
    if (!std::all_of(layouts.begin(), layouts.end(), fits)) return false;
    ConvolutionProblem adding = problem(shape, operands);
    adding.adds = true;
    auto& plans = cuda_runtime().state<ConvolutionPlans>();
    if (!plans.knows(adding)) {  // Planning may run many engines.
      const Storage trial(Cuda::allocator(), elements.bytes(layouts[written()].shape.product()));
      ConvolutionOperands others = operands;
      others[written()] = trial.data();
      plans.run(adding, others);
    }
    return plans.run(adding, operands);
  }

 private:
  [[nodiscard]] std::size_t written() const { return static_cast<std::size_t>(direction); }

  [[nodiscard]] ConvolutionProblem problem(const ConvolutionShape& shape, const ConvolutionOperands& operands) const {
    const auto alignment = [&](std::size_t i) {
      const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(operands[i]) | 16U;
      return static_cast<std::int64_t>(address & ~(address - 1));
    };
    const auto& options = cuda_runtime().options();
    const bool repeats = options.deterministic || shape.replicated;
    return {direction,
            shape,
            dtype,
            {alignment(0), alignment(1), alignment(2)},
            options.tf32,
            repeats,
            options.benchmark && !repeats};
  }

  void run_in_parts(const ConvolutionShape& shape, const ConvolutionOperands& operands, std::int64_t parts) const {
    const auto [x, w, y] = layouts_of(shape);
    const bool sums = direction == ConvolutionDirection::backward_weight;
    const std::int64_t weights = w.shape.product();
    const Storage shares(Cuda::allocator(), elements.bytes(sums ? parts * weights : 0));
    std::vector<const void*> summands;
    for (std::int64_t index = 0; index < parts; ++index) {
      const Range images = balanced_part({0, shape.batch}, parts, index);
      ConvolutionShape part = shape;
      part.batch = images.size();
      void* filters = sums ? elements.advance(shares.data(), index * weights) : operands[1];
      run(part, {elements.advance(operands[0], images.begin * x.strides[0]), filters,
                 elements.advance(operands[2], images.begin * y.strides[0])});
      summands.push_back(filters);
    }
    if (sums) elements.combine(ReduceOp::sum, operands[1], summands, weights);
  }

  /// Runs `other`, whose operands are those of `shape` in another format, or followed by zeros.
  void run_on_copies(const ConvolutionShape& shape, const ConvolutionOperands& operands,
                     const ConvolutionShape& other) const {
    const std::array<DenseLayout, 3> own = layouts_of(shape);
    const std::array<DenseLayout, 3> wanted = layouts_of(other);
    std::array<std::optional<Storage>, 3> memory;
    ConvolutionOperands copies{};
    for (std::size_t i = 0; i < copies.size(); ++i) {
      const std::int64_t size = wanted[i].shape.product();
      copies[i] = memory[i].emplace(Cuda::allocator(), elements.bytes(size)).data();
      if (i == written()) continue;
      if (size != own[i].shape.product()) elements.zero(copies[i], size);
      elements.copy(own[i].shape, {copies[i], wanted[i].strides}, {operands[i], own[i].strides});
    }
    run(other, copies);
    const std::size_t i = written();
    elements.copy(own[i].shape, {operands[i], own[i].strides}, {copies[i], wanted[i].strides});
  }
};

template <>
struct Convolution<Cuda> {
  static constexpr bool takes_contiguous = true;
  static constexpr bool adds = true;

  template <FloatDtype T>
  static void forward(const ConvolutionShape& shape, const T* x, const T* w, const T* bias, T* y) {
    run<T>(ConvolutionDirection::forward, shape, x, w, y);
    if (bias == nullptr) return;
    const DenseLayout layout = layouts_of(shape)[2];
    Dims per_channel = Dims::filled(layout.shape.size(), 0);
    per_channel[1] = 1;
    Cuda::map(layout.shape, Combine<ReduceOp::sum, Wide<T>>{}, View<T*>{y, layout.strides},
              View<const T*>{y, layout.strides}, View<const T*>{bias, per_channel});
  }

  template <FloatDtype T>
  static void backward_input(const ConvolutionShape& shape, const T* dy, const T* w, T* dx) {
    run<T>(ConvolutionDirection::backward_input, shape, dx, w, dy);
  }

  template <FloatDtype T>
  static bool add_input_gradient(const ConvolutionShape& shape, const T* dy, const T* w, T* sum) {
    return CudnnConvolution{ConvolutionDirection::backward_input, elements_of<Cuda, T>, cudnn_dtype<T>()}.add(
        shape, {sum, const_cast<T*>(w), const_cast<T*>(dy)});
  }

  template <FloatDtype T>
  static void backward_weight(const ConvolutionShape& shape, const T* dy, const T* x, T* dw) {
    run<T>(ConvolutionDirection::backward_weight, shape, x, dw, dy);
  }

 private:
  /// cuDNN takes every operand as `void*`, and writes only the direction's own.
  template <class T>
  static void run(ConvolutionDirection direction, const ConvolutionShape& shape, const T* x, const T* w, const T* y) {
    CudnnConvolution{direction, elements_of<Cuda, T>, cudnn_dtype<T>()}.run(
        shape, {const_cast<T*>(x), const_cast<T*>(w), const_cast<T*>(y)});
  }
};

}  // namespace tessera::detail
