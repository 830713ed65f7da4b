#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include <tessera/comm/nccl/wire.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/device/cuda/runtime.hpp>
#include <tessera/device/cuda/runtime/transfer.hpp>
#include <tessera/device/memory/storage.hpp>

// What NCCL cannot carry goes through pinned memory and the host's transport. The host then waits for the GPU.

namespace tessera::detail {

/// The pinned buffers of one call.
class Stage {
 public:
  /// Holds the `bytes` at `from` after `await_downloads`.
  std::shared_ptr<Storage> download(const void* from, std::size_t bytes) {
    std::shared_ptr<Storage> buffer = runtime_.pinned(bytes);
    copy(buffer->data(), from, bytes, cudaMemcpyDeviceToHost, buffer);
    return buffer;
  }

  void await_downloads() { runtime_.wait(CudaEvent(runtime_.stream())); }

  /// Memory that `upload` copies to `to`.
  void* landing(void* to, std::size_t bytes, std::shared_ptr<Storage> buffer = nullptr) {
    landings_.push_back({to, bytes, buffer ? std::move(buffer) : runtime_.pinned(bytes)});
    return landings_.back().buffer->data();
  }

  void upload() {
    for (const Landing& each : landings_)
      copy(each.to, each.buffer->data(), each.bytes, cudaMemcpyHostToDevice, each.buffer);
  }

 private:
  struct Landing {
    void* to;
    std::size_t bytes;
    std::shared_ptr<Storage> buffer;
  };

  void copy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind, std::shared_ptr<Storage> pinned) {
    if (bytes == 0) return;
    start_copy(to, from, bytes, kind);
    runtime_.keep_until_done(runtime_.stream(), std::move(pinned));
  }

  CudaRuntime& runtime_ = cuda_runtime();
  std::vector<Landing> landings_;
};

inline Call staged_call(const Call& call) { return call.carried_by(opaque_like(*call.elements)); }

/// The same collective on the host's transport.
inline void staged_collective(Transport& host, const Group& group, const Call& call, const Wire& wire) {
  const Elements& elements = *wire.type().host;
  Stage stage;
  Payload staged = wire.payload();
  const auto download = [&](const void*& data, std::int64_t count) {
    data = staged.memory.push_back(stage.download(data, elements.bytes(count)))->data();
  };
  const auto upload = [&](void*& data, std::int64_t count) { data = stage.landing(data, elements.bytes(count)); };
  for (Segment& each : staged.segments) {
    const std::size_t bytes = elements.bytes(each.count);
    each.in = each.out = stage.landing(each.out, bytes, stage.download(each.in, bytes));
  }
  for (std::size_t peer = 0; peer < staged.transfers.size(); ++peer) {
    if (peer == group.self) continue;
    download(staged.transfers[peer].send, staged.transfers[peer].send_count);
    upload(staged.transfers[peer].receive, staged.transfers[peer].receive_count);
  }
  const std::int64_t one = staged.parts.each;
  const std::int64_t all = staged.parts.begin(group.size());
  const auto stage_buffers = [&](std::int64_t sent, std::int64_t received) {
    download(staged.in, sent);
    upload(staged.out, received);
  };
  if (staged.pattern == Pattern::all_gather) stage_buffers(one, all);
  if (staged.pattern == Pattern::reduce_scatter) stage_buffers(all, one);
  if (staged.pattern == Pattern::broadcast) stage_buffers(group.self == staged.root ? one : 0, one);
  if (staged.pattern == Pattern::all_to_all) stage_buffers(all, staged.received.begin(group.size()));
  staged.needs_own_part = true;
  stage.await_downloads();
  Call on_host = call.carried_by(elements);
  on_host.op = wire.op();
  host.run(group, on_host, staged);
  stage.upload();
}

/// A `send` or a `recv`. A message must wait for a receiver that has not come, while the sender goes on. An `ncclSend`
/// would do that on the GPU, where it holds up later collectives, allocations and the loading of kernels: two ranks
/// that send before they receive would deadlock.
class StagedMessage final : public Request {
 public:
  StagedMessage(Transport& host, const Group& pair, const Call& call, std::shared_ptr<Storage> input) : call_(call) {
    if (input) {
      Stage stage;
      input = stage.download(input->data(), call.elements->bytes(call.shape.product()));
      stage.await_downloads();
    }
    on_host_ = host.start_message(pair, staged_call(call), std::move(input));
  }

  Buffer wait() override {
    const Buffer arrived = on_host_->wait();
    if (call_.kind == Collective::send) return {};
    const std::size_t bytes = call_.elements->bytes(arrived.shape.product());
    auto result = make_storage(call_.elements->allocator, bytes);
    Stage stage;
    std::memcpy(stage.landing(result->data(), bytes), arrived.storage->data(), bytes);
    stage.upload();
    return {arrived.shape, std::move(result)};
  }

 private:
  Call call_;
  std::shared_ptr<Request> on_host_;
};

}  // namespace tessera::detail
