#pragma once

#include <cstdint>

// Hardware prefetchers stop at each 4 KB boundary, and on servers memory is so far away that a core then waits.

namespace tessera::detail {

/// How many elements ahead a sweep over memory fetches.
inline constexpr std::int64_t prefetch_distance = 512;

/// Asks for `elements[index]`. It may lie past the end, where no pointer may point. A `Locality` of 2 stops at the
/// L2 cache.
template <int Locality = 3, class T>
[[gnu::always_inline]] inline void prefetch(const T* elements, std::int64_t index) {
  const auto address = reinterpret_cast<std::uintptr_t>(elements) + static_cast<std::uintptr_t>(index) * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, Locality);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace tessera::detail
