#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include <tessera/core/host_device.hpp>
#include <tessera/device/loops/unrolled.hpp>
#include <tessera/ops/interpolate.hpp>

// Which pixels a point of `grid_sample` reads, and with what weights.

namespace tessera {

/// What `grid_sample` reads outside the image: 0, the nearest pixel, or the image mirrored at its edges.
enum class GridPadding : std::uint8_t { zeros, border, reflection };

namespace detail {

/// One spatial axis of the input, with the options that bear on it.
template <class W>
struct GridAxis {
  std::int64_t extent;
  std::int64_t stride;
  GridPadding padding;
  bool align_corners;
  W scale = static_cast<W>(align_corners ? extent - 1 : extent) / 2;  ///< Pixels for each unit of a coordinate.
  W edge = align_corners ? 0 : W(-0.5);                               ///< The position of -1.
  W last = static_cast<W>(extent - 1);

  /// Whether a position lies between two pixels, so that no padding bears on it.
  [[nodiscard]] TESSERA_HOST_DEVICE bool is_interior(W at) const { return at > 0 && at < last; }

  /// In pixels. A NaN counts as -1, and an infinity as very far.
  [[nodiscard]] TESSERA_HOST_DEVICE W position(W coordinate) const {
    constexpr W far = W(0x1p50);
    const W at = ((std::isnan(coordinate) ? -1 : coordinate) + 1) * scale + edge;
    return at > -far ? (at < far ? at : far) : -far;
  }

  /// Moves `at` onto the image as the padding says, and multiplies `slope` by the derivative of that.
  TESSERA_HOST_DEVICE void confine(W& at, W& slope) const {
    if (padding == GridPadding::zeros) return;
    if (padding == GridPadding::reflection && (at < edge || at > last - edge) && extent > 1) {
      const W span = last - 2 * edge;
      const W turn = std::fmod(at < edge ? edge - at : at - edge, 2 * span);
      if ((at < edge) != (turn >= span)) slope = -slope;
      at = edge + (turn >= span ? 2 * span - turn : turn);
    }
    if (is_interior(at)) return;
    at = at > 0 ? last : 0;
    slope = 0;
  }
};

/// The `K` pixels that a point reads along one axis: 1 for nearest, 2 for linear and 4 for bicubic.
template <class W, std::size_t K>
struct AxisTaps {
  std::array<std::int64_t, K> offset;  ///< Negative for a pixel outside the image.
  std::array<W, K> weight;
  std::array<W, K> slope;  ///< The derivative of the weight by the coordinate.

  [[gnu::always_inline]] TESSERA_HOST_DEVICE void set(const GridAxis<W>& axis, W coordinate) {
    W at = axis.position(coordinate);
    W rate = axis.scale;
    if constexpr (K < 4) axis.confine(at, rate);
    auto low = static_cast<std::int64_t>(at);
    low -= static_cast<W>(low) > at ? 1 : 0;
    const W fraction = at - static_cast<W>(low);
    if constexpr (K == 1) {
      put(0, axis, low + (fraction > W(0.5) || (fraction == W(0.5) && low % 2 != 0) ? 1 : 0), 1, 0);
    } else if constexpr (K == 2) {
      put(0, axis, low, 1 - fraction, -rate);
      put(1, axis, low + 1, fraction, rate);
    } else {
      TESSERA_UNROLL
      for (std::size_t k = 0; k < K; ++k) {
        const std::int64_t step = static_cast<std::int64_t>(k) - 1;
        auto pixel = static_cast<W>(low + step);
        W unused = 0;
        axis.confine(pixel, unused);
        const W gap = fraction - static_cast<W>(step);
        put(k, axis, static_cast<std::int64_t>(pixel), cubic_weight(gap), cubic_slope(gap) * rate);
      }
    }
  }

  /// `set`, for linear taps at a position that `is_interior`.
  [[gnu::always_inline]] TESSERA_HOST_DEVICE void set_interior(const GridAxis<W>& axis, W at) {
    const auto low = static_cast<std::int64_t>(at);
    const W fraction = at - static_cast<W>(low);
    offset = {low * axis.stride, low * axis.stride + axis.stride};
    weight = {1 - fraction, fraction};
    slope = {-axis.scale, axis.scale};
  }

 private:
  [[gnu::always_inline]] TESSERA_HOST_DEVICE void put(std::size_t k, const GridAxis<W>& axis, std::int64_t pixel,
                                                      W its_weight, W its_slope) {
    offset[k] = static_cast<std::uint64_t>(pixel) < static_cast<std::uint64_t>(axis.extent) ? pixel * axis.stride : -1;
    weight[k] = its_weight;
    slope[k] = its_slope;
  }
};

/// The K^N pixels that a point reads along `N` axes. Its coordinates go innermost first.
template <class W, std::size_t N, std::size_t K>
struct PointTaps {
  static constexpr std::size_t count = N == 2 ? K * K : K * K * K;

  std::array<AxisTaps<W, K>, N> along;
  std::array<std::int64_t, count> offset;  ///< Negative for a pixel outside the image.
  std::array<W, count> weight;
  bool inside;  ///< Whether none is.

  template <class T>
  [[gnu::always_inline]] TESSERA_HOST_DEVICE void set(const std::array<GridAxis<W>, N>& axes, const T* coordinates) {
    if constexpr (K == 2) {
      std::array<W, N> at;
      bool interior = true;
      unrolled<N>([&](std::size_t axis) {
        at[axis] = (widen(coordinates[axis]) + 1) * axes[axis].scale + axes[axis].edge;
        interior = interior && axes[axis].is_interior(at[axis]);
      });
      if (interior) [[likely]] {
        unrolled<N>([&](std::size_t axis) { along[axis].set_interior(axes[axis], at[axis]); });
        return combine(true);
      }
    }
    unrolled<N>([&](std::size_t axis) { along[axis].set(axes[axis], widen(coordinates[axis])); });
    combine(false);
  }

  /// The derivative of a sample by a coordinate, if the pixels have these `values`.
  [[nodiscard, gnu::always_inline]] TESSERA_HOST_DEVICE W slope(std::size_t by,
                                                                const std::array<W, count>& values) const {
    W sum = 0;
    unrolled<count>([&](std::size_t tap) {
      W term = values[tap];
      unrolled<N>(
          [&](std::size_t axis) { term *= (axis == by ? along[axis].slope : along[axis].weight)[digit(tap, axis)]; });
      sum += term;
    });
    return sum;
  }

 private:
  [[gnu::always_inline]] TESSERA_HOST_DEVICE void combine(bool interior) {
    std::int64_t signs = 0;
    unrolled<count>([&](std::size_t tap) {
      std::int64_t sum = 0, sign = 0;
      W product = 1;
      unrolled<N>([&](std::size_t axis) {
        sum += along[axis].offset[digit(tap, axis)];
        sign |= interior ? 0 : along[axis].offset[digit(tap, axis)];
        product *= along[axis].weight[digit(tap, axis)];
      });
      offset[tap] = sign < 0 ? -1 : sum;
      weight[tap] = product;
      signs |= sign;
    });
    inside = signs >= 0;
  }

  /// Which of an axis's pixels a tap is.
  TESSERA_HOST_DEVICE static std::size_t digit(std::size_t tap, std::size_t axis) {
    return (axis == 0 ? tap : (axis == 1 ? tap / K : tap / (K * K))) % K;
  }
};

}  // namespace detail
}  // namespace tessera
