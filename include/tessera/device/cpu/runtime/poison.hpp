#pragma once

#include <cstddef>

// AddressSanitizer knows nothing of the blocks within a pool unless it is told. Its functions are weak references, null
// in a program without it, so that a pool is the same code in files that are built with and without it.

#ifdef __ELF__
// NOLINTBEGIN(readability-identifier-naming)
extern "C" __attribute__((weak)) void __asan_poison_memory_region(const volatile void* addr, std::size_t size);
extern "C" __attribute__((weak)) void __asan_unpoison_memory_region(const volatile void* addr, std::size_t size);
// NOLINTEND(readability-identifier-naming)
#endif

namespace tessera::detail {

inline bool under_address_sanitizer() {
#ifdef __ELF__
  return &__asan_poison_memory_region != nullptr;
#else
  return false;
#endif
}

/// Says whether AddressSanitizer is to report an access to these bytes.
inline void set_poisoned([[maybe_unused]] const void* start, [[maybe_unused]] std::size_t bytes,
                         [[maybe_unused]] bool poisoned) {
#ifdef __ELF__
  if (under_address_sanitizer()) (poisoned ? __asan_poison_memory_region : __asan_unpoison_memory_region)(start, bytes);
#endif
}

}  // namespace tessera::detail
