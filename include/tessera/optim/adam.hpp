#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <type_traits>
#include <vector>

#include <tessera/core/host_device.hpp>
#include <tessera/optim/optimizer.hpp>
#include <tessera/optim/rule.hpp>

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

/// The square root of an `x` of 0 or more, within one unit of the last place. Compilers vectorise this, and not
/// `std::sqrt`, which may set `errno`. Newton's method refines a guess at the inverse root that halves the exponent.
TESSERA_HOST_DEVICE inline float root_by_arithmetic(float x) {
  // A tiny x is scaled by 2^48, without a branch.
  const std::int32_t tiny = (((std::bit_cast<std::int32_t>(x) & 0x7fffffff) - (16 << 23)) >> 31) & (24 << 23);
  const float scaled = x * std::bit_cast<float>((127 << 23) + 2 * tiny);
  auto inverse = std::bit_cast<float>(0x5f375a86U - (std::bit_cast<std::uint32_t>(scaled) >> 1U));
  inverse *= 1.5F - 0.5F * scaled * inverse * inverse;
  inverse *= 1.5F - 0.5F * scaled * inverse * inverse;
  const float root = scaled * inverse;
  const float finite = (root + 0.5F * inverse * (scaled - root * root)) * std::bit_cast<float>((127 << 23) - tiny);
  const std::int32_t own = ((255 << 23) - 1 - (std::bit_cast<std::int32_t>(x) & 0x7fffffff)) >> 31;  // Infinity or NaN.
  return std::bit_cast<float>((std::bit_cast<std::int32_t>(x) & own) | (std::bit_cast<std::int32_t>(finite) & ~own));
}

template <class D, class W>
TESSERA_HOST_DEVICE W root_on(W square) {
  if constexpr (!D::asynchronous && std::same_as<W, float>) {
    return root_by_arithmetic(square);
  } else {
    return std::sqrt(square);
  }
}

template <class Options>
void check_adam_options(std::string_view name, const Options& options) {
  for (const double value : std::array{options.lr, options.eps, options.weight_decay})
    require(value >= 0 && std::isfinite(value), name, ": lr ", options.lr, ", eps ", options.eps, " and weight_decay ",
            options.weight_decay, " must be finite and 0 or more");
  for (const double beta : std::array{options.beta1, options.beta2})
    require(beta >= 0 && beta < 1, name, ": a beta is ", beta, ". Give 0 or more, and below 1");
}

/// Adam adds `decay * value` to the gradient; AdamW, which is `Decoupled`, multiplies the value by `kept`.
template <class D, bool Decoupled>
class AdamRule {
 public:
  using Options = std::conditional_t<Decoupled, optim::AdamWOptions, optim::AdamOptions>;
  static constexpr std::string_view name = Decoupled ? "AdamW" : "Adam";
  static constexpr std::array state{"exp_avg", "exp_avg_sq"};
  static constexpr bool heavy = true;

  static std::vector<optim::NamedOption> describe(Options& options) {
    return {{"beta1", &options.beta1},
            {"beta2", &options.beta2},
            {"eps", &options.eps},
            {"weight_decay", &options.weight_decay}};
  }

  static void check(const Options& options) { check_adam_options(name, options); }

  TESSERA_HOST_DEVICE AdamRule(const Options& options, std::int64_t step)
      : step_size_(options.lr / (1 - std::pow(options.beta1, static_cast<double>(step)))),
        root_correction_(1 / std::sqrt(1 - std::pow(options.beta2, static_cast<double>(step)))),
        average_intake_(1 - options.beta1),
        square_intake_(1 - options.beta2),
        beta2_(options.beta2),
        eps_(options.eps),
        decay_(Decoupled ? 0 : options.weight_decay),
        kept_(Decoupled ? 1 - options.lr * options.weight_decay : 1) {}

  /// In PyTorch's order of operations: a gradient is scaled before it is squared, and where the average of the squares
  /// overflows even so, it stays infinite and the steps are 0.
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W value, W gradient, W& average, W& square) const {
    const W g = gradient + W(decay_) * value;
    const W m = average + W(average_intake_) * (g - average);
    const W v = W(beta2_) * square + W(square_intake_) * g * g;
    average = m;
    square = v;
    return W(kept_) * value - W(step_size_) * (m / (root_on<D>(v) * W(root_correction_) + W(eps_)));
  }

 private:
  double step_size_;
  double root_correction_;
  double average_intake_;
  double square_intake_;
  double beta2_;
  double eps_;
  double decay_;
  double kept_;
};

}  // namespace detail

namespace optim {

/// Adam (Kingma and Ba, 2015). Its weight decay is added to the gradient.
template <DevicePolicy D>
class Adam : public Optimizer<D, detail::AdamRule<D, false>> {
 public:
  /// The parameters are group 0.
  explicit Adam(const Parameters<D>& parameters, const AdamOptions& options = {})
      : Optimizer<D, detail::AdamRule<D, false>>(parameters, options) {}
};

/// Adam with decoupled weight decay (Loshchilov and Hutter, 2019).
template <DevicePolicy D>
class AdamW : public Optimizer<D, detail::AdamRule<D, true>> {
 public:
  /// The parameters are group 0.
  explicit AdamW(const Parameters<D>& parameters, const AdamWOptions& options = {})
      : Optimizer<D, detail::AdamRule<D, true>>(parameters, options) {}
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
