#pragma once

// What tests see of the cuDNN double.

#include <string>

namespace doubles {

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
