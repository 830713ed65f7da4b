#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <type_traits>

#include <tessera/core/host_device.hpp>
#include <tessera/core/list.hpp>
#include <tessera/optim/optimizer.hpp>
#include <tessera/optim/update.hpp>

namespace tessera {
namespace optim {

/// As in PyTorch.
struct AdamOptions {
  double lr = 1e-3;         ///< The learning rate, before the schedule's factor.
  double beta1 = 0.9;       ///< What a step keeps of the gradient's average.
  double beta2 = 0.999;     ///< What it keeps of the average of the squares.
  double eps = 1e-8;        ///< Added to the root of that average.
  double weight_decay = 0;  ///< Times the parameter, added to its gradient.
  /// ZeRO-1: of the ranks that hold replicas of a parameter, each keeps the state of a part and updates that part.
  /// Parameters of a model under `nn::Zero1` turn it on by themselves.
  bool split_state = false;
};

/// As `AdamOptions`, with PyTorch's default decay.
struct AdamWOptions {
  double lr = 1e-3;            ///< The learning rate, before the schedule's factor.
  double beta1 = 0.9;          ///< What a step keeps of the gradient's average.
  double beta2 = 0.999;        ///< What it keeps of the average of the squares.
  double eps = 1e-8;           ///< Added to the root of that average.
  double weight_decay = 1e-2;  ///< Each step multiplies a parameter by 1 - lr * weight_decay.
  bool split_state = false;    ///< See `AdamOptions::split_state`.
};

}  // namespace optim

namespace detail {

/// Counts a parameter's step and works out its bias corrections. Only the device knows whether the step is skipped.
template <class D>
struct AdamCorrections {
  double* steps;
  double* corrections;
  KernelNumber<D> factor;
  double beta1;
  double beta2;

  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    if (!(factor.get() < 0)) *steps += 1;
    const double taken = *steps > 0 ? *steps : 1;
    corrections[0] = 1 / (1 - std::pow(beta1, taken));
    corrections[1] = 1 / std::sqrt(1 - std::pow(beta2, taken));
  }
};

/// The square root of a finite `x` of 0 or more, within one unit of the last place. Compilers vectorise this, and not
/// `std::sqrt`, which may set `errno`. Newton's method refines a guess at the inverse root that halves the exponent.
TESSERA_HOST_DEVICE inline float root_by_arithmetic(float x) {
  // A tiny x is scaled by 2^48, without a branch.
  const std::int32_t tiny = (((std::bit_cast<std::int32_t>(x) & 0x7fffffff) - (16 << 23)) >> 31) & (24 << 23);
  const float scaled = x * std::bit_cast<float>((127 << 23) + 2 * tiny);
  auto inverse = std::bit_cast<float>(0x5f375a86U - (std::bit_cast<std::uint32_t>(scaled) >> 1U));
  inverse *= 1.5F - 0.5F * scaled * inverse * inverse;
  inverse *= 1.5F - 0.5F * scaled * inverse * inverse;
  const float root = scaled * inverse;
  return (root + 0.5F * inverse * (scaled - root * root)) * std::bit_cast<float>((127 << 23) - tiny);
}

/// Adam adds `decay * value` to the gradient; AdamW multiplies the value by `kept`.
template <class D, class W>
struct AdamStep {
  W* averages;
  W* squares;
  KernelNumber<D> average_correction;
  KernelNumber<D> root_correction;
  W lr;
  W average_intake;
  W square_intake;
  W eps;
  W decay;
  W kept;

  TESSERA_HOST_DEVICE W operator()(std::int64_t i, W value, W gradient) const {
    const W g = gradient + decay * value;
    const W average = averages[i] + average_intake * (g - averages[i]);
    const W square = squares[i] + square_intake * (g * g - squares[i]);
    averages[i] = average;
    squares[i] = square;
    const W root = root_of(square) * static_cast<W>(root_correction.get()) + eps;
    return kept * value - lr * static_cast<W>(average_correction.get()) * average / root;
  }

  TESSERA_HOST_DEVICE static W root_of(W square) {
    if constexpr (std::same_as<D, Cpu> && std::same_as<W, float>) {
      return root_by_arithmetic(square);
    } else {
      return std::sqrt(square);
    }
  }
};

template <bool Decoupled>
struct AdamRule {
  static constexpr std::string_view name = Decoupled ? "AdamW" : "Adam";
  using Options = std::conditional_t<Decoupled, optim::AdamWOptions, optim::AdamOptions>;
  static constexpr std::array<std::string_view, 3> state_names{"exp_avg", "exp_avg_sq", "step"};
  using State = std::array<ArrayPtr, 3>;

  /// Each parameter counts its own steps, since one that is unused takes none.
  template <class D>
  static Layout state_layout(std::size_t index, const Layout& values) {
    if (index < 2) return wide_layout<D>(values);
    const Distribution& where = values.distribution;
    return layout_of<D, double, Contiguous<0>>({{}, where.mesh, MeshSbp{{}, where.sbp.mesh_axes}});
  }

  static List<StateNumber> numbers(Options& options) {
    return {{"lr", &options.lr},
            {"beta1", &options.beta1},
            {"beta2", &options.beta2},
            {"eps", &options.eps},
            {"weight_decay", &options.weight_decay}};
  }

  static void check(const Options& options) {
    for (const double value : std::array{options.lr, options.eps, options.weight_decay})
      require(value >= 0 && std::isfinite(value), name, ": lr ", options.lr, ", eps ", options.eps,
              " and weight_decay ", options.weight_decay, " must be finite and 0 or more");
    for (const double beta : std::array{options.beta1, options.beta2})
      require(beta >= 0 && beta < 1, name, ": a beta is ", beta, ". Give 0 or more, and below 1");
  }

  template <class D>
  static void update(const Options& options, const ParameterShards<State>& shards) {
    const Scratch<D, double> corrections(2 * std::ssize(shards.states));
    List<Job<AdamCorrections<D>>> counting;
    for (std::size_t i = 0; i < shards.states.size(); ++i) {
      State& state = *shards.states[i];
      for (std::size_t k = 0; k < state.size(); ++k)
        if (!state[k]) state[k] = zero_array(state_layout<D>(k, shards.values[i]->layout));
      counting.push_back({1,
                          {static_cast<double*>(state[2]->data()), corrections.data() + 2 * i,
                           KernelNumber<D>(shards.factor), options.beta1, options.beta2}});
    }
    D::for_each_of(counting);
    run_updates<D, std::same_as<D, Cpu>>(shards, [&]<class W>(W, std::size_t i) {
      const State& state = *shards.states[i];
      return AdamStep<D, W>{static_cast<W*>(state[0]->data()),
                            static_cast<W*>(state[1]->data()),
                            KernelNumber<D>(corrections.data() + 2 * i),
                            KernelNumber<D>(corrections.data() + 2 * i + 1),
                            static_cast<W>(options.lr),
                            static_cast<W>(1 - options.beta1),
                            static_cast<W>(1 - options.beta2),
                            static_cast<W>(options.eps),
                            static_cast<W>(Decoupled ? 0 : options.weight_decay),
                            static_cast<W>(Decoupled ? 1 - options.lr * options.weight_decay : 1)};
    });
  }
};

}  // namespace detail

namespace optim {

/// Adam (Kingma and Ba, 2015). Its weight decay is added to the gradient.
template <DevicePolicy D>
class Adam : public Optimizer<D, detail::AdamRule<false>> {
 public:
  /// The parameters are group 0.
  explicit Adam(const Parameters<D>& parameters, const AdamOptions& options = {})
      : Optimizer<D, detail::AdamRule<false>>(parameters, options) {}
};

/// Adam with decoupled weight decay (Loshchilov and Hutter, 2019).
template <DevicePolicy D>
class AdamW : public Optimizer<D, detail::AdamRule<true>> {
 public:
  /// The parameters are group 0.
  explicit AdamW(const Parameters<D>& parameters, const AdamWOptions& options = {})
      : Optimizer<D, detail::AdamRule<true>>(parameters, options) {}
};

/// For bare tensors: `Adam optimizer({weight, bias}, options)`.
template <class D>
Adam(std::initializer_list<detail::tag::OnDevice<D>>, AdamOptions = {}) -> Adam<D>;
/// For bare tensors: `AdamW optimizer({weight, bias}, options)`.
template <class D>
AdamW(std::initializer_list<detail::tag::OnDevice<D>>, AdamWOptions = {}) -> AdamW<D>;

/// \cond
// So that the mistake of passing a module reaches its sentence in `Parameters`.
template <class D>
Adam(const nn::Module<D>&, AdamOptions = {}) -> Adam<D>;
template <class D>
AdamW(const nn::Module<D>&, AdamWOptions = {}) -> AdamW<D>;
/// \endcond

}  // namespace optim
}  // namespace tessera
