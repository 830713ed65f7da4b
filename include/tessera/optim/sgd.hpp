#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <vector>

#include <tessera/core/host_device.hpp>
#include <tessera/optim/jobs.hpp>
#include <tessera/optim/optimizer.hpp>

namespace tessera {
namespace optim {

/// As in PyTorch.
struct SgdOptions {
  double lr = 1e-3;
  double momentum = 0;
  double dampening = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

}  // namespace optim

namespace detail {

/// One pass and no branches. The step is `from_gradient * g + from_velocity * v`, which covers Nesterov's too.
template <class T, bool Momentum>
struct SgdKernel {
  using W = Wide<T>;
  T* parameter;
  const T* gradient;
  W* velocity;
  W weight_decay;
  W momentum;
  W intake;
  W from_gradient;
  W from_velocity;

  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const {
    const W value = widen(parameter[i]);
    const W g = widen(gradient[i]) + weight_decay * value;
    W step = from_gradient * g;
    if constexpr (Momentum) {
      const W v = momentum * velocity[i] + intake * g;
      velocity[i] = v;
      step += from_velocity * v;
    }
    parameter[i] = convert<T>(value - step);
  }
};

struct SgdRule {
  static constexpr std::string_view name = "Sgd";
  using Options = optim::SgdOptions;
  static constexpr std::array<std::string_view, 1> state_names{"momentum_buffer"};
  using State = std::array<ArrayPtr, 1>;

  /// The velocity lies like its parameter, in at least `float`.
  template <class D>
  static Layout state_layout(std::size_t /*index*/, const Array& parameter) {
    const bool narrow = parameter.elements().size < sizeof(float);
    return {narrow ? &elements_of<D, float> : parameter.layout.elements, parameter.layout.order,
            parameter.distribution()};
  }

  static std::vector<StateNumber> numbers(Options& options) {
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
    if (options.momentum == 0) return update<D, false>(options, shards);
    update<D, true>(options, shards);
  }

 private:
  template <class D, bool Momentum>
  static void update(const Options& options, const ParameterShards<State>& shards) {
    run_by_dtype<D>(shards.values, [&]<class T>(T, std::size_t i) {
      using W = Wide<T>;
      const auto wide = [](double value) { return static_cast<W>(value); };
      const Array& parameter = *shards.values[i];
      ArrayPtr& velocity = (*shards.states[i])[0];
      const bool first = velocity == nullptr;  // The first gradient is taken undampened.
      if (Momentum && first) velocity = zero_array(state_layout<D>(0, parameter));
      return Job<SgdKernel<T, Momentum>>{
          parameter.count(),
          {static_cast<T*>(parameter.data()), static_cast<const T*>(shards.gradients[i]->data()),
           Momentum ? static_cast<W*>(velocity->data()) : nullptr, wide(options.weight_decay), wide(options.momentum),
           wide(first ? 1 : 1 - options.dampening), wide(options.nesterov || !Momentum ? options.lr : 0),
           wide(options.nesterov ? options.lr * options.momentum : options.lr)}};
    });
  }
};

}  // namespace detail

namespace optim {

/// Stochastic gradient descent with momentum.
template <DevicePolicy D>
class Sgd : public detail::Optimizer<D, detail::SgdRule> {
 public:
  explicit Sgd(const Parameters<D>& parameters, const SgdOptions& options = {})
      : detail::Optimizer<D, detail::SgdRule>(parameters, options) {}
};

/// For bare tensors: `Sgd optimizer({weight, bias}, options)`.
template <class D>
Sgd(std::initializer_list<detail::tag::OnDevice<D>>, SgdOptions = {}) -> Sgd<D>;

}  // namespace optim
}  // namespace tessera
