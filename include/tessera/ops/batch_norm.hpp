#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/autograd/update_log.hpp>
#include <tessera/device/batch_norm.hpp>
#include <tessera/ops/detail/batch_norm_kernels.hpp>
#include <tessera/ops/detail/normalize_again.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `batch_norm` and `batch_norm_add`.
struct BatchNormOptions {
  /// Normalise by the batch's statistics and update the running ones. Otherwise normalise by the running ones, if
  /// given.
  bool training = true;
  double momentum = 0.1;  ///< The share of this batch in the new running statistics, from 0 to 1.
  double eps = 1e-5;      ///< Added to the variance.
  /// Take statistics over the whole global batch. Without it each rank uses its own shard's, as DistributedDataParallel
  /// does: nothing is sent, but results and running statistics then depend on the ranks. `Local` inputs always do that.
  bool sync = true;
  /// End with a ReLU, in the same pass over memory.
  bool relu = false;
};

/// Running mean and variance [C], which batch norm updates in place. They are `Broadcast` or `Local`, and `float` for
/// 16-bit inputs.
template <AnyTensor S>
struct RunningStatistics {
  S mean;  ///< Of each channel.
  S var;   ///< Of each channel, unbiased.
};

/// Deduces `S` in `RunningStatistics{mean, var}`.
template <AnyTensor S>
RunningStatistics(S, S) -> RunningStatistics<S>;

namespace detail {

inline void check_batch_norm_options(const BatchNormOptions& options) {
  require(options.eps >= 0, "batch_norm: eps is ", options.eps, ". Give 0 or more");
  require(options.momentum >= 0 && options.momentum <= 1, "batch_norm: momentum is ", options.momentum,
          ". Give 0 to 1");
}

/// Forward, a few ranks gather each other's moments. More ranks take two sums, for the mean and then for the squares
/// about it, so the bytes do not grow with their number. Backward is one sum of two values a channel.
template <class D, class T, class F, class... Residual>
class BatchNormOp {
  static_assert(F::axes >= 2, "batch_norm needs at least the axes [N, C]. Use unsqueeze first.");
  using W = Wide<T>;
  using X = Shard<D, T, F>;
  using Channels = Shard<D, T, Contiguous<1>>;
  using Running = Shard<D, W, Contiguous<1>>;
  template <class U>
  using Table = Shard<D, U, Contiguous<2>>;
  using Mask = Scratch<D, std::uint8_t>;
  using Kernels = BatchNorm<D>;
  static constexpr bool fused = requires { Kernels::fused; };
  static constexpr std::size_t arity = 3 + sizeof...(Residual);
  static constexpr std::int64_t channel_cost = 128;  // Of its divisions and roots, beside a plain element's 1.
  static constexpr bool has_residual = sizeof...(Residual) > 0;

 public:
  static constexpr std::string_view name = "batch_norm";
  static constexpr bool floating_only = true;
  static constexpr AxisSet gathers_across = first_axes(F::axes);

  explicit BatchNormOp(const BatchNormOptions& options) : options_(options) { check_batch_norm_options(options); }

  template <class S>
  BatchNormOp(const BatchNormOptions& options, const RunningStatistics<S>& running) : BatchNormOp(options) {
    constexpr bool fits = std::same_as<ShardOf<S>, Running> && is_whole(sbp_of<S>);
    static_assert(fits,
                  "Running statistics are Broadcast or Local vectors on the input's device, of its dtype or float for "
                  "a 16-bit one. Make them so.");
    from_batch_ = options.training;
    for (const S* each : {&running.mean, &running.var})
      if (options.training) begin_update(variable_of(*each)->array);
    running_mean_ = Running(variable_of(running.mean)->array);
    running_var_ = Running(variable_of(running.var)->array);
  }

  /// Adds 1 to `batches`, unless this one is empty. With `cumulative`, that replaces the momentum: the running
  /// statistics are the plain mean of all those batches.
  template <class Count>
  void count_in(const Count& batches, bool cumulative) {
    begin_update(variable_of(batches)->array);
    batches_ = ShardOf<Count>(variable_of(batches)->array);
    cumulative_ = cumulative;
  }

  static constexpr Signatures<arity> signatures() {
    Signatures<4> list;
    for (int axis = 0; axis < F::axes; ++axis) {
      const AxisSbp per_channel = axis == 1 ? sbp::split(0) : sbp::broadcast;
      list.add({sbp::split(axis), per_channel, per_channel, sbp::split(axis)}, sbp::split(axis));
    }
    return first_operands<arity>(list);
  }

  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x, const Shape<1>& weight, const Shape<1>& bias,
                                     const Shape<Residual::axes>&... residual) const {
    const auto check_channels = [&](const char* what, const Shape<1>& given) {
      require(given[0] == x[1], "batch_norm: the input ", x, " has ", x[1], " channels, but the ", what, " is ", given);
    };
    check_channels("weight", weight);
    check_channels("bias", bias);
    if (running_mean_) check_channels("running mean", running_mean_.global_shape());
    if (running_var_) check_channels("running variance", running_var_.global_shape());
    (require(residual == x, "batch_norm: the input is ", x, " but the residual is ", residual), ...);
    return x;
  }

  void forward(const OpContext& context, X& y, const X& x, const Channels& weight, const Channels& bias,
               const Residual&... residual) {
    const ChannelShape shape = channel_shape(x);
    const std::int64_t all_channels = x.global_shape()[1];
    require(!running_mean_ || (running_mean_.size() == all_channels && running_var_.size() == all_channels),
            "batch_norm: this rank holds none of the running statistics. Put them on the input's placement");
    all_statistics_ = std::make_unique<Scratch<D, ChannelStatistics>>(all_channels);
    statistics_ = all_statistics_->data() + x.offset()[1];
    affine_ = Table<W>::empty({3, shape.channels});
    const FoldAffine<T> fold{statistics_,     weight.data(),   bias.data(),
                             row(affine_, 0), row(affine_, 1), row(affine_, 2)};
    const Range own{x.offset()[1], x.offset()[1] + shape.channels};
    if (from_batch_) {
      measure(context, x, shape, fold, own);
    } else {
      const FromRunningStatistics<W> fixed{running_mean_.data(), running_var_.data(), options_.eps,
                                           all_statistics_->data()};
      D::for_each(all_channels, InTurn{fixed, fold, own});
    }
    normalize(context, y, x, residual...);
    x_ = x;
  }

  void backward(const OpContext& context, const X& dy, X& dx, Channels& dweight, Channels& dbias,
                Residual&... dresidual) const {
    const ChannelShape shape = channel_shape(dy);
    const W* center = row(affine_, 0);
    auto sums = Table<double>::empty({2, shape.channels});
    auto correction = Table<W>::empty({2, shape.channels});
    const double share = count_ > 0 ? 1 / static_cast<double>(count_) : 0;
    const FoldCorrection<W> fold{statistics_,       center, row(sums, 0), row(sums, 1), share, row(correction, 0),
                                 row(correction, 1)};
    const bool pools = dx && from_batch_;
    const bool alone = !pools || context.ranks_splitting(batch_axes()) == 1;
    const InTurn then{ParameterGradients<T>{statistics_, center, row(sums, 0), row(sums, 1), data_or_null<T>(dweight),
                                            data_or_null<T>(dbias)},
                      fold, Range{0, alone ? shape.channels : 0}};
    if constexpr (fused) {
      Kernels::template gradient_sums<T>(shape, gradient(dy), x_.data(), center, row(sums, 0), row(sums, 1), then);
    } else {
      Kernels::template gradient_sums<T>(shape, gradient(dy), x_.data(), center, row(sums, 0), row(sums, 1));
      D::for_each(shape.channels, then, channel_cost);
    }
    if (!dx && !(static_cast<bool>(dresidual) || ...)) return;

    if (pools) context.all_reduce(ReduceOp::sum, sums, batch_axes());
    if (!alone) D::for_each(shape.channels, fold);
    T* to_residual = nullptr;
    ((to_residual = data_or_null<T>(dresidual)), ...);
    Kernels::template input_gradient<T>(shape, gradient(dy), x_.data(), row(affine_, 1),
                                        {center, row(correction, 0), row(correction, 1)}, data_or_null<T>(dx),
                                        to_residual);
  }

 private:
  template <class Rows>
  static auto row(Rows& table, std::int64_t index) {
    return table.data() + index * table.shape()[1];
  }

  /// Any dense format is [outer, channels, inner].
  static ChannelShape channel_shape(const X& x) {
    ChannelShape shape{1, x.shape()[1], 1};
    std::int64_t* side = &shape.outer;
    for (const int axis : F::order) {
      if (axis == 1) {
        side = &shape.inner;
      } else {
        *side *= x.shape()[axis];
      }
    }
    return shape;
  }

  /// The axes along which the ranks pool their statistics.
  [[nodiscard]] AxisSet batch_axes() const { return options_.sync ? ~axis_set(1) : 0; }

  /// Finds the statistics, and has `fold` make the forward map of the `own` channels.
  void measure(const OpContext& context, const X& x, const ChannelShape& shape, const FoldAffine<T>& fold, Range own) {
    const std::int64_t channels = x.global_shape()[1];
    const std::int64_t own_count = shape.outer * shape.inner;
    count_ = options_.sync && channels > 0 ? x.global_shape().numel() / channels : own_count;
    require(count_ != 1, "batch_norm: training needs more than one value a channel, but the input is ",
            options_.sync ? x.global_shape() : x.shape(), ". Use a larger batch, or eval()");

    // Channels that other ranks hold have a count of 0 here. Every rank keeps the running statistics of all.
    auto moments = Table<double>::empty({3, channels});
    if (own.size() < channels) zero(moments);
    const auto merge = [&](const double* all, std::int64_t ranks) {
      return InTurn{MergeMoments<W>{all, ranks, channels, options_.eps, options_.momentum,
                                    cumulative_ ? batches_.data() : nullptr, data_or_null<W>(running_mean_),
                                    data_or_null<W>(running_var_), all_statistics_->data()},
                    fold, own};
    };
    const AxisSet axes = batch_axes() | (running_mean_ ? axis_set(1) : 0);
    const bool alone = own.size() == channels && context.ranks_splitting(axes) == 1;
    if (alone) context.all_reduce(ReduceOp::sum, moments, axes);  // It sends nothing, but a guard may refuse it.
    const InTurn then{StoreCount{row(moments, 0) + own.begin, static_cast<double>(own_count)}, merge(moments.data(), 1),
                      Range{0, alone ? channels : 0}};
    double* mean = row(moments, 1) + own.begin;
    double* squares = row(moments, 2) + own.begin;
    if constexpr (fused) {
      Kernels::template moments<T>(shape, x.data(), mean, squares, then);
    } else {
      Kernels::template moments<T>(shape, x.data(), mean, squares);
      D::for_each(shape.channels, then, channel_cost);
    }
    if (alone) return;
    if (std::cmp_less_equal(context.ranks_splitting(axes), small_group)) {
      const auto all = context.all_gather(moments, axes);
      return D::for_each(channels, merge(all.data(), all.shape()[0]));
    }
    auto totals = Table<double>::empty({2, channels});
    D::for_each(channels, WeighMean{moments.data(), channels, totals.data()});
    context.all_reduce(ReduceOp::sum, totals, axes);
    D::for_each(channels, CenterMoments{totals.data(), channels, moments.data()});
    context.all_reduce(ReduceOp::sum, moments, axes);
    D::for_each(channels, merge(moments.data(), 1));
  }

  void normalize(const OpContext& context, X& y, const X& x, const Residual&... residual) {
    const ChannelShape shape = channel_shape(x);
    const T* addend = data_or_null<T>(residual...);
    // An empty batch must not dilute a cumulative average.
    const bool counts = batches_ && (options_.sync ? x.global_shape().numel() : x.size()) > 0;
    std::int64_t* batches = counts ? batches_.data() : nullptr;
    const bool saves = options_.relu && context.needs_gradient();
    if constexpr (fused) {
      if (saves) mask_ = std::make_unique<Mask>(ceil_div(x.size(), 8));
      Kernels::template normalize<T>(shape, x.data(), affine(), addend, options_.relu, y.data(), mask(), batches);
    } else {
      if (saves && has_residual && Kernels::template masks<T>(shape)) mask_ = std::make_unique<Mask>(x.size() / 8);
      Kernels::template normalize<T>(shape, x.data(), affine(), addend, options_.relu, y.data(), mask());
      if (counts) D::for_each(1, CountBatch{batches});
      if (saves && has_residual && !mask_) {
        y_ = y;
      } else if (context.needs_gradient()) {
        offer_recipe(context, y, x, residual...);
      }
    }
  }

  /// A residual needs one of its own, as a normalised shortcut has, whose operands backward is to read anyway.
  void offer_recipe([[maybe_unused]] const OpContext& context, const X& y, const X& x, const Residual&... residual) {
    std::shared_ptr<const Recipe> shortcut;
    ((shortcut = context.needs_gradient(3) ? array_ptr_of(residual)->storage->recipe() : nullptr), ...);
    if (has_residual && !(shortcut && shortcut->is_one_pass())) return;
    again_ = std::make_shared<NormalizeAgain<X>>(channel_shape(x), x, affine_, std::move(shortcut), options_.relu);
    array_ptr_of(y)->storage->set_recipe(again_);
  }

  [[nodiscard]] ChannelAffine<T> affine() const {
    return ChannelAffine<T>::in_rows(affine_.data(), affine_.shape()[1]);
  }
  [[nodiscard]] std::uint8_t* mask() const { return mask_ ? mask_->data() : nullptr; }

  [[nodiscard]] auto gradient(const X& dy) const {
    if constexpr (fused) {
      return MaskedGradient<T>{dy.data(), mask()};
    } else {
      return NormalizedGradient<T>{dy.data(), data_or_null<T>(y_),
                                   options_.relu && !has_residual ? affine() : ChannelAffine<T>{}, mask()};
    }
  }

  BatchNormOptions options_;
  bool from_batch_ = true;
  bool cumulative_ = false;
  Running running_mean_;
  Running running_var_;
  Shard<D, std::int64_t, Contiguous<0>> batches_;
  std::int64_t count_ = 0;  ///< The values behind each channel's statistics; 0 if those are the running ones.
  std::unique_ptr<Scratch<D, ChannelStatistics>> all_statistics_;
  const ChannelStatistics* statistics_ = nullptr;  ///< Of this rank's channels.
  Table<W> affine_;
  X x_;
  X y_;                         ///< After a ReLU, backward may need this,
  std::unique_ptr<Mask> mask_;  ///< or its bits.
  std::shared_ptr<const Recipe> again_;
};

template <class X, class... Residual>
using BatchNormFor = BatchNormOp<typename X::Device, typename X::Dtype, typename X::Format,
                                 std::conditional_t<true, ShardOf<X>, Residual>...>;

template <class X, class W, class B, class... Residual>
using BatchNormResult = OpResult<BatchNormFor<X, Residual...>, X, W, B, Residual...>;

}  // namespace detail

///@{
/// Normalises each channel of `x` [N, C, ...] over the other axes, then scales by `weight` [C] and adds `bias` [C]. On
/// a split batch this is SyncBatchNorm: uneven and empty shards give the one-device result.
template <AnyTensor X, AnyTensor W, AnyTensor B>
detail::BatchNormResult<X, W, B> batch_norm(const X& x, const W& weight, const B& bias,
                                            const BatchNormOptions& options = {}) {
  return apply(detail::BatchNormFor<X>(options), x, weight, bias);
}

template <AnyTensor X, AnyTensor W, AnyTensor B, AnyTensor S>
detail::BatchNormResult<X, W, B> batch_norm(const X& x, const W& weight, const B& bias,
                                            const RunningStatistics<S>& running, const BatchNormOptions& options = {}) {
  return apply(detail::BatchNormFor<X>(options, running), x, weight, bias);
}
///@}

///@{
/// `batch_norm(x, ...) + residual` in one pass, before the ReLU if the options ask for one.
template <AnyTensor X, AnyTensor R, AnyTensor W, AnyTensor B>
detail::BatchNormResult<X, W, B, R> batch_norm_add(const X& x, const R& residual, const W& weight, const B& bias,
                                                   const BatchNormOptions& options = {}) {
  return apply(detail::BatchNormFor<X, R>(options), x, weight, bias, residual);
}

template <AnyTensor X, AnyTensor R, AnyTensor W, AnyTensor B, AnyTensor S>
detail::BatchNormResult<X, W, B, R> batch_norm_add(const X& x, const R& residual, const W& weight, const B& bias,
                                                   const RunningStatistics<S>& running,
                                                   const BatchNormOptions& options = {}) {
  return apply(detail::BatchNormFor<X, R>(options, running), x, weight, bias, residual);
}
///@}

}  // namespace tessera
