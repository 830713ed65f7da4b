#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <tessera/comm/nccl/gpu_binding.hpp>
#include <tessera/comm/nccl/nccl_calls.hpp>
#include <tessera/comm/nccl/nccl_stream.hpp>
#include <tessera/comm/nccl/staging.hpp>
#include <tessera/comm/nccl/wire.hpp>
#include <tessera/comm/schedule.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/device/cuda/cuda.hpp>

namespace tessera::detail {

/// A collective in the GPU's queue. However it ends, the rank's later kernels come after it, so the memory that it uses
/// may go back to the pool.
struct GpuCollective final : Request {
  GpuCollective(const Call& call, const Group& group, Payload payload)
      : wire(std::in_place, call, group, std::move(payload)) {}

  ~GpuCollective() override {
    if (const CudaRuntime* runtime = current<CudaRuntime>(); end && runtime != nullptr)
      ignore_cuda(cudaStreamWaitEvent(runtime->stream(), end->get(), 0));
  }

  Buffer wait() override {
    if (end) std::exchange(end, nullptr)->block(cuda_runtime().stream());
    if (wire) wire->decode();
    wire.reset();
    return {};
  }

  std::optional<Wire> wire;
  std::shared_ptr<const CudaEvent> end;  ///< Null unless it runs on another stream than the rank's kernels.
};

/// `Cuda` tensors travel by NCCL, or through the host in a group where ranks share a GPU, which NCCL refuses.
///
/// Before a collective the ranks meet on the host's transport, which waits for no GPU. So ranks that disagree or stay
/// away get the same errors as on the CPU, and NCCL sees only matching calls, in one order across all groups. A call
/// that repeats the one agreed for its place in an earlier step needs no handshake. A rank that makes another call
/// there comes to a handshake alone, so it sends nothing, and the host's transport reports it.
class GpuTransport final : public DeviceTransport {
 public:
  explicit GpuTransport(Transport& host) : host_(&host), stream_(host) {}

  std::shared_ptr<Request> start(const Group& group, const Call& call, Payload payload) override {
    Channel& channel = channel_of(group, call);
    if (channel.nccl == nullptr) {
      // Only a reduction's operator changes on the wire, where the host's transport could no longer compare it.
      if (payload.reduces()) meet(group, call);
      auto request = std::make_shared<GpuCollective>(call, group, std::move(payload));
      staged_collective(*host_, group, call, *request->wire);
      return request;
    }
    auto request = std::make_shared<GpuCollective>(call, group, std::move(payload));
    const bool met = check(channel, group, call, request->wire->payload());
    request->end = launch(channel, group, call, met,
                          [&](cudaStream_t stream) { nccl_collective(channel.nccl, stream, group, *request->wire); });
    return request;
  }

  std::shared_ptr<Request> start_message(const Group& pair, const Call& call, std::shared_ptr<Storage> input) override {
    return std::make_shared<StagedMessage>(*host_, pair, call, std::move(input));
  }

  /// Only in groups all of whose ranks are here, since the others know of no step.
  void begin_step(const Group& ranks, std::uint64_t key) override {
    std::vector<bool> is_here(static_cast<std::size_t>(current<RankContext>()->ranks));
    for (const int rank : ranks.ranks) is_here[static_cast<std::size_t>(rank)] = true;
    for (auto& [members, channel] : channels_)
      if (std::all_of(members.begin(), members.end(),
                      [&](int rank) { return is_here[static_cast<std::size_t>(rank)]; }))
        channel.schedule.begin_step(key);
  }

  void check_alive() override { stream_.check_alive(); }

 private:
  /// What the ranks of a group have learnt of each other.
  struct Channel {
    ncclComm_t nccl = nullptr;  ///< Null if two of them share a GPU.
    bool threads = false;       ///< Whether two of them share a process.
    StepSchedule schedule{};
  };

  /// NCCL compares nothing, and corrupts memory or hangs if calls or counts differ. The counts of a conversion follow
  /// from its call. Other pairwise ones may change on some ranks only, so they are compared every time. Says whether
  /// the ranks have met.
  bool check(Channel& channel, const Group& group, const Call& call, const Payload& payload) {
    const bool is_fixed = !payload.is_pairwise() || !call.from.is_local();
    const std::uint64_t hash = fingerprint(call);
    if (is_fixed && channel.schedule.follows(hash)) {
      host_->pass(group, call);
      return false;
    }
    Payload counts;
    counts.counts_only = true;
    for (std::size_t peer = 0; payload.is_pairwise() && peer < group.size(); ++peer) {
      const Transfer each = payload.between(*call.elements, group.self, peer);
      counts.transfers.push_back({nullptr, each.send_count, nullptr, each.receive_count});
    }
    host_->run(group, staged_call(call), counts);
    if (is_fixed) channel.schedule.agree_on(hash);
    return true;
  }

  /// A thread that allocates, or loads a kernel, can wait for its GPU while it locks the process's other threads out of
  /// theirs. So no thread goes on until every kernel that its own waits for has been launched.
  std::shared_ptr<const CudaEvent> launch(const Channel& channel, const Group& group, const Call& call, bool met,
                                          FunctionRef<void(cudaStream_t)> enqueue) {
    std::shared_ptr<const CudaEvent> end = stream_.launch(channel.nccl, group, call, met || channel.threads, enqueue);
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

  void meet(const Group& group, const Call& call) { host_->run(group, staged_call(call), Payload::exchange()); }

  /// Only the ranks of a group take part in its set-up, at its first call, so others need not even have a GPU.
  Channel& channel_of(const Group& group, const Call& call) {
    if (const auto known = channels_.find(group.ranks); known != channels_.end()) return known->second;
    const Call in_bytes = call.carried_by(opaque_elements<1>);
    std::vector<GpuBinding> bindings(group.size());
    host_->run(group, in_bytes, Payload::all_gather(&binding_, bindings.data(), {sizeof(GpuBinding)}));
    Channel channel{.threads = any_share(bindings, &GpuBinding::process)};
    if (!any_share(bindings, &GpuBinding::uuid) && !any_share(bindings, &GpuBinding::slot)) {
      ncclUniqueId id{};
      if (group.self == 0) stream_.guarded([&] { check_nccl(ncclGetUniqueId(&id), "ncclGetUniqueId"); });
      host_->run(group, in_bytes, Payload::broadcast(&id, &id, sizeof(id), 0));
      channel.nccl = stream_.connect(group, call, id);
    }
    return channels_[group.ranks] = std::move(channel);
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
