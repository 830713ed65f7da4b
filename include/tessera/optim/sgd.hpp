#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>

#include <tessera/core/host_device.hpp>
#include <tessera/device/cpu/cpu.hpp>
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
  using State = std::shared_ptr<Storage>;  ///< The velocity, in at least `float`.

  static void check(const Options& options) {
    for (const double value : {options.lr, options.momentum, options.dampening, options.weight_decay})
      require(value >= 0 && std::isfinite(value), "Sgd: lr ", options.lr, ", momentum ", options.momentum,
              ", dampening ", options.dampening, " and weight_decay ", options.weight_decay,
              " must be finite and 0 or more");
    require(!options.nesterov || (options.momentum > 0 && options.dampening == 0),
            "Sgd: nesterov needs a momentum above 0 and no dampening");
  }

  template <class D, class T>
  static void update(const Options& options, const Array& parameter, const Array& gradient, State& velocity) {
    using W = Wide<T>;
    const auto wide = [](double value) { return static_cast<W>(value); };
    const std::int64_t count = parameter.count();
    auto* values = static_cast<T*>(parameter.data());
    const auto* gradients = static_cast<const T*>(gradient.data());
    if (options.momentum == 0) {
      return D::for_each(count, SgdKernel<T, false>{values, gradients, nullptr, wide(options.weight_decay), 0, 0,
                                                    wide(options.lr), 0});
    }
    const bool first = velocity == nullptr;  // The first gradient is taken undampened.
    if (first) {
      velocity = std::make_shared<Storage>(D::allocator(), static_cast<std::size_t>(count) * sizeof(W));
      D::map({count}, Constant<W>{}, View<W*>{static_cast<W*>(velocity->data()), {1}});
    }
    D::for_each(count,
                SgdKernel<T, true>{values, gradients, static_cast<W*>(velocity->data()), wide(options.weight_decay),
                                   wide(options.momentum), wide(first ? 1 : 1 - options.dampening),
                                   wide(options.nesterov ? options.lr : 0),
                                   wide(options.nesterov ? options.lr * options.momentum : options.lr)});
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
Sgd(std::initializer_list<NamedTensor<Cpu>>, SgdOptions = {}) -> Sgd<Cpu>;

}  // namespace optim
}  // namespace tessera
