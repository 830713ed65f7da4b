#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include <tessera/core/host_device.hpp>
#include <tessera/optim/adam.hpp>
#include <tessera/optim/optimizer.hpp>
#include <tessera/optim/rule.hpp>

namespace tessera {
namespace optim {

/// As in PyTorch.
struct RmsPropOptions {
  double lr = 1e-2;          ///< The learning rate, before the schedule's factor.
  double alpha = 0.99;       ///< What a step keeps of the average of the squares.
  double eps = 1e-8;         ///< Added to the root of that average.
  double weight_decay = 0;   ///< Times the parameter, added to its gradient.
  double momentum = 0;       ///< What a step keeps of the velocity.
  bool centered = false;     ///< Divide by the gradient's deviation, not by its root mean square.
  bool split_state = false;  ///< See `AdamOptions::split_state`.
};

}  // namespace optim

namespace detail {

template <class D>
class RmsPropRule {
 public:
  using Options = optim::RmsPropOptions;
  static constexpr std::string_view name = "RmsProp";
  static constexpr std::array state{"square_avg", "momentum_buffer", "grad_avg"};
  static constexpr bool heavy = true;

  static std::vector<optim::NamedOption> describe(Options& options) {
    return {{"alpha", &options.alpha},
            {"eps", &options.eps},
            {"weight_decay", &options.weight_decay},
            {"momentum", &options.momentum},
            {"centered", &options.centered}};
  }

  static void check(const Options& options) {
    for (const double value : std::array{options.eps, options.weight_decay, options.momentum})
      require(value >= 0 && std::isfinite(value), name, ": eps ", options.eps, ", weight_decay ", options.weight_decay,
              " and momentum ", options.momentum, " must be finite and 0 or more");
    require(options.alpha >= 0 && options.alpha <= 1, name, ": alpha is ", options.alpha, ". Give 0 to 1");
  }

  TESSERA_HOST_DEVICE RmsPropRule(const Options& options, std::int64_t /*step*/)
      : options_(options), mean_intake_(options.centered ? 1 - options.alpha : 0) {}

  /// No branches: without `centered` the mean stays 0. Rounding may take a variance below 0, so its size counts.
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W value, W gradient, W& square, W& velocity, W& mean) const {
    const W g = gradient + W(options_.weight_decay) * value;
    const W s = W(options_.alpha) * square + W(1 - options_.alpha) * g * g;
    const W m = mean + W(mean_intake_) * (g - mean);
    const W v = W(options_.momentum) * velocity + g / (root_on<D>(std::abs(s - m * m)) + W(options_.eps));
    square = s;
    mean = m;
    velocity = v;
    return value - W(options_.lr) * v;
  }

 private:
  Options options_;
  double mean_intake_;
};

}  // namespace detail

namespace optim {

/// RMSprop. It keeps three numbers for each element, whatever its options.
template <DevicePolicy D>
class RmsProp : public Optimizer<D, detail::RmsPropRule<D>> {
 public:
  /// The parameters are group 0.
  explicit RmsProp(const Parameters<D>& parameters, const RmsPropOptions& options = {})
      : Optimizer<D, detail::RmsPropRule<D>>(parameters, options) {}
};

/// For bare tensors: `RmsProp optimizer({weight, bias}, options)`.
template <class D>
RmsProp(std::initializer_list<detail::tag::OnDevice<D>>, RmsPropOptions = {}) -> RmsProp<D>;

/// \cond
template <class D>
RmsProp(const nn::Module<D>&, RmsPropOptions = {}) -> RmsProp<D>;
/// \endcond

}  // namespace optim
}  // namespace tessera
