#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include <tessera/core/format.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/device/cuda/map.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/status.hpp>
#include <tessera/device/cuda/walk.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/storage.hpp>
#include <tessera/device/view.hpp>

// Copies between host and GPU pass through pinned memory, laid out as on the GPU, so that each is one transfer.

namespace tessera::detail {

/// Whether the elements of a window fill one run of memory.
inline bool is_one_run(const Dims& shape, const Dims& strides) {
  const GpuLoops nest = merged_loops(shape, {&strides}, 1);
  return nest.size() == 1 || (nest.depth == 1 && nest.loops[0].steps[1] == 1);
}

inline void start_copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, kind, cuda_runtime().stream()), "cudaMemcpyAsync");
}

/// Has read `from` when it returns, and does not wait for the GPU.
template <class T>
void gpu_upload(const Dims& shape, const View<T*>& to, const View<const T*>& from) {
  const std::size_t bytes = static_cast<std::size_t>(shape.product()) * sizeof(T);
  if (bytes == 0) return;
  CudaRuntime& runtime = cuda_runtime();
  if (!is_one_run(shape, to.strides)) {
    const Storage packed(runtime.memory(), bytes);
    const View<T*> dense{static_cast<T*>(packed.data()), row_major_strides(shape)};
    gpu_upload(shape, dense, from);
    return gpu_map(std::index_sequence<0>{}, shape, Identity{}, to, View<const T*>{dense.first, dense.strides});
  }
  std::shared_ptr<Storage> staging = runtime.pinned(bytes);
  Cpu::upload(shape, View<T*>{static_cast<T*>(staging->data()), to.strides}, from);
  start_copy(to.first, staging->data(), bytes, cudaMemcpyHostToDevice);
  runtime.keep_until_done(runtime.stream(), std::move(staging));
}

/// Waits for the GPU.
template <class T>
void gpu_download(const Dims& shape, const View<T*>& to, const View<const T*>& from) {
  const std::size_t bytes = static_cast<std::size_t>(shape.product()) * sizeof(T);
  if (bytes == 0) return;
  CudaRuntime& runtime = cuda_runtime();
  if (!is_one_run(shape, from.strides)) {
    const Storage packed(runtime.memory(), bytes);
    const View<T*> dense{static_cast<T*>(packed.data()), row_major_strides(shape)};
    gpu_map(std::index_sequence<0>{}, shape, Identity{}, dense, from);
    return gpu_download(shape, to, View<const T*>{dense.first, dense.strides});
  }
  const std::shared_ptr<Storage> staging = runtime.pinned(bytes);
  start_copy(staging->data(), from.first, bytes, cudaMemcpyDeviceToHost);
  runtime.keep_until_done(runtime.stream(), staging);  // The wait may end in an exception.
  runtime.synchronize();
  Cpu::download(shape, to, View<const T*>{static_cast<const T*>(staging->data()), from.strides});
}

}  // namespace tessera::detail
