#pragma once

#include <cstddef>
#include <cstdint>

#include <tessera/device/cuda/loops/walk.hpp>
#include <tessera/device/loops/wide_pack.hpp>

// For kernels on dense data, which are compiled twice: for whole aligned packs of 16 bytes, and for lone elements.

namespace tessera::detail {

/// Calls `launch.template operator()<Width>()` with the width for T, if `length` and the arrays allow it, or else 1.
template <class T, class Launch, class... Arrays>
void with_widest_pack(std::int64_t length, const Launch& launch, const Arrays*... arrays) {
  constexpr std::size_t width = pack_width<T*>;
  if (length % static_cast<std::int64_t>(width) == 0 && start_packs<width>(arrays...)) {
    launch.template operator()<width>();
  } else {
    launch.template operator()<1>();
  }
}

}  // namespace tessera::detail
