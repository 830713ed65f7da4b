#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <map>
#include <string>

#include <tessera/core/error.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/optim/schedules.hpp>

namespace tessera::optim {

/// With the defaults of PyTorch's ReduceLROnPlateau.
struct PlateauOptions {
  bool maximize = false;       ///< Whether a higher metric is the better, as an accuracy is.
  double factor = 0.1;         ///< Multiplies the learning rate at each cut.
  std::int64_t patience = 10;  ///< The reports without a gain that pass before a cut.
  double threshold = 1e-4;     ///< A gain beats the best metric by this share of its size.
  std::int64_t cooldown = 0;   ///< The reports after a cut that do not count against the patience.
  double min_factor = 0;       ///< The schedule never falls below it.
};

/// Cuts the learning rate when a metric stops improving. Give the optimizer its `schedule()`, and call `step(metric)`
/// with the same value on every rank. Copies share their state, and a checkpoint can hold it.
class Plateau {
 public:
  /// The factor starts at 1.
  explicit Plateau(const PlateauOptions& options = {}) : options_(options) {
    require(options.factor > 0 && options.factor < 1, "Plateau: the factor is ", options.factor,
            ". Give one above 0 and below 1");
    require(options.patience >= 0 && options.threshold >= 0 && options.cooldown >= 0 && options.min_factor >= 0,
            "Plateau: patience ", options.patience, ", threshold ", options.threshold, ", cooldown ", options.cooldown,
            " and min_factor ", options.min_factor, " must be 0 or more");
  }

  /// Reports a metric, such as an epoch's validation loss. A NaN is no gain.
  void step(double metric) {
    detail::stay_eager("calls Plateau::step. Do that between steps");
    State& now = *state_;
    const double loss = options_.maximize ? -metric : metric;
    const bool gains = loss < (std::isinf(now.best) ? now.best : now.best - options_.threshold * std::abs(now.best));
    if (gains) now.best = loss;
    now.waited = gains || now.cooling > 0 ? 0 : now.waited + 1;
    now.cooling = std::max(now.cooling - 1, 0.0);
    if (now.waited <= static_cast<double>(options_.patience)) return;
    now = {std::max(now.factor * options_.factor, std::min(options_.min_factor, now.factor)), now.best, 0,
           static_cast<double>(options_.cooldown)};
  }

  /// The present factor, whatever the step.
  [[nodiscard]] Schedule schedule() const {
    return [state = state_](std::int64_t /*step*/) { return state->factor; };
  }

  ///@{
  /// For `io::Checkpoint`.
  template <class Map = std::map<std::string, double>>
  [[nodiscard]] Map state_dict() const {
    return {
        {"factor", state_->factor}, {"best", state_->best}, {"waited", state_->waited}, {"cooling", state_->cooling}};
  }
  template <class Map = std::map<std::string, double>>
  void load_state_dict(const Map& state) {
    *state_ = {state.at("factor"), state.at("best"), state.at("waited"), state.at("cooling")};
  }
  ///@}

 private:
  struct State {
    double factor = 1;
    double best = std::numeric_limits<double>::infinity();
    double waited = 0;
    double cooling = 0;
  };

  PlateauOptions options_;
  detail::Shared<State> state_ = detail::Shared<State>::make();
};

}  // namespace tessera::optim
