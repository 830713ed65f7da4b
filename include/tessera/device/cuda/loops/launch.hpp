#pragma once

#include <cuda_runtime_api.h>
#include <thrust/for_each.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/system/system_error.h>

#include <cstdint>

#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/runtime/status.hpp>

namespace tessera::detail {

/// Starts `kernel(i)` for each i below `count` on the rank's stream. Neighbouring threads get neighbouring i.
template <class F>
void launch_kernel(std::int64_t count, const F& kernel) {
  if (count <= 0) return;
  cudaStream_t stream = cuda_runtime().stream();
  try {
    thrust::for_each_n(thrust::cuda::par_nosync.on(stream), thrust::counting_iterator<std::int64_t>(0), count, kernel);
  } catch (const thrust::system_error& error) {
    check_cuda(static_cast<cudaError_t>(error.code().value()), "a kernel's launch");
    throw;
  }
}

}  // namespace tessera::detail
