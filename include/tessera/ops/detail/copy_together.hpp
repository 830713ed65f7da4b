#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/host_device.hpp>

namespace tessera::detail {

/// A dense copy, which is left out if either end is null.
template <class T>
struct DenseCopy {
  T* to = nullptr;
  const T* from = nullptr;
  std::int64_t count = 0;
};

template <class T>
struct alignas(16) SixteenBytes {
  std::array<T, 16 / sizeof(T)> lanes;
};

template <class Unit, std::size_t Count>
struct CopyUnits {
  std::array<DenseCopy<Unit>, Count> copies;

  TESSERA_HOST_DEVICE void operator()(std::int64_t index) const {
    TESSERA_UNROLL
    for (std::size_t i = 0; i < Count; ++i) {
      if (index >= 0 && index < copies[i].count) copies[i].to[index] = copies[i].from[index];
      index -= copies[i].count;
    }
  }

  template <class D, class T>
  static void launch(const std::array<DenseCopy<T>, Count>& given) {
    constexpr auto width = static_cast<std::int64_t>(sizeof(Unit) / sizeof(T));
    CopyUnits kernel;
    std::int64_t units = 0;
    for (std::size_t i = 0; i < Count; ++i) {
      const auto [to, from, count] = given[i];
      if (to == nullptr || from == nullptr) continue;
      kernel.copies[i] = {reinterpret_cast<Unit*>(to), reinterpret_cast<const Unit*>(from), count / width};
      units += count / width;
    }
    D::for_each(units, kernel);
  }
};

/// Several small copies in one launch.
template <class D, class T, std::size_t Count>
void copy_together(const std::array<DenseCopy<T>, Count>& copies) {
  std::uintptr_t bits = 0;
  for (const auto& [to, from, count] : copies)
    bits |= reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) |
            static_cast<std::uintptr_t>(count) * sizeof(T);
  if (bits % 16 == 0) {
    CopyUnits<SixteenBytes<T>, Count>::template launch<D>(copies);
  } else {
    CopyUnits<T, Count>::template launch<D>(copies);
  }
}

}  // namespace tessera::detail
