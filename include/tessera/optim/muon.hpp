#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/host_device.hpp>
#include <tessera/op/gemm.hpp>
#include <tessera/op/kernels.hpp>
#include <tessera/optim/optimizer.hpp>
#include <tessera/optim/rule.hpp>
#include <tessera/optim/whole_update.hpp>

namespace tessera {
namespace optim {

/// As in PyTorch.
struct MuonOptions {
  double lr = 1e-3;           ///< The learning rate, before the schedule's factor.
  double weight_decay = 0.1;  ///< Each step multiplies a parameter by 1 - lr * weight_decay.
  double momentum = 0.95;     ///< What a step keeps of the gradient's average.
  bool nesterov = true;       ///< Mix the gradient into that average once more.
  /// Scale a step by 0.2 sqrt(max(rows, columns)), so that AdamW's `lr` suits, and not by sqrt(max(1, rows / columns)).
  bool match_rms_adamw = false;
  bool split_state = false;  ///< See `AdamOptions::split_state`.
};

}  // namespace optim

namespace detail {

/// From a sum of squares to 1 over its root, which counts as at least 1e-7.
struct InvertNorm {
  double* number;
  TESSERA_HOST_DEVICE void operator()(std::int64_t /*only*/) const {
    *number = *number < 1e-14 ? 1e7 : 1 / std::sqrt(*number);
  }
};

template <class D>
struct TimesNumber {
  KernelValue<D, double> number;
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W value) const {
    return value * static_cast<W>(number.get());
  }
};

/// With g = x x', a step of Newton and Schulz's iteration is (a + b g + c g g) x. These are Jordan's coefficients.
struct NewtonSchulzFactor {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W gram, W squared) const {
    return W(-4.775) * gram + W(2.0315) * squared;
  }
};

template <class W>
struct AddToDiagonal {
  W* matrix;
  std::int64_t side;
  TESSERA_HOST_DEVICE void operator()(std::int64_t i) const { matrix[i * side + i] += W(3.4445); }
};

template <class D>
class MuonRule {
 public:
  using Options = optim::MuonOptions;
  static constexpr std::string_view name = "Muon";
  static constexpr std::array state{"momentum_buffer"};

  static std::vector<optim::NamedOption> describe(Options& options) {
    return {{"weight_decay", &options.weight_decay},
            {"momentum", &options.momentum},
            {"nesterov", &options.nesterov},
            {"match_rms_adamw", &options.match_rms_adamw}};
  }

  static void check(const Options& options) {
    require(options.weight_decay >= 0 && std::isfinite(options.weight_decay), name, ": weight_decay ",
            options.weight_decay, " must be finite and 0 or more");
    require(options.momentum >= 0 && options.momentum < 1, name, ": the momentum is ", options.momentum,
            ". Give 0 or more, and below 1");
  }

  TESSERA_HOST_DEVICE MuonRule(const Options& options, std::int64_t /*step*/)
      : options_(options), from_average_(options.nesterov ? options.momentum : 1) {}

  template <class W>
  TESSERA_HOST_DEVICE W direction(W /*value*/, W gradient, W& average) const {
    const W m = average + W(1 - options_.momentum) * (gradient - average);
    average = m;
    return W(from_average_) * m + W(1 - from_average_) * gradient;
  }

  /// Five steps bring every singular value near 1. The Gram matrix is that of the shorter side.
  template <class W>
  static void transform(Shard<D, W, Contiguous<2>>& x) {
    using Matrix = Shard<D, W, Contiguous<2>>;
    const bool tall = x.shape()[0] > x.shape()[1];
    const std::int64_t side = x.shape()[tall ? 1 : 0];
    auto norm = Shard<D, double, Contiguous<0>>::empty({});
    reduce_elements<ReduceOp::sum>(SquareInDouble{}, norm, x);
    D::for_each(1, InvertNorm{norm.data()});
    map_elements(TimesNumber<D>{KernelValue<D, double>(norm.data())}, x, x);
    Matrix gram = Matrix::empty({side, side}), factor = Matrix::empty({side, side}), next = Matrix::empty(x.shape());
    for (int step = 0; step < 5; ++step) {
      gemm(gram, x, x, {.transpose_a = tall, .transpose_b = !tall});
      gemm(factor, gram, gram);
      map_elements(NewtonSchulzFactor{}, factor, gram, factor);
      D::for_each(side, AddToDiagonal<W>{factor.data(), side});
      gemm(next, tall ? x : factor, tall ? factor : x);
      std::swap(x, next);
    }
  }

  [[nodiscard]] TESSERA_HOST_DEVICE double gain(const optim::WholeParameter& whole) const {
    const auto longer = static_cast<double>(whole.rows > whole.columns ? whole.rows : whole.columns);
    return options_.match_rms_adamw ? 0.2 * std::sqrt(longer) : std::sqrt(longer / static_cast<double>(whole.columns));
  }

  template <class W>
  TESSERA_HOST_DEVICE W operator()(W value, W direction) const {
    return W(1 - options_.lr * options_.weight_decay) * value - W(options_.lr) * direction;
  }

 private:
  Options options_;
  double from_average_;
};

}  // namespace detail

namespace optim {

/// Muon (Jordan et al., 2024): momentum, made nearly orthogonal. It takes matrices, and a filter as the matrix
/// [outputs, the rest]. The ranks that share a parameter gather its momentum, so the step is that of one device.
template <DevicePolicy D>
class Muon : public Optimizer<D, detail::MuonRule<D>> {
  using Base = Optimizer<D, detail::MuonRule<D>>;

 public:
  /// The parameters are group 0.
  explicit Muon(const Parameters<D>& parameters, const MuonOptions& options = {})
      : Base(checked(parameters), options) {}

  /// Adds matrices with options of their own.
  void add_group(const Parameters<D>& parameters, const MuonOptions& options) {
    Base::add_group(checked(parameters), options);
  }

 private:
  static Parameters<D> checked(const Parameters<D>& parameters) {
    for (const NamedTensor<D>& each : parameters)
      require(each.shape().size() >= 2, "Muon: the parameter \"", each.name(), "\" is ", kit::list_text(each.shape()),
              ", which is no matrix. Leave it out with parameters().filter, and give it to an AdamW");
    return parameters;
  }
};

/// For bare tensors: `Muon optimizer({first, second}, options)`.
template <class D>
Muon(std::initializer_list<detail::tag::OnDevice<D>>, MuonOptions = {}) -> Muon<D>;

/// \cond
template <class D>
Muon(const nn::Module<D>&, MuonOptions = {}) -> Muon<D>;
/// \endcond

}  // namespace optim
}  // namespace tessera
