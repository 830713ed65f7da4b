#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include <tessera/core/format.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cuda/loops/map.hpp>
#include <tessera/device/cuda/loops/plan.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/runtime/status.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/storage.hpp>

// Copies between host and GPU pass through pinned memory, laid out as on the GPU, so that each is one transfer.

namespace tessera::detail {

/// Whether the elements of a window fill one run of memory.
inline bool is_one_run(const Dims& shape, const GpuOperand& window) {
  const GpuLoops nest = merged_loops(shape, {&window, 1}, 0);
  return nest.depth == 0 || (nest.depth == 1 && nest.loops[0].steps[0] == 1);
}

inline void start_copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, kind, cuda_runtime().stream()), "cudaMemcpyAsync");
}

/// Sends to the GPU what `fill` writes into pinned memory, and does not wait.
inline void gpu_upload_bytes(void* to, std::size_t bytes, FunctionRef<void(void*)> fill) {
  CudaRuntime& runtime = cuda_runtime();
  std::shared_ptr<Storage> staging = runtime.pinned(bytes);
  fill(staging->data());
  start_copy(to, staging->data(), bytes, cudaMemcpyHostToDevice);
  runtime.keep_until_done(runtime.stream(), std::move(staging));
}

/// Fetches what the kernels started so far leave at `from`, and calls `then` with the copy some time after it has
/// arrived. Returns the copy, which is valid after the next `synchronize`.
inline std::shared_ptr<Storage> gpu_read_later(const void* from, std::size_t bytes,
                                               std::function<void(const void*)> then) {
  CudaRuntime& runtime = cuda_runtime();
  std::shared_ptr<Storage> staging = runtime.pinned(bytes);
  start_copy(staging->data(), from, bytes, cudaMemcpyDeviceToHost);
  runtime.when_done(runtime.stream(), [staging, judge = std::move(then)] { judge(staging->data()); });
  return staging;
}

/// A replay would send the same values again, so they are part of what a captured step is.
[[gnu::noinline]] inline void note_upload(const void* values, std::size_t bytes) {
  if (StepWatch* watch = current<StepWatch>())
    watch->note(std::hash<std::string_view>{}({static_cast<const char*>(values), bytes}));
}

/// Has read `from` when it returns, and does not wait for the GPU.
template <class T>
void gpu_upload(const Dims& shape, const View<T*>& to, const View<const T*>& from) {
  const std::size_t bytes = static_cast<std::size_t>(shape.product()) * sizeof(T);
  if (bytes == 0) return;
  CudaRuntime& runtime = cuda_runtime();
  if (!is_one_run(shape, to)) {
    const Storage packed(runtime.memory(), bytes);
    const View<T*> dense{static_cast<T*>(packed.data()), row_major_strides(shape)};
    gpu_upload(shape, dense, from);
    return gpu_map(std::index_sequence<0>{}, shape, Identity{}, to, View<const T*>{dense.first, dense.strides});
  }
  gpu_upload_bytes(to.first, bytes, [&](void* staging) {
    Cpu::upload(shape, View<T*>{static_cast<T*>(staging), to.strides}, from);
    note_upload(staging, bytes);
  });
}

/// Waits for the GPU.
template <class T>
void gpu_download(const Dims& shape, const View<T*>& to, const View<const T*>& from) {
  const std::size_t bytes = static_cast<std::size_t>(shape.product()) * sizeof(T);
  if (bytes == 0) return;
  CudaRuntime& runtime = cuda_runtime();
  forbid_recording("waits for values from the GPU");
  if (!is_one_run(shape, from)) {
    const Storage packed(runtime.memory(), bytes);
    const View<T*> dense{static_cast<T*>(packed.data()), row_major_strides(shape)};
    gpu_map(std::index_sequence<0>{}, shape, Identity{}, dense, from);
    return gpu_download(shape, to, View<const T*>{dense.first, dense.strides});
  }
  const std::shared_ptr<Storage> staging = gpu_read_later(from.first, bytes, [](const void*) {});
  runtime.synchronize();
  Cpu::download(shape, to, View<const T*>{static_cast<const T*>(staging->data()), from.strides});
}

}  // namespace tessera::detail
