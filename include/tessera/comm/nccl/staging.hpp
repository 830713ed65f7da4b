#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <tessera/comm/nccl/wire.hpp>
#include <tessera/comm/transport.hpp>
#include <tessera/device/cpu/policy.hpp>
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

/// Host elements that are only moved.
template <std::size_t Size>
inline constexpr Elements opaque_elements = [] {
  Elements elements{};
  elements.device = Cpu::name;
  elements.size = Size;
  elements.allocator = &Cpu::allocator;
  return elements;
}();

inline Call staged_call(const Call& call) {
  switch (call.elements->size) {
    case 1: return call.carried_by(opaque_elements<1>);
    case 2: return call.carried_by(opaque_elements<2>);
    case 4: return call.carried_by(opaque_elements<4>);
    default: return call.carried_by(opaque_elements<8>);
  }
}

inline void staged_exchange(Transport& host, const Group& group, const Call& call,
                            std::span<const Transfer> transfers) {
  Stage stage;
  std::vector<std::shared_ptr<Storage>> sent;
  std::vector<Transfer> staged(transfers.begin(), transfers.end());
  const Transfer* last = nullptr;  // An all-gather sends one buffer to all.
  for (std::size_t peer = 0; peer < group.size(); ++peer) {
    if (peer == group.self) continue;
    const Transfer& each = transfers[peer];
    if (last == nullptr || each.send != last->send || each.send_count != last->send_count)
      sent.push_back(stage.download(each.send, call.elements->bytes(each.send_count)));
    last = &each;
    staged[peer].send = sent.back()->data();
    staged[peer].receive = stage.landing(each.receive, call.elements->bytes(each.receive_count));
  }
  stage.await_downloads();
  host.exchange(group, staged_call(call), staged);
  stage.upload();
}

inline void staged_all_reduce(Transport& host, const Group& group, const Call& call, const Wire& wire) {
  Stage stage;
  std::vector<Segment> staged;
  for (const Segment& each : wire.segments()) {
    const std::size_t bytes = wire.type().host->bytes(each.count);
    void* buffer = stage.landing(each.out, bytes, stage.download(each.in, bytes));
    staged.push_back({buffer, buffer, each.count});
  }
  stage.await_downloads();
  Call on_host = call.carried_by(*wire.type().host);
  on_host.op = wire.op();
  host.all_reduce(group, on_host, staged);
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
    on_host_ = host.start(pair, staged_call(call), std::move(input));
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
