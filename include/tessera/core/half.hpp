#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include <tessera/core/host_device.hpp>
#include <tessera/core/strict_math.hpp>

// A GPU converts in one instruction, with the same results but for a NaN's bits. These are what the intrinsics of
// <cuda_fp16.h> and <cuda_bf16.h> expand to, without the cost of those headers.

namespace tessera {

/// IEEE 754 binary16. It is storage only: arithmetic happens in `float`, and results round to nearest, ties to even.
class Half {
 public:
  Half() = default;
  /// Rounds through `float`. What is too large becomes infinite.
  template <class T>
    requires std::is_arithmetic_v<T>
  TESSERA_HOST_DEVICE constexpr Half(T value) : bits_(encode(static_cast<float>(value))) {}

  /// Exact.
  TESSERA_HOST_DEVICE constexpr operator float() const {
#ifdef __CUDA_ARCH__
    if (!std::is_constant_evaluated()) {
      float value = 0;
      asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits_));
      return value;
    }
#endif
    const std::uint32_t sign = (bits_ & 0x8000U) << 16U;
    const std::uint32_t magnitude = bits_ & 0x7fffU;
    if (magnitude >= 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | (magnitude << 13U));
    if (magnitude >= 0x0400U) return std::bit_cast<float>(sign | ((magnitude << 13U) + rebias));
    return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
  }

 private:
  static constexpr std::uint32_t rebias = (127U - 15U) << 23U;

  TESSERA_HOST_DEVICE static constexpr std::uint16_t encode(float value) {
#ifdef __CUDA_ARCH__
    if (!std::is_constant_evaluated()) {
      std::uint16_t rounded = 0;
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
      return rounded;
    }
#endif
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t magnitude = bits & 0x7fffffffU;
    std::uint32_t half = 0;
    if (magnitude > 0x7f800000U) {
      half = 0x7e00U;
    } else if (magnitude >= 0x47800000U) {
      half = 0x7c00U;
    } else if (magnitude >= 0x38800000U) {
      half = (magnitude - rebias + 0x0fffU + ((magnitude >> 13U) & 1U)) >> 13U;
    } else {  // Subnormal: floats near 0.5 are 2^-24 apart, so this addition does the rounding.
      half = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
    }
    return static_cast<std::uint16_t>(((bits >> 16U) & 0x8000U) | half);
  }

  std::uint16_t bits_;
};

/// The upper half of a `float`. It is storage only, like `Half`.
class BFloat16 {
 public:
  BFloat16() = default;
  /// Rounds through `float`. What is too large becomes infinite.
  template <class T>
    requires std::is_arithmetic_v<T>
  TESSERA_HOST_DEVICE constexpr BFloat16(T value) : bits_(encode(static_cast<float>(value))) {}

  /// Exact.
  TESSERA_HOST_DEVICE constexpr operator float() const {
    return std::bit_cast<float>(static_cast<std::uint32_t>(bits_) << 16U);
  }

 private:
  TESSERA_HOST_DEVICE static constexpr std::uint16_t encode(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    if (!std::is_constant_evaluated()) {
      std::uint16_t rounded = 0;
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
      return rounded;
    }
#endif
    const auto bits = std::bit_cast<std::uint32_t>(value);
    if ((bits & 0x7fffffffU) > 0x7f800000U) return 0x7fc0U;
    return static_cast<std::uint16_t>((bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U);
  }

  std::uint16_t bits_;
};

}  // namespace tessera
