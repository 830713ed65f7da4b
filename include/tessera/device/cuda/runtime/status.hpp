#pragma once

#include <cuda_runtime_api.h>

#include <string_view>
#include <tuple>

#include <tessera/core/error.hpp>

namespace tessera::detail {

inline std::string_view cuda_remedy(cudaError_t status) {
  switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorStubLibrary:
    case cudaErrorSystemDriverMismatch:
      return "Install an NVIDIA driver as new as the CUDA toolkit that built this program, or use Cpu tensors";
    case cudaErrorNoDevice: return "Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use Cpu tensors";
    case cudaErrorMemoryAllocation: return "Use a smaller batch, or see in nvidia-smi what else holds the GPU's memory";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion: return "Add this GPU's architecture to CMAKE_CUDA_ARCHITECTURES";
    default: return "An earlier kernel may be the cause: run again with CUDA_LAUNCH_BLOCKING=1 to find it";
  }
}

/// The runtime remembers a failure, and the next kernel launch would report it as its own.
inline void forget_cuda_error() { std::ignore = cudaGetLastError(); }

/// Throws an `Error` that names `call`, unless it succeeded.
inline void check_cuda(cudaError_t status, std::string_view call) {
  if (status == cudaSuccess) [[likely]]
    return;
  forget_cuda_error();
  fail(call, ": ", cudaGetErrorString(status), " (", cudaGetErrorName(status), "). ", cuda_remedy(status));
}

/// For destructors. A broken context fails the next checked call too, and one that is unloading needs no cleaning.
inline void ignore_cuda(cudaError_t status) noexcept {
  if (status != cudaSuccess) forget_cuda_error();
}

/// Reads the answer of `cudaStreamQuery` or `cudaEventQuery`.
inline bool is_ready(cudaError_t status, std::string_view call) {
  if (status == cudaErrorNotReady) {
    forget_cuda_error();
    return false;
  }
  check_cuda(status, call);
  return true;
}

}  // namespace tessera::detail
