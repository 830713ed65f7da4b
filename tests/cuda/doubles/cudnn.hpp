#pragma once

// What the parts of the cuDNN double share, and what tests see of it.

#include <cudnn_graph.h>

#include <string>

#include <cuda/doubles/runtime.hpp>

struct cudnnContext {  // NOLINT(readability-identifier-naming): the header's name.
  int gpu = 0;
  cudaStream_t stream = nullptr;
  void* memory = nullptr;  ///< So that a handle which is never destroyed shows as a leak.
};

namespace doubles {

inline bool is_current(cudnnHandle_t handle) {
  int gpu = -1;
  cudaGetDevice(&gpu);
  return expect(handle != nullptr && handle->gpu == gpu, "cuDNN: no handle, or one of another device");
}

/// What the calling thread has had cuDNN do.
struct CudnnLog {
  int graphs = 0;
  int executions = 0;
  std::string last_engine;
};

CudnnLog& cudnn_log();

/// Makes the calling thread's next `times` queries of the heuristics return an error.
void fail_cudnn_heuristics(int times);

}  // namespace doubles
