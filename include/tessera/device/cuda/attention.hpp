#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>

#include <tessera/core/dtype.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cuda/attention/backward.hpp>
#include <tessera/device/cuda/attention/by_cudnn.hpp>
#include <tessera/device/cuda/attention/forward.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/key_spans.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// cuDNN's fused attention where it takes the case, and otherwise our own. Ours can follow cuDNN's forward.
template <>
struct Attention<Cuda> {
  static constexpr bool stacks_projections = true;

  template <FloatDtype T>
  static AttentionStatistics forward(const AttentionShape& shape, const AttentionOperands<const T>& x,
                                     const AttentionMasking<T>& masking, T* y, bool /*for_backward*/) {
    using W = Wide<T>;
    Found found{Found::per_query<Cuda, W>(shape), nullptr};
    if constexpr (Narrow<T>) {
      if (CudnnAttention<T>(shape, x, masking).forward(y, Found::data<W>(found.log_sums))) return found;
    }
    found.largest = Found::per_query<Cuda, W>(shape);
    Spans spans;
    const AttentionWork<T> work = work_for(shape, x, masking, spans, y);
    launch_blocks({work.blocks(false)},
                  AttendForward<T>{work, y, Found::data<W>(found.log_sums), Found::data<W>(found.largest)});
    return found;
  }

  template <FloatDtype T>
  static void backward(const AttentionShape& shape, const AttentionOperands<const T>& x,
                       const AttentionMasking<T>& masking, const AttentionStatistics& found,
                       const AttentionGradients<T>& gradients) {
    using W = Wide<T>;
    const auto& [y, dy, dx, dbias] = gradients;
    const W* log_sums = Found::data<W>(found.log_sums);
    const W* largest = Found::data<W>(found.largest);
    if constexpr (Narrow<T>) {
      if (largest == nullptr && CudnnAttention<T>(shape, x, masking).backward(log_sums, gradients)) return;
    }
    const Scratch<Cuda, W> means(shape.batch * shape.heads * shape.queries);
    Spans spans;
    const BackwardWork<T> work{work_for(shape, x, masking, spans, y, dy, dx.query, dx.key, dx.value), dy, log_sums,
                               largest, means.data()};
    launch_blocks({work.blocks(false)}, AttendQueryGradient<T>{work, y, dx.query});
    launch_blocks({work.blocks(true)}, AttendKeyGradient<T>{work, dx.key, dx.value});
    if (dbias != nullptr) sum_bias_gradient(work, dbias);
  }

 private:
  using Found = AttentionStatistics;
  using Spans = std::optional<KeySpans<Cuda>>;

  template <class T>
  static void sum_bias_gradient(const BackwardWork<T>& work, T* dbias) {
    const PerScore<T>& bias = work.bias;
    constexpr int tile = BackwardWork<T>::tile;
    const int heads = bias.head_stride != 0 ? work.heads : 1;
    const int rows = bias.query_stride != 0 ? work.queries : std::min(work.queries, tile);
    const int columns = bias.key_stride != 0 ? work.keys : std::min(work.keys, tile);
    AttendBiasGradient<T> kernel{work, nullptr, 1, heads, rows, columns};
    const std::int64_t parts = std::min(ceil_div(work.batch, bias.samples),
                                        ceil_div(4 * gpu_properties().multiprocessors, kernel.blocks_of_part()));
    const Dims shape{parts, bias.samples, heads, rows, columns};
    const Scratch<Cuda, Wide<T>> sums(shape.product());
    kernel.parts = static_cast<int>(parts);
    kernel.sums = sums.data();
    launch_blocks({parts * kernel.blocks_of_part()}, kernel);
    Cuda::reduce<ReduceOp::sum>(
        shape, Identity{},
        View<T*>{dbias, {0, bias.sample_stride, bias.head_stride, bias.query_stride, bias.key_stride}}, bias.size(),
        View<const Wide<T>*>{sums.data(), dense_strides(shape, {0, 1, 2, 3, 4})});
  }

  /// It sets `spans` if the kernels need them.
  template <class T, class... Others>
  static AttentionWork<T> work_for(const AttentionShape& shape, const AttentionOperands<const T>& x,
                                   const AttentionMasking<T>& masking, Spans& spans, const Others*... others) {
    if (masking.limits.any() || shape.window > 0 || shape.is_shifted()) spans.emplace(shape, masking.limits);
    const auto strides = [](const Dims& all) { return typename AttentionWork<T>::Strides{all[0], all[1], all[2]}; };
    constexpr int width = vector_width<T>;
    return {{shape.depth, shape.depth % width == 0 && vector_aligned<width>(x.query, x.key, x.value, others...)},
            x,
            strides(shape.query_strides()),
            strides(shape.key_strides()),
            strides(shape.result_strides()),
            static_cast<int>(shape.batch),
            static_cast<int>(shape.heads),
            static_cast<int>(shape.group),
            static_cast<int>(shape.queries),
            static_cast<int>(shape.keys),
            shape.causal,
            spans ? spans->of(0) : nullptr,
            spans ? spans->stride() : 0,
            masking.mask,
            masking.bias,
            static_cast<Wide<T>>(shape.scale),
            static_cast<Wide<T>>(shape.dropout.gain()),
            static_cast<float>(shape.dropout.p),
            shape.dropout.draw,
            shape.dropout.first,
            shape.dropout.batch_stride,
            shape.all_queries() * shape.all_keys(),
            shape.all_keys()};
  }
};

}  // namespace tessera::detail
