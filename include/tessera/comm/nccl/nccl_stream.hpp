#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <deque>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/comm/nccl/status.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/runtime/stream.hpp>

namespace tessera::detail {

/// Owns a rank's NCCL communicators. They end by abort: unlike `ncclCommDestroy`, that waits for no peer.
class NcclCommunicators {
 public:
  NcclCommunicators() = default;
  NcclCommunicators(const NcclCommunicators&) = delete;
  NcclCommunicators& operator=(const NcclCommunicators&) = delete;
  ~NcclCommunicators() { abort(); }

  /// In one group, since the end of one can wait for a kernel of another.
  void abort() noexcept {
    if (all.empty()) return;
    std::ignore = ncclGroupStart();
    for (ncclComm_t each : std::exchange(all, {})) std::ignore = ncclCommAbort(each);
    std::ignore = ncclGroupEnd();
  }

  std::vector<ncclComm_t> all;
};

/// The one stream on which a rank's collectives run, whatever their groups, and the watch over them.
///
/// No NCCL call blocks, so every wait is a poll that can end. Any failure aborts the rank's communicators, which frees
/// its GPU from the kernels that wait for peers, and ends the job.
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
  std::shared_ptr<const CudaEvent> launch(ncclComm_t communicator, const Group& group, const Call& call,
                                          FunctionRef<void(cudaStream_t)> enqueue) {
    Work work{group, call};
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
    return recording != nullptr ? work.end : in_flight_.emplace_back(std::move(work)).end;
  }

  ///@{
  /// Around the launch of a graph with collectives, which keep their place in the rank's one order, and are watched.
  void before_graph() { CudaEvent(stream_.get()).block(runtime_->stream()); }
  void after_graph(const Group& group, const Call& call) {
    guarded([&] {
      watch();
      auto end = std::make_shared<const CudaEvent>(runtime_->stream());
      end->block(stream_.get());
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
      // An abort would wait for ever for the graphs that hold the communicators, so it follows a recording's end.
      if (CudaRecording* recording = runtime_->recording()) {
        recording->abandoned = true;
      } else {
        runtime_->release_graphs();
        communicators_->abort();
        in_flight_.clear();
      }
      host_->fail(error.what());
      throw;
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// How often the work in flight is looked at.
  static constexpr std::chrono::milliseconds watch_interval{20};

  struct Work {
    Group group;
    Call call;
    std::shared_ptr<const CudaEvent> end{};
    std::optional<Clock::time_point> overdue_since{};  ///< When it was first seen to be the oldest unfinished.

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

  void check_deadline(Clock::time_point since, const Work& work, const char* function) const {
    require(Clock::now() - since <= std::chrono::duration<double>(timeout_), "time-out after ", timeout_, " s: ", work,
            ". Every rank has called it, but ", function,
            " has not finished: a GPU or a link may have stalled. NCCL_DEBUG=INFO tells more. If the wait is meant to "
            "be that long, raise launch's .timeout");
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
    while (in_flight_.size() > 1 && in_flight_.front().end->done()) in_flight_.pop_front();
    Work& oldest = in_flight_.front();
    const bool done = oldest.end->done();  // Asked first: a kernel that fails may end too.
    check_errors(oldest);
    if (done) return in_flight_.pop_front();
    if (!oldest.overdue_since) oldest.overdue_since = now;
    check_deadline(*oldest.overdue_since, oldest, "NCCL");
  }

  Transport* host_;
  CudaRuntime* runtime_ = &cuda_runtime();
  double timeout_ = current<RankContext>()->timeout;
  int exceptions_ = std::uncaught_exceptions();
  Stream stream_{highest_priority()};  // Peers wait for its kernels, so they go first.
  std::shared_ptr<NcclCommunicators> communicators_ = std::make_shared<NcclCommunicators>();
  std::deque<Work> in_flight_;
  Clock::time_point watched_;
};

}  // namespace tessera::detail
