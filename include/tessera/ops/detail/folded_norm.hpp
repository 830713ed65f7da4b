#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/array/array.hpp>
#include <tessera/device/epilogue.hpp>
#include <tessera/ops/detail/batch_norm_kernels.hpp>
#include <tessera/tensor/op.hpp>

// Batch norm by fixed statistics is an affine map of each channel, which the convolution before it can apply.

namespace tessera::detail {

/// Gives the map as [3, channels]: the center, the scale and the shift.
template <class D, class T>
struct FoldNorm {
  using W = Wide<T>;
  using Channels = Shard<D, T, Contiguous<1>>;
  using Running = Shard<D, W, Contiguous<1>>;
  static constexpr std::string_view name = "batch_norm";
  double eps;

  static constexpr Signatures<4> signatures() { return {}; }

  static Shape<2> shape(const Shape<1>& weight, const Shape<1>& bias, const Shape<1>& mean, const Shape<1>& var) {
    require(bias == weight && mean == weight && var == weight, "batch_norm: the weight is ", weight, ", the bias ",
            bias, ", the running mean ", mean, " and the running variance ", var,
            ". Give each a value for each channel");
    return {3, weight[0]};
  }

  void forward(const OpContext& /*context*/, Shard<D, W, Contiguous<2>>& map, const Channels& weight,
               const Channels& bias, const Running& mean, const Running& var) const {
    const std::int64_t channels = weight.size();
    const Scratch<D, ChannelStatistics> statistics(channels);
    D::for_each(channels, InTurn{FromRunningStatistics<W>{mean.data(), var.data(), eps, statistics.data()},
                                 FoldAffine<T>{statistics.data(), weight.data(), bias.data(), map.data(),
                                               map.data() + channels, map.data() + 2 * channels},
                                 Range{0, channels}});
  }
};

/// What is to follow a convolution. That takes it on if its result lies like the rest, and otherwise leaves it.
struct FoldedNorm {
  ArrayPtr map;       ///< From `FoldNorm`.
  ArrayPtr residual;  ///< May be null.
  bool relu = false;
  bool is_applied = false;

  /// For the kernel that writes `y`, which is channels-last. It is empty unless that sets `is_applied`.
  template <class T>
  Epilogue<T> apply_to(const Array& y) {
    const Distribution& where = y.distribution();
    const std::int64_t channels = map->shape()[1];
    is_applied = partial_axes(where.sbp) == 0 && where.splitting(1) == 0 && where.shape[1] == channels &&
                 map->distribution().has_self() && (!where.mesh || where.mesh == map->distribution().mesh) &&
                 (!residual || residual->layout.same_as(y.layout));
    if (!is_applied) return {};
    return {ChannelAffine<T>::in_rows(static_cast<const Wide<T>*>(map->data()), channels),
            residual ? static_cast<const T*>(residual->data()) : nullptr, relu};
  }
};

}  // namespace tessera::detail
