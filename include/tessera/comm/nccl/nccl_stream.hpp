#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/comm/nccl/status.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/comm/watchdog.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/runtime/stream.hpp>

namespace tessera::detail {

/// Owns a rank's NCCL communicators. They end by abort: unlike `ncclCommDestroy`, that is no collective.
class NcclCommunicators {
 public:
  explicit NcclCommunicators(double timeout) : patience_(std::max(timeout, 5.0)) {}
  NcclCommunicators(const NcclCommunicators&) = delete;
  NcclCommunicators& operator=(const NcclCommunicators&) = delete;
  ~NcclCommunicators() { abort(); }

  /// In one group, since the end of one can wait for a kernel of another. It can wait for streams and peers
  /// too, and if that takes too long the process ends, with the `cause` of the abort as its last words.
  void abort(const std::string& cause = "the rank has ended") noexcept {
    if (all.empty()) return;
    const Watchdog watchdog =
        deadline(patience_, text(cause, "\nncclCommAbort has not returned after ", patience_, " s"));
    std::ignore = ncclGroupStart();
    for (ncclComm_t each : std::exchange(all, {})) std::ignore = ncclCommAbort(each);
    std::ignore = ncclGroupEnd();
  }

  std::vector<ncclComm_t> all;

 private:
  double patience_;
};

/// The one stream on which a rank's collectives run, whatever their groups, and the watch over them.
///
/// No NCCL call blocks, so every wait is a poll that can end. Any failure ends the job, and then aborts the rank's
/// communicators, which frees its GPU from the kernels that wait for peers. But a CUDA call may block behind such a
/// kernel, as a launch does when the queue is full, so a watchdog ends the process if the rank misses a time-out.
class NcclStream {
 public:
  explicit NcclStream(Transport& host) : host_(&host) {}
  NcclStream(const NcclStream&) = delete;
  NcclStream& operator=(const NcclStream&) = delete;

  /// A peer's kernel may still read this rank's buffers when its own has ended, so the communicators outlive the rank.
  ~NcclStream() {
    if (std::uncaught_exceptions() > exceptions_) return;  // Its members abort the communicators.
    try {
      guarded([&] {
        while (!in_flight_.empty() && !is_ready(cudaStreamQuery(stream_.get()), "cudaStreamQuery")) pause();
        if (!in_flight_.empty()) check_errors(in_flight_.back());
      });
      host_->keep_to_the_end(communicators_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job has been told.
    }
  }

  /// Makes the communicator of a group, all of whose ranks are in this call.
  ncclComm_t connect(const Group& group, const Call& call, const ncclUniqueId& id) {
    ncclComm_t communicator = nullptr;
    guarded([&] {
      check_nccl_version();
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      const ncclResult_t status = ncclCommInitRankConfig(&communicator, static_cast<int>(group.size()), id,
                                                         static_cast<int>(group.self), &config);
      if (communicator != nullptr) communicators_->all.push_back(communicator);
      check_nccl(status, "ncclCommInitRankConfig");
      settle(communicator, {group, call}, "ncclCommInitRankConfig");
    });
    return communicator;
  }

  /// Queues the NCCL calls of `enqueue` as one group, after the rank's kernels so far. Returns the end of their work.
  /// The ranks have `met` if all are known to make the call.
  std::shared_ptr<const CudaEvent> launch(ncclComm_t communicator, const Group& group, const Call& call, bool met,
                                          FunctionRef<void(cudaStream_t)> enqueue) {
    Work work{group, call, nullptr, met};
    CudaRecording* recording = runtime_->recording();
    guarded([&] {
      watch();
      CudaEvent(cuda_runtime().stream()).block(stream_.get());
      if (recording != nullptr &&
          std::find(recording->forks.begin(), recording->forks.end(), stream_.get()) == recording->forks.end())
        recording->forks.push_back(stream_.get());
      check_nccl(ncclGroupStart(), "ncclGroupStart");
      try {
        enqueue(stream_.get());
      } catch (...) {
        std::ignore = ncclGroupEnd();
        throw;
      }
      check_nccl(ncclGroupEnd(), "ncclGroupEnd");
      settle(communicator, work, "ncclGroupEnd");
      work.end = std::make_shared<const CudaEvent>(stream_.get());
    });
    if (recording != nullptr) return work.end;
    const std::scoped_lock lock(mutex_);
    return in_flight_.emplace_back(std::move(work)).end;
  }

  ///@{
  /// Around the launch of a graph with collectives, which keep their place in the rank's one order, and are watched.
  void before_graph() { CudaEvent(stream_.get()).block(runtime_->stream()); }
  void after_graph(const Group& group, const Call& call) {
    guarded([&] {
      watch();
      auto end = std::make_shared<const CudaEvent>(runtime_->stream());
      end->block(stream_.get());
      const std::scoped_lock lock(mutex_);
      in_flight_.push_back({group, call, std::move(end)});
    });
  }
  ///@}

  void check_alive() {
    guarded([&] {
      host_->check_alive();
      watch();
    });
  }

  /// Runs `work`, in which peers count on this rank: if it throws, so do they.
  void guarded(FunctionRef<void()> work) {
    try {
      work();
    } catch (const std::exception& error) {
      host_->fail(error.what());
      // An abort would wait for ever for the graphs that hold the communicators, so it follows a recording's end.
      if (CudaRecording* recording = runtime_->recording()) {
        recording->abandoned = true;
      } else {
        runtime_->release_graphs();
        forget(in_flight_.size());
        communicators_->abort(error.what());
      }
      throw;
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// How often the work in flight is looked at.
  static constexpr std::chrono::milliseconds watch_interval{20};
  /// The seconds past a time-out that the watchdog leaves to the rank, which can throw.
  static constexpr double grace = 3;

  struct Work {
    Group group;
    Call call;
    std::shared_ptr<const CudaEvent> end{};
    bool met = true;

    friend std::string to_string(const Work& work) {
      return waiting_text(work.group.ranks[work.group.self], work.group.ranks, work.call);
    }
  };

  static int highest_priority() {
    int lowest = 0;
    int highest = 0;
    check_cuda(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    return highest;
  }

  static ncclResult_t status_of(ncclComm_t communicator, const Work& work, const char* function) {
    ncclResult_t status = ncclSuccess;
    check_nccl(ncclCommGetAsyncError(communicator, &status), "ncclCommGetAsyncError");
    if (status != ncclSuccess && status != ncclInProgress) check_nccl(status, text(function, " failed while ", work));
    return status;
  }

  void check_errors(const Work& work) const {
    for (ncclComm_t each : communicators_->all) status_of(each, work, "NCCL");
  }

  [[nodiscard]] std::string stall_text(const Work& work, const char* function) const {
    return text(
        "time-out after ", timeout_, " s: ", work,
        work.met
            ? ". Every rank has called it, but "
            : ". It repeats an earlier step's call, so the ranks have not met for it. Either one has not arrived, or ",
        function,
        " has not finished: a GPU or a link may have stalled. NCCL_DEBUG=INFO tells more. If the wait is meant "
        "to be that long, raise launch's .timeout");
  }

  void check_deadline(Clock::time_point since, const Work& work, const char* function) const {
    if (Clock::now() - since > std::chrono::duration<double>(timeout_)) fail(stall_text(work, function));
  }

  /// Waits until the last call has taken effect. That needs the peers' hosts, and no GPU.
  void settle(ncclComm_t communicator, const Work& work, const char* function) {
    const Clock::time_point since = Clock::now();
    while (status_of(communicator, work, function) == ncclInProgress) {
      check_deadline(since, work, function);
      pause();
    }
  }

  void pause() {
    host_->check_alive();
    watch();
    std::this_thread::yield();
  }

  void watch() {
    if (in_flight_.empty() || runtime_->recording() != nullptr) return;
    const Clock::time_point now = Clock::now();
    if (now - watched_ < watch_interval) return;
    watched_ = now;
    while (in_flight_.size() > 1 && in_flight_.front().end->done()) forget(1);
    Work& oldest = in_flight_.front();
    const bool done = oldest.end->done();  // Asked first: a kernel that fails may end too.
    check_errors(oldest);
    if (done) return forget(1);
    if (!overdue_since_) overdue_since_ = now;
    check_deadline(*overdue_since_, oldest, "NCCL");
  }

  void forget(std::size_t oldest) {
    overdue_since_.reset();
    const std::scoped_lock lock(mutex_);
    for (; oldest > 0; --oldest) in_flight_.pop_front();
  }

  /// On the watchdog's thread, which may not call NCCL or MPI beside the rank's.
  void look_for_stall() {
    const Watchdog own =
        deadline(timeout_ + grace, text("time-out after ", timeout_, " s: GPU ", gpu_, " does not answer on rank ",
                                        rank_, ". See nvidia-smi and dmesg"));
    std::unique_lock lock(mutex_);
    const std::deque<Work> queued = in_flight_;
    lock.unlock();
    if (queued.empty() || cudaSetDevice(gpu_) != cudaSuccess) return;
    for (const Work& work : queued) {
      if (cudaEventQuery(work.end->get()) != cudaErrorNotReady) continue;
      if (suspect_.lock() != work.end) suspected_ = Clock::now();
      suspect_ = work.end;
      if (Clock::now() - suspected_ > std::chrono::duration<double>(timeout_ + grace))
        end_process(stall_text(work, "NCCL"));
      return;
    }
  }

  Transport* host_;
  CudaRuntime* runtime_ = &cuda_runtime();
  double timeout_ = current<RankContext>()->timeout;
  int rank_ = current<RankContext>()->rank;
  int gpu_ = runtime_->gpu();
  int exceptions_ = std::uncaught_exceptions();
  Stream stream_{highest_priority()};  // Peers wait for its kernels, so they go first.
  std::shared_ptr<NcclCommunicators> communicators_ = std::make_shared<NcclCommunicators>(timeout_);
  std::deque<Work> in_flight_;
  std::mutex mutex_;  // Over the rank's changes of `in_flight_`, and the watchdog's reads.
  Clock::time_point watched_;
  std::optional<Clock::time_point> overdue_since_;  // When the oldest work was first seen to be unfinished.
  std::weak_ptr<const CudaEvent> suspect_;          // The same for the watchdog.
  Clock::time_point suspected_;
  Watchdog watchdog_{timeout_ / 4, [this] { look_for_stall(); }};
};

}  // namespace tessera::detail
