#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>

// The kernels of adaptive max pooling. A winner is the row-major number of a pixel within its image.

namespace tessera::detail {

/// The indices that part `index` of `parts` touches, along an axis of `extent`. With the two sizes swapped, it gives
/// the parts that touch an index.
TESSERA_HOST_DEVICE inline Range adaptive_window(std::int64_t index, std::int64_t parts, std::int64_t extent) {
  return {index * extent / parts, ((index + 1) * extent + parts - 1) / parts};
}

/// From dense [outer, inputs..., inner] to [outer, outputs..., inner].
struct AdaptiveWindows {
  using Extents = std::array<std::int64_t, 3>;
  using Window = std::array<Range, 3>;

  std::int64_t outer = 0;
  std::int64_t inner = 0;
  Extents inputs{1, 1, 1};
  Extents outputs{1, 1, 1};

  TESSERA_HOST_DEVICE static std::int64_t pixels(const Extents& of) { return of[0] * of[1] * of[2]; }

  /// What `pixel` of an image of `own` extents touches in one of the `other`.
  TESSERA_HOST_DEVICE static Window window(std::int64_t pixel, const Extents& own, const Extents& other) {
    return {adaptive_window(pixel / own[2] / own[1], own[0], other[0]),
            adaptive_window(pixel / own[2] % own[1], own[1], other[1]),
            adaptive_window(pixel % own[2], own[2], other[2])};
  }

  template <class Visit>
  TESSERA_HOST_DEVICE static void for_each_in(const Window& window, const Extents& image, const Visit& visit) {
    for (std::int64_t d = window[0].begin; d < window[0].end; ++d)
      for (std::int64_t h = window[1].begin; h < window[1].end; ++h)
        for (std::int64_t w = window[2].begin; w < window[2].end; ++w) visit((d * image[1] + h) * image[2] + w);
  }
};

/// A call takes one window of `Lanes` channels, or with `Whole` all channels of a row of windows.
template <class T, std::size_t Lanes, bool Whole>
struct LargestOfWindows {
  AdaptiveWindows windows;
  const T* x;
  T* y;
  std::int32_t* winners;

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t inner = windows.inner;
    const std::int64_t width = windows.outputs[2];
    const std::int64_t first = Whole ? call * width : call / inner;
    const std::int64_t outputs = AdaptiveWindows::pixels(windows.outputs);
    const T* image = x + first / outputs * AdaptiveWindows::pixels(windows.inputs) * inner;
    auto window = AdaptiveWindows::window(first % outputs, windows.outputs, windows.inputs);
    if (!Whole) search(window, image + call % inner, call);
    for (std::int64_t i = 0; Whole && i < width; ++i) {
      window[2] = adaptive_window(i, width, windows.inputs[2]);
      for (std::int64_t next = 0; next < inner; next += std::int64_t{Lanes}) {
        const std::int64_t c = next + std::int64_t{Lanes} > inner ? inner - std::int64_t{Lanes} : next;
        search(window, image + c, (first + i) * inner + c);
      }
    }
  }

 private:
  /// Without branches: which pixel wins cannot be predicted.
  TESSERA_HOST_DEVICE void search(const AdaptiveWindows::Window& window, const T* image, std::int64_t output) const {
    std::array<Wide<T>, Lanes> best;
    std::array<std::int32_t, Lanes> winner;
    for (std::size_t lane = 0; lane < Lanes; ++lane) {
      best[lane] = -std::numeric_limits<Wide<T>>::infinity();
      winner[lane] = static_cast<std::int32_t>(
          (window[0].begin * windows.inputs[1] + window[1].begin) * windows.inputs[2] + window[2].begin);
    }
    std::array<Wide<T>, Lanes> invalid{};  // A NaN, if there is one.
    AdaptiveWindows::for_each_in(window, windows.inputs, [&](std::int64_t pixel) {
      const T* values = image + pixel * windows.inner;
      for (std::size_t lane = 0; lane < Lanes; ++lane) {
        const Wide<T> value = widen(values[lane]);
        const std::int32_t wins = -static_cast<std::int32_t>(!(value <= best[lane]));
        winner[lane] = (static_cast<std::int32_t>(pixel) & wins) | (winner[lane] & ~wins);
        best[lane] = best[lane] > value ? best[lane] : value;
        invalid[lane] = value != value ? value : invalid[lane];
      }
    });
    for (std::size_t lane = 0; lane < Lanes; ++lane) {
      if (invalid[lane] != 0) {
        best[lane] = invalid[lane];
        winner[lane] = last_nan(window, image + lane);
      }
      y[output + static_cast<std::int64_t>(lane)] = convert<T>(best[lane]);
      winners[output + static_cast<std::int64_t>(lane)] = winner[lane];
    }
  }

  TESSERA_HOST_DEVICE std::int32_t last_nan(const AdaptiveWindows::Window& window, const T* image) const {
    std::int64_t found = 0;
    AdaptiveWindows::for_each_in(window, windows.inputs, [&](std::int64_t pixel) {
      const Wide<T> value = widen(image[pixel * windows.inner]);
      if (value != value) found = pixel;
    });
    return static_cast<std::int32_t>(found);
  }
};

template <class D, class T>
void adaptive_max(const AdaptiveWindows& windows, const T* x, T* y, std::int32_t* winners) {
  const std::int64_t outputs = windows.outer * AdaptiveWindows::pixels(windows.outputs);
  if constexpr (D::asynchronous) {
    D::for_each(outputs * windows.inner, LargestOfWindows<T, 1, false>{windows, x, y, winners});
  } else {
    const std::int64_t rows = outputs / windows.outputs[2];
    const std::int64_t cost = windows.outer * AdaptiveWindows::pixels(windows.inputs) * windows.inner / rows;
    if (windows.inner >= 16) return D::for_each(rows, LargestOfWindows<T, 16, true>{windows, x, y, winners}, cost);
    D::for_each(rows, LargestOfWindows<T, 1, true>{windows, x, y, winners}, cost);
  }
}

/// With `Gathers`, a call finds one element among the windows that hold it. Otherwise it scatters a whole image.
template <class T, bool Gathers>
struct WinnersGradient {
  AdaptiveWindows windows;
  const T* dy;
  const std::int32_t* winners;
  T* dx;

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t inner = windows.inner;
    const std::int64_t inputs = AdaptiveWindows::pixels(windows.inputs);
    const std::int64_t outputs = AdaptiveWindows::pixels(windows.outputs);
    if constexpr (Gathers) {
      const std::int64_t pixel = call / inner % inputs;
      const std::int64_t first = call / inner / inputs * outputs * inner + call % inner;
      Wide<T> sum = 0;
      AdaptiveWindows::for_each_in(AdaptiveWindows::window(pixel, windows.inputs, windows.outputs), windows.outputs,
                                   [&](std::int64_t output) {
                                     if (winners[first + output * inner] == pixel)
                                       sum += widen(dy[first + output * inner]);
                                   });
      dx[call] = convert<T>(sum);
    } else {
      T* image = dx + call * inputs * inner;
      for (std::int64_t i = 0; i < inputs * inner; ++i) image[i] = T{};
      for (std::int64_t at = call * outputs * inner; at < (call + 1) * outputs * inner; at += inner)
        for (std::int64_t c = 0; c < inner; ++c) image[winners[at + c] * inner + c] += dy[at + c];
    }
  }
};

/// 16-bit sums are gathered, so that they are rounded once.
template <class D, class T>
void adaptive_max_gradient(const AdaptiveWindows& windows, const T* dy, const std::int32_t* winners, T* dx) {
  const std::int64_t image = AdaptiveWindows::pixels(windows.inputs) * windows.inner;
  if constexpr (D::asynchronous || Narrow<T>) {
    D::for_each(windows.outer * image, WinnersGradient<T, true>{windows, dy, winners, dx});
  } else {
    D::for_each(windows.outer, WinnersGradient<T, false>{windows, dy, winners, dx}, image);
  }
}

}  // namespace tessera::detail
