#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include <tessera/core/host_device.hpp>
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

  /// How far a point moves, in pixels, when its coordinate grows by 1.
  [[nodiscard]] TESSERA_HOST_DEVICE W scale() const { return static_cast<W>(align_corners ? extent - 1 : extent) / 2; }

  /// In pixels. A NaN counts as -1, and an infinity as very far.
  [[nodiscard]] TESSERA_HOST_DEVICE W position(W coordinate) const {
    constexpr W far = W(0x1p50);
    const W at = ((coordinate != coordinate ? -1 : coordinate) + 1) * scale() - (align_corners ? 0 : W(0.5));
    return at > -far ? (at < far ? at : far) : -far;
  }

  /// Moves `at` onto the image as the padding says, and multiplies `slope` by the derivative of that.
  TESSERA_HOST_DEVICE void confine(W& at, W& slope) const {
    if (padding == GridPadding::zeros) return;
    const auto last = static_cast<W>(extent - 1);
    const W edge = align_corners ? 0 : W(-0.5);
    if (padding == GridPadding::reflection && (at < edge || at > last - edge) && extent > 1) {
      const W span = last - 2 * edge;
      const W turn = std::fmod(at < edge ? edge - at : at - edge, 2 * span);
      if ((at < edge) != (turn >= span)) slope = -slope;
      at = edge + (turn >= span ? 2 * span - turn : turn);
    }
    if (at > 0 && at < last) return;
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
    W rate = axis.scale();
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

 private:
  [[gnu::always_inline]] TESSERA_HOST_DEVICE void put(std::size_t k, const GridAxis<W>& axis, std::int64_t pixel,
                                                      W its_weight, W its_slope) {
    offset[k] = pixel >= 0 && pixel < axis.extent ? pixel * axis.stride : -1;
    weight[k] = its_weight;
    slope[k] = its_slope;
  }
};

/// The taps of a point along `N` axes, innermost first, as its coordinates are.
template <class W, std::size_t N, std::size_t K>
struct PointTaps {
  std::array<AxisTaps<W, K>, N> along;

  /// The sample of one channel, and with `Slopes` its derivative by each coordinate after it.
  template <bool Slopes, std::size_t Axes = N, class T>
  [[gnu::always_inline]] TESSERA_HOST_DEVICE std::array<W, Slopes ? Axes + 1 : 1> read(const T* x) const {
    if constexpr (Axes == 0) {
      return {widen(*x)};
    } else {
      std::array<W, Slopes ? Axes + 1 : 1> sums{};
      each_tap<Axes>([&](std::int64_t offset, W weight, [[maybe_unused]] W slope, std::size_t /*k*/) {
        const auto inner = read<Slopes, Axes - 1>(x + offset);
        TESSERA_UNROLL
        for (std::size_t i = 0; i < inner.size(); ++i) sums[i] += weight * inner[i];
        if constexpr (Slopes) sums[Axes] += slope * inner[0];
      });
      return sums;
    }
  }

  /// Calls `visit(offset, share, number)` for each pixel on the image, with its share of `value`. Numbers are below
  /// K^N.
  template <std::size_t Axes = N, class Visit>
  [[gnu::always_inline]] TESSERA_HOST_DEVICE void spread(W value, const Visit& visit, std::int64_t at = 0,
                                                         std::size_t number = 0) const {
    if constexpr (Axes == 0) {
      visit(at, value, number);
    } else {
      each_tap<Axes>([&](std::int64_t offset, W weight, W /*slope*/, std::size_t k) {
        spread<Axes - 1>(value * weight, visit, at + offset, number * K + k);
      });
    }
  }

 private:
  template <std::size_t Axes, std::size_t Tap = 0, class Visit>
  [[gnu::always_inline]] TESSERA_HOST_DEVICE void each_tap(const Visit& visit) const {
    const AxisTaps<W, K>& taps = along[Axes - 1];
    if (taps.offset[Tap] >= 0) visit(taps.offset[Tap], taps.weight[Tap], taps.slope[Tap], Tap);
    if constexpr (Tap + 1 < K) each_tap<Axes, Tap + 1>(visit);
  }
};

}  // namespace detail
}  // namespace tessera
