#pragma once

#include <cstddef>

#include <tessera/core/host_device.hpp>

namespace tessera::detail {

/// Calls `visit(i)` for each i below `Count`, with no loop, so that small arrays stay in registers.
template <std::size_t Count, class Visit>
[[gnu::always_inline]] TESSERA_HOST_DEVICE inline void unrolled(const Visit& visit) {
  if constexpr (Count > 0) {
    unrolled<Count - 1>(visit);
    visit(Count - 1);
  }
}

}  // namespace tessera::detail
