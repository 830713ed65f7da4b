#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include <tessera/core/host_device.hpp>
#include <tessera/core/list.hpp>
#include <tessera/optim/optimizer.hpp>
#include <tessera/optim/update.hpp>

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

/// No branches: the step is `from_gradient * g + from_velocity * v`, which covers Nesterov's too.
template <class W, bool Momentum>
struct SgdStep {
  W* velocity;
  W weight_decay;
  W momentum;
  W intake;
  W from_gradient;
  W from_velocity;

  TESSERA_HOST_DEVICE W operator()(std::int64_t i, W value, W gradient) const {
    const W g = gradient + weight_decay * value;
    W step = from_gradient * g;
    if constexpr (Momentum) {
      const W v = momentum * velocity[i] + intake * g;
      velocity[i] = v;
      step += from_velocity * v;
    }
    return value - step;
  }
};

struct SgdRule {
  static constexpr std::string_view name = "Sgd";
  using Options = optim::SgdOptions;
  static constexpr std::array<std::string_view, 1> state_names{"momentum_buffer"};
  using State = std::array<ArrayPtr, 1>;

  template <class D>
  static Layout state_layout(std::size_t /*index*/, const Layout& values) {
    return wide_layout<D>(values);
  }

  static List<StateNumber> numbers(Options& options) {
    return {{"lr", &options.lr},
            {"momentum", &options.momentum},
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

  template <class D>
  static void update(const Options& options, const ParameterShards<State>& shards) {
    if (options.momentum == 0) return update<D, false>(options, shards, {});
    List<bool> fresh(shards.states.size());
    for (std::size_t i = 0; i < fresh.size(); ++i) {
      ArrayPtr& velocity = (*shards.states[i])[0];
      fresh[i] = velocity == nullptr;
      if (fresh[i]) velocity = zero_array(state_layout<D>(0, shards.values[i]->layout));
    }
    update<D, true>(options, shards, fresh);
  }

 private:
  template <class D, bool Momentum>
  static void update(const Options& options, const ParameterShards<State>& shards, const List<bool>& fresh) {
    run_updates<D>(shards, [&]<class W>(W, std::size_t i) {
      const ArrayPtr& velocity = (*shards.states[i])[0];
      const bool first = !Momentum || fresh[i];  // The first gradient is taken undampened.
      return SgdStep<W, Momentum>{Momentum ? static_cast<W*>(velocity->data()) : nullptr,
                                  static_cast<W>(options.weight_decay),
                                  static_cast<W>(options.momentum),
                                  static_cast<W>(first ? 1 : 1 - options.dampening),
                                  static_cast<W>(options.nesterov || !Momentum ? options.lr : 0),
                                  static_cast<W>(options.nesterov ? options.lr * options.momentum : options.lr)};
    });
  }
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
