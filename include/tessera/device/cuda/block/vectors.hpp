#pragma once

#include <cuda_runtime.h>
#include <device_launch_parameters.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>

namespace tessera {

/// The elements in 16 bytes, the most that a GPU's thread moves in one instruction.
template <class T>
inline constexpr int vector_width = 16 / sizeof(T);

namespace detail {

/// What one instruction moves of `Bytes`. Given an array of elements, nvcc may choose narrower accesses.
template <std::size_t Bytes>
using MemoryWord = std::conditional_t<
    Bytes >= 16, uint4,
    std::conditional_t<Bytes == 8, uint2,
                       std::conditional_t<Bytes == 4, unsigned, std::conditional_t<Bytes == 2, std::uint16_t, char>>>>;

template <std::size_t Bytes>
using MemoryWords = std::array<MemoryWord<Bytes>, Bytes / sizeof(MemoryWord<Bytes>)>;

}  // namespace detail

/// Whether `load_vector<Width>` and `store_vector` may start at each of `arrays`. Null passes.
template <int Width, class... T>
TESSERA_HOST_DEVICE bool vector_aligned(const T*... arrays) {
  return ((reinterpret_cast<std::uintptr_t>(arrays) % sizeof(detail::MemoryWord<Width * sizeof(T)>) == 0) && ...);
}

/// `Width` elements, a power of two, in as few accesses as can be. `from` is `vector_aligned`.
template <int Width, class T>
TESSERA_DEVICE std::array<T, Width> load_vector(const T* from) {
  static_assert(std::has_single_bit(Width * sizeof(T)), "A vector's size is a power of two.");
  if constexpr (Width == 1) {
    return {*from};
  } else {
    __builtin_assume(reinterpret_cast<std::uintptr_t>(from) % sizeof(detail::MemoryWord<Width * sizeof(T)>) == 0);
    detail::MemoryWords<Width * sizeof(T)> words;
    TESSERA_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i)
      words[i] = reinterpret_cast<const detail::MemoryWord<Width * sizeof(T)>*>(from)[i];
    std::array<T, Width> values;
    memcpy(static_cast<void*>(values.data()), words.data(), sizeof(words));
    return values;
  }
}

/// Converts `values` to `T`, and stores them in as few accesses as can be. `to` is `vector_aligned`.
template <class T, class From, std::size_t Width>
TESSERA_DEVICE void store_vector(T* to, const std::array<From, Width>& values) {
  static_assert(std::has_single_bit(Width * sizeof(T)), "A vector's size is a power of two.");
  if constexpr (Width == 1) {
    *to = detail::convert<T>(values[0]);
  } else {
    __builtin_assume(reinterpret_cast<std::uintptr_t>(to) % sizeof(detail::MemoryWord<Width * sizeof(T)>) == 0);
    std::array<T, Width> converted;
    TESSERA_UNROLL
    for (std::size_t i = 0; i < Width; ++i) converted[i] = detail::convert<T>(values[i]);
    detail::MemoryWords<Width * sizeof(T)> words;
    memcpy(words.data(), converted.data(), sizeof(words));
    TESSERA_UNROLL
    for (std::size_t i = 0; i < words.size(); ++i)
      reinterpret_cast<detail::MemoryWord<Width * sizeof(T)>*>(to)[i] = words[i];
  }
}

}  // namespace tessera
