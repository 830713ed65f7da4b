#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <utility>

#include <tessera/nn/convolution.hpp>
#include <tessera/nn/layer_input.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/batch_norm.hpp>
#include <tessera/ops/detail/folded_norm.hpp>
#include <tessera/tensor/local.hpp>

namespace tessera::detail {

/// False for a derived layer, which may compute something else.
template <class Layer, class D, class T>
inline constexpr bool is_plain_conv = false;
template <int N, class D, class T, class S>
inline constexpr bool is_plain_conv<nn::Conv<N, D, T, S>, D, T> = true;

}  // namespace tessera::detail

namespace tessera::nn {

/// With PyTorch's defaults.
struct BatchNormOptions {
  double eps = 1e-5;  ///< Added to the variance.
  /// `std::nullopt` makes the running statistics a plain average of all batches.
  std::optional<double> momentum = 0.1;
  /// Learn a weight and a bias.
  bool affine = true;
  /// Keep running statistics for evaluation. Without them, evaluation uses the batch's too.
  bool track_running_stats = true;
  /// Take statistics over the global batch. Without it each rank uses its own shard's, as DistributedDataParallel does,
  /// and `eval()` gives every rank the first rank's running statistics. A `Local` input is treated that way too; turn
  /// this off if some ranks may never call the layer, so that they know to take part in `eval()`.
  bool sync = true;
  /// Always use the running statistics, and learn nothing, as when fine-tuning with small batches.
  bool frozen = false;
};

/// Batch norm over the channels of [N, C, ...], for any number of axes. `weight` and `bias` are laid out as `S`.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
class BatchNorm : public Module<D> {
  using Everywhere = detail::Replicated<S::value.mesh_axes>;
  template <class X>
  using Input = detail::LayerInput<X, Tensor<D, T, Contiguous<1>, S>, 2>;

 public:
  using Weight = Tensor<D, T, Contiguous<1>, S>;                     ///< [num_features].
  using Statistic = Tensor<D, Wide<T>, Contiguous<1>, Everywhere>;   ///< [num_features], whole on every rank.
  using Count = Tensor<D, std::int64_t, Contiguous<0>, Everywhere>;  ///< Whole on every rank.

  Weight weight;              ///< Starts as ones.
  Weight bias;                ///< Starts as zeros.
  Statistic running_mean;     ///< Starts as zeros.
  Statistic running_var;      ///< Unbiased; starts as ones.
  Count num_batches_tracked;  ///< Empty batches do not count.

  /// For inputs with `num_features` channels.
  BatchNorm(const PlacementFor<S>& placement, std::int64_t num_features, const BatchNormOptions& options = {})
      : weight(ones<Weight>(placement, {num_features})),
        bias(zeros<Weight>(placement, {num_features})),
        running_mean(zeros<Statistic>(placement, {num_features})),
        running_var(ones<Statistic>(placement, {num_features})),
        num_batches_tracked(zeros<Count>(placement, {})),
        options_(options) {
    require(!options.frozen || options.track_running_stats,
            "BatchNorm: a frozen layer normalises by its running statistics. Leave track_running_stats on");
    detail::check_batch_norm_options({.momentum = options.momentum.value_or(0), .eps = options.eps});
    weight.set_requires_grad(options.affine && !options.frozen);
    bias.set_requires_grad(options.affine && !options.frozen);
  }

  void describe(Members<D>& members) const override {
    if (options_.affine && options_.frozen) {
      members.buffer("weight", weight);
      members.buffer("bias", bias);
    } else if (options_.affine) {
      members.parameter("weight", weight);
      members.parameter("bias", bias);
    }
    if (!options_.track_running_stats) return;
    members.buffer("running_mean", running_mean);
    members.buffer("running_var", running_var);
    members.buffer("num_batches_tracked", num_batches_tracked);
  }

  /// While training it normalises by the batch's statistics and updates the running ones, which evaluation uses.
  template <AnyTensor X>
  detail::BatchNormResult<Input<X>, Weight, Weight> operator()(const X& x) const {
    return run(false, detail::checked_input<Input<X>>(x));
  }

  /// `relu(norm(x))` in one pass.
  template <AnyTensor X>
  detail::BatchNormResult<Input<X>, Weight, Weight> relu(const X& x) const {
    return run(true, detail::checked_input<Input<X>>(x));
  }

  /// `relu(norm(x) + residual)` in one pass.
  template <AnyTensor X, AnyTensor R>
  detail::BatchNormResult<Input<X>, Weight, Weight, R> add_relu(const X& x, const R& residual) const {
    return run(true, detail::checked_input<Input<X>>(x), residual);
  }

  ///@{
  /// The three above, of `conv(x)` for any layer. In evaluation with no gradient to record, a `Conv` on the CPU does it
  /// all in its own pass over memory.
  template <std::derived_from<Module<D>> Layer, AnyTensor X>
  auto operator()(const Layer& conv, const X& x) const {
    return run_after(conv, false, x);
  }
  template <std::derived_from<Module<D>> Layer, AnyTensor X>
  auto relu(const Layer& conv, const X& x) const {
    return run_after(conv, true, x);
  }
  template <std::derived_from<Module<D>> Layer, AnyTensor X, AnyTensor R>
  auto add_relu(const Layer& conv, const X& x, const R& residual) const {
    return run_after(conv, true, x, residual);
  }
  ///@}

 private:
  template <class Layer, class X, class... Residual>
  auto run_after(const Layer& conv, bool with_relu, const X& x, const Residual&... residual) const {
    using Y = decltype(conv(x));
    constexpr bool may_fold =
        detail::is_plain_conv<Layer, D, T> && detail::ConvolutionHasEpilogue<D> && std::same_as<S, Everywhere> &&
        std::same_as<decltype(run(with_relu, conv(x), residual...)), Y> && (std::same_as<Residual, Y> && ...);
    if constexpr (may_fold) {
      const auto records = [](const auto&... each) { return (variable_of(each)->is_recorded() || ...); };
      if (!uses_batch() && options_.track_running_stats && !records(x, conv.weight, weight, bias, residual...)) {
        const auto map = apply(detail::FoldNorm<D, T>{options_.eps}, weight, bias, running_mean, running_var);
        detail::FoldedNorm then{variable_of(map)->array, nullptr, with_relu};
        ((variable_of(residual)->note_read("batch_norm"), then.residual = variable_of(residual)->array), ...);
        const Y y = conv.run(x, &then);
        return then.is_applied ? y : run(with_relu, y, residual...);
      }
    }
    return run(with_relu, conv(x), residual...);
  }

  [[nodiscard]] bool uses_batch() const { return !options_.frozen && this->is_training(); }

  template <class X, class... Residual>
  detail::BatchNormResult<X, Weight, Weight, Residual...> run(bool with_relu, const X& x,
                                                              const Residual&... residual) const {
    using Op = detail::BatchNormFor<X, Residual...>;
    const bool training = uses_batch();
    const tessera::BatchNormOptions options{training, options_.momentum.value_or(0), options_.eps, options_.sync,
                                            with_relu};
    const bool counted_already = training && detail::is_recomputing();
    const bool tracks = options_.track_running_stats && !counted_already;
    Op op = tracks ? Op(options, RunningStatistics{running_mean, running_var}) : Op(options);
    if (tracks && training) op.count_in(num_batches_tracked, !options_.momentum);
    auto y = apply(std::move(op), x, weight, bias, residual...);
    if (tracks && training && LocalTensor<X>) variable_of(running_mean)->differs_by_rank = true;
    return y;
  }

  void end_training() const override {
    const bool per_rank = std::exchange(variable_of(running_mean)->differs_by_rank, false) || !options_.sync;
    if (per_rank) detail::array_of(running_mean).storage->count_outer_change();  // No replay would set the flag again.
    if (!per_rank || options_.frozen || !options_.track_running_stats) return;
    for (const Statistic* each : {&running_mean, &running_var})
      detail::adopt_first_replica(detail::array_of(*each), "eval");
    detail::adopt_first_replica(detail::array_of(num_batches_tracked), "eval");
  }

  BatchNormOptions options_;
};

///@{
/// One class serves any number of axes, and its statistics span the ranks by default. These are the familiar names.
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using SyncBatchNorm = BatchNorm<D, T, S>;
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using BatchNorm1d = BatchNorm<D, T, S>;
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using BatchNorm2d = BatchNorm<D, T, S>;
template <DevicePolicy D, FloatDtype T, GlobalSbp S = Broadcast>
using BatchNorm3d = BatchNorm<D, T, S>;
///@}

}  // namespace tessera::nn
