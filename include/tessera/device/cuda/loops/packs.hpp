#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/cuda/loops/walk.hpp>

// For kernels on dense data, which are compiled twice: for whole aligned packs of 16 bytes, and for lone elements.

namespace tessera::detail {

/// Whether each array, unless null, starts a pack of `Width` elements.
template <std::size_t Width, class... T>
bool start_packs(const T*... arrays) {
  return (WidePack<T, Width>::starts_at(arrays) && ...);
}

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

/// Pack number `index` of an array.
template <std::size_t Width, class T>
TESSERA_HOST_DEVICE WidePack<T, Width> load_pack(const T* array, std::int64_t index) {
  return reinterpret_cast<const WidePack<T, Width>*>(array)[index];
}

template <class T, class From, std::size_t Width>
TESSERA_HOST_DEVICE void store_pack(T* array, std::int64_t index, const std::array<From, Width>& values) {
  WidePack<T, Width> pack;
  TESSERA_UNROLL
  for (std::size_t lane = 0; lane < Width; ++lane) pack.lanes[lane] = convert<T>(values[lane]);
  reinterpret_cast<WidePack<T, Width>*>(array)[index] = pack;
}

}  // namespace tessera::detail
