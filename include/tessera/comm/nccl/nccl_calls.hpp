#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstddef>
#include <cstdint>
#include <span>

#include <tessera/comm/nccl/status.hpp>
#include <tessera/comm/nccl/wire.hpp>
#include <tessera/comm/transport.hpp>

// Our two operations as NCCL calls, for use within a group of calls. Ranks skip the same empty parts.

namespace tessera::detail {

/// How regular a rank's part in an exchange is. The least of the ranks' decides the calls, and the more regular those
/// are, the more of the topology NCCL can use.
enum class Pattern : std::uint8_t {
  pairs,       ///< Any.
  broadcasts,  ///< The rank sends the same to all.
  all_gather,  ///< And all parts, its own among them, are of one size and lie end to end.
};

inline Pattern pattern_of(const Group& group, const Call& call, std::span<const Transfer> transfers) {
  if (call.kind != Collective::all_gather && call.kind != Collective::broadcast) return Pattern::pairs;
  const Transfer& sent = transfers[group.self == 0 ? 1 : 0];
  const auto first = reinterpret_cast<std::uintptr_t>(transfers[0].receive);
  bool end_to_end = call.kind == Collective::all_gather && sent.send_count > 0;
  for (std::size_t peer = 0; peer < group.size(); ++peer) {
    const Transfer& each = transfers[peer];
    if (peer != group.self && (each.send_count != sent.send_count || (each.send != sent.send && each.send_count > 0)))
      return Pattern::pairs;
    end_to_end = end_to_end && each.receive_count == sent.send_count &&
                 reinterpret_cast<std::uintptr_t>(each.receive) == first + peer * call.elements->bytes(sent.send_count);
  }
  return end_to_end ? Pattern::all_gather : Pattern::broadcasts;
}

inline void nccl_exchange(ncclComm_t communicator, cudaStream_t stream, Pattern pattern, const Group& group,
                          const Elements& elements, std::span<const Transfer> transfers) {
  const Transfer& sent = transfers[group.self == 0 ? 1 : 0];
  if (pattern == Pattern::all_gather) {
    return check_nccl(ncclAllGather(sent.send, transfers[0].receive, elements.bytes(sent.send_count), ncclUint8,
                                    communicator, stream),
                      "ncclAllGather");
  }
  for (int peer = 0; peer < std::ssize(transfers); ++peer) {
    const Transfer& each = transfers[static_cast<std::size_t>(peer)];
    const bool own = static_cast<std::size_t>(peer) == group.self;
    if (pattern == Pattern::broadcasts) {
      void* buffer = own ? const_cast<void*>(sent.send) : each.receive;  // In place, the root's is only read.
      if (const std::size_t bytes = elements.bytes(own ? sent.send_count : each.receive_count); bytes > 0)
        check_nccl(ncclBroadcast(buffer, buffer, bytes, ncclUint8, peer, communicator, stream), "ncclBroadcast");
    } else if (!own) {
      if (const std::size_t bytes = elements.bytes(each.send_count); bytes > 0)
        check_nccl(ncclSend(each.send, bytes, ncclUint8, peer, communicator, stream), "ncclSend");
      if (const std::size_t bytes = elements.bytes(each.receive_count); bytes > 0)
        check_nccl(ncclRecv(each.receive, bytes, ncclUint8, peer, communicator, stream), "ncclRecv");
    }
  }
}

inline ncclRedOp_t nccl_op(ReduceOp op) {
  switch (op) {
    case ReduceOp::min: return ncclMin;
    case ReduceOp::max: return ncclMax;
    case ReduceOp::product: return ncclProd;
    default: return ncclSum;
  }
}

inline void nccl_all_reduce(ncclComm_t communicator, cudaStream_t stream, const Wire& wire) {
  for (const Segment& each : wire.segments()) {
    check_nccl(ncclAllReduce(each.in, each.out, static_cast<std::size_t>(each.count), wire.type().nccl,
                             nccl_op(wire.op()), communicator, stream),
               "ncclAllReduce");
  }
}

}  // namespace tessera::detail
