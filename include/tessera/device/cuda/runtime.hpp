#pragma once

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <typeindex>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/device/cuda/runtime/allocator.hpp>
#include <tessera/device/cuda/runtime/recording.hpp>
#include <tessera/device/cuda/runtime/status.hpp>
#include <tessera/device/cuda/runtime/stream.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/process.hpp>
#include <tessera/device/rank_devices.hpp>

namespace tessera {

/// How a rank's GPU computes.
struct CudaOptions {
  /// Lets `float` matrix products and convolutions round their inputs to 10 bits of mantissa, for the tensor cores.
  bool tf32 = false;
  /// Admits only algorithms that repeat bit for bit, which may be slower.
  bool deterministic = false;
  /// Times the algorithms for each new shape of convolution and keeps the fastest, instead of trusting an estimate.
  bool benchmark = false;
};

namespace detail {

/// Makes `wanted` the calling thread's GPU and returns it. By default the ranks of a machine take its GPUs in turn.
inline int select_gpu(std::optional<int> wanted) {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  check_cuda(status == cudaSuccess && count == 0 ? cudaErrorNoDevice : status, "cudaGetDeviceCount");
  const RankContext* context = current<RankContext>();
  const int gpu = wanted.value_or(context != nullptr ? context->local_rank % count : 0);
  require(gpu >= 0 && gpu < count, "Cuda::use_gpu: no GPU ", gpu, " among ", count, ". Check CUDA_VISIBLE_DEVICES");
  check_cuda(cudaSetDevice(gpu), "cudaSetDevice");
  return gpu;
}

class TESSERA_VISIBLE CudaRuntime;

/// A rank's GPU memory, which lives on for the tensors that outlive the rank.
class GpuMemory final : public CudaPool {
 public:
  GpuMemory(int gpu, CudaRuntime& owner) : CudaPool(CudaMemory::device, gpu), owner_(&owner) {}

  /// Where memory is short, the owner's graphs give up theirs.
  void* allocate(std::size_t bytes) override;

  /// Puts another thread's kernels after the owner's, and keeps the block from reuse until they are done.
  void admit(const std::shared_ptr<Storage>& block) override;

  /// While the owner's stream is captured, other threads wait for this point in it instead. Null ends that.
  void set_last_queued(std::shared_ptr<const CudaEvent> point) {
    const std::scoped_lock lock(owner_mutex_);
    last_queued_ = std::move(point);
  }

  /// The owner has finished its work, and ends.
  void retire() {
    const std::scoped_lock lock(owner_mutex_);
    owner_ = nullptr;
    trim();
  }

 private:
  std::mutex owner_mutex_;
  std::atomic<CudaRuntime*> owner_;
  std::shared_ptr<const CudaEvent> last_queued_;
};

/// A rank's GPU: its stream, its memory, and what is to happen on the host once the GPU has got somewhere.
class TESSERA_VISIBLE CudaRuntime final : public DeviceRuntime {
 public:
  explicit CudaRuntime(std::optional<int> gpu) : gpu_(select_gpu(gpu)) {}

  ~CudaRuntime() override {
    watchers_.clear();
    release_graphs();
    while (!states_.empty()) {
      const std::shared_ptr<void> last = std::move(states_.back().second);
      states_.pop_back();
    }
    // Only after an error is there work left, and then no collective: those have ended with their states.
    ignore_cuda(cudaStreamSynchronize(stream()));
    if (rank_ == nullptr) report_unseen_error();
    pending_.clear();
    borrowed_.clear();
    memory_->retire();
    graph_memory_->retire();
    pinned_->trim();
  }

  [[nodiscard]] int gpu() const { return gpu_; }
  [[nodiscard]] cudaStream_t stream() const { return stream_; }
  [[nodiscard]] CudaOptions& options() { return options_; }
  [[nodiscard]] const std::shared_ptr<GpuMemory>& memory() const {
    return recording_ != nullptr ? graph_memory_ : memory_;
  }
  /// The pool that recorded steps allocate from. All of the rank's graphs use the same memory, in turn.
  [[nodiscard]] const std::shared_ptr<GpuMemory>& graph_memory() const { return graph_memory_; }
  /// Of both pools.
  [[nodiscard]] MemoryUse memory_use() const {
    const MemoryUse own = memory_->use();
    const MemoryUse graphs = graph_memory_->use();
    return {own.in_use + graphs.in_use, std::max(own.peak, recorded_peak_), own.reserved + graphs.reserved};
  }
  /// Whether it belongs to the calling rank, and not to the thread from before it became one.
  /// Every use of the GPU asks this first, so here a forked child is refused.
  [[nodiscard]] bool serves_caller() const {
    require(!process_.was_forked(),
            "Cuda: this process was forked after its parent had used the GPU, which CUDA does not allow. Use Cpu "
            "tensors in the child, or start a new program with exec");
    return rank_ == current<RankDevices>();
  }

  /// The program or another library may have made another GPU the thread's.
  void make_current() const {
    if (int now = -1; cudaGetDevice(&now) != cudaSuccess || now != gpu_)
      check_cuda(cudaSetDevice(gpu_), "cudaSetDevice");
  }

  /// Uninitialised page-locked host memory. Keep it until the copies that use it are done.
  [[nodiscard]] std::shared_ptr<Storage> pinned(std::size_t bytes) {
    run_finished();
    return std::make_shared<Storage>(pinned_, bytes);
  }

  /// Later kernels go to `next`, after those started so far: the rank's kernels form one sequence.
  void switch_stream(cudaStream_t next) {
    make_current();
    if (next != stream()) CudaEvent(stream()).block(next);
    stream_ = next;
  }

  /// The same for destructors: an error comes out of the next `synchronize`.
  void return_to_stream(cudaStream_t previous) noexcept {
    run([&] { switch_stream(previous); });
    stream_ = previous;
  }

  /// Null unless the rank's stream is captured. Nothing may then wait for the GPU, or ask how far it is.
  [[nodiscard]] CudaRecording* recording() const { return recording_; }

  void begin_recording(CudaRecording& recording) {
    mark_last_queued(std::make_shared<const CudaEvent>(stream()));
    pinned_->hold_segments(1);  // Freeing would wait for the GPU.
    recording_ = &recording;
  }

  void end_recording(const std::shared_ptr<CudaGraph>& made) {
    recording_ = nullptr;
    pinned_->hold_segments(-1);
    mark_last_queued(nullptr);
    recorded_peak_ = std::max(recorded_peak_, memory_->use().in_use + graph_memory_->use().peak);
    std::erase_if(graphs_, [](const std::weak_ptr<CudaGraph>& graph) { return graph.expired(); });
    graphs_.push_back(made);
  }

  /// Ends all graphs, so that what they refer to may end. Their steps will be recorded again.
  void release_graphs() noexcept {
    for (const std::weak_ptr<CudaGraph>& graph : std::exchange(graphs_, {}))
      if (const std::shared_ptr<CudaGraph> alive = graph.lock()) alive->release();
  }

  /// The rank's `T`, made on first use. States end in reverse order, before the stream.
  template <class T>
  T& state() {
    for (const auto& [type, known] : states_)
      if (type == typeid(T)) return *static_cast<T*>(known.get());
    auto made = std::make_shared<T>();
    states_.emplace_back(typeid(T), made);
    return *made;
  }

  /// `check` is called during every wait from now on, and ends it by throwing.
  void watch(std::function<void()> check) { watchers_.push_back(std::move(check)); }

  /// Calls `then`, on this thread and in order, some time after `on` has finished its present work. An exception from
  /// it comes out of the next `synchronize`. During a recording, the graph only keeps it.
  void when_done(cudaStream_t on, std::function<void()> then) {
    if (recording_ != nullptr) return recording_->kept.push_back(std::move(then));
    run_finished();
    pending_.push_back({CudaEvent(on), std::move(then)});
  }

  /// Holds on to `resource` until `on` has finished its present work.
  void keep_until_done(cudaStream_t on, std::shared_ptr<const void> resource) {
    when_done(on, [kept = std::move(resource)] {});
  }

  /// Holds on to a block of another rank until all others have let go of it and this rank's kernels are done.
  void borrow(const std::shared_ptr<Storage>& block) {
    return_borrowed();
    if (std::find(borrowed_.begin(), borrowed_.end(), block) == borrowed_.end()) borrowed_.push_back(block);
  }

  /// Every wait of the host goes through here, so that a failure elsewhere in the job ends it.
  void wait_until(FunctionRef<bool()> ready) {
    forbid_recording("waits for the GPU, as it does where ranks share one");
    const auto start = std::chrono::steady_clock::now();
    while (!ready()) {
      if (rank_ != nullptr) rank_->check_alive();
      for (const auto& check : watchers_) check();
      if (std::chrono::steady_clock::now() - start < std::chrono::milliseconds(10)) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
  }

  void wait(const CudaEvent& event) {
    wait_until([&] { return event.done(); });
  }

  /// Waits for the compute stream, and throws the first error of a deferred check.
  void synchronize() override {
    if (!process_.was_forked()) make_current();
    return_borrowed();
    wait_until([&] { return is_ready(cudaStreamQuery(stream()), "cudaStreamQuery"); });
    // An entry of another stream must not hide the checks behind it.
    for (auto entry = pending_.begin(); entry != pending_.end();) {
      if (entry->event.done()) {
        run(entry->then);
        entry = pending_.erase(entry);
      } else {
        ++entry;
      }
    }
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  struct Pending {
    CudaEvent event;
    std::function<void()> then;
  };

  void run(FunctionRef<void()> then) {
    try {
      then();
    } catch (...) {
      if (!error_) error_ = std::current_exception();
    }
  }

  void mark_last_queued(const std::shared_ptr<const CudaEvent>& point) {
    memory_->set_last_queued(point);
    graph_memory_->set_last_queued(point);
  }

  void run_finished() {
    if (recording_ != nullptr) return;
    for (; !pending_.empty() && pending_.front().event.done(); pending_.pop_front()) run(pending_.front().then);
  }

  void return_borrowed() {
    for (std::shared_ptr<Storage>& block : borrowed_)
      if (block.use_count() == 1) keep_until_done(stream(), std::move(block));
    std::erase(borrowed_, nullptr);
  }

  /// Outside `launch`, no caller is left to throw to when the thread ends.
  void report_unseen_error() noexcept {
    for (const Pending& entry : pending_) run(entry.then);
    try {
      if (error_) std::rethrow_exception(error_);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "tessera: %s\n", error.what());
    }
  }

  int gpu_;
  OwningProcess process_;
  RankDevices* rank_ = current<RankDevices>();
  CudaOptions options_;
  Stream own_stream_;
  std::atomic<cudaStream_t> stream_ = own_stream_.get();  // A thread that borrows a tensor reads it.
  std::shared_ptr<GpuMemory> memory_ = std::make_shared<GpuMemory>(gpu_, *this);
  std::shared_ptr<GpuMemory> graph_memory_ = std::make_shared<GpuMemory>(gpu_, *this);
  std::shared_ptr<CudaPool> pinned_ = std::make_shared<CudaPool>(CudaMemory::pinned, gpu_);
  Current<CudaRuntime> current_{*this};
  CudaRecording* recording_ = nullptr;
  std::vector<std::weak_ptr<CudaGraph>> graphs_;
  std::size_t recorded_peak_ = 0;
  std::deque<Pending> pending_;
  std::vector<std::shared_ptr<Storage>> borrowed_;
  std::exception_ptr error_;
  std::vector<std::function<void()>> watchers_;
  std::vector<std::pair<std::type_index, std::shared_ptr<void>>> states_;
};

/// The calling rank's runtime, made on first use, on `gpu` if given. Outside `launch` the thread has one of its own.
TESSERA_PROCESS_WIDE inline CudaRuntime& cuda_runtime(std::optional<int> gpu = std::nullopt) {
  if (CudaRuntime* known = current<CudaRuntime>(); known != nullptr && known->serves_caller()) [[likely]] {
    known->make_current();
    return *known;
  }
  auto made = std::make_unique<CudaRuntime>(gpu);
  if (RankDevices* rank = current<RankDevices>()) {
    rank->add(std::move(made));
  } else {
    static thread_local std::unique_ptr<CudaRuntime> unranked;
    unranked = std::move(made);
  }
  return *current<CudaRuntime>();
}

inline void* GpuMemory::allocate(std::size_t bytes) {
  try {
    return CudaPool::allocate(bytes);
  } catch (const Error&) {
    CudaRuntime* owner = owner_;
    if (owner == nullptr || owner != current<CudaRuntime>() || owner->recording() != nullptr ||
        owner->graph_memory()->use().reserved == 0)
      throw;
    owner->release_graphs();
    owner->graph_memory()->trim();
  }
  return CudaPool::allocate(bytes);
}

inline void GpuMemory::admit(const std::shared_ptr<Storage>& block) {
  if (const CudaRuntime* caller = current<CudaRuntime>();
      caller != nullptr && caller == owner_ && caller->serves_caller()) [[likely]]
    return;
  CudaRuntime& user = cuda_runtime(current<RankDevices>() == nullptr ? std::optional(gpu()) : std::nullopt);
  require(user.gpu() == gpu(), "this tensor is on GPU ", gpu(), ", but this thread works on GPU ", user.gpu(),
          ". Let each rank make its own tensors, or pass them on as to_device<Cpu>(x)");
  forbid_recording("uses a tensor of another thread");
  user.borrow(block);
  const std::scoped_lock lock(owner_mutex_);
  if (last_queued_) return last_queued_->block(user.stream());
  if (const CudaRuntime* owner = owner_) CudaEvent(owner->stream()).block(user.stream());
}

}  // namespace detail
}  // namespace tessera
