#pragma once

#include <concepts>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/truncated_normal.hpp>

namespace tessera::detail {

/// Takes the `float` estimate exactly where the CPU does, so the devices agree to rounding.
template <class W>
struct SampleTruncatedNormal {
  RandomDraw draw;
  TruncatedNormal normal;
  bool estimated;
  W least;
  W greatest;

  TESSERA_HOST_DEVICE W operator()(std::int64_t position) const {
    const W value = sample(draw.bits(position));
    return value < least ? least : (value > greatest ? greatest : value);
  }

  [[nodiscard]] TESSERA_HOST_DEVICE W sample(std::uint64_t bits) const {
    if (estimated) {
      const TruncatedNormal::Estimate estimate = normal.estimate(static_cast<std::uint32_t>(bits >> 32U));
      if (estimate.depth < TruncatedNormal::bulk_depth) return estimate.value;
    }
    return static_cast<W>(normal.quantile(bits));
  }
};

template <>
struct TruncatedNormalSampler<Cuda> {
  template <FloatDtype T>
  static void fill(const Dims& shape, const View<T*>& out, const View<Counter>& positions, RandomDraw draw,
                   const TruncatedNormal& normal, Wide<T> least, Wide<T> greatest) {
    const bool estimated = std::same_as<Wide<T>, float> && normal.suits_float();
    Cuda::map(shape, SampleTruncatedNormal<Wide<T>>{draw, normal, estimated, least, greatest}, out, positions);
  }
};

}  // namespace tessera::detail
