#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include <tessera/core/host_device.hpp>
#include <tessera/device/family.hpp>

// The quantile function of a truncated normal. An element is one draw and a fixed number of steps, whatever the bounds.

namespace tessera::detail {

/// A normal distribution conditioned on lying in [a, b]. It is kept in standard units and mirrored so that the bounds
/// lean to the right, where tail probabilities keep their digits.
class TruncatedNormal {
 public:
  /// An estimate in `float`, which holds only if `depth` is below `bulk_depth`.
  struct Estimate {
    float value;
    float depth;
  };
  /// About 2.9 standard deviations.
  static constexpr float bulk_depth = 5;

  /// Needs a finite `mean`, a finite `std` above 0, and `a` below `b`. Either bound may be infinite.
  TruncatedNormal(double mean, double std, double a, double b) : mean_(mean) {
    const bool mirrored = mean - a > b - mean;
    scale_ = mirrored ? -std : std;
    near_ = mirrored ? b : a;
    span_ = mirrored ? a - b : b - a;
    start_ = std::fmin((near_ - mean) / scale_, 1e150);
    width_ = span_ / scale_;
    below_ = upper_tail(-start_);
    above_ = upper_tail(((mirrored ? a : b) - mean) / scale_);
    mass_ = upper_tail(start_) - above_;
    if (width_ < narrow) {
      decay_ = (start_ + width_ / 2) * width_;
    } else if (start_ >= far) {
      decay_ = tail_decay(width_);
    }
  }

  /// The value that 64 random bits stand for.
  [[nodiscard]] TESSERA_HOST_DEVICE double quantile(std::uint64_t bits) const {
    const double u = (static_cast<double>(static_cast<std::int64_t>(bits >> 12U)) + 0.5) * 0x1p-52;
    if (width_ >= narrow && start_ < far) {
      const double below = below_ + mass_ * u;
      const double above = above_ + mass_ * (1 - u);
      return mean_ + scale_ * (above < below ? inverse_upper_tail(above) : -inverse_upper_tail(below));
    }
    // These two cases measure from the near bound, since probabilities would cancel or underflow.
    const double decay = -std::log1p(u * std::expm1(-decay_));
    if (width_ < narrow) return near_ + span_ * (decay_ < 1e-16 ? u : decay / decay_);
    double offset = decay / start_;
    for (int step = 0; step < 3; ++step)
      offset -= (tail_decay(offset) - decay) * mills_series(start_ + offset) / (start_ + offset);
    return near_ + scale_ * offset;
  }

  /// Whether the bounds hold enough of the distribution for `estimate` to resolve them.
  [[nodiscard]] bool suits_float() const { return mass_ >= 1.0 / 16 && std::abs(mean_) + std::abs(scale_) < 1e37; }

  /// `quantile` without branches or calls, so that a loop over it vectorises. With p the probability below z, z is
  /// (2p - 1) times a smooth function of depth = -log(4p(1 - p)), here a least-squares fit that is good to 5e-8.
  [[nodiscard, gnu::always_inline]] TESSERA_HOST_DEVICE Estimate estimate(std::uint32_t high_bits) const {
    const auto share = [](std::uint32_t bits) { return static_cast<float>(static_cast<std::int32_t>(bits >> 1U)); };
    const auto step = static_cast<float>(mass_ * 0x1p-31);
    const float below = static_cast<float>(below_) + step * (share(high_bits) + 0.5F);
    const float above = static_cast<float>(above_) + step * (share(~high_bits) + 0.5F);
    const float depth = -logarithm(4 * below * above);
    const float ratio = horner(depth - 2.5F, 2.12331343F, 0.34880203F, -5.90771949e-3F, -1.77162106e-3F, 3.08787712e-4F,
                               -7.03298247e-6F, -4.89755303e-6F, 6.62229525e-7F, 3.29013972e-8F, -1.2645069e-8F);
    return {static_cast<float>(mean_) + static_cast<float>(scale_) * ((below - above) * ratio), depth};
  }

  void compare(const auto& note) const { note(mean_, scale_, near_, span_); }

 private:
  /// Over so few standard deviations, the density is an exponential to within 2e-11.
  static constexpr double narrow = 1e-5;
  /// From so many on, `mills_series` is good to 2e-12.
  static constexpr double far = 30;

  template <class T, class... Higher>
  [[gnu::always_inline]] TESSERA_HOST_DEVICE static T horner([[maybe_unused]] T x, T lowest, Higher... higher) {
    if constexpr (sizeof...(Higher) == 0) {
      return lowest;
    } else {
      return lowest + x * horner<T>(x, higher...);
    }
  }

  /// Of a positive normal number: its exponent, and the series of 2 artanh for a mantissa within a factor √2 of 1.
  [[gnu::always_inline]] TESSERA_HOST_DEVICE static float logarithm(float x) {
    const auto bits = std::bit_cast<std::int32_t>(x);
    const std::int32_t exponent = (bits - std::bit_cast<std::int32_t>(std::numbers::sqrt2_v<float> / 2)) >> 23;
    const auto mantissa = std::bit_cast<float>(bits - exponent * (1 << 23));
    const float r = (mantissa - 1) / (mantissa + 1);
    return static_cast<float>(exponent) * std::numbers::ln2_v<float> +
           r * horner(r * r, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7);
  }

  TESSERA_HOST_DEVICE static double upper_tail(double z) { return std::erfc(z / std::numbers::sqrt2) / 2; }

  /// For p up to 1/2: formula 26.2.23 of Abramowitz and Stegun, then two steps of Halley's method.
  TESSERA_HOST_DEVICE static double inverse_upper_tail(double p) {
    const double t = std::sqrt(-2 * std::log(p));
    double z = t - horner(t, 2.515517, 0.802853, 0.010328) / horner(t, 1.0, 1.432788, 0.189269, 0.001308);
    for (int step = 0; step < 2; ++step) {
      const double newton =
          (upper_tail(z) - p) * std::exp(z * z / 2) * (std::numbers::sqrt2 / std::numbers::inv_sqrtpi);
      z += newton / (1 - z * newton / 2);
    }
    return z;
  }

  /// z times the upper tail over the density, for large z.
  TESSERA_HOST_DEVICE static double mills_series(double z) { return horner(1 / (z * z), 1.0, -1.0, 3.0, -15.0, 105.0); }

  /// The logarithm of how far the upper tail falls from the near bound to `offset` past it.
  [[nodiscard]] TESSERA_HOST_DEVICE double tail_decay(double offset) const {
    return offset * (start_ + offset / 2) + std::log1p(offset / start_) -
           std::log(mills_series(start_ + offset) / mills_series(start_));
  }

  double mean_;
  double scale_;  ///< The standard deviation, negative if mirrored.
  double near_;   ///< The bound nearer to the mean, and the way from it to the other.
  double span_;
  double start_;  ///< Those two in standard units.
  double width_;
  double below_;  ///< The normal's probabilities before, after and between the bounds.
  double above_;
  double mass_;
  double decay_ = 0;  ///< The logarithm of the fall from bound to bound, where `quantile` needs it.
};

/// Each device defines, for every `FloatDtype` T:
///
///     // Sets each element of `out` to the quantile of `draw.bits(position)`, kept within `least` and `greatest`.
///     static void fill(const Dims& shape, const View<T*>& out, const View<Counter>& positions, RandomDraw draw,
///                      const TruncatedNormal&, Wide<T> least, Wide<T> greatest);
///
/// Unless T is `double` it may take the estimate where that holds, but a value must depend on its position alone.
template <class Device>
struct TruncatedNormalSampler : MissingKernels<Device> {};

}  // namespace tessera::detail
