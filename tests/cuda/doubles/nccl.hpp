#pragma once

// A stand-in for NCCL that computes on the host and enforces NCCL's contracts. This is what tests see of it, besides
// the functions of the real <nccl.h>. Like NCCL, it does not combine in rank order, rounds 16-bit sums at every step,
// and lets a NaN lose `ncclMin` and `ncclMax`.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace doubles {

struct NcclRecord {
  std::string function;
  std::size_t count = 0;
  cudaStream_t stream = nullptr;
};

/// The calling thread's communication calls so far. It may be cleared.
std::vector<NcclRecord>& nccl_log();

enum class NcclFault : std::uint8_t {
  none,
  stall,         ///< The kernels do not start until the fault is lifted.
  remote_error,  ///< They never end, and their communicator reports `ncclRemoteError`.
  absent,        ///< The rank never arrives at the set-up of a communicator.
};

/// What befalls the calling thread's work from now on.
void set_nccl_fault(NcclFault fault);

/// What `ncclGetVersion` tells the calling thread.
void set_nccl_version(int code);

/// `ncclCommAbort` can wait for streams and peers. On the calling thread it calls `wait` first.
void set_nccl_abort_wait(std::function<void()> wait);

/// The communicators that are alive in the process.
std::size_t nccl_communicators();

}  // namespace doubles
