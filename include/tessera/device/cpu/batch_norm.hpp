#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/cpu/batch_norm/channel_loops.hpp>
#include <tessera/device/cpu/batch_norm/mask.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// Each pass is one sweep over memory. Sums run in double.
template <>
struct BatchNorm<Cpu> {
  template <FloatDtype T>
  static void moments(const ChannelShape& shape, const T* x, double* mean, double* squares);

  template <FloatDtype T>
  static void normalize(const ChannelShape& shape, const T* x, ChannelAffine<T> affine, const T* residual, bool relu,
                        T* y, std::uint8_t* mask = nullptr);

  /// Where no two threads share a byte of the mask.
  template <FloatDtype T>
  static bool masks(const ChannelShape& shape) {
    return std::same_as<Wide<T>, float> && shape.inner == 1 && shape.channels % 8 == 0;
  }

  template <FloatDtype T>
  static void gradient_sums(const ChannelShape& shape, NormalizedGradient<T> g, const T* x, const Wide<T>* center,
                            double* sum, double* centered_sum);

  template <FloatDtype T>
  static void input_gradient(const ChannelShape& shape, NormalizedGradient<T> g, const T* x, const Wide<T>* gain,
                             ChannelAffine<T> correction, T* dx, T* dresidual);

 private:
  template <class Lanes, class V, class T>
  [[gnu::always_inline]] static void read_centered(Lanes lanes, V& to, const T* x, const Wide<T>* centers) {
    V center;
    lanes.read(to, x);
    lanes.read_per_channel(center, centers);
    to -= center;
  }

  template <class Lanes, class V, class T>
  [[gnu::always_inline]] static void read_affine(Lanes lanes, V& to, const T* x, const ChannelAffine<T>& affine) {
    V scale;
    V shift;
    read_centered(lanes, to, x, affine.center);
    lanes.read_per_channel(scale, affine.scale);
    lanes.read_per_channel(shift, affine.shift);
    to = to * scale + shift;
  }

  template <class Lanes, class V, class T>
  [[gnu::always_inline]] static void read_gradient(Lanes lanes, V& to, const NormalizedGradient<T>& g, const T* x) {
    lanes.read(to, g.dy);
    if constexpr (Maskable<V>)
      if (g.mask != nullptr) return apply_mask(g.mask, lanes.offset, to);
    V y;
    if (g.rectified != nullptr) {
      lanes.read(y, g.rectified);
    } else if (g.rectified_map.scale != nullptr) {
      read_affine(lanes, y, x, g.rectified_map);
    } else {
      return;
    }
    zero_where(y <= 0, to);
  }

  template <class T>
  struct Deviations {
    const T* x;
    const Wide<T>* pivots;

    template <class Lanes, class V>
    [[gnu::always_inline]] void operator()(Lanes lanes, V& deviation, V& again) const {
      read_centered(lanes, deviation, x, pivots);
      again = deviation;
    }
  };

  template <class T>
  struct Normalize {
    const T* x;
    ChannelAffine<T> affine;
    const T* residual;
    bool relu;
    T* y;
    std::uint8_t* mask;

    template <class Lanes, class V = Pack<Wide<T>, Lanes::size>>
    [[gnu::always_inline]] void operator()(Lanes lanes) const {
      V value;
      read_affine(lanes, value, x, affine);
      if (residual != nullptr) {
        V other;
        lanes.read(other, residual);
        value += other;
      }
      if constexpr (Maskable<V>)
        if (mask != nullptr) write_mask(mask, lanes.offset, value);
      if (relu) zero_where(value < 0, value);
      lanes.write(y, value);
    }
  };

  template <class T>
  struct GradientTerms {
    NormalizedGradient<T> g;
    const T* x;
    const Wide<T>* center;

    template <class Lanes, class V>
    [[gnu::always_inline]] void operator()(Lanes lanes, V& gradient, V& centered) const {
      read_gradient(lanes, gradient, g, x);
      read_centered(lanes, centered, x, center);
    }
  };

  template <class T>
  struct InputGradient {
    NormalizedGradient<T> g;
    const T* x;
    const Wide<T>* gains;
    ChannelAffine<T> correction;
    T* dx;
    T* dresidual;

    template <class Lanes, class V = Pack<Wide<T>, Lanes::size>>
    [[gnu::always_inline]] void operator()(Lanes lanes) const {
      V gradient;
      read_gradient(lanes, gradient, g, x);
      if (dx != nullptr) {
        V gain;
        V value;
        lanes.read_per_channel(gain, gains);
        read_affine(lanes, value, x, correction);
        lanes.write(dx, (gradient + value) * gain);
      }
      if (dresidual != nullptr) lanes.write(dresidual, gradient);
    }
  };
};

/// Sums deviations from a pivot that lies among the channel's values, so no digits are lost to a large mean. The
/// pivot is the median of three values, which a lone outlier cannot drag away.
template <FloatDtype T>
void BatchNorm<Cpu>::moments(const ChannelShape& shape, const T* x, double* mean, double* squares) {
  const std::int64_t count = shape.outer * shape.inner;
  if (count == 0 || shape.channels == 0) {
    std::fill_n(mean, shape.channels, 0.0);
    std::fill_n(squares, shape.channels, 0.0);
    return;
  }
  const auto sample = [&](std::int64_t i) {
    return x + i / shape.inner * shape.channels * shape.inner + i % shape.inner;
  };
  const T* first = sample(0);
  const T* middle = sample(count / 2);
  const T* last = sample(count - 1);
  const Scratch<Cpu, Wide<T>> pivots(shape.channels);
  for (std::int64_t c = 0; c < shape.channels; ++c) {
    const Wide<T> a = widen(first[c * shape.inner]);
    const Wide<T> b = widen(last[c * shape.inner]);
    pivots.data()[c] = std::max(std::min(a, b), std::min(std::max(a, b), widen(middle[c * shape.inner])));
  }
  sum_channels<Wide<T>>(shape, Deviations<T>{x, pivots.data()}, mean, squares);
  for (std::int64_t c = 0; c < shape.channels; ++c) {
    const double offset = mean[c] / static_cast<double>(count);
    squares[c] = std::max(squares[c] - offset * mean[c], 0.0);
    mean[c] = pivots.data()[c] + offset;
  }
}

template <FloatDtype T>
void BatchNorm<Cpu>::normalize(const ChannelShape& shape, const T* x, ChannelAffine<T> affine, const T* residual,
                               bool relu, T* y, std::uint8_t* mask) {
  map_channels<Wide<T>>(shape, Normalize<T>{x, affine, residual, relu, y, mask});
}

template <FloatDtype T>
void BatchNorm<Cpu>::gradient_sums(const ChannelShape& shape, NormalizedGradient<T> g, const T* x,
                                   const Wide<T>* center, double* sum, double* centered_sum) {
  sum_channels<Wide<T>>(shape, GradientTerms<T>{g, x, center}, sum, centered_sum);
}

template <FloatDtype T>
void BatchNorm<Cpu>::input_gradient(const ChannelShape& shape, NormalizedGradient<T> g, const T* x, const Wide<T>* gain,
                                    ChannelAffine<T> correction, T* dx, T* dresidual) {
  map_channels<Wide<T>>(shape, InputGradient<T>{g, x, gain, correction, dx, dresidual});
}

TESSERA_COMPILE_ONCE(BatchNorm<Cpu>::moments)
TESSERA_COMPILE_ONCE(BatchNorm<Cpu>::normalize)
TESSERA_COMPILE_ONCE(BatchNorm<Cpu>::gradient_sums)
TESSERA_COMPILE_ONCE(BatchNorm<Cpu>::input_gradient)

}  // namespace tessera::detail
