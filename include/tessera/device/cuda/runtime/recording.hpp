#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include <tessera/device/cuda/runtime/allocator.hpp>
#include <tessera/device/cuda/runtime/status.hpp>

namespace tessera::detail {

/// What a graph needs of the host besides its launch. It is collected while the rank's stream is captured.
struct CudaRecording {
  /// Takes the place of `gpu_read_later`.
  std::function<void(const void* from, std::size_t bytes, std::function<void(const void*)> judge)> read_later;
  /// Holders of the pinned memory that recorded copies read at each replay.
  std::vector<std::function<void()>> kept;
  /// Other streams that have joined the capture.
  std::vector<cudaStream_t> forks;

  struct Partner {
    const void* id;
    std::function<void()> before_launch;
    std::function<void()> after_launch;
  };
  /// The groups of ranks whose collectives are among the graph's work.
  std::vector<Partner> partners;
  /// Whether the job has failed meanwhile, so that the graph would wait for peers in vain.
  bool abandoned = false;
};

/// Owns an executable graph, and keeps the pool that its kernels use from freeing any memory.
class CudaGraph {
 public:
  explicit CudaGraph(std::shared_ptr<CudaPool> memory) : memory_(std::move(memory)) { memory_->hold_segments(1); }
  CudaGraph(const CudaGraph&) = delete;
  CudaGraph& operator=(const CudaGraph&) = delete;
  ~CudaGraph() { release(); }

  /// Kernels keep the priorities of the streams that they were recorded on.
  void instantiate(cudaGraph_t recorded) {
    check_cuda(cudaGraphInstantiateWithFlags(&graph_, recorded, cudaGraphInstantiateFlagUseNodePriority),
               "cudaGraphInstantiate");
  }

  [[nodiscard]] bool is_alive() const { return graph_ != nullptr; }

  void launch(cudaStream_t stream) const { check_cuda(cudaGraphLaunch(graph_, stream), "cudaGraphLaunch"); }

  /// Launches that are under way still finish.
  void release() noexcept {
    if (graph_ != nullptr) ignore_cuda(cudaGraphExecDestroy(std::exchange(graph_, nullptr)));
    if (memory_) std::exchange(memory_, nullptr)->hold_segments(-1);
  }

 private:
  std::shared_ptr<CudaPool> memory_;
  cudaGraphExec_t graph_ = nullptr;
};

}  // namespace tessera::detail
