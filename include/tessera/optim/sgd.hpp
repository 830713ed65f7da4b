#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include <tessera/core/host_device.hpp>
#include <tessera/optim/optimizer.hpp>
#include <tessera/optim/rule.hpp>

namespace tessera {
namespace optim {

/// As in PyTorch.
struct SgdOptions {
  double lr = 1e-3;         ///< The learning rate, before the schedule's factor.
  double momentum = 0;      ///< What a step keeps of the velocity. With 0 there is no state.
  double dampening = 0;     ///< The share of a gradient that the velocity does not take in.
  double weight_decay = 0;  ///< Times the parameter, added to its gradient.
  bool nesterov = false;    ///< Needs a momentum, and no dampening.
  /// ZeRO-1: of the ranks that hold replicas of a parameter, each keeps the state of a part and updates that part.
  /// Parameters of a model under `nn::Zero1` turn it on by themselves.
  bool split_state = false;
};

}  // namespace optim

namespace detail {

class SgdRule {
 public:
  using Options = optim::SgdOptions;
  static constexpr std::string_view name = "Sgd";
  static constexpr std::array state{"momentum_buffer"};

  static std::vector<optim::NamedOption> describe(Options& options) {
    return {{"momentum", &options.momentum},
            {"dampening", &options.dampening},
            {"weight_decay", &options.weight_decay},
            {"nesterov", &options.nesterov}};
  }

  static void check(const Options& options) {
    for (const double value : {options.lr, options.momentum, options.dampening, options.weight_decay})
      require(value >= 0 && std::isfinite(value), "Sgd: lr ", options.lr, ", momentum ", options.momentum,
              ", dampening ", options.dampening, " and weight_decay ", options.weight_decay,
              " must be finite and 0 or more");
    require(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
            "Sgd: nesterov needs a momentum above 0 and no dampening");
  }

  static bool keeps_state(const Options& options) { return options.momentum != 0; }

  /// The first gradient is taken undampened.
  TESSERA_HOST_DEVICE SgdRule(const Options& options, std::int64_t step)
      : decay_(options.weight_decay),
        momentum_(options.momentum),
        intake_(step == 1 ? 1 : 1 - options.dampening),
        from_gradient_(options.nesterov || options.momentum == 0 ? options.lr : 0),
        from_velocity_(options.nesterov ? options.lr * options.momentum : options.lr) {}

  template <class W>
  TESSERA_HOST_DEVICE W operator()(W value, W gradient) const {
    return value - W(from_gradient_) * (gradient + W(decay_) * value);
  }

  /// No branches: a mix of gradient and velocity covers Nesterov's step too.
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W value, W gradient, W& velocity) const {
    const W g = gradient + W(decay_) * value;
    const W v = velocity = W(momentum_) * velocity + W(intake_) * g;
    return value - (W(from_gradient_) * g + W(from_velocity_) * v);
  }

 private:
  double decay_;
  double momentum_;
  double intake_;
  double from_gradient_;
  double from_velocity_;
};

}  // namespace detail

namespace optim {

/// Stochastic gradient descent with momentum.
template <DevicePolicy D>
class Sgd : public Optimizer<D, detail::SgdRule> {
 public:
  /// The parameters are group 0.
  explicit Sgd(const Parameters<D>& parameters, const SgdOptions& options = {})
      : Optimizer<D, detail::SgdRule>(parameters, options) {}
};

/// For bare tensors: `Sgd optimizer({weight, bias}, options)`.
template <class D>
Sgd(std::initializer_list<detail::tag::OnDevice<D>>, SgdOptions = {}) -> Sgd<D>;

/// \cond
// So that the mistake of passing a module reaches its sentence in `Parameters`.
template <class D>
Sgd(const nn::Module<D>&, SgdOptions = {}) -> Sgd<D>;
/// \endcond

}  // namespace optim
}  // namespace tessera
