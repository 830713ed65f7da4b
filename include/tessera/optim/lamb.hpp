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

/// As in timm, whose `max_grad_norm` is `set_max_grad_norm` here.
struct LambOptions {
  double lr = 1e-3;            ///< The learning rate, before the schedule's factor.
  double beta1 = 0.9;          ///< What a step keeps of the gradient's average.
  double beta2 = 0.999;        ///< What it keeps of the average of the squares.
  double eps = 1e-6;           ///< Added to the root of that average.
  double weight_decay = 1e-2;  ///< Times the parameter, added to its direction.
  bool trust_clip = false;     ///< Keep the trust ratio at most 1.
  bool always_adapt = false;   ///< Use the trust ratio even where the weight decay is 0.
  bool split_state = false;    ///< See `AdamOptions::split_state`.
};

}  // namespace optim

namespace detail {

template <class D>
class LambRule {
 public:
  using Options = optim::LambOptions;
  static constexpr std::string_view name = "Lamb";
  static constexpr std::array state{"exp_avg", "exp_avg_sq"};
  static constexpr bool heavy = true;

  static std::vector<optim::NamedOption> describe(Options& options) {
    return {{"beta1", &options.beta1},
            {"beta2", &options.beta2},
            {"eps", &options.eps},
            {"weight_decay", &options.weight_decay},
            {"trust_clip", &options.trust_clip},
            {"always_adapt", &options.always_adapt}};
  }

  static void check(const Options& options) { check_adam_options(name, options); }

  TESSERA_HOST_DEVICE LambRule(const Options& options, std::int64_t step)
      : options_(options),
        correction_(1 / (1 - std::pow(options.beta1, static_cast<double>(step)))),
        root_correction_(1 / std::sqrt(1 - std::pow(options.beta2, static_cast<double>(step)))) {}

  template <class W>
  TESSERA_HOST_DEVICE W direction(W value, W gradient, W& average, W& square) const {
    const W m = average + W(1 - options_.beta1) * (gradient - average);
    const W v = W(options_.beta2) * square + W(1 - options_.beta2) * gradient * gradient;
    average = m;
    square = v;
    return m * W(correction_) / (root_on<D>(v) * W(root_correction_) + W(options_.eps)) +
           W(options_.weight_decay) * value;
  }

  /// The trust ratio.
  [[nodiscard]] TESSERA_HOST_DEVICE double gain(const optim::WholeParameter& whole) const {
    const bool adapts = options_.weight_decay != 0 || options_.always_adapt;
    const double ratio = adapts && whole.norm > 0 && whole.direction_norm > 0 ? whole.norm / whole.direction_norm : 1;
    return options_.trust_clip && ratio > 1 ? 1 : ratio;
  }

  template <class W>
  TESSERA_HOST_DEVICE W operator()(W value, W direction) const {
    return value - W(options_.lr) * direction;
  }

 private:
  Options options_;
  double correction_;
  double root_correction_;
};

}  // namespace detail

namespace optim {

/// LAMB (You et al., 2020): Adam's direction, scaled to the norm of each parameter. Norms are of the whole parameter,
/// however it or its state is split.
template <DevicePolicy D>
class Lamb : public Optimizer<D, detail::LambRule<D>> {
 public:
  /// The parameters are group 0.
  explicit Lamb(const Parameters<D>& parameters, const LambOptions& options = {})
      : Optimizer<D, detail::LambRule<D>>(parameters, options) {}
};

/// For bare tensors: `Lamb optimizer({weight, bias}, options)`.
template <class D>
Lamb(std::initializer_list<detail::tag::OnDevice<D>>, LambOptions = {}) -> Lamb<D>;

/// \cond
template <class D>
Lamb(const nn::Module<D>&, LambOptions = {}) -> Lamb<D>;
/// \endcond

}  // namespace optim
}  // namespace tessera
