#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/loops/packs.hpp>
#include <tessera/device/loops/divisor.hpp>
#include <tessera/device/loops/window.hpp>
#include <tessera/device/pooling.hpp>

// Both directions of pooling are gathers. A thread has a pack of channels of one target pixel, y's forward and x's
// backward, and folds the source pixels that a tap links it to. So there are no atomics, and results repeat.

namespace tessera::detail {

template <bool Forward>
struct WindowLinks {
  WindowAxis axis;
  Divisor targets{Forward ? axis.output : axis.input};
  Divisor stride{axis.stride};
  Divisor dilation{axis.dilation};

  /// Calls `visit(source, tap, output)` in the order of the sources. `line` and `taps` count along the outer axes,
  /// and the source and the tap go on from there.
  template <class Visit>
  TESSERA_HOST_DEVICE void for_each(std::int64_t target, std::int64_t line, std::int64_t taps,
                                    const Visit& visit) const {
    if constexpr (Forward) {
      std::int64_t input = target * axis.stride - axis.padding;
      TESSERA_ROLLED
      for (std::int64_t tap = 0; tap < axis.kernel && input < axis.input; ++tap, input += axis.dilation)
        if (input >= 0) visit(line * axis.input + input, taps * axis.kernel + tap, target);
    } else {
      const std::int64_t padded = target + axis.padding;
      const std::int64_t beyond = padded - (axis.kernel - 1) * axis.dilation;
      std::int64_t output = beyond > 0 ? stride.divide(beyond - 1).quotient + 1 : 0;
      TESSERA_ROLLED
      for (; output < axis.output && output * axis.stride <= padded; ++output) {
        const Divisor::Result tap = dilation.divide(padded - output * axis.stride);
        if (tap.remainder == 0) visit(line * axis.output + output, taps * axis.kernel + tap.quotient, output);
      }
    }
  }

  /// The taps that count in the average of a window.
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t counted(std::int64_t output, bool with_padding) const {
    const auto taps_before = [&](std::int64_t position) {
      const std::int64_t gap = position + axis.padding - output * axis.stride;
      const std::int64_t taps = gap > 0 ? dilation.divide(gap - 1).quotient + 1 : 0;
      return taps < axis.kernel ? taps : axis.kernel;
    };
    return with_padding ? taps_before(axis.input + axis.padding) : taps_before(axis.input) - taps_before(0);
  }
};

/// Has `fold.add(state, source pack, tap, counted taps)` see each link, then `fold.finish(state, target pack)`.
template <class Fold, bool Forward>
struct GatherWindows {
  Fold fold;
  Divisor packs;
  WindowLinks<Forward> depth;
  WindowLinks<Forward> height;
  WindowLinks<Forward> width;
  bool with_padding;

  TESSERA_HOST_DEVICE void operator()(std::int64_t target) const {
    const Divisor::Result pixel = packs.divide(target);
    const Divisor::Result w = width.targets.divide(pixel.quotient);
    const Divisor::Result h = height.targets.divide(w.quotient);
    const Divisor::Result d = depth.targets.divide(h.quotient);
    typename Fold::State state{};
    using Index = std::int64_t;
    depth.for_each(d.remainder, d.quotient, 0, [&](Index slice, Index slice_tap, Index od) {
      height.for_each(h.remainder, slice, slice_tap, [&](Index line, Index line_tap, Index oh) {
        width.for_each(w.remainder, line, line_tap, [&](Index source, Index tap, Index ow) {
          fold.add(
              state, source * packs.value() + pixel.remainder, static_cast<std::int32_t>(tap),
              depth.counted(od, with_padding) * height.counted(oh, with_padding) * width.counted(ow, with_padding));
        });
      });
    });
    fold.finish(state, target);
  }
};

template <class T, std::size_t Width>
struct FoldMaximum {
  const T* x;
  T* y;
  std::int32_t* taps;

  struct State {
    std::array<Wide<T>, Width> best;
    std::array<std::int32_t, Width> winner;
    bool started;
  };

  TESSERA_HOST_DEVICE void add(State& state, std::int64_t source, std::int32_t tap, std::int64_t /*counted*/) const {
    const WidePack<T, Width> values = load_pack<Width>(x, source);
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) {
      const Wide<T> value = widen(values.lanes[lane]);
      // NOLINTNEXTLINE(misc-redundant-expression): a test for NaN.
      if (!state.started || value > state.best[lane] || value != value) {
        state.best[lane] = value;
        state.winner[lane] = tap;
      }
    }
    state.started = true;
  }

  TESSERA_HOST_DEVICE void finish(const State& state, std::int64_t target) const {
    store_pack(y, target, state.best);
    if (taps != nullptr) store_pack(taps, target, state.winner);
  }
};

template <class T, std::size_t Width>
struct FoldWinners {
  const T* dy;
  T* dx;
  const std::int32_t* taps;

  using State = std::array<Wide<T>, Width>;

  TESSERA_HOST_DEVICE void add(State& sum, std::int64_t source, std::int32_t tap, std::int64_t /*counted*/) const {
    const WidePack<T, Width> gradient = load_pack<Width>(dy, source);
    const WidePack<std::int32_t, Width> winner = load_pack<Width>(taps, source);
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane)
      if (winner.lanes[lane] == tap) sum[lane] += widen(gradient.lanes[lane]);
  }

  TESSERA_HOST_DEVICE void finish(const State& sum, std::int64_t target) const { store_pack(dx, target, sum); }
};

/// Forward, all links have one divisor, which is applied last. Backward, each has its own. Sums are in S.
template <class T, class S, std::size_t Width, bool Forward>
struct FoldAverage {
  const T* in;
  T* out;

  struct State {
    std::array<S, Width> sum;
    std::int64_t counted;
  };

  TESSERA_HOST_DEVICE void add(State& state, std::int64_t source, std::int32_t /*tap*/, std::int64_t counted) const {
    const WidePack<T, Width> values = load_pack<Width>(in, source);
    const S share = Forward ? 1 : 1 / static_cast<S>(counted);
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) state.sum[lane] += widen(values.lanes[lane]) * share;
    state.counted = counted;
  }

  TESSERA_HOST_DEVICE void finish(State& state, std::int64_t target) const {
    if (Forward && state.counted > 0) {
      TESSERA_UNROLL
      for (std::size_t lane = 0; lane < Width; ++lane) state.sum[lane] /= static_cast<S>(state.counted);
    }
    store_pack(out, target, state.sum);
  }
};

/// Taps are numbered as on the CPU, and a window that meets no input gives 0.
template <>
struct Pooling<Cuda> {
  /// As images of one channel: neighbouring threads then have neighbouring pixels.
  static constexpr bool takes_contiguous = true;

  template <FloatDtype T>
  static void max_forward(const PoolingShape& shape, const T* x, T* y, std::int32_t* taps) {
    const auto launch = [&]<std::size_t Width>() { gather<Width, true>(shape, FoldMaximum<T, Width>{x, y, taps}); };
    with_widest_pack<T>(shape.channels, launch, x, y, taps);
  }

  template <FloatDtype T>
  static void max_backward(const PoolingShape& shape, const T* dy, const std::int32_t* taps, T* dx) {
    const auto launch = [&]<std::size_t Width>() { gather<Width, false>(shape, FoldWinners<T, Width>{dy, dx, taps}); };
    with_widest_pack<T>(shape.channels, launch, dy, dx, taps);
  }

  template <FloatDtype T>
  static void average_forward(const PoolingShape& shape, const T* x, T* y) {
    average<true>(shape, x, y);
  }

  template <FloatDtype T>
  static void average_backward(const PoolingShape& shape, const T* dy, T* dx) {
    average<false>(shape, dy, dx);
  }

 private:
  template <bool Forward, class T>
  static void average(const PoolingShape& shape, const T* in, T* out) {
    const auto launch = [&]<std::size_t Width>() {
      if (has_large_windows(shape))
        return gather<Width, Forward>(shape, FoldAverage<T, double, Width, Forward>{in, out});
      gather<Width, Forward>(shape, FoldAverage<T, Wide<T>, Width, Forward>{in, out});
    };
    with_widest_pack<T>(shape.channels, launch, in, out);
  }

  template <std::size_t Width, bool Forward, class Fold>
  static void gather(const PoolingShape& shape, const Fold& fold) {
    const std::int64_t packs = shape.channels / std::int64_t{Width};
    std::int64_t targets = shape.batch * packs;
    for (const WindowAxis& axis : shape.window) targets *= Forward ? axis.output : axis.input;
    Cuda::for_each(
        targets,
        GatherWindows<Fold, Forward>{
            fold, Divisor(packs), {shape.window[0]}, {shape.window[1]}, {shape.window[2]}, shape.count_include_pad});
  }
};

}  // namespace tessera::detail
