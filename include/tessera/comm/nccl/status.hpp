#pragma once

#include <nccl.h>

#include <string>
#include <string_view>

#include <tessera/core/error.hpp>

namespace tessera::detail {

inline std::string_view nccl_remedy(ncclResult_t status) {
  switch (status) {
    case ncclRemoteError: return "Look for the failure of another process, or of the network";
    case ncclSystemError: return "Check the size of /dev/shm and NCCL_SOCKET_IFNAME; NCCL_DEBUG=WARN tells more";
    case ncclUnhandledCudaError:
      return "If the GPU's memory is full, call Cuda::empty_cache(); NCCL_DEBUG=WARN tells more";
    default: return "Run again with NCCL_DEBUG=WARN to see why";
  }
}

/// Throws an `Error` that names `call`, unless it succeeded or goes on in the background.
inline void check_nccl(ncclResult_t status, std::string_view call) {
  if (status == ncclSuccess || status == ncclInProgress) [[likely]]
    return;
  const std::string last = ncclGetLastError(nullptr);
  fail(call, ": ", ncclGetErrorString(status), last.empty() ? "" : text(" (", last, ")"), ". ", nccl_remedy(status));
}

}  // namespace tessera::detail
