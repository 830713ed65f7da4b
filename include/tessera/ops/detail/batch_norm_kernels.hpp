#pragma once

#include <cmath>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/shape.hpp>

// The arithmetic that batch norm does once a channel, in double, between its passes over the data.

namespace tessera::detail {

struct ChannelStatistics {
  double mean;
  double inverse_std;
};

/// `first` for a channel, and then `second` if it is in `range`, numbered from the start of that.
template <class First, class Second>
struct InTurn {
  First first;
  Second second;
  Range range;

  TESSERA_HOST_DEVICE void operator()(std::int64_t c) const {
    first(c);
    if (c >= range.begin && c < range.end) second(c - range.begin);
  }
};

template <class First, class Second>
InTurn(First, Second, Range) -> InTurn<First, Second>;

struct StoreCount {
  double* counts;
  double count;
  TESSERA_HOST_DEVICE void operator()(std::int64_t c) const { counts[c] = count; }
};

/// Turns a rank's moments [3, channels] into terms [2, channels] that add up to the count and the sum of all ranks.
struct WeighMean {
  const double* moments;
  std::int64_t channels;
  double* terms;

  TESSERA_HOST_DEVICE void operator()(std::int64_t c) const {
    terms[c] = moments[c];
    terms[channels + c] = moments[c] > 0 ? moments[c] * moments[channels + c] : 0;
  }
};

/// Turns a rank's moments into terms that add up to those of all ranks, given the `totals` of `WeighMean`. The squares
/// are about the mean of all, so nothing cancels far from zero.
struct CenterMoments {
  const double* totals;
  std::int64_t channels;
  double* moments;

  TESSERA_HOST_DEVICE void operator()(std::int64_t c) const {
    const double count = moments[c];
    double& mean = moments[channels + c];
    double& squares = moments[2 * channels + c];
    const double center = count > 0 ? totals[channels + c] / totals[c] : 0;
    squares = count > 0 ? squares + count * (mean - center) * (mean - center) : 0;
    mean = count > 0 ? mean * (count / totals[c]) : 0;
  }
};

/// Merges the ranks' moments [ranks, 3, channels] (count, mean, sum of squared deviations) by Chan's formula, which
/// stays accurate far from zero, and updates the running statistics if there are any.
template <class W>
struct MergeMoments {
  const double* moments;
  std::int64_t ranks;
  std::int64_t channels;
  double eps;
  double fixed_momentum;
  const std::int64_t* batches;  ///< If given, the running statistics are the plain mean of that many and this one.
  W* running_mean;
  W* running_var;
  ChannelStatistics* statistics;

  TESSERA_HOST_DEVICE void operator()(std::int64_t c) const {
    double count = 0;
    double mean = 0;
    double squares = 0;
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      const double* part = moments + 3 * rank * channels + c;
      if (part[0] == 0) continue;
      const double gap = part[channels] - mean;
      const double share = part[0] / (count + part[0]);
      squares += part[2 * channels] + gap * gap * count * share;
      mean += gap * share;
      count += part[0];
    }
    statistics[c] = {mean, 1 / std::sqrt(count > 0 ? squares / count + eps : 1)};
    // A batch that has overflowed would spoil the running statistics for good.
    if (running_mean == nullptr || count == 0 || !std::isfinite(mean + squares)) return;
    const double momentum = batches != nullptr ? 1 / static_cast<double>(*batches + 1) : fixed_momentum;
    running_mean[c] = static_cast<W>((1 - momentum) * running_mean[c] + momentum * mean);
    running_var[c] = static_cast<W>((1 - momentum) * running_var[c] + momentum * squares / (count - 1));
  }
};

template <class W>
struct FromRunningStatistics {
  const W* running_mean;
  const W* running_var;
  double eps;
  ChannelStatistics* statistics;

  TESSERA_HOST_DEVICE void operator()(std::int64_t c) const {
    statistics[c] = {running_mean[c], 1 / std::sqrt(running_var[c] + eps)};
  }
};

/// The forward map. What rounding the mean to `center` loses goes into the shift.
template <class T>
struct FoldAffine {
  const ChannelStatistics* statistics;
  const T* weight;
  const T* bias;
  Wide<T>* center;
  Wide<T>* scale;
  Wide<T>* shift;

  TESSERA_HOST_DEVICE void operator()(std::int64_t c) const {
    const double gain = widen(weight[c]) * statistics[c].inverse_std;
    center[c] = static_cast<Wide<T>>(statistics[c].mean);
    scale[c] = static_cast<Wide<T>>(gain);
    shift[c] = static_cast<Wide<T>>(widen(bias[c]) + (center[c] - statistics[c].mean) * gain);
  }
};

/// Moves `centered_sum` from the rounded center to the mean, and writes the gradients that are asked for.
template <class T>
struct ParameterGradients {
  const ChannelStatistics* statistics;
  const Wide<T>* center;
  const double* sum;
  double* centered_sum;
  T* dweight;
  T* dbias;

  TESSERA_HOST_DEVICE void operator()(std::int64_t c) const {
    centered_sum[c] += (center[c] - statistics[c].mean) * sum[c];
    if (dweight != nullptr) dweight[c] = convert<T>(centered_sum[c] * statistics[c].inverse_std);
    if (dbias != nullptr) dbias[c] = convert<T>(sum[c]);
  }
};

/// The part of dx that flows through the batch's mean and variance, before the gain: times that, the slope of widely
/// spread data would underflow. `share` is 1 / count, or 0 for fixed statistics.
template <class W>
struct FoldCorrection {
  const ChannelStatistics* statistics;
  const W* center;
  const double* sum;
  const double* centered_sum;
  double share;
  W* scale;
  W* shift;

  TESSERA_HOST_DEVICE void operator()(std::int64_t c) const {
    const double slope = -statistics[c].inverse_std * statistics[c].inverse_std * centered_sum[c] * share;
    scale[c] = static_cast<W>(slope);
    shift[c] = static_cast<W>((center[c] - statistics[c].mean) * slope - sum[c] * share);
  }
};

}  // namespace tessera::detail
