#pragma once

#include <cuda_runtime_api.h>

#include <exception>
#include <functional>
#include <memory>
#include <string_view>
#include <system_error>
#include <thread>

#include <tessera/core/error.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/memory/foreign_memory.hpp>

namespace tessera::detail {

template <>
struct ForeignMemory<Cuda> {
  static constexpr int dlpack_type = 2;
  static int dlpack_id() { return Cuda::gpu(); }

  /// Type 13 is managed memory.
  static bool reaches(int type, int id) { return (type == dlpack_type && id == Cuda::gpu()) || type == 13; }

  static void check(std::string_view op, const void* data) {
    const int gpu = Cuda::gpu();
    cudaPointerAttributes found{};
    check_cuda(cudaPointerGetAttributes(&found, data), "cudaPointerGetAttributes");
    require(found.type != cudaMemoryTypeUnregistered, op,
            ": this is host memory, which a GPU cannot read. Make a Cpu tensor of it and call to_device<Cuda>(x)");
    require(found.type != cudaMemoryTypeDevice || found.device == gpu, op, ": this memory is on GPU ", found.device,
            ", and the rank is on GPU ", gpu, ". Call Cuda::use_gpu before any other use of Cuda");
  }

  static std::function<void()> lend(void* stream) { return open_loan(stream, true); }
  static std::function<void()> borrow(void* stream) { return open_loan(stream, false); }

 private:
  /// Its owner is the rank's runtime, so it tells whether that has ended.
  struct Presence {
    std::shared_ptr<CudaRuntime*> runtime = std::make_shared<CudaRuntime*>(&cuda_runtime());
  };

  static void order(cudaStream_t ours, cudaStream_t theirs, bool ours_first) {
    if (ours != theirs) CudaEvent(ours_first ? ours : theirs).block(ours_first ? theirs : ours);
  }

  /// A thread that has never used CUDA seems to be on GPU 0, and switching back there would make a context. So where
  /// the caller is on another GPU, a new thread waits.
  static void wait_for_gpu(int gpu) noexcept {
    const auto wait = [gpu] {
      ignore_cuda(cudaSetDevice(gpu));
      ignore_cuda(cudaDeviceSynchronize());
    };
    int callers = gpu;
    ignore_cuda(cudaGetDevice(&callers));
    if (callers == gpu) return wait();
    try {
      std::thread(wait).join();
    } catch (const std::system_error&) {
      wait();
      ignore_cuda(cudaSetDevice(callers));
    }
  }

  /// Only the rank's own thread may use its stream. A loan that ends elsewhere waits for the GPU, as `cudaFree` does.
  static std::function<void()> open_loan(void* stream, bool lent) {
    forbid_recording("shares memory with another library");
    cudaStream_t theirs = stream != nullptr ? static_cast<cudaStream_t>(stream) : cudaStreamLegacy;
    order(Cuda::stream(), theirs, lent);
    return [theirs, lent, gpu = Cuda::gpu(), rank = std::weak_ptr(cuda_runtime().state<Presence>().runtime)] {
      const std::shared_ptr<CudaRuntime*> runtime = rank.lock();
      if (!runtime || *runtime != current<CudaRuntime>()) return wait_for_gpu(gpu);
      try {
        order((*runtime)->stream(), theirs, !lent);
      } catch (const std::exception&) {
        wait_for_gpu(gpu);
      }
    };
  }
};

}  // namespace tessera::detail
