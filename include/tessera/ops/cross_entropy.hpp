#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tessera/device/softmax.hpp>
#include <tessera/ops/detail/added_up.hpp>
#include <tessera/ops/detail/cross_entropy_kernels.hpp>
#include <tessera/ops/detail/labels.hpp>
#include <tessera/ops/detail/soft_labels.hpp>
#include <tessera/ops/reduction.hpp>
#include <tessera/ops/softmax.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `cross_entropy`.
struct CrossEntropyOptions {
  /// Samples with this label add nothing, and do not count in a mean.
  std::int64_t ignore_index = -100;
  /// The share of the target, from 0 to 1, that is spread evenly over all classes.
  double label_smoothing = 0;
};

namespace detail {

/// It keeps the logits and two numbers a sample, and no probabilities. With split classes the ranks exchange those two,
/// and each adds up its own classes' terms, so the result is a partial sum. A mean divides by the weight of the labels
/// on all ranks, which takes one all-reduce of one number.
template <Reduction R, class Out, class D, class T, class F, class... Weight>
class CrossEntropy {
  static_assert(F::axes >= 2, "cross_entropy needs logits [N, C, ...]. Use unsqueeze<0>(x) for one sample.");
  static_assert(FloatDtype<T> || !FloatDtype<Out>, "This op needs a floating-point tensor. Use cast<float>(x) first.");
  using X = Shard<D, T, F>;
  using Labels = Shard<D, std::int64_t, Contiguous<F::axes - 1>>;
  using Y = Shard<D, Out, Contiguous<R == Reduction::none ? F::axes - 1 : 0>>;
  using Samples = Shard<D, Wide<T>, Contiguous<F::axes - 1>>;
  using Total = Shard<D, double, Contiguous<0>>;
  static constexpr std::size_t arity = 2 + sizeof...(Weight);
  static constexpr AxisSet class_axis = axis_set(1);

 public:
  static constexpr std::string_view name = "cross_entropy";
  static constexpr bool floating_only = true;
  static constexpr AxisSet reduces_across = R == Reduction::mean ? ~AxisSet{0} : class_axis;
  static constexpr bool reduces_in_backward = false;

  explicit CrossEntropy(const CrossEntropyOptions& options) : options_(options) {
    check_smoothing(options.label_smoothing);
  }

  static constexpr Signatures<arity> signatures() { return first_operands<arity>(label_signatures<R>(F::axes)); }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<F::axes>& x, const Shape<Labels::axes>& labels,
                                     const Shape<Weight::axes>&... weight) const {
    check_label_shapes(name, "logits", x, labels, weight...);
    return Dims(labels).as_shape<Y::axes>();
  }

  void forward(const OpContext& context, Y& y, const X& x, const Labels& labels, const Weight&... weight) {
    classes_ = x.global_shape()[1];
    check_labels(name, labels, classes_, options_.ignore_index);
    labels_ = labels;
    ((weight_ = weight), ...);
    // A copy that costs nothing unless the logits are changed in place before backward.
    if (context.needs_gradient()) x_ = X(lazy_copy(*array_ptr_of(x), array_ptr_of(x)->layout));
    total_weight_ = Total::empty({});
    if constexpr (R == Reduction::mean) {
      reduce_elements<ReduceOp::sum>(targets(x), total_weight_, labels);
      context.all_reduce(ReduceOp::sum, total_weight_, ~class_axis);
    } else {
      map_elements(Constant<double>{1}, total_weight_);
    }
    const Samples picked = measure(context, x);
    const Samples smoothed = options_.label_smoothing > 0 ? smoothed_terms(x) : picked;
    reduce_elements<ReduceOp::sum>(SampleLoss<T>{targets(x), total_weight_.data()}, y, labels, picked, largest_, total_,
                                   smoothed);
  }

  [[nodiscard]] Total mean_count(const OpContext& /*context*/) const
    requires(R == Reduction::mean)
  {
    return total_weight_;
  }

  void backward(const OpContext& /*context*/, const Y& dy, X& dx, Labels& /*none*/, Weight&... /*none*/) const {
    Total class_weight;
    if (sizeof...(Weight) > 0 && options_.label_smoothing > 0) class_weight = Total::empty({});
    if constexpr (sizeof...(Weight) > 0) {
      if (class_weight) reduce_elements<ReduceOp::sum>(Identity{}, class_weight, weight_);
    }
    const SampleSlopes<T, Out> slopes{targets(x_),
                                      labels_.data(),
                                      largest_.data(),
                                      total_.data(),
                                      dy.data(),
                                      R == Reduction::none ? 1 : 0,
                                      total_weight_.data(),
                                      data_or_null<double>(class_weight)};
    if constexpr (SoftmaxRows<D>::exists) {
      if (suits_rows(x_) && !class_weight)
        return SoftmaxRows<D>::loss_gradient(labels_.size(), x_.shape()[1], slopes, x_.data(), dx.data());
    }
    Samples gain = Samples::empty(labels_.shape()), spread = Samples::empty(labels_.shape());
    D::for_each(labels_.size(), StoreSlopes<T, Out>{slopes, gain.data(), spread.data()});
    map_elements(LogitGradient{}, dx, x_, aligned(largest_), aligned(gain), aligned(spread), weights<Weight>(x_)...);
    D::for_each(labels_.size(), LabelGradient<T, Out, F::axes>{slopes, layout(x_), x_.data(), dx.data()});
  }

 private:
  template <class S>
  static auto aligned(S& per_sample) {
    return per_sample.view().unsqueeze(class_axis);
  }

  static LogitLayout<F::axes> layout(const X& x) { return {x.shape(), x.strides()}; }

  [[nodiscard]] bool suits_rows(const X& x) const {
    return layout(x).is_rows && SoftmaxRows<D>::suits(labels_.size(), x.shape()[1]);
  }

  [[nodiscard]] Targets<T> targets(const X& x) const {
    const double smoothing = options_.label_smoothing;
    return {data_or_null<T>(weight_),
            classes_,
            options_.ignore_index,
            {x.offset()[1], x.offset()[1] + x.shape()[1]},
            1 - smoothing,
            smoothing > 0 ? smoothing / static_cast<double>(classes_) : 0};
  }

  /// Those of this rank's classes, as an operand beside `x`.
  template <class>
  [[nodiscard]] auto weights(const X& x) const {
    return along<D>(1, x.shape(), weight_.data() + x.offset()[1]);
  }

  /// Finds each sample's largest logit and its sum of exp(x - largest). Returns the logits of the labels.
  Samples measure(const OpContext& context, const X& x) {
    Samples picked = Samples::empty(labels_.shape());
    largest_ = Samples::empty(labels_.shape());
    total_ = Samples::empty(labels_.shape());
    const PickLabel<T, F::axes> pick{targets(x), layout(x), x.data(), labels_.data(), picked.data()};
    if (!measure_rows(context, x, pick)) {
      D::for_each(labels_.size(), pick);
      reduce_elements<ReduceOp::max>(Identity{}, aligned(largest_), x);
      context.all_reduce(ReduceOp::max, largest_, class_axis);
      reduce_elements<ReduceOp::sum>(ShiftedExp{}, aligned(total_), x, aligned(largest_));
    }
    context.all_reduce(ReduceOp::sum, total_, class_axis);
    return picked;
  }

  /// The same in one pass, up to the last all-reduce. False unless the device's kernels serve.
  bool measure_rows(const OpContext& context, const X& x, const PickLabel<T, F::axes>& pick) {
    if constexpr (SoftmaxRows<D>::exists) {
      if (!suits_rows(x)) return false;
      SoftmaxRows<D>::measure(labels_.size(), x.shape()[1], x.data(), largest_.data(), total_.data(), pick);
      if (context.ranks_splitting(class_axis) == 1) return true;
      const Samples own = std::exchange(largest_, Samples::empty(labels_.shape()));
      copy_into(largest_, own);
      context.all_reduce(ReduceOp::max, largest_, class_axis);
      map_elements(Rebase{}, total_, total_, own, largest_);
    }
    return SoftmaxRows<D>::exists;
  }

  /// The part of each sample's log-likelihood that smoothing gives to this rank's classes.
  [[nodiscard]] Samples smoothed_terms(const X& x) const {
    Samples log_total = Samples::empty(labels_.shape()), sums = Samples::empty(labels_.shape());
    map_elements(SoftmaxKernels<true>::Scale{}, log_total, total_);
    reduce_elements<ReduceOp::sum>(SmoothedTerm<Wide<T>>{static_cast<Wide<T>>(targets(x).even_share)}, aligned(sums), x,
                                   aligned(largest_), aligned(log_total), weights<Weight>(x)...);
    return sums;
  }

  CrossEntropyOptions options_;
  std::int64_t classes_ = 0;
  X x_;
  Labels labels_;
  Shard<D, T, Contiguous<1>> weight_;
  Samples largest_;
  Samples total_;
  Total total_weight_;
};

template <Reduction R, class Out, class X, class... Weight>
using CrossEntropyFor =
    CrossEntropy<R, std::conditional_t<std::is_void_v<Out>, typename X::Dtype, Out>, typename X::Device,
                 typename X::Dtype, typename X::Format,
                 std::conditional_t<true, Shard<typename X::Device, typename X::Dtype, Contiguous<1>>, Weight>...>;

/// Logits that are a partial sum are added up first, as for `log_softmax`, whatever the other operands are.
template <AnyTensor X>
auto whole_logits(const X& logits) {
  return added_up("cross_entropy", logits);
}

template <Reduction R, class Out, class X, class L, class... Weight>
using CrossEntropyResult =
    OpResult<CrossEntropyFor<R, Out, X, Weight...>, decltype(whole_logits(std::declval<const X&>())), L, Weight...>;

template <class Out>
concept LossDtype = std::is_void_v<Out> || FloatDtype<Out>;

}  // namespace detail

/// The cross-entropy of `logits` [N, C, ...] and `int64_t` `labels` [N, ...]. A mean over no labels is 0, not NaN.
/// It has the logits' dtype unless `Out` names another: `cross_entropy<Reduction::mean, float>` of 16-bit logits is as
/// accurate as casting them first, without the copy.
template <Reduction R = Reduction::mean, detail::LossDtype Out = void, AnyTensor X, AnyTensor L>
  requires(!detail::SoftLabels<L, X>)
detail::CrossEntropyResult<R, Out, X, L> cross_entropy(const X& logits, const L& labels,
                                                       const CrossEntropyOptions& options = {}) {
  return apply(detail::CrossEntropyFor<R, Out, X>(options), detail::whole_logits(logits), labels);
}

/// With a `weight` [C] for each class, which gets no gradient. A mean divides by the labels' total weight.
template <Reduction R = Reduction::mean, detail::LossDtype Out = void, AnyTensor X, AnyTensor L, AnyTensor W>
  requires(!detail::SoftLabels<L, X>)
detail::CrossEntropyResult<R, Out, X, L, W> cross_entropy(const X& logits, const L& labels, const W& weight,
                                                          const CrossEntropyOptions& options = {}) {
  return apply(detail::CrossEntropyFor<R, Out, X, W>(options), detail::whole_logits(logits), labels, detach(weight));
}

///@{
/// With soft labels: `targets` has the shape of `logits`, holds the probabilities of the classes, and may require a
/// gradient. A mean divides by the number of samples, also with a `weight` [C]. All operands are cast to `Out`, if
/// given.
template <Reduction R = Reduction::mean, detail::LossDtype Out = void, AnyTensor X, AnyTensor L>
  requires detail::SoftLabels<L, X>
auto cross_entropy(const X& logits, const L& targets, const CrossEntropyOptions& options = {}) {
  return detail::soft_cross_entropy<R, Out>(options.ignore_index, options.label_smoothing, logits, targets);
}

template <Reduction R = Reduction::mean, detail::LossDtype Out = void, AnyTensor X, AnyTensor L, AnyTensor W>
  requires detail::SoftLabels<L, X>
auto cross_entropy(const X& logits, const L& targets, const W& weight, const CrossEntropyOptions& options = {}) {
  return detail::soft_cross_entropy<R, Out>(options.ignore_index, options.label_smoothing, logits, targets,
                                            detach(weight));
}
///@}

}  // namespace tessera
