#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <tessera/comm/nccl/gpu_binding.hpp>
#include <tessera/comm/nccl/nccl_calls.hpp>
#include <tessera/comm/nccl/nccl_stream.hpp>
#include <tessera/comm/nccl/staging.hpp>
#include <tessera/comm/nccl/wire.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/device/cuda/cuda.hpp>

namespace tessera::detail {

/// An all-reduce in the GPU's queue. However it ends, the rank's later kernels come after it, so the memory that it
/// uses may go back to the pool.
struct GpuAllReduce final : Request {
  GpuAllReduce(const Call& call, int ranks, std::span<const Segment> segments) : wire(call, ranks, segments) {}

  ~GpuAllReduce() override {
    if (const CudaRuntime* runtime = current<CudaRuntime>(); end && runtime != nullptr)
      ignore_cuda(cudaStreamWaitEvent(runtime->stream(), end->get(), 0));
  }

  Buffer wait() override {
    if (end) std::exchange(end, nullptr)->block(cuda_runtime().stream());
    wire.decode();
    return buffer;
  }

  Wire wire;
  Buffer buffer;
  std::shared_ptr<const CudaEvent> end;  ///< Null unless it runs on another stream than the rank's kernels.
};

/// `Cuda` tensors travel by NCCL, or through the host in a group where ranks share a GPU, which NCCL refuses.
///
/// Before each collective the ranks meet on the host's transport, which waits for no GPU. So ranks that disagree or
/// stay away get the same errors as on the CPU, and NCCL sees only matching calls, in one order across all groups.
class GpuTransport final : public DeviceTransport {
 public:
  explicit GpuTransport(Transport& host) : host_(&host), stream_(host) {}

  void exchange(const Group& group, const Call& call, std::span<const Transfer> transfers) override {
    const Channel& channel = channel_of(group, call);
    if (channel.nccl == nullptr) return staged_exchange(*host_, group, call, transfers);
    const Pattern pattern = meet(group, call, transfers);
    launch(channel, group, call, [&](cudaStream_t stream) {
      nccl_exchange(channel.nccl, stream, pattern, group, *call.elements, transfers);
    })->block(cuda_runtime().stream());
  }

  std::shared_ptr<Request> start_all_reduce(const Group& group, const Call& call,
                                            std::span<const Segment> segments) override {
    return all_reduce(group, call, segments);
  }

  std::shared_ptr<Request> start(const Group& group, const Call& call, std::shared_ptr<Storage> input) override {
    if (call.is_message()) return std::make_shared<StagedMessage>(*host_, group, call, std::move(input));
    const Segment whole{input->data(), input->data(), call.shape.product()};
    const std::shared_ptr<GpuAllReduce> request = all_reduce(group, call, {&whole, 1});
    request->buffer = {call.shape, std::move(input)};
    return request;
  }

  void check_alive() override { stream_.check_alive(); }

 private:
  /// What the ranks of a group have learnt of each other.
  struct Channel {
    ncclComm_t nccl = nullptr;  ///< Null if two of them share a GPU.
    bool threads = false;       ///< Whether two of them share a process.
  };

  std::shared_ptr<GpuAllReduce> all_reduce(const Group& group, const Call& call, std::span<const Segment> segments) {
    auto request = std::make_shared<GpuAllReduce>(call, static_cast<int>(group.size()), segments);
    if (group.size() == 1) return request;
    const Channel& channel = channel_of(group, call);
    meet(group, call);
    if (channel.nccl == nullptr) {
      staged_all_reduce(*host_, group, call, request->wire);
    } else {
      request->end = launch(channel, group, call,
                            [&](cudaStream_t stream) { nccl_all_reduce(channel.nccl, stream, request->wire); });
    }
    return request;
  }

  /// A thread that allocates, or loads a kernel, can wait for its GPU while it locks the process's other threads out of
  /// theirs. So no thread goes on until every kernel that its own waits for has been launched.
  std::shared_ptr<const CudaEvent> launch(const Channel& channel, const Group& group, const Call& call,
                                          FunctionRef<void(cudaStream_t)> enqueue) {
    std::shared_ptr<const CudaEvent> end = stream_.launch(channel.nccl, group, call, enqueue);
    if (CudaRecording* recording = cuda_runtime().recording()) {
      take_part(*recording, channel, group, call);
    } else if (channel.threads) {
      stream_.guarded([&] { meet(group, call); });
    }
    return end;
  }

  /// The same for each launch of a graph, where a group's first call stands for all.
  void take_part(CudaRecording& recording, const Channel& channel, const Group& group, const Call& call) {
    for (const CudaRecording::Partner& partner : recording.partners)
      if (partner.id == &channel) return;
    const auto after_launch = [this, &channel, group, call] {
      stream_.after_graph(group, call);
      if (channel.threads) stream_.guarded([&] { meet(group, call); });
    };
    recording.partners.push_back({&channel, [this] { stream_.before_graph(); }, after_launch});
  }

  /// Gives `notes[i]` to the i-th rank, and returns those for this one. The host's transport compares the calls.
  template <class Note>
  std::vector<Note> swap_notes(const Group& group, const Call& call, const std::vector<Note>& notes) {
    std::vector<Note> heard = notes;
    std::vector<Transfer> transfers(group.size());
    for (std::size_t peer = 0; peer < group.size(); ++peer)
      transfers[peer] = {&notes[peer], sizeof(Note), &heard[peer], sizeof(Note)};
    host_->exchange(group, call.carried_by(opaque_elements<1>), transfers);
    return heard;
  }

  void meet(const Group& group, const Call& call) {
    host_->exchange(group, staged_call(call), std::vector<Transfer>(group.size()));
  }

  /// NCCL does not compare counts, and corrupts memory or hangs if they differ.
  Pattern meet(const Group& group, const Call& call, std::span<const Transfer> transfers) {
    struct Note {
      std::int64_t count;
      std::int64_t pattern;
    };
    auto least = static_cast<std::int64_t>(pattern_of(group, call, transfers));
    std::vector<Note> notes;
    for (const Transfer& each : transfers) notes.push_back({each.send_count, least});
    notes = swap_notes(group, call, notes);
    stream_.guarded([&] {
      for (std::size_t peer = 0; peer < group.size(); ++peer) {
        require(peer == group.self || notes[peer].count == transfers[peer].receive_count, call, ": rank ",
                group.ranks[peer], " sends ", notes[peer].count, " elements where ", transfers[peer].receive_count,
                " are expected");
        least = std::min(least, notes[peer].pattern);
      }
    });
    return static_cast<Pattern>(least);
  }

  /// Only the ranks of a group take part in its set-up, at its first call, so others need not even have a GPU.
  const Channel& channel_of(const Group& group, const Call& call) {
    if (const auto known = channels_.find(group.ranks); known != channels_.end()) return known->second;
    const std::vector<GpuBinding> bindings = swap_notes(group, call, std::vector(group.size(), binding_));
    Channel channel{.threads = any_share(bindings, &GpuBinding::process)};
    if (!any_share(bindings, &GpuBinding::uuid) && !any_share(bindings, &GpuBinding::slot)) {
      struct Note {  // nvcc 13.0 crashes on a vector of the bare id, whose struct has no name.
        ncclUniqueId id;
      } own{};
      if (group.self == 0) stream_.guarded([&] { check_nccl(ncclGetUniqueId(&own.id), "ncclGetUniqueId"); });
      channel.nccl = stream_.connect(group, call, swap_notes(group, call, std::vector(group.size(), own)).front().id);
    }
    return channels_[group.ranks] = channel;
  }

  Transport* host_;
  GpuBinding binding_ = GpuBinding::of(cuda_runtime().gpu());
  NcclStream stream_;
  std::map<std::vector<int>, Channel> channels_;
};

inline std::weak_ptr<DeviceTransport> open_gpu_transport(Transport& host) {
  return cuda_runtime().state<std::shared_ptr<GpuTransport>>() = std::make_shared<GpuTransport>(host);
}

inline const bool gpu_transport_registered = (device_route = {Cuda::name, &open_gpu_transport}).open != nullptr;

}  // namespace tessera::detail
