#pragma once

#include <cmath>
#include <cstdint>
#include <functional>
#include <numbers>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>

namespace tessera {
namespace detail {

/// Half a cosine from `from` at position 0 to `to` at `length`, and `to` from then on.
inline double cosine_between(double from, double to, double position, double length) {
  if (position >= length) return to;
  return to + (from - to) * (1 + std::cos(std::numbers::pi * position / length)) / 2;
}

}  // namespace detail

namespace optim {

/// The factor on every group's learning rate, given the number of steps taken so far. It has no state, so any function
/// will do.
using Schedule = std::function<double(std::int64_t step)>;

/// For `cosine`.
struct CosineOptions {
  std::int64_t steps = 0;  ///< The length of the descent. It must be given.
  double end_factor = 0;   ///< On the learning rate, from then on.
};

/// From 1 down to `end_factor` along half a cosine, and then constant.
inline Schedule cosine(const CosineOptions& options) {
  require(options.steps > 0, "cosine: .steps is ", options.steps, ". Give the length of the schedule");
  return [options](std::int64_t step) {
    return detail::cosine_between(1, options.end_factor, static_cast<double>(step), static_cast<double>(options.steps));
  };
}

/// For `linear`.
struct LinearScheduleOptions {
  std::int64_t steps = 0;   ///< The length of the line. It must be given.
  double start_factor = 1;  ///< On the learning rate of step 0.
  double end_factor = 0;    ///< On that of step `steps`, and from then on.
};

/// Straight from `start_factor` to `end_factor`, and then constant.
inline Schedule linear(const LinearScheduleOptions& options) {
  require(options.steps > 0, "linear: .steps is ", options.steps, ". Give the length of the schedule");
  return [options](std::int64_t step) {
    const double done = step < options.steps ? static_cast<double>(step) / static_cast<double>(options.steps) : 1;
    return std::lerp(options.start_factor, options.end_factor, done);
  };
}

/// For `step_decay`. Give either `step_size` or `milestones`.
struct StepDecayOptions {
  std::int64_t step_size = 0;              ///< The steps between cuts, as in PyTorch's StepLR.
  std::vector<std::int64_t> milestones{};  ///< The steps at which to cut, as in its MultiStepLR.
  double gamma = 0.1;                      ///< Each cut multiplies the learning rate by this.
};

/// Constant between its cuts.
inline Schedule step_decay(const StepDecayOptions& options) {
  require(options.milestones.empty() ? options.step_size > 0 : options.step_size == 0, "step_decay: .step_size is ",
          options.step_size, ", with ", options.milestones.size(), " milestones. Give a size above 0, or milestones");
  require(options.gamma >= 0, "step_decay: .gamma is ", options.gamma, ". Give 0 or more");
  return [options](std::int64_t step) {
    std::int64_t cuts = options.step_size > 0 ? step / options.step_size : 0;
    for (const std::int64_t milestone : options.milestones) cuts += step >= milestone ? 1 : 0;
    return std::pow(options.gamma, static_cast<double>(cuts));
  };
}

/// For `warmup`.
struct WarmupOptions {
  std::int64_t steps = 0;      ///< The length of the rise.
  double start_factor = 0.01;  ///< On the learning rate of step 0.
};

/// Straight from `start_factor` up to 1; after that `then`, which starts at its own step 0, or else constant.
inline Schedule warmup(const WarmupOptions& options, Schedule then = nullptr) {
  require(options.steps >= 0, "warmup: .steps is ", options.steps, ". Give 0 or more");
  return [options, then = std::move(then)](std::int64_t step) {
    if (step >= options.steps) return then ? then(step - options.steps) : 1;
    return std::lerp(options.start_factor, 1, static_cast<double>(step) / static_cast<double>(options.steps));
  };
}

/// With the names and defaults of PyTorch's OneCycleLR.
struct OneCycleOptions {
  std::int64_t steps = 0;         ///< The length of the cycle. It must be given.
  double pct_start = 0.3;         ///< The share of the steps spent rising.
  double div_factor = 25;         ///< The start is 1 / div_factor.
  double final_div_factor = 1e4;  ///< The end is the start / final_div_factor.
};

/// The learning rates of PyTorch's OneCycleLR, with the optimizer's `lr` as the peak. Momentum stays as it is.
inline Schedule one_cycle(const OneCycleOptions& options) {
  require(options.steps > 0, "one_cycle: .steps is ", options.steps, ". Give the length of the schedule");
  require(options.pct_start >= 0 && options.pct_start <= 1 && options.div_factor > 0 && options.final_div_factor > 0,
          "one_cycle: pct_start is ", options.pct_start, " and the factors are ", options.div_factor, " and ",
          options.final_div_factor, ". Give 0 to 1, and factors above 0");
  return [options](std::int64_t step) {
    const auto now = static_cast<double>(step);
    const auto last = static_cast<double>(options.steps - 1);
    const double peak = options.pct_start * static_cast<double>(options.steps) - 1;
    const double start = 1 / options.div_factor;
    return now <= peak ? detail::cosine_between(start, 1, now, peak)
                       : detail::cosine_between(1, start / options.final_div_factor, now - peak, last - peak);
  };
}

}  // namespace optim
}  // namespace tessera
