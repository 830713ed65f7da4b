#pragma once

#include <cmath>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/device/family.hpp>

// Group norm is two sweeps each way: one sums each plane, which is one channel of one sample, and one maps each
// element. Between them lies a little arithmetic for each group, in double, which all devices share.

namespace tessera::detail {

/// Dense data [samples, groups * width, pixels], or the same with the channels last. Any size may be 0.
struct GroupShape {
  std::int64_t samples = 0;
  std::int64_t groups = 0;
  std::int64_t width = 0;  ///< The channels of a group.
  std::int64_t pixels = 0;
  bool channels_last = false;

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t channels() const { return groups * width; }
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t planes() const { return samples * channels(); }
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t all_groups() const { return samples * groups; }
};

/// What forward and backward have in common. Groups and planes are numbered through all samples.
template <class T>
struct NormedGroups {
  GroupShape shape;
  const T* x;
  const T* weight;       ///< Null for ones.
  double* means;         ///< Of each group.
  double* inverse_stds;  ///< Of each group.
  Wide<T>* center;       ///< For each plane, its group's mean, rounded.
  double* first;         ///< For each plane, its mean; in backward its sum of dy.
  double* second;        ///< Its sum of squared deviations; in backward that of dy * (x - center).

  [[nodiscard]] TESSERA_HOST_DEVICE double weight_at(std::int64_t channel) const {
    return weight != nullptr ? convert<double>(weight[channel]) : 1;
  }
};

/// y = (x - center) * scale + shift.
template <class T>
struct GroupForward : NormedGroups<T> {
  const T* bias;  ///< Null for zeros.
  double eps;
  double* moments;            ///< [groups, 3]: the count, mean and squared deviations of this rank's pixels.
  const double* all_moments;  ///< [ranks, groups, 3], of the ranks that share the pixels.
  std::int64_t ranks;
  Wide<T>* scale;
  Wide<T>* shift;
  T* y;

  /// From the group's planes to its `moments`. Means count from the first, which makes that of a constant exact.
  TESSERA_HOST_DEVICE void pool(std::int64_t group) const {
    const std::int64_t width = this->shape.width;
    const auto pixels = static_cast<double>(this->shape.pixels);
    const double* planes = this->first + group * width;
    double rest = 0;
    for (std::int64_t c = 0; c < width; ++c) rest += planes[c] - planes[0];
    const double mean = planes[0] + rest / static_cast<double>(width);
    double squares = 0;
    for (std::int64_t c = 0; c < width; ++c)
      squares += this->second[group * width + c] + pixels * (planes[c] - mean) * (planes[c] - mean);
    moments[3 * group] = pixels * static_cast<double>(width);
    moments[3 * group + 1] = mean;
    moments[3 * group + 2] = squares;
  }

  /// From `all_moments`, by Chan's formula, to the maps of the group's planes.
  TESSERA_HOST_DEVICE void spread(std::int64_t group) const {
    double count = 0;
    double mean = 0;
    double squares = 0;
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      const double* part = all_moments + 3 * (rank * this->shape.all_groups() + group);
      if (part[0] == 0) continue;
      const double gap = part[1] - mean;
      const double share = part[0] / (count + part[0]);
      squares += part[2] + gap * count * share * gap;
      mean += gap * share;
      count += part[0];
    }
    const double inverse_std = count > 0 ? 1 / std::sqrt(squares / count + eps) : 0;
    this->means[group] = mean;
    this->inverse_stds[group] = inverse_std;
    const auto center = static_cast<Wide<T>>(mean);
    const std::int64_t width = this->shape.width;
    const std::int64_t channel = group % this->shape.groups * width;
    for (std::int64_t c = 0; c < width; ++c) {
      const double gain = this->weight_at(channel + c) * inverse_std;
      const double offset = bias != nullptr ? convert<double>(bias[channel + c]) : 0;
      this->center[group * width + c] = center;
      scale[group * width + c] = static_cast<Wide<T>>(gain);
      shift[group * width + c] = static_cast<Wide<T>>(offset + (center - mean) * gain);
    }
  }
};

/// dx = dy * scale + ((x - center) * slope + shift) * gain. Times the gain, the slope of widely spread data would
/// underflow.
template <class T>
struct GroupBackward : NormedGroups<T> {
  const T* dy;
  double share;  ///< 1 over the elements of a group, on all ranks.
  double* sums;  ///< [groups, 2]: of dy * weight, and of that times the normalised value.
  Wide<T>* scale;
  Wide<T>* slope;
  Wide<T>* shift;
  Wide<T>* gain;
  T* dx;

  /// Leaves each plane's terms of the bias's gradient in `first`, and of the weight's in `second`.
  TESSERA_HOST_DEVICE void pool(std::int64_t group) const {
    const double mean = this->means[group], inverse_std = this->inverse_stds[group];
    const std::int64_t width = this->shape.width;
    const std::int64_t channel = group % this->shape.groups * width;
    double plain = 0;
    double normalized = 0;
    for (std::int64_t c = 0, plane = group * width; c < width; ++c, ++plane) {
      const double centered = this->second[plane] + (this->center[plane] - mean) * this->first[plane];
      this->second[plane] = centered * inverse_std;
      plain += this->weight_at(channel + c) * this->first[plane];
      normalized += this->weight_at(channel + c) * this->second[plane];
    }
    sums[2 * group] = plain;
    sums[2 * group + 1] = normalized;
  }

  TESSERA_HOST_DEVICE void spread(std::int64_t group) const {
    const double mean = this->means[group], inverse_std = this->inverse_stds[group];
    const std::int64_t width = this->shape.width;
    const std::int64_t channel = group % this->shape.groups * width;
    const double along = -sums[2 * group + 1] * share * inverse_std;
    for (std::int64_t c = 0, plane = group * width; c < width; ++c, ++plane) {
      scale[plane] = static_cast<Wide<T>>(this->weight_at(channel + c) * inverse_std);
      slope[plane] = static_cast<Wide<T>>(along);
      shift[plane] = static_cast<Wide<T>>((this->center[plane] - mean) * along - sums[2 * group] * share);
      gain[plane] = static_cast<Wide<T>>(inverse_std);
    }
  }
};

/// Which halves a call runs. Ranks that share the pixels exchange their groups' sums between the two.
struct GroupSweeps {
  bool sum;  ///< Fills `first` and `second`, and calls `pool` for each group.
  bool map;  ///< Calls `spread` for each group, and writes the result.
};

/// Each device defines, for every `FloatDtype` T:
///
///     static void forward(const GroupForward<T>&, GroupSweeps);
///     static void backward(const GroupBackward<T>&, GroupSweeps);
///
/// There is at least one plane.
template <class Device>
struct GroupNorm : MissingKernels<Device> {};

}  // namespace tessera::detail
