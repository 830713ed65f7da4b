#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <cstddef>

#include <tessera/comm/nccl/status.hpp>
#include <tessera/comm/nccl/wire.hpp>
#include <tessera/comm/transport.hpp>

// Each pattern as NCCL's own call, for use within a group of calls. Ranks skip the same empty parts.

namespace tessera::detail {

inline ncclRedOp_t nccl_op(ReduceOp op) {
  switch (op) {
    case ReduceOp::min: return ncclMin;
    case ReduceOp::max: return ncclMax;
    case ReduceOp::product: return ncclProd;
    default: return ncclSum;
  }
}

/// A group of sends and receives is how NCCL spells an all-to-all of any counts, and an exchange among neighbours.
inline void nccl_pairs(ncclComm_t communicator, cudaStream_t stream, const Group& group, const Elements& elements,
                       const Payload& payload) {
  for (std::size_t position = 0; position < group.size(); ++position) {
    if (position == group.self) continue;
    const Transfer each = payload.between(elements, group.self, position);
    const auto peer = static_cast<int>(position);
    if (const std::size_t bytes = elements.bytes(each.send_count); bytes > 0)
      check_nccl(ncclSend(each.send, bytes, ncclUint8, peer, communicator, stream), "ncclSend");
    if (const std::size_t bytes = elements.bytes(each.receive_count); bytes > 0)
      check_nccl(ncclRecv(each.receive, bytes, ncclUint8, peer, communicator, stream), "ncclRecv");
  }
}

inline void nccl_collective(ncclComm_t communicator, cudaStream_t stream, const Group& group, const Wire& wire) {
  const Payload& payload = wire.payload();
  const Elements& elements = *wire.type().host;
  const ncclDataType_t type = wire.type().nccl;
  const auto count = static_cast<std::size_t>(payload.parts.each);
  const std::size_t bytes = elements.bytes(payload.parts.each);
  if (payload.is_pairwise()) return nccl_pairs(communicator, stream, group, elements, payload);
  for (const Segment& each : payload.segments) {
    check_nccl(ncclAllReduce(each.in, each.out, static_cast<std::size_t>(each.count), type, nccl_op(wire.op()),
                             communicator, stream),
               "ncclAllReduce");
  }
  if (count == 0) return;
  if (payload.pattern == Pattern::all_gather) {
    check_nccl(ncclAllGather(payload.in, payload.out, bytes, ncclUint8, communicator, stream), "ncclAllGather");
  } else if (payload.pattern == Pattern::reduce_scatter) {
    check_nccl(ncclReduceScatter(payload.in, payload.out, count, type, nccl_op(wire.op()), communicator, stream),
               "ncclReduceScatter");
  } else {
    check_nccl(ncclBroadcast(group.self == payload.root ? payload.in : payload.out, payload.out, bytes, ncclUint8,
                             static_cast<int>(payload.root), communicator, stream),
               "ncclBroadcast");
  }
}

}  // namespace tessera::detail
