#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/cuda/batch_norm/sums.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/loops/packs.hpp>

namespace tessera::detail {

/// Sums of deviations and of their squares. A chain measures from its own first value, so `float` loses no digits to a
/// large mean or an outlier. Its total is moved, in double, to the channel's first value.
template <class T, std::size_t Width>
struct DeviationTerms {
  static constexpr int in_flight = 4;

  const T* x;
  std::int64_t inner;

  struct Chain {
    WidePack<T, Width> pivot;
    std::array<Wide<T>, Width> sum{};
    std::array<Wide<T>, Width> squares{};
    int count = 0;

    TESSERA_HOST_DEVICE void add(const WidePack<T, Width>& values) {
      TESSERA_UNROLL
      for (std::size_t lane = 0; lane < Width; ++lane) {
        const Wide<T> deviation = widen(values.lanes[lane]) - widen(pivot.lanes[lane]);
        sum[lane] += deviation;
        squares[lane] += deviation * deviation;
      }
      ++count;
    }
  };

  TESSERA_HOST_DEVICE WidePack<T, Width> load(std::int64_t pack) const { return load_pack<Width>(x, pack); }

  TESSERA_HOST_DEVICE Chain start(const ChannelPacks<Width>& /*packs*/, std::int64_t /*column*/,
                                  std::int64_t pack) const {
    return {load(pack)};
  }

  TESSERA_HOST_DEVICE SumPair total(const Chain& chain, std::size_t lane, std::int64_t channel) const {
    const double gap = convert<double>(chain.pivot.lanes[lane]) - convert<double>(x[channel * inner]);
    const double sum = chain.sum[lane] + chain.count * gap;
    return {sum, chain.squares[lane] + gap * (chain.sum[lane] + sum)};
  }
};

template <class T>
struct StoreMoments {
  const T* x;
  ChannelShape shape;
  double* mean;
  double* squares;

  TESSERA_HOST_DEVICE void operator()(std::int64_t channel, SumPair sums) const {
    const T* values = x + channel * shape.inner;
    if (std::isfinite(sums.first) && !std::isfinite(sums.second)) sums.second = squares_in_double(values);
    const double offset = sums.first / static_cast<double>(shape.outer * shape.inner);
    const double about_mean = sums.second - offset * sums.first;
    mean[channel] = convert<double>(*values) + offset;
    squares[channel] = about_mean < 0 ? 0 : about_mean;
  }

  /// For finite values whose squares overflow a chain.
  TESSERA_HOST_DEVICE double squares_in_double(const T* values) const {
    double sum = 0;
    TESSERA_ROLLED
    for (std::int64_t outer = 0; outer < shape.outer; ++outer) {
      TESSERA_ROLLED
      for (std::int64_t inner = 0; inner < shape.inner; ++inner) {
        const double gap =
            convert<double>(values[outer * shape.channels * shape.inner + inner]) - convert<double>(*values);
        sum += gap * gap;
      }
    }
    return sum;
  }
};

/// A pack of a `NormalizedGradient` and of x.
template <class T, std::size_t Width>
struct GradientPack {
  WidePack<T, Width> dy;
  WidePack<T, Width> y;
  WidePack<T, Width> x;
  bool rectified;

  TESSERA_HOST_DEVICE static GradientPack load(const NormalizedGradient<T>& g, const T* x, std::int64_t pack) {
    GradientPack loaded{load_pack<Width>(g.dy, pack), {}, load_pack<Width>(x, pack), g.rectified != nullptr};
    if (loaded.rectified) loaded.y = load_pack<Width>(g.rectified, pack);
    return loaded;
  }

  [[nodiscard]] TESSERA_HOST_DEVICE Wide<T> gradient(std::size_t lane) const {
    return rectified && widen(y.lanes[lane]) <= 0 ? 0 : widen(dy.lanes[lane]);
  }
};

template <class T, std::size_t Width>
struct GradientSumTerms {
  using Loaded = GradientPack<T, Width>;
  static constexpr int in_flight = 2;

  NormalizedGradient<T> g;
  const T* x;
  const Wide<T>* centers;

  struct Chain {
    std::array<Wide<T>, Width> center;
    std::array<Wide<T>, Width> sum{};
    std::array<Wide<T>, Width> centered_sum{};

    TESSERA_HOST_DEVICE void add(const Loaded& values) {
      TESSERA_UNROLL
      for (std::size_t lane = 0; lane < Width; ++lane) {
        sum[lane] += values.gradient(lane);
        centered_sum[lane] += values.gradient(lane) * (widen(values.x.lanes[lane]) - center[lane]);
      }
    }
  };

  TESSERA_HOST_DEVICE Loaded load(std::int64_t pack) const { return Loaded::load(g, x, pack); }

  TESSERA_HOST_DEVICE Chain start(const ChannelPacks<Width>& packs, std::int64_t column, std::int64_t /*pack*/) const {
    return {packs.look_up(centers, column)};
  }

  TESSERA_HOST_DEVICE SumPair total(const Chain& chain, std::size_t lane, std::int64_t /*channel*/) const {
    return {chain.sum[lane], chain.centered_sum[lane]};
  }
};

struct StoreSums {
  double* first;
  double* second;

  TESSERA_HOST_DEVICE void operator()(std::int64_t channel, SumPair sums = {}) const {
    first[channel] = sums.first;
    second[channel] = sums.second;
  }
};

template <class T, std::size_t Width>
TESSERA_HOST_DEVICE std::array<Wide<T>, Width> affine_pack(const ChannelAffine<T>& affine,
                                                           const ChannelPacks<Width>& packs, std::int64_t column,
                                                           const WidePack<T, Width>& x) {
  const auto center = packs.look_up(affine.center, column);
  const auto scale = packs.look_up(affine.scale, column);
  auto values = packs.look_up(affine.shift, column);
  TESSERA_UNROLL
  for (std::size_t lane = 0; lane < Width; ++lane) values[lane] += (widen(x.lanes[lane]) - center[lane]) * scale[lane];
  return values;
}

template <class T, std::size_t Width>
struct NormalizePack {
  ChannelPacks<Width> packs;
  const T* x;
  ChannelAffine<T> affine;
  const T* residual;
  bool relu;
  T* y;

  TESSERA_HOST_DEVICE void operator()(std::int64_t pack) const {
    const WidePack<T, Width> input = load_pack<Width>(x, pack);
    WidePack<T, Width> added{};
    if (residual != nullptr) added = load_pack<Width>(residual, pack);
    auto values = affine_pack(affine, packs, packs.column_of(pack), input);
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) {
      if (residual != nullptr) values[lane] += widen(added.lanes[lane]);
      if (relu && values[lane] < 0) values[lane] = 0;
    }
    store_pack(y, pack, values);
  }
};

template <class T, std::size_t Width>
struct InputGradientPack {
  ChannelPacks<Width> packs;
  NormalizedGradient<T> g;
  const T* x;
  const Wide<T>* gains;
  ChannelAffine<T> correction;
  T* dx;
  T* dresidual;

  TESSERA_HOST_DEVICE void operator()(std::int64_t pack) const {
    const auto loaded = GradientPack<T, Width>::load(g, x, pack);
    const std::int64_t column = packs.column_of(pack);
    const auto gain = packs.look_up(gains, column);
    auto values = affine_pack(correction, packs, column, loaded.x);
    std::array<Wide<T>, Width> gradient;
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) {
      gradient[lane] = loaded.gradient(lane);
      values[lane] = (values[lane] + gradient[lane]) * gain[lane];
    }
    if (dx != nullptr) store_pack(dx, pack, values);
    if (dresidual != nullptr) store_pack(dresidual, pack, gradient);
  }
};

/// Each pass is one coalesced sweep over memory in either format, 16 bytes a thread where the innermost axis allows.
template <>
struct BatchNorm<Cuda> {
  template <FloatDtype T>
  static void moments(const ChannelShape& shape, const T* x, double* mean, double* squares) {
    const std::int64_t count = shape.outer * shape.inner;
    if (count == 0) return Cuda::for_each(shape.channels, StoreSums{mean, squares});
    const auto launch = [&]<std::size_t Width>() {
      sum_channel_pairs<Width>(shape, DeviationTerms<T, Width>{x, shape.inner},
                               StoreMoments<T>{x, shape, mean, squares});
    };
    in_packs<T>(shape, launch, x);
  }

  template <FloatDtype T>
  static void normalize(const ChannelShape& shape, const T* x, ChannelAffine<T> affine, const T* residual, bool relu,
                        T* y) {
    const auto launch = [&]<std::size_t Width>() {
      const ChannelPacks<Width> packs(shape);
      Cuda::for_each(packs.size(), NormalizePack<T, Width>{packs, x, affine, residual, relu, y});
    };
    in_packs<T>(shape, launch, x, residual, y, table(shape, affine.center), table(shape, affine.scale),
                table(shape, affine.shift));
  }

  template <FloatDtype T>
  static void gradient_sums(const ChannelShape& shape, NormalizedGradient<T> g, const T* x, const Wide<T>* center,
                            double* sum, double* centered_sum) {
    const StoreSums store{sum, centered_sum};
    if (shape.outer * shape.inner == 0) return Cuda::for_each(shape.channels, store);
    const auto launch = [&]<std::size_t Width>() {
      sum_channel_pairs<Width>(shape, GradientSumTerms<T, Width>{g, x, center}, store);
    };
    in_packs<T>(shape, launch, g.dy, g.rectified, x, table(shape, center));
  }

  template <FloatDtype T>
  static void input_gradient(const ChannelShape& shape, NormalizedGradient<T> g, const T* x, const Wide<T>* gain,
                             ChannelAffine<T> correction, T* dx, T* dresidual) {
    const auto launch = [&]<std::size_t Width>() {
      const ChannelPacks<Width> packs(shape);
      Cuda::for_each(packs.size(), InputGradientPack<T, Width>{packs, g, x, gain, correction, dx, dresidual});
    };
    in_packs<T>(shape, launch, g.dy, g.rectified, x, dx, dresidual, table(shape, gain), table(shape, correction.center),
                table(shape, correction.scale), table(shape, correction.shift));
  }

 private:
  /// A per-channel table is read in packs only if the channels are innermost.
  template <class W>
  static const W* table(const ChannelShape& shape, const W* entries) {
    return shape.inner == 1 ? entries : nullptr;
  }

  template <class T, class Launch, class... Arrays>
  static void in_packs(const ChannelShape& shape, const Launch& launch, const Arrays*... arrays) {
    if (shape.outer == 0 || shape.channels == 0 || shape.inner == 0) return;
    with_widest_pack<T>(shape.inner == 1 ? shape.channels : shape.inner, launch, arrays...);
  }
};

}  // namespace tessera::detail
