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

/// The bits of `values` as `T`, in 32-bit words.
template <class T, class From, std::size_t Width>
TESSERA_DEVICE auto as_words(const std::array<From, Width>& values) {
  using Bits = std::conditional_t<sizeof(T) >= 4, std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>,
                                  std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint8_t>>;
  std::array<unsigned, (Width * sizeof(T) + 3) / 4> words{};
  TESSERA_UNROLL
  for (std::size_t i = 0; i < Width; ++i) {
    const auto bits = std::bit_cast<Bits>(convert<T>(values[i]));
    words[i * sizeof(T) / 4] |= static_cast<unsigned>(bits) << (i * sizeof(T) % 4 * 8);
    if constexpr (sizeof(T) == 8) words[2 * i + 1] = static_cast<unsigned>(bits >> 32U);
  }
  return words;
}

/// In an unrolled loop nvcc may split a plain store into four.
TESSERA_DEVICE void store_whole(uint4* to, uint4 word) {
  if (__isGlobal(to) != 0) return __stwb(to, word);
  *to = word;
}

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
    using Word = detail::MemoryWord<Width * sizeof(T)>;
    __builtin_assume(reinterpret_cast<std::uintptr_t>(to) % sizeof(Word) == 0);
    const auto parts = detail::as_words<T>(values);
    auto* words = reinterpret_cast<Word*>(to);
    if constexpr (sizeof(Word) == 16) {
      TESSERA_UNROLL
      for (std::size_t i = 0; i < parts.size(); i += 4)
        detail::store_whole(words + i / 4, {parts[i], parts[i + 1], parts[i + 2], parts[i + 3]});
    } else if constexpr (sizeof(Word) == 8) {
      *words = {parts[0], parts[1]};
    } else {
      *words = static_cast<Word>(parts[0]);
    }
  }
}

}  // namespace tessera
