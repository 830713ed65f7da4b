#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <vector>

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

/// A block of the pixels of an image.
struct ImagePart {
  std::array<std::int64_t, 3> first{};
  std::array<std::int64_t, 3> extents{1, 1, 1};
  std::array<std::int64_t, 3> whole{1, 1, 1};

  void set(std::size_t axis, std::int64_t begin, std::int64_t extent, std::int64_t of_whole) {
    first[axis] = begin, extents[axis] = extent, whole[axis] = of_whole;
  }

  TESSERA_HOST_DEVICE std::int64_t operator[](std::size_t axis) const { return extents[axis]; }

  /// What `index` along `axis` touches of the `other`.
  [[nodiscard]] TESSERA_HOST_DEVICE Range touches(std::size_t axis, std::int64_t index, const ImagePart& other) const {
    const Range all = adaptive_window(first[axis] + index, whole[axis], other.whole[axis]);
    const std::int64_t begin = all.begin - other.first[axis], end = all.end - other.first[axis];
    return {begin < 0 ? 0 : begin, end > other[axis] ? other[axis] : end};
  }
};

/// From dense [outer, inputs..., inner] to [outer, outputs..., inner].
struct AdaptiveWindows {
  using Window = std::array<Range, 3>;

  std::int64_t outer = 0;
  std::int64_t inner = 0;
  ImagePart inputs{};
  ImagePart outputs{};

  TESSERA_HOST_DEVICE static std::int64_t pixels(const ImagePart& of) { return of[0] * of[1] * of[2]; }

  /// What `pixel` of `own` touches of the `other`.
  TESSERA_HOST_DEVICE static Window window(std::int64_t pixel, const ImagePart& own, const ImagePart& other) {
    return {own.touches(0, pixel / own[2] / own[1], other), own.touches(1, pixel / own[2] % own[1], other),
            own.touches(2, pixel % own[2], other)};
  }

  template <class Visit>
  TESSERA_HOST_DEVICE static void for_each_in(const Window& window, const ImagePart& image, const Visit& visit) {
    for (std::int64_t d = window[0].begin; d < window[0].end; ++d)
      for (std::int64_t h = window[1].begin; h < window[1].end; ++h)
        for (std::int64_t w = window[2].begin; w < window[2].end; ++w) visit((d * image[1] + h) * image[2] + w);
  }
};

/// A call finds one output.
template <class T>
struct LargestOfWindow {
  AdaptiveWindows windows;
  const T* x;
  T* y;
  std::int32_t* winners;

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t inner = windows.inner, outputs = AdaptiveWindows::pixels(windows.outputs);
    const T* image = x + call / inner / outputs * AdaptiveWindows::pixels(windows.inputs) * inner + call % inner;
    Wide<T> best = 0;
    std::int64_t winner = -1;
    const auto window = AdaptiveWindows::window(call / inner % outputs, windows.outputs, windows.inputs);
    AdaptiveWindows::for_each_in(window, windows.inputs, [&](std::int64_t pixel) {
      const Wide<T> value = widen(image[pixel * inner]);
      // NOLINTNEXTLINE(misc-redundant-expression): a test for NaN.
      if (winner >= 0 && !(value > best) && value == value) return;
      best = value;
      winner = pixel;
    });
    y[call] = convert<T>(best);
    winners[call] = static_cast<std::int32_t>(winner);
  }
};

/// For the host. A call finds a row of outputs: first the best of each column of the rows that it spans, which reads
/// memory in order, and then the best of each window's columns.
template <class T>
struct LargestOfRow : LargestOfWindow<T> {
  using W = Wide<T>;

  void operator()(std::int64_t call) const {
    const AdaptiveWindows& all = this->windows;
    const std::int64_t inner = all.inner, length = all.inputs[2] * inner, rows = all.outputs[0] * all.outputs[1];
    const T* image = this->x + call / rows * AdaptiveWindows::pixels(all.inputs) * inner;
    auto spanned = AdaptiveWindows::window(call % rows * all.outputs[2], all.outputs, all.inputs);
    spanned[2] = {0, 1};
    const auto first = static_cast<std::int32_t>((spanned[0].begin * all.inputs[1] + spanned[1].begin) * all.inputs[2]);
    std::vector<W> values(static_cast<std::size_t>(length + inner), -std::numeric_limits<W>::infinity());
    std::vector<std::int32_t> starts(static_cast<std::size_t>(length), first);  // Of the rows that hold them.
    AdaptiveWindows::for_each_in(spanned, all.inputs, [&](std::int64_t start) {
      fold<false>(length, image + start * inner, nullptr, start, values.data(), starts.data());
    });
    W* best = values.data() + length;
    for (std::int64_t i = 0, output = call * all.outputs[2] * inner; i < all.outputs[2]; ++i, output += inner) {
      const Range columns = all.outputs.touches(2, i, all.inputs);
      std::fill_n(best, inner, -std::numeric_limits<W>::infinity());
      std::fill_n(this->winners + output, inner, std::numeric_limits<std::int32_t>::max());
      for (std::int64_t w = columns.begin; w < columns.end; ++w)
        fold<true>(inner, values.data() + w * inner, starts.data() + w * inner, w, best, this->winners + output);
      for (std::int64_t c = 0; c < inner; ++c) this->y[output + c] = convert<T>(best[c]);
    }
  }

 private:
  /// The candidates are at `pixel`, plus with `Columns` their `starts`. Columns meet out of order, so a tie then goes
  /// to the lower pixel.
  template <bool Columns, class V>
  static void fold(std::int64_t count, const V* values, const std::int32_t* starts, std::int64_t pixel, W* best,
                   std::int32_t* winners) {
    const auto block = [&]<std::size_t Lanes>(std::int64_t at) {
      std::array<W, Lanes> kept;
      std::array<std::int32_t, Lanes> places;
      for (std::size_t lane = 0; lane < Lanes; ++lane) {
        const std::int64_t i = at + static_cast<std::int64_t>(lane);
        const W value = widen(values[i]), old = best[i];
        const std::int32_t own = static_cast<std::int32_t>(pixel) + (Columns ? starts[i] : 0), other = winners[i];
        const std::int32_t ties = Columns ? std::int32_t{value == old} & std::int32_t{own < other} : 0;
        // NOLINTNEXTLINE(misc-redundant-expression): a test for NaN.
        const std::int32_t wins = -(std::int32_t{value > old} | std::int32_t{value != value} | ties);
        using Bits = std::conditional_t<sizeof(W) == 8, std::int64_t, std::int32_t>;
        kept[lane] = std::bit_cast<W>((std::bit_cast<Bits>(value) & wins) | (std::bit_cast<Bits>(old) & ~wins));
        places[lane] = (own & wins) | (other & ~wins);
      }
      std::memcpy(best + at, kept.data(), sizeof(kept));
      std::memcpy(winners + at, places.data(), sizeof(places));
    };
    std::int64_t at = 0;
    for (; at + 4 <= count; at += 4) block.template operator()<4>(at);
    for (; at < count; ++at) block.template operator()<1>(at);
  }
};

template <class D, class T>
void adaptive_max(const AdaptiveWindows& windows, const T* x, T* y, std::int32_t* winners) {
  const std::int64_t outputs = windows.outer * AdaptiveWindows::pixels(windows.outputs);
  if constexpr (D::asynchronous) {
    D::for_each(outputs * windows.inner, LargestOfWindow<T>{windows, x, y, winners});
  } else {
    const std::int64_t rows = outputs / windows.outputs[2];
    const std::int64_t cost = windows.outer * AdaptiveWindows::pixels(windows.inputs) * windows.inner / rows;
    D::for_each(rows, LargestOfRow<T>{{windows, x, y, winners}}, cost);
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
