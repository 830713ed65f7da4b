#pragma once

#include <cuda_runtime_api.h>

#include <utility>

#include <tessera/device/cuda/runtime/status.hpp>

namespace tessera::detail {

/// A stream of the current GPU that does not wait for the default stream. Lower numbers are higher priorities.
class Stream {
 public:
  explicit Stream(int priority = 0) {
    check_cuda(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, priority), "cudaStreamCreateWithPriority");
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() { ignore_cuda(cudaStreamDestroy(stream_)); }

  [[nodiscard]] cudaStream_t get() const { return stream_; }

 private:
  cudaStream_t stream_ = nullptr;
};

/// A point in a stream: the end of what had been started on it when the event was made.
class CudaEvent {
 public:
  explicit CudaEvent(cudaStream_t stream) : CudaEvent() {
    check_cuda(cudaEventRecord(event_, stream), "cudaEventRecord");
  }
  CudaEvent(CudaEvent&& other) noexcept : event_(std::exchange(other.event_, nullptr)) {}
  CudaEvent& operator=(CudaEvent&& other) noexcept {
    std::swap(event_, other.event_);
    return *this;
  }
  ~CudaEvent() {
    if (event_ != nullptr) ignore_cuda(cudaEventDestroy(event_));
  }

  [[nodiscard]] cudaEvent_t get() const { return event_; }
  [[nodiscard]] bool done() const { return is_ready(cudaEventQuery(event_), "cudaEventQuery"); }

  /// What `stream` is given from now on runs after this point. The host does not wait.
  void block(cudaStream_t stream) const { check_cuda(cudaStreamWaitEvent(stream, event_, 0), "cudaStreamWaitEvent"); }

 private:
  CudaEvent() { check_cuda(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "cudaEventCreateWithFlags"); }

  cudaEvent_t event_ = nullptr;
};

}  // namespace tessera::detail
