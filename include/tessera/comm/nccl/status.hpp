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

/// Older ones cannot abort in a group, or hang in communicators that do not block.
inline constexpr int oldest_nccl = NCCL_VERSION(2, 27, 0);
static_assert(NCCL_VERSION_CODE >= oldest_nccl, "Tessera needs NCCL 2.27 or later. Put a newer nccl.h on the path.");

/// The library that is loaded need not be the header's.
inline void check_nccl_version() {
  int version = 0;
  check_nccl(ncclGetVersion(&version), "ncclGetVersion");
  const int scale = version < 10000 ? 1000 : 10000;  // It changed in 2.9.
  require(version >= oldest_nccl, "this program has loaded NCCL ", version / scale, ".", version % scale / 100,
          ", and Tessera needs 2.27 or later. Put a newer libnccl.so.2 first in LD_LIBRARY_PATH");
}

}  // namespace tessera::detail
