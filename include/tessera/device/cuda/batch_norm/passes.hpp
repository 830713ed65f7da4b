#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/cuda/batch_norm/channels.hpp>
#include <tessera/device/cuda/batch_norm/sums.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/loops/wide_pack.hpp>

// What a thread does with a pack in each of batch norm's four passes.

namespace tessera::detail {

/// Sums of deviations and of their squares. A chain measures from its own first value, so `float` loses no digits to a
/// large mean or an outlier. Its total is moved, in double, to the channel's first value.
template <class T, std::size_t Width>
struct DeviationTerms {
  using Loaded = WidePack<T, Width>;

  const T* x;
  std::int64_t inner;

  struct Chain {
    Loaded pivot;
    std::array<Wide<T>, Width> sum{};
    std::array<Wide<T>, Width> squares{};
    int count = 0;

    TESSERA_DEVICE void add(const Loaded& values) {
      TESSERA_UNROLL
      for (std::size_t lane = 0; lane < Width; ++lane) {
        const Wide<T> deviation = widen(values.lanes[lane]) - widen(pivot.lanes[lane]);
        sum[lane] += deviation;
        squares[lane] += deviation * deviation;
      }
      ++count;
    }
  };

  TESSERA_DEVICE Loaded load(std::int64_t pack) const { return load_pack<Width>(x, pack); }

  TESSERA_DEVICE Chain start(const ChannelPacks<Width>& /*packs*/, std::int64_t /*column*/, std::int64_t pack) const {
    return {load(pack)};
  }

  TESSERA_DEVICE SumPair total(const Chain& chain, std::size_t lane, std::int64_t channel) const {
    const double gap = convert<double>(chain.pivot.lanes[lane]) - convert<double>(x[channel * inner]);
    const double sum = chain.sum[lane] + chain.count * gap;
    return {sum, chain.squares[lane] + gap * (chain.sum[lane] + sum)};
  }
};

template <class Then>
struct StoreSums {
  double* first;
  double* second;
  Then then;

  TESSERA_HOST_DEVICE void operator()(std::int64_t channel, SumPair sums = {}) const {
    first[channel] = sums.first;
    second[channel] = sums.second;
    then(channel);
  }
};

template <class T, class Then>
struct StoreMoments {
  const T* x;
  ChannelShape shape;
  StoreSums<Then> store;

  TESSERA_DEVICE void operator()(std::int64_t channel, SumPair sums) const {
    const T* values = x + channel * shape.inner;
    if (std::isfinite(sums.first) && !std::isfinite(sums.second)) sums.second = squares_in_double(values);
    const double offset = sums.first / static_cast<double>(shape.outer * shape.inner);
    const double about_mean = sums.second - offset * sums.first;
    store(channel, {convert<double>(*values) + offset, about_mean < 0 ? 0 : about_mean});
  }

  /// For finite values whose squares overflow a chain.
  TESSERA_DEVICE double squares_in_double(const T* values) const {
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

/// A pack of a `MaskedGradient` and of x.
template <class T, std::size_t Width>
struct GradientPack {
  WidePack<T, Width> dy;
  WidePack<T, Width> x;
  unsigned alive;

  TESSERA_DEVICE static GradientPack load(const MaskedGradient<T>& g, const T* x, std::int64_t pack) {
    const std::uint64_t first = static_cast<std::uint64_t>(pack) * Width;
    return {load_pack<Width>(g.dy, pack), load_pack<Width>(x, pack),
            g.mask != nullptr ? unsigned{g.mask[first / 8]} >> (first % 8) : ~0U};
  }

  [[nodiscard]] TESSERA_DEVICE Wide<T> gradient(std::size_t lane) const {
    return (alive >> lane & 1U) != 0 ? widen(dy.lanes[lane]) : 0;
  }
};

template <class T, std::size_t Width>
struct GradientSumTerms {
  using Loaded = GradientPack<T, Width>;

  MaskedGradient<T> g;
  const T* x;
  const Wide<T>* centers;

  struct Chain {
    std::array<Wide<T>, Width> center;
    std::array<Wide<T>, Width> sum{};
    std::array<Wide<T>, Width> centered_sum{};

    TESSERA_DEVICE void add(const Loaded& values) {
      TESSERA_UNROLL
      for (std::size_t lane = 0; lane < Width; ++lane) {
        sum[lane] += values.gradient(lane);
        centered_sum[lane] += values.gradient(lane) * (widen(values.x.lanes[lane]) - center[lane]);
      }
    }
  };

  TESSERA_DEVICE Loaded load(std::int64_t pack) const { return Loaded::load(g, x, pack); }

  TESSERA_DEVICE Chain start(const ChannelPacks<Width>& packs, std::int64_t column, std::int64_t /*pack*/) const {
    return {packs.look_up(centers, column)};
  }

  TESSERA_DEVICE SumPair total(const Chain& chain, std::size_t lane, std::int64_t /*channel*/) const {
    return {chain.sum[lane], chain.centered_sum[lane]};
  }
};

template <class T, std::size_t Width>
TESSERA_DEVICE std::array<Wide<T>, Width> affine_pack(const ChannelAffine<T>& affine, const ChannelPacks<Width>& packs,
                                                      std::int64_t column, const WidePack<T, Width>& x) {
  const auto center = packs.look_up(affine.center, column);
  const auto scale = packs.look_up(affine.scale, column);
  auto values = packs.look_up(affine.shift, column);
  TESSERA_UNROLL
  for (std::size_t lane = 0; lane < Width; ++lane) values[lane] += (widen(x.lanes[lane]) - center[lane]) * scale[lane];
  return values;
}

template <class T, std::size_t Width>
struct NormalizePack {
  struct Loaded {
    WidePack<T, Width> x;
    WidePack<T, Width> residual;
  };

  ChannelPacks<Width> packs;
  const T* x;
  ChannelAffine<T> affine;
  const T* residual;
  bool relu;
  T* y;
  std::uint8_t* mask;
  std::int64_t* batches;

  TESSERA_DEVICE Loaded load(std::int64_t pack) const {
    Loaded loaded{load_pack<Width>(x, pack), {}};
    if (residual != nullptr) loaded.residual = load_pack<Width>(residual, pack);
    return loaded;
  }

  TESSERA_DEVICE void finish(ThreadBlock block, std::int64_t pack, const Loaded& loaded, bool is_own) const {
    const auto values = affine_pack(affine, packs, packs.column_of(pack), loaded.x);
    WidePack<T, Width> result;
    unsigned alive = 0;
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane) {
      const Wide<T> value = residual != nullptr ? values[lane] + widen(loaded.residual.lanes[lane]) : values[lane];
      result.lanes[lane] = convert<T>(relu && value < 0 ? 0 : value);
      if (widen(result.lanes[lane]) != 0) alive |= 1U << lane;
    }
    if (is_own) result.store(y + pack * std::int64_t{Width});
    if (is_own && pack == 0 && batches != nullptr) *batches += 1;
    if (mask == nullptr) return;
    constexpr int sharers = 8 / Width;  // The neighbouring threads that fill a byte.
    alive = block.warp_reduce(is_own ? alive << (block.lane() % sharers * Width) : 0, Plus{}, sharers);
    if (is_own && block.lane() % sharers == 0) mask[pack / sharers] = static_cast<std::uint8_t>(alive);
  }
};

template <class T, std::size_t Width>
struct InputGradientPack {
  using Loaded = GradientPack<T, Width>;

  ChannelPacks<Width> packs;
  MaskedGradient<T> g;
  const T* x;
  const Wide<T>* gains;
  ChannelAffine<T> correction;
  T* dx;
  T* dresidual;

  TESSERA_DEVICE Loaded load(std::int64_t pack) const { return Loaded::load(g, x, pack); }

  TESSERA_DEVICE void finish(ThreadBlock /*block*/, std::int64_t pack, const Loaded& loaded, bool is_own) const {
    if (!is_own) return;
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

}  // namespace tessera::detail
