#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/softmax.hpp>

// A sample's target gives its label the share 1 - smoothing, and every class smoothing / classes, each times the
// class's weight. The loss is minus the sum of those shares times the log-probabilities, (x - largest) - log(total).

namespace tessera::detail {

template <class T>
struct Targets {
  const T* weights;  ///< Of all classes, or null.
  std::int64_t classes;
  std::int64_t ignored;
  Range held;  ///< This rank's classes.
  double label_share;
  double even_share;

  /// The weight of a sample.
  TESSERA_HOST_DEVICE Wide<T> operator()(std::int64_t label) const {
    if (label == ignored || label < 0 || label >= classes) return 0;
    return weights != nullptr ? widen(weights[label]) : 1;
  }

  /// Where a label is among this rank's classes, or -1.
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t column(std::int64_t label) const {
    return label != ignored && label >= held.begin && label < held.end ? label - held.begin : -1;
  }
};

struct PositionIfBadLabel {
  static constexpr std::int64_t none = Combine<ReduceOp::min, std::int64_t>::identity;
  std::int64_t classes;
  std::int64_t ignored;
  TESSERA_HOST_DEVICE std::int64_t operator()(std::int64_t label, std::int64_t position) const {
    return label != ignored && (label < 0 || label >= classes) ? position : none;
  }
};

struct LabelAt {
  TESSERA_HOST_DEVICE std::int64_t operator()(std::int64_t label, std::int64_t position, std::int64_t wanted) const {
    return position == wanted ? label : 0;
  }
};

/// Where the logits [N, C, ...] of a sample lie. Samples are numbered as their labels are.
template <int Axes>
struct LogitLayout {
  std::array<std::int64_t, Axes> extents;
  std::array<std::int64_t, Axes> strides;
  bool is_rows = true;  ///< Whether they are [samples, C].

  LogitLayout(const Shape<Axes>& shape, const Shape<Axes>& steps) {
    for (int axis = 0; axis < Axes; ++axis) extents[axis] = shape[axis], strides[axis] = steps[axis];
    std::int64_t step = extents[1];
    for (int axis = Axes - 1; axis >= 0; --axis) {
      if (extents[axis] > 1 && strides[axis] != (axis == 1 ? 1 : step)) is_rows = false;
      if (axis != 1) step *= extents[axis];
    }
  }

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t offset(std::int64_t sample, std::int64_t column) const {
    if (is_rows) return sample * extents[1] + column;
    std::int64_t at = column * strides[1];
    TESSERA_UNROLL
    for (int axis = Axes - 1; axis > 1; --axis) at += sample % extents[axis] * strides[axis], sample /= extents[axis];
    return at + sample * strides[0];
  }

  void compare(const auto& note) const { note(extents, strides); }
};

template <class T, int Axes>
struct PickLabel {
  Targets<T> targets;
  LogitLayout<Axes> layout;
  const T* x;
  const std::int64_t* labels;
  Wide<T>* picked;

  TESSERA_HOST_DEVICE void operator()(std::int64_t sample) const {
    const std::int64_t column = targets.column(labels[sample]);
    picked[sample] = column >= 0 ? widen(x[layout.offset(sample, column)]) : 0;
  }
};

/// A sum of exp(x - own) as one of exp(x - largest).
struct Rebase {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W total, W own, W largest) const {
    return total * std::exp(own - largest);
  }
};

template <class W>
struct SmoothedTerm {
  W share;
  TESSERA_HOST_DEVICE W operator()(W x, W largest, W log_total, W weight = 1) const {
    return ((x - largest) - log_total) * share * weight;
  }
};

/// A class with no share adds nothing, even at a logit of -infinity.
template <class T>
struct SampleLoss {
  Targets<T> targets;
  const double* total_weight;

  TESSERA_HOST_DEVICE double operator()(std::int64_t label, double picked, double largest, Wide<T> total,
                                        double smoothed) const {
    if (label == targets.ignored || *total_weight == 0) return 0;
    double loss = targets.even_share != 0 ? -smoothed : 0;
    if (targets.label_share != 0 && targets.column(label) >= 0)
      loss -= ((picked - largest) - std::log(total)) * targets.label_share * targets(label);
    return loss / *total_weight;
  }
};

/// A sample's gradient is its probabilities times the sum of its target's shares, less those shares.
template <class T, class Out>
struct SampleSlopes {
  using W = Wide<T>;
  Targets<T> targets;
  const std::int64_t* labels;
  const W* largest;
  const W* total;
  const Out* dy;
  std::int64_t dy_step;
  const double* total_weight;
  const double* class_weight;  ///< The sum over all classes, or null if that is their number or not needed.

  TESSERA_HOST_DEVICE RowSlope<W> operator()(std::int64_t sample) const {
    const std::int64_t label = labels[sample];
    const auto divisor = static_cast<W>(*total_weight);
    const W factor = label == targets.ignored || divisor == 0 ? 0 : convert<W>(dy[sample * dy_step]) / divisor;
    const W spread = factor * static_cast<W>(targets.even_share);
    const W hit = factor * static_cast<W>(targets.label_share) * targets(label);
    const W classes = class_weight != nullptr ? static_cast<W>(*class_weight) : static_cast<W>(targets.classes);
    return {largest[sample], (hit + spread * classes) / total[sample], spread, hit, targets.column(label)};
  }
};

template <class T, class Out>
struct StoreSlopes {
  SampleSlopes<T, Out> slopes;
  Wide<T>* gain;
  Wide<T>* spread;

  TESSERA_HOST_DEVICE void operator()(std::int64_t sample) const {
    const RowSlope<Wide<T>> slope = slopes(sample);
    gain[sample] = slope.gain, spread[sample] = slope.spread;
  }
};

template <class T, class Out, int Axes>
struct LabelGradient {
  SampleSlopes<T, Out> slopes;
  LogitLayout<Axes> layout;
  const T* x;
  T* dx;

  TESSERA_HOST_DEVICE void operator()(std::int64_t sample) const {
    const auto [largest, gain, spread, hit, column] = slopes(sample);
    if (column < 0) return;
    const std::int64_t at = layout.offset(sample, column);
    const Wide<T> weight = slopes.targets(slopes.labels[sample]);
    dx[at] = convert<T>(LogitGradient{}(widen(x[at]), largest, gain, spread, weight) - hit);
  }
};

}  // namespace tessera::detail
