#pragma once

#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/cuda/batch_norm/channels.hpp>
#include <tessera/device/cuda/batch_norm/passes.hpp>
#include <tessera/device/cuda/batch_norm/sums.hpp>
#include <tessera/device/cuda/block.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/loops/packs.hpp>
#include <tessera/device/group_norm.hpp>
#include <tessera/device/loops/divisor.hpp>
#include <tessera/device/loops/wide_pack.hpp>

// Batch norm's sweeps, with the planes of all samples as the channels.

namespace tessera::detail {

TESSERA_HOST_DEVICE inline ChannelShape one_sample(const GroupShape& shape) {
  return shape.channels_last ? ChannelShape{shape.pixels, shape.channels(), 1}
                             : ChannelShape{1, shape.channels(), shape.pixels};
}

/// The columns of each sample follow those of the one before.
template <std::size_t Width>
struct PlanePacks : ChannelPacks<Width> {
  Divisor of_sample;  ///< Its columns.
  Divisor pixels;

  explicit PlanePacks(const GroupShape& shape)
      : ChannelPacks<Width>(one_sample(shape)), of_sample(this->columns), pixels(shape.pixels) {
    this->columns = Divisor(shape.samples * of_sample.value());
  }

  [[nodiscard]] TESSERA_DEVICE std::int64_t at(std::int64_t row, std::int64_t column) const {
    if (!this->across) return column * this->inner.value() + row;
    const Divisor::Result sample = of_sample.divide(column);
    return (sample.quotient * this->outer + row) * of_sample.value() + sample.remainder;
  }

  [[nodiscard]] TESSERA_DEVICE std::int64_t column_of(std::int64_t pack) const {
    if (!this->across) return this->inner.divide(pack).quotient;
    const Divisor::Result row = of_sample.divide(pack);
    return pixels.divide(row.quotient).quotient * of_sample.value() + row.remainder;
  }
};

template <class T, std::size_t Width>
struct PlaneDeviations : DeviationTerms<T, Width> {
  using Base = DeviationTerms<T, Width>;
  Divisor channels;
  std::int64_t sample_size;

  TESSERA_DEVICE SumPair total(const Base::Chain& chain, std::size_t lane, std::int64_t plane) const {
    const Divisor::Result at = channels.divide(plane);
    return Base{this->x + at.quotient * sample_size, this->inner}.total(chain, lane, at.remainder);
  }
};

struct NoFurtherStep {
  TESSERA_HOST_DEVICE void operator()(std::int64_t /*plane*/) const {}
};

template <class T>
struct StorePlaneMoments {
  NormedGroups<T> norm;

  TESSERA_DEVICE void operator()(std::int64_t plane, SumPair sums) const {
    const std::int64_t channel = plane % norm.shape.channels();
    const std::int64_t first = plane - channel;
    StoreMoments<T, NoFurtherStep>{norm.x + first * norm.shape.pixels,
                                   one_sample(norm.shape),
                                   {norm.first + first, norm.second + first, {}}}(channel, sums);
  }
};

template <class T, std::size_t Width>
struct NormalizePlanes {
  using Loaded = WidePack<T, Width>;

  PlanePacks<Width> packs;
  const T* x;
  ChannelAffine<T> affine;
  T* y;

  TESSERA_DEVICE Loaded load(std::int64_t pack) const { return load_pack<Width>(x, pack); }

  TESSERA_DEVICE void finish(ThreadBlock /*block*/, std::int64_t pack, const Loaded& loaded, bool is_own) const {
    if (is_own) store_pack(y, pack, affine_pack<T, Width>(affine, packs, packs.column_of(pack), loaded));
  }
};

template <class T, std::size_t Width>
struct PlaneGradients {
  using Loaded = GradientPack<T, Width>;

  PlanePacks<Width> packs;
  const T* dy;
  const T* x;
  ChannelAffine<T> correction;
  const Wide<T>* scales;
  const Wide<T>* gains;
  T* dx;

  TESSERA_DEVICE Loaded load(std::int64_t pack) const { return Loaded::load({dy, nullptr}, x, pack); }

  TESSERA_DEVICE void finish(ThreadBlock /*block*/, std::int64_t pack, const Loaded& loaded, bool is_own) const {
    if (!is_own) return;
    const std::int64_t column = packs.column_of(pack);
    auto values = affine_pack<T, Width>(correction, packs, column, loaded.x);
    const auto gain = packs.look_up(gains, column);
    const auto scale = packs.look_up(scales, column);
    TESSERA_UNROLL
    for (std::size_t lane = 0; lane < Width; ++lane)
      values[lane] = loaded.gradient(lane) * scale[lane] + values[lane] * gain[lane];
    store_pack(dx, pack, values);
  }
};

template <class Norm>
struct BetweenSweeps {
  Norm norm;
  GroupSweeps sweeps;

  TESSERA_HOST_DEVICE void operator()(std::int64_t group) const {
    if (sweeps.sum) norm.pool(group);
    if (sweeps.map) norm.spread(group);
  }
};

/// Three launches each way, in either format.
template <>
struct GroupNorm<Cuda> {
  template <FloatDtype T>
  static void forward(const GroupForward<T>& norm, GroupSweeps sweeps) {
    const GroupShape& shape = norm.shape;
    const auto sum = [&]<std::size_t Width>() {
      const PlaneDeviations<T, Width> terms{
          {norm.x, one_sample(shape).inner}, Divisor(shape.channels()), shape.channels() * shape.pixels};
      sum_channel_pairs<T, Width>(PlanePacks<Width>(shape), terms, StorePlaneMoments<T>{norm});
    };
    const auto map = [&]<std::size_t Width>() {
      for_each_pack(
          NormalizePlanes<T, Width>{PlanePacks<Width>(shape), norm.x, {norm.center, norm.scale, norm.shift}, norm.y});
    };
    run<T>(norm, sweeps, sum, map, norm.y);
  }

  template <FloatDtype T>
  static void backward(const GroupBackward<T>& norm, GroupSweeps sweeps) {
    const auto sum = [&]<std::size_t Width>() {
      sum_channel_pairs<T, Width>(PlanePacks<Width>(norm.shape),
                                  GradientSumTerms<T, Width>{{norm.dy, nullptr}, norm.x, norm.center},
                                  StoreSums<NoFurtherStep>{norm.first, norm.second, {}});
    };
    const auto map = [&]<std::size_t Width>() {
      const ChannelAffine<T> correction{norm.center, norm.slope, norm.shift};
      for_each_pack(PlaneGradients<T, Width>{PlanePacks<Width>(norm.shape), norm.dy, norm.x, correction, norm.scale,
                                             norm.gain, norm.dx});
    };
    run<T>(norm, sweeps, sum, map, norm.dy, norm.dx);
  }

 private:
  /// The tables of the planes are rows of fresh memory, so they start packs wherever the channels are whole packs.
  template <class T, class Norm, class Sum, class Map, class... Arrays>
  static void run(const Norm& norm, GroupSweeps sweeps, const Sum& sum, const Map& map, const Arrays*... arrays) {
    const GroupShape& shape = norm.shape;
    const std::int64_t innermost = one_sample(shape).inner == 1 ? shape.channels() : shape.pixels;
    if (sweeps.sum && shape.pixels > 0) with_widest_pack<T>(innermost, sum, norm.x, arrays...);
    if (sweeps.sum && shape.pixels == 0)
      Cuda::for_each(shape.planes(), StoreSums<NoFurtherStep>{norm.first, norm.second, {}});
    Cuda::for_each(shape.all_groups(), BetweenSweeps<Norm>{norm, sweeps}, shape.width);
    if (sweeps.map && shape.pixels > 0) with_widest_pack<T>(innermost, map, norm.x, arrays...);
  }
};

}  // namespace tessera::detail
