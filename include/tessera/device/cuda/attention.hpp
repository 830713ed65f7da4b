#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>

#include <tessera/core/dtype.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cuda/attention/kernels.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/vendor/attention_plans.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// cuDNN's fused attention where it takes the case, and otherwise our own. Ours can follow cuDNN's forward.
template <>
struct Attention<Cuda> {
  static constexpr bool is_tuned = true;
  static constexpr bool is_fused = true;

  template <FloatDtype T>
  static AttentionStatistics forward(const AttentionShape& shape, const AttentionOperands<const T>& x, T* y) {
    AttentionStatistics found{per_query<T>(shape), nullptr};
    if constexpr (Narrow<T>) {
      const CudnnAttentionMemory memory{x.query, x.key, x.value, y, data<T>(found.log_sums)};
      if (AttentionPlans::run(shape, std::same_as<T, BFloat16>, memory)) return found;
    }
    found.largest = per_query<T>(shape);
    const AttentionWork<T> work = work_for(shape, x, y);
    launch_blocks({work.blocks_for(shape.queries)},
                  AttendForward<T>{work, y, data<T>(found.log_sums), data<T>(found.largest)});
    return found;
  }

  template <FloatDtype T>
  static void backward(const AttentionShape& shape, const AttentionOperands<const T>& x, const T* y,
                       const AttentionStatistics& found, const T* dy, const AttentionOperands<T>& dx) {
    const Wide<T>* log_sums = data<T>(found.log_sums);
    const Wide<T>* largest = data<T>(found.largest);
    if constexpr (Narrow<T>) {
      const CudnnAttentionMemory memory{x.query, x.key, x.value, y, log_sums, dy, dx.query, dx.key, dx.value};
      if (largest == nullptr && AttentionPlans::run(shape, std::same_as<T, BFloat16>, memory)) return;
    }
    const std::shared_ptr<Storage> means = per_query<T>(shape);
    const AttentionWork<T> work = work_for(shape, x, y, dy, dx.query, dx.key, dx.value);
    launch_blocks(
        {work.blocks_for(shape.queries)},
        AttendBackward<T, false>{work, y, dy, log_sums, largest, data<T>(means), {dx.query, nullptr, nullptr}});
    launch_blocks(
        {work.blocks_for(shape.keys)},
        AttendBackward<T, true>{work, nullptr, dy, log_sums, largest, data<T>(means), {nullptr, dx.key, dx.value}});
  }

 private:
  template <class T>
  static std::shared_ptr<Storage> per_query(const AttentionShape& shape) {
    const auto count = static_cast<std::size_t>(shape.batch * shape.heads * shape.queries);
    return make_storage(&Cuda::allocator, count * sizeof(Wide<T>));
  }

  template <class T>
  static Wide<T>* data(const std::shared_ptr<Storage>& statistics) {
    return statistics ? static_cast<Wide<T>*>(data_for_caller(statistics)) : nullptr;
  }

  template <class T, class... Others>
  static AttentionWork<T> work_for(const AttentionShape& shape, const AttentionOperands<const T>& x,
                                   const Others*... others) {
    const auto strides = [](const Dims& all) { return typename AttentionWork<T>::Strides{all[0], all[1], all[2]}; };
    constexpr int width = vector_width<T>;
    return {{shape.depth, shape.depth % width == 0 && vector_aligned<width>(x.query, x.key, x.value, others...)},
            x,
            strides(shape.operand_strides(shape.queries)),
            strides(shape.operand_strides(shape.keys)),
            strides(shape.strides(shape.queries)),
            shape.batch,
            shape.heads,
            shape.queries,
            shape.keys,
            shape.causal,
            static_cast<Wide<T>>(shape.scale),
            static_cast<Wide<T>>(shape.dropout.gain()),
            static_cast<float>(shape.dropout.p),
            shape.dropout.draw,
            shape.dropout.first,
            shape.dropout.batch_stride};
  }
};

}  // namespace tessera::detail
