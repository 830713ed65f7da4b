#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/core/function_ref.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/runtime/recording.hpp>
#include <tessera/device/step_graph.hpp>

namespace tessera::detail {

/// A few copies in one launch, 16 bytes a thread.
struct CopyKernel {
  static constexpr std::size_t most = 4;
  static constexpr std::size_t width = 16;
  using Pack = WidePack<std::uint32_t, width / 4>;

  std::array<DeviceCopy, most> copies;

  TESSERA_HOST_DEVICE void operator()(std::int64_t thread) const {
    const std::size_t first = static_cast<std::size_t>(thread) * width;
    TESSERA_UNROLL
    for (std::size_t k = 0; k < most; ++k) {
      const std::size_t bytes = copies[k].bytes;
      if (first >= bytes) continue;
      unsigned char* to = static_cast<unsigned char*>(copies[k].to) + first;
      const unsigned char* from = static_cast<const unsigned char*>(copies[k].from) + first;
      if (first + width <= bytes &&
          (reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from)) % width == 0) {
        *reinterpret_cast<Pack*>(to) = *reinterpret_cast<const Pack*>(from);
      } else {
        for (std::size_t i = 0; i < width && first + i < bytes; ++i) to[i] = from[i];
      }
    }
  }
};

template <>
class StepGraph<Cuda> {
 public:
  static void add_mode(List<std::uint64_t>& key) {
    static_assert(std::has_unique_object_representations_v<CudaOptions>);
    const CudaRuntime& runtime = cuda_runtime();
    key.push_back(reinterpret_cast<std::uintptr_t>(&runtime));
    for (const unsigned char byte : std::bit_cast<std::array<unsigned char, sizeof(CudaOptions)>>(Cuda::options()))
      key.push_back(byte);
  }

  /// CUDA never captures its default streams.
  static bool can_record() {
    cudaStream_t stream = cuda_runtime().stream();
    return stream != nullptr && stream != cudaStreamLegacy;
  }

  static std::size_t memory_of(FunctionRef<void()> step) {
    GpuMemory& memory = *cuda_runtime().memory();
    const std::size_t before = memory.use().in_use;
    memory.take_recent_peak();
    step();
    return std::max(memory.take_recent_peak(), before) - before;
  }

  /// A recording cannot free segments to make larger ones, so it asks for half as much again.
  static bool make_room(std::size_t bytes) {
    const CudaRuntime& runtime = cuda_runtime();
    runtime.memory()->trim();
    std::size_t free = 0;
    std::size_t total = 0;
    check_cuda(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    return free + runtime.graph_memory()->use().reserved >= bytes + bytes / 2;
  }

  static void copy(std::span<const DeviceCopy> copies) {
    for (std::size_t first = 0; first < copies.size(); first += CopyKernel::most) {
      CopyKernel kernel{};
      std::size_t longest = 0;
      for (std::size_t k = 0; k < CopyKernel::most && first + k < copies.size(); ++k) {
        kernel.copies[k] = copies[first + k];
        longest = std::max(longest, kernel.copies[k].bytes);
      }
      launch_kernel(static_cast<std::int64_t>(round_bytes_up(longest, CopyKernel::width) / CopyKernel::width), kernel);
    }
  }

  /// The mode is relaxed, since the pools may grow meanwhile, and other threads are none of its business.
  StepGraph() : graph_(std::make_shared<CudaGraph>(runtime_->graph_memory())) {
    recording_->read_later = [this](const void* from, std::size_t bytes, Judge judge) {
      keep_result(from, bytes, std::move(judge));
    };
    runtime_->begin_recording(*recording_);
    const cudaError_t status = cudaStreamBeginCapture(runtime_->stream(), cudaStreamCaptureModeRelaxed);
    if (status != cudaSuccess) runtime_->end_recording(nullptr);
    check_cuda(status, "cudaStreamBeginCapture");
  }
  StepGraph(const StepGraph&) = delete;
  StepGraph& operator=(const StepGraph&) = delete;
  ~StepGraph() = default;

  void finish() {
    cudaStream_t stream = runtime_->stream();
    for (cudaStream_t fork : recording_->forks) {
      try {
        CudaEvent(fork).block(stream);
      } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the capture then ends with an error.
      }
    }
    cudaGraph_t recorded = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &recorded);
    const auto destroy = [](cudaGraph_t ended) { ignore_cuda(cudaGraphDestroy(ended)); };
    const std::unique_ptr<std::remove_pointer_t<cudaGraph_t>, decltype(destroy)> owner(recorded, destroy);
    runtime_->end_recording(graph_);
    if (status != cudaSuccess) forget_cuda_error();
    require(status == cudaSuccess, "capture: CUDA could not record the step (", cudaGetErrorName(status),
            "), and none of its work was done. Move your own calls that wait for the GPU out of the step");
    require(!recording_->abandoned, "capture: the job failed while the step was recorded");
    graph_->instantiate(recorded);
  }

  bool leaves_memory() {
    blocks_.clear();
    if (runtime_->graph_memory()->use().in_use <= in_use_) return false;
    runtime_->release_graphs();
    return true;
  }

  [[nodiscard]] bool is_alive() const { return graph_->is_alive(); }

  /// The kernel that copies the inputs reads the numbers from pinned memory, so they need no copy of their own.
  void launch(List<DeviceCopy> inputs, void* numbers_to, std::span<const std::byte> numbers, bool whole) {
    const std::shared_ptr<Storage> staging = runtime_->pinned(numbers.size());
    std::memcpy(staging->data(), numbers.data(), numbers.size());
    inputs.push_back({numbers_to, staging->data(), numbers.size()});
    copy(inputs);
    for (const CudaRecording::Partner& partner : recording_->partners) partner.before_launch();
    graph_->launch(runtime_->stream());
    runtime_->when_done(runtime_->stream(), [staging, kept = recording_] {});
    for (const std::shared_ptr<CheckResults>& results : check_results_) {
      gpu_read_later(results->data, results->bytes, [results](const void* copy) {
        for (const auto& [offset, judge] : results->judges) judge(static_cast<const std::byte*>(copy) + offset);
      });
    }
    if (!whole) return;
    for (const CudaRecording::Partner& partner : recording_->partners) partner.after_launch();
  }

 private:
  using Judge = std::function<void(const void*)>;

  /// What the step's deferred checks have found, side by side, so that one copy brings it to the host.
  struct CheckResults {
    static constexpr std::size_t usual_room = 1 << 16;

    std::byte* data;
    std::size_t room;
    std::size_t bytes = 0;
    std::vector<std::pair<std::size_t, Judge>> judges{};
  };

  void keep_result(const void* from, std::size_t bytes, Judge judge) {
    if (check_results_.empty() || check_results_.back()->bytes + bytes > check_results_.back()->room) {
      const std::size_t room = std::max(bytes, CheckResults::usual_room);
      blocks_.push_back(make_storage(&Cuda::allocator, room));
      check_results_.push_back(
          std::make_shared<CheckResults>(CheckResults{static_cast<std::byte*>(blocks_.back()->data()), room}));
    }
    CheckResults& results = *check_results_.back();
    const DeviceCopy result{results.data + results.bytes, from, bytes};
    copy({&result, 1});
    results.judges.emplace_back(results.bytes, std::move(judge));
    results.bytes += round_bytes_up(bytes, CopyKernel::width);
  }

  CudaRuntime* runtime_ = &cuda_runtime();  // Outlives the graph, if not this object.
  std::size_t in_use_ = runtime_->graph_memory()->use().in_use;
  std::shared_ptr<CudaGraph> graph_;
  std::shared_ptr<CudaRecording> recording_ = std::make_shared<CudaRecording>();
  std::vector<std::shared_ptr<CheckResults>> check_results_;
  std::vector<std::shared_ptr<Storage>> blocks_;  // Those of the results, until the recording has ended.
};

}  // namespace tessera::detail
