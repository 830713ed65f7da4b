#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include <cstdint>

#include <tessera/device/cpu/simd.hpp>

// An ordinary store first reads its cache line from memory. For a result that outgrows the caches that is wasted, and
// costs a sweep a quarter of its time. Arm cores notice such stores by themselves.

namespace tessera::detail {

/// From this size on, a result is unlikely to be in a cache when the next op reads it.
inline constexpr std::int64_t uncached_bytes = std::int64_t{8} * 1024 * 1024;

/// Like `store`. Call `finish_stores_past_caches` before another thread reads the values.
template <class V, class T>
[[gnu::always_inline]] inline void store_past_caches(T* to, const V& from) {
#ifdef __x86_64__
  if (reinterpret_cast<std::uintptr_t>(to) % sizeof(__m128) == 0) {
    static_assert(sizeof(V) == 16 || sizeof(V) == 32);
    const auto lanes = reinterpret_cast<Vector<float, sizeof(V)>>(from);
    _mm_stream_ps(reinterpret_cast<float*>(to), __builtin_shufflevector(lanes, lanes, 0, 1, 2, 3));
    if constexpr (sizeof(V) == 32)
      _mm_stream_ps(reinterpret_cast<float*>(to) + 4, __builtin_shufflevector(lanes, lanes, 4, 5, 6, 7));
    return;
  }
#endif
  store(to, from);
}

inline void finish_stores_past_caches() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

}  // namespace tessera::detail
