#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>

namespace tessera::detail {

/// Neighbouring elements, which a GPU's thread loads or stores 16 bytes at a time.
template <class T, std::size_t Width>
struct alignas(sizeof(T) * Width) WidePack {
  std::array<T, Width> lanes;

  TESSERA_HOST_DEVICE static bool starts_at(const T* address) {
    return reinterpret_cast<std::uintptr_t>(address) % (sizeof(T) * Width) == 0;
  }

  TESSERA_HOST_DEVICE static WidePack load(const T* from) { return *reinterpret_cast<const WidePack*>(from); }
  TESSERA_HOST_DEVICE void store(T* to) const { *reinterpret_cast<WidePack*>(to) = *this; }
};

/// Whether each array, unless null, starts a pack of `Width` elements.
template <std::size_t Width, class... T>
TESSERA_HOST_DEVICE bool start_packs(const T*... arrays) {
  return (WidePack<T, Width>::starts_at(arrays) && ...);
}

/// Pack number `index` of an array.
template <std::size_t Width, class T>
TESSERA_HOST_DEVICE WidePack<T, Width> load_pack(const T* array, std::int64_t index) {
  return WidePack<T, Width>::load(array + index * std::int64_t{Width});
}

template <class T, class From, std::size_t Width>
TESSERA_HOST_DEVICE void store_pack(T* array, std::int64_t index, const std::array<From, Width>& values) {
  WidePack<T, Width> pack;
  TESSERA_UNROLL
  for (std::size_t lane = 0; lane < Width; ++lane) pack.lanes[lane] = convert<T>(values[lane]);
  pack.store(array + index * std::int64_t{Width});
}

}  // namespace tessera::detail
