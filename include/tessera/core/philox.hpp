#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>

#include <tessera/core/error.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/core/step_watch.hpp>

namespace tessera::detail {

/// 128 bits, as two pairs of 32-bit words with the first word of each pair in the low half.
struct PhiloxBlock {
  std::uint64_t low = 0;
  std::uint64_t high = 0;
};

/// Philox4x32-10 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011).
TESSERA_HOST_DEVICE constexpr PhiloxBlock philox(PhiloxBlock counter, std::uint64_t key) {
  auto c0 = static_cast<std::uint32_t>(counter.low), c1 = static_cast<std::uint32_t>(counter.low >> 32U);
  auto c2 = static_cast<std::uint32_t>(counter.high), c3 = static_cast<std::uint32_t>(counter.high >> 32U);
  auto k0 = static_cast<std::uint32_t>(key), k1 = static_cast<std::uint32_t>(key >> 32U);
  for (int round = 0; round < 10; ++round) {
    const std::uint64_t first = std::uint64_t{0xD2511F53U} * c0;
    const std::uint64_t second = std::uint64_t{0xCD9E8D57U} * c2;
    c0 = static_cast<std::uint32_t>(second >> 32U) ^ c1 ^ k0;
    c1 = static_cast<std::uint32_t>(second);
    c2 = static_cast<std::uint32_t>(first >> 32U) ^ c3 ^ k1;
    c3 = static_cast<std::uint32_t>(first);
    k0 += 0x9E3779B9U;
    k1 += 0xBB67AE85U;
  }
  return {c0 | (std::uint64_t{c1} << 32U), c2 | (std::uint64_t{c3} << 32U)};
}

/// Uniform on [0, 1), on a grid of 2^-Digits.
template <class T, unsigned Digits = (sizeof(T) == 4 ? 24 : 53)>
TESSERA_HOST_DEVICE constexpr T fraction_of(std::uint64_t bits) {
  if constexpr (Digits < 32) {
    return static_cast<T>(static_cast<std::int32_t>(bits >> (64U - Digits))) / static_cast<T>(1U << Digits);
  } else {
    return static_cast<T>(static_cast<std::int64_t>(bits >> (64U - Digits))) /
           static_cast<T>(std::uint64_t{1} << Digits);
  }
}

/// Uniform and never 0, from the upper 40 bits.
template <class T>
TESSERA_HOST_DEVICE constexpr T radius_of(std::uint64_t bits) {
  return (static_cast<T>(static_cast<std::int64_t>(bits >> 24U)) + T{0.5}) * T{0x1p-40};
}

}  // namespace tessera::detail

namespace tessera::kit {

/// The random numbers of one tensor, indexed by an element's row-major position in the global tensor, so that they do
/// not depend on ranks, SBP, format or device. A kernel holds a copy, and gets positions from `Shard::positions()`.
/// All three functions read the same bits, so take a second draw for a second number at each position.
struct RandomDraw {
  std::uint64_t seed = 0;  ///< That of the launch.
  std::uint64_t id = 0;  ///< The stream in the top 24 bits (0 is global, 1 + rank is `Local`), then the draw's number.
  /// Only in a recorded step, and in the device's memory: the draws taken since the recording, which add to `id`.
  const std::uint64_t* later_draws = nullptr;

  /// 64 random bits.
  [[nodiscard]] TESSERA_HOST_DEVICE constexpr std::uint64_t bits(std::int64_t position) const {
#if defined(__CUDACC__) && !defined(__CUDA_ARCH__)
    require(later_draws == nullptr, "capture: an op reads its random numbers on the host. Read them in a kernel");
#endif
    const std::uint64_t now = later_draws != nullptr ? id + *later_draws : id;
    const detail::PhiloxBlock block = detail::philox({static_cast<std::uint64_t>(position) / 2, now}, seed);
    return position % 2 == 0 ? block.low : block.high;
  }

  /// Uniform on [0, 1), on a grid of 2^-Digits, which a type with that many digits holds exactly.
  template <std::floating_point T, unsigned Digits = (sizeof(T) == 4 ? 24 : 53)>
  [[nodiscard]] TESSERA_HOST_DEVICE constexpr T uniform(std::int64_t position) const {
    return detail::fraction_of<T, Digits>(bits(position));
  }

  /// Standard normal, by the Box-Muller transform.
  template <std::floating_point T>
  [[nodiscard]] TESSERA_HOST_DEVICE T normal(std::int64_t position) const {
    const std::uint64_t word = bits(position);
    const T radius = detail::radius_of<T>(word);
    const T turns = static_cast<T>(static_cast<std::int32_t>(word & 0xffffffU)) * T{0x1p-24};
    return std::sqrt(-2 * std::log(radius)) * std::cos(static_cast<T>(6.283185307179586) * turns);
  }
};

}  // namespace tessera::kit

namespace tessera::detail {

/// Takes the calling rank's next draw. Every rank takes each global one, even a rank outside the tensor's placement.
inline RandomDraw next_draw(bool local) {
  RankContext* context = current<RankContext>();
  if (context == nullptr) fail("random numbers come from the seed of a launch. Call this inside launch()");
  StepWatch* watch = current<StepWatch>();
  const std::uint64_t* later = watch != nullptr ? watch->later_draws(local) : nullptr;
  if (!local) return {context->seed, context->global_draws++, later};
  return {context->seed, (static_cast<std::uint64_t>(context->rank + 1) << 40U) | context->local_draws++, later};
}

}  // namespace tessera::detail
