#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/cuda/loops/jobs.hpp>
#include <tessera/device/cuda/loops/launch.hpp>
#include <tessera/device/cuda/loops/map.hpp>
#include <tessera/device/cuda/loops/reduce.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/runtime/arguments.hpp>
#include <tessera/device/cuda/runtime/stream.hpp>
#include <tessera/device/cuda/runtime/transfer.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera {

/// The calling rank's NVIDIA GPU. Kernels are queued on the rank's stream, and the host waits only when it reads a
/// result. See `DevicePolicy`.
struct Cuda {
  /// The GPU's number. The ranks of a machine take its GPUs in turn.
  static int gpu() { return detail::cuda_runtime().gpu(); }

  /// Chooses another GPU than that. Call it before the rank's first use of `Cuda`.
  static void use_gpu(int gpu) {
    const int used = detail::cuda_runtime(gpu).gpu();
    require(used == gpu, "Cuda::use_gpu: this rank is on GPU ", used, " already. Call it before any other use of Cuda");
  }

  /// The calling rank's options. Each rank has its own.
  static CudaOptions options() { return detail::cuda_runtime().options(); }

  /// Replaces all of the calling rank's options, for the ops that it starts from now on.
  static void set_options(const CudaOptions& options) {
    detail::stay_eager("calls Cuda::set_options");
    detail::cuda_runtime().options() = options;
  }

  /// The stream that the rank's kernels go to. Work that you queue on it may use the rank's tensors.
  static cudaStream_t stream() { return detail::cuda_runtime().stream(); }

  /// Waits for the rank's kernels, and throws if one of them met a bad label, index or box.
  static void synchronize() {
    detail::refuse_in_captured_step("Cuda::synchronize");
    detail::cuda_runtime().synchronize();
  }

  /// The rank's GPU memory.
  static MemoryUse memory() { return detail::cuda_runtime().memory_use(); }

  /// Returns the memory that no tensor uses to the driver. Captured steps are then recorded again.
  static void empty_cache() {
    detail::refuse_in_captured_step("Cuda::empty_cache");
    synchronize();
    detail::cuda_runtime().release_graphs();
    detail::cuda_runtime().graph_memory()->trim();
    detail::cuda_runtime().memory()->trim();
  }

  ///@{
  /// Serves ops, as `DevicePolicy` describes. Programs have no need of it.
  static constexpr std::string_view name = "Cuda";
  static constexpr bool asynchronous = true;
  static constexpr std::int64_t longest_loop = 32;

  static std::shared_ptr<detail::Allocator> allocator() { return detail::cuda_runtime().memory(); }

  template <class T>
  static void upload(const detail::Dims& shape, const detail::View<T*>& to, const detail::View<const T*>& from) {
    detail::gpu_upload(shape, to, from);
  }

  template <class T>
  static void download(const detail::Dims& shape, const detail::View<T*>& to, const detail::View<const T*>& from) {
    detail::gpu_download(shape, to, from);
  }

  static void read_later(const void* data, std::size_t bytes, std::function<void(const void*)> judge) {
    if (const detail::CudaRecording* recording = detail::cuda_runtime().recording())
      return recording->read_later(data, bytes, std::move(judge));
    detail::gpu_read_later(data, bytes, std::move(judge));
  }

  template <class F>
  static void for_each(std::int64_t count, const F& kernel, std::int64_t /*cost*/ = 1) {
    detail::note_arguments(count, kernel);
    detail::launch_kernel(count, kernel);
  }

  template <class F>
  static void for_each_of(const detail::List<detail::Job<F>>& jobs, std::int64_t cost = 1) {
    detail::note_arguments(jobs);
    detail::gpu_run_jobs<F>(jobs, cost);
  }

  template <class F, class Out, class... In>
  static void map(const detail::Dims& shape, const F& kernel, const detail::View<Out*>& out,
                  const detail::View<In>&... in) {
    detail::note_arguments(shape, kernel, out, in...);
    detail::gpu_map(std::index_sequence_for<In...>{}, shape, kernel, out, in...);
  }

  template <ReduceOp Op, class F, class Out, class... In>
  static void reduce(const detail::Dims& shape, const F& kernel, const detail::View<Out*>& out, std::int64_t outputs,
                     const detail::View<In>&... in) {
    detail::note_arguments(shape, Op, kernel, out, in...);
    detail::gpu_reduce<Op>(std::index_sequence_for<In...>{}, shape, kernel, out, outputs, in...);
  }
  ///@}
};

static_assert(DevicePolicy<Cuda>);

/// Runs the rank's kernels on a stream of yours, of the same GPU, for a scope. They follow the rank's earlier work and
/// precede its later work, so tensors cross the scope's edges freely. The host does not wait.
class [[nodiscard]] CudaStreamScope {
 public:
  /// `stream` stays yours, and must outlive the scope.
  explicit CudaStreamScope(cudaStream_t stream) {
    detail::forbid_recording("changes the stream");
    runtime_.switch_stream(stream);
  }
  CudaStreamScope(const CudaStreamScope&) = delete;
  CudaStreamScope& operator=(const CudaStreamScope&) = delete;
  ~CudaStreamScope() { runtime_.return_to_stream(previous_); }

 private:
  detail::CudaRuntime& runtime_ = detail::cuda_runtime();
  cudaStream_t previous_ = runtime_.stream();
};

}  // namespace tessera
