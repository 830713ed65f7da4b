#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/core/step_watch.hpp>
#include <tessera/op/deferred_check.hpp>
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

/// The target distribution over classes, with the class weights folded in.
template <class T>
struct Targets {
  const T* weights;  ///< Of all classes, or null.
  std::int64_t classes;
  CrossEntropyOptions options;

  [[nodiscard]] TESSERA_HOST_DEVICE double weight(std::int64_t c) const {
    return weights != nullptr ? static_cast<double>(widen(weights[c])) : 1;
  }

  /// `value`, a log-probability forward and the loss's gradient backward, times the derivative of the loss by the
  /// log-probability of class `c`. A class with no share adds nothing, even at a logit of -infinity.
  TESSERA_HOST_DEVICE double operator()(double value, std::int64_t c, std::int64_t label, double total_weight) const {
    const double smoothing = options.label_smoothing;
    const double share = (c == label ? 1 - smoothing : 0) + smoothing / static_cast<double>(classes);
    if (label == options.ignore_index || share == 0 || total_weight == 0) return 0;
    return -value * share * weight(c) / total_weight;
  }
};

template <class T>
struct LabelWeight {
  Targets<T> targets;
  TESSERA_HOST_DEVICE double operator()(std::int64_t label) const {
    return label == targets.options.ignore_index || label < 0 || label >= targets.classes ? 0 : targets.weight(label);
  }
};

struct PositionIfBadLabel {
  static constexpr std::int64_t none = Combine<ReduceOp::min, std::int64_t>::identity;
  std::int64_t classes;
  std::int64_t ignored;
  TESSERA_HOST_DEVICE std::int64_t operator()(std::int64_t label, std::int64_t position) const {
    return label != ignored && (label < 0 || label >= classes) ? position : none;
  }
};

struct LabelAt {
  TESSERA_HOST_DEVICE std::int64_t operator()(std::int64_t label, std::int64_t position, std::int64_t wanted) const {
    return position == wanted ? label : 0;
  }
};

/// The loss from log-probabilities. It is linear in them, so split classes give a partial sum. A mean divides by the
/// weight of the labels on all ranks, which takes one all-reduce of one number.
template <Reduction R, class D, class T, class F, class... Weight>
class NegativeLogLikelihood {
  static_assert(F::axes >= 2, "cross_entropy needs logits [N, C, ...]. Use unsqueeze<0>(x) for one sample.");
  using X = Shard<D, T, F>;
  using Labels = Shard<D, std::int64_t, Contiguous<F::axes - 1>>;
  using Y = Shard<D, T, Contiguous<R == Reduction::none ? F::axes - 1 : 0>>;
  using Total = Shard<D, double, Contiguous<0>>;
  static constexpr std::size_t arity = 2 + sizeof...(Weight);
  static constexpr AxisSet class_axis = axis_bit(1);

 public:
  static constexpr std::string_view name = "cross_entropy";
  static constexpr AxisSet reduces_across = R == Reduction::mean ? ~class_axis : 0;

  explicit NegativeLogLikelihood(const CrossEntropyOptions& options) : options_(options) {
    require(options.label_smoothing >= 0 && options.label_smoothing <= 1, "cross_entropy: label_smoothing is ",
            options.label_smoothing, ". Give 0 to 1");
    note_number(options.label_smoothing);
  }

  static constexpr Signatures<arity> signatures() {
    Signatures<3> list;
    for (int axis = 0; axis < F::axes; ++axis) {
      const AxisSbp labels = axis == 1 ? sbp::broadcast : sbp::split(axis == 0 ? 0 : axis - 1);
      list.add({sbp::split(axis), labels, sbp::broadcast},
               R == Reduction::none && axis != 1 ? labels : sbp::partial_sum);
    }
    return first_operands<arity>(list);
  }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<F::axes>& x, const Shape<Labels::axes>& labels,
                                     const Shape<Weight::axes>&... weight) const {
    const Shape<Labels::axes> samples = ReducedAxes<F, class_axis, false>::shape(x);
    require(labels == samples, "cross_entropy: logits ", x, " need labels ", samples, ", not ", labels);
    (require(weight[0] == x[1], "cross_entropy: logits ", x, " need ", x[1], " class weights, not ", weight), ...);
    return Dims(labels).as_shape<Y::axes>();
  }

  void forward(const OpContext& context, Y& y, const X& log_probabilities, const Labels& labels,
               const Weight&... weight) {
    classes_ = log_probabilities.global_shape()[1];
    check_range(labels);
    labels_ = labels;
    ((weight_ = weight), ...);
    total_weight_ = Total::empty({});
    if constexpr (R == Reduction::mean) {
      reduce_elements<ReduceOp::sum>(LabelWeight<T>{targets()}, total_weight_, labels);
      context.all_reduce(ReduceOp::sum, total_weight_, ~class_axis);
    } else {
      map_elements(Constant<double>{1}, total_weight_);
    }
    reduce_elements<ReduceOp::sum>(targets(), aligned(y), log_probabilities, log_probabilities.positions(class_axis),
                                   aligned(labels), total_weight_);
  }

  [[nodiscard]] Total mean_count(const OpContext& /*context*/) const
    requires(R == Reduction::mean)
  {
    return total_weight_;
  }

  void backward(const OpContext& /*context*/, const Y& dy, X& dx, Labels& /*none*/, Weight&... /*none*/) const {
    map_elements(targets(), dx, aligned(dy), dx.positions(class_axis), aligned(labels_), total_weight_);
  }

 private:
  template <class S>
  static auto aligned(S& per_sample) {
    return per_sample.view().unsqueeze(S::axes > 0 ? class_axis : 0);
  }

  [[nodiscard]] Targets<T> targets() const { return {data_or_null<T>(weight_), classes_, options_}; }

  void check_range(const Labels& labels) const {
    const PositionIfBadLabel find{classes_, options_.ignore_index};
    const DeferredCheck<D, std::int64_t, 2> found;
    reduce_elements<ReduceOp::min>(find, found[0], labels, labels.positions());
    reduce_elements<ReduceOp::sum>(LabelAt{}, found[1], labels, labels.positions(), found[0]);
    found.check([find](const std::int64_t* bad) {
      require(bad[0] == PositionIfBadLabel::none, "cross_entropy: label ", bad[1], " at position ", bad[0],
              " is out of range for ", find.classes, " classes. Use 0 to ", find.classes - 1, ", or the ignore_index ",
              find.ignored);
    });
  }

  CrossEntropyOptions options_;
  std::int64_t classes_ = 0;
  Labels labels_;
  Shard<D, T, Contiguous<1>> weight_;
  Total total_weight_;
};

template <Reduction R, class X, class... Weight>
using LikelihoodFor = NegativeLogLikelihood<
    R, typename X::Device, typename X::Dtype, typename X::Format,
    std::conditional_t<true, Shard<typename X::Device, typename X::Dtype, Contiguous<1>>, Weight>...>;

template <Reduction R, class X, class L, class... Weight>
using CrossEntropyResult = OpResult<LikelihoodFor<R, X, Weight...>, OpResult<SoftmaxFor<X, 1, true>, X>, L, Weight...>;

}  // namespace detail

/// The cross-entropy of `logits` [N, C, ...] and `int64_t` `labels` [N, ...]. A mean over no labels is 0, not NaN.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor L>
detail::CrossEntropyResult<R, X, L> cross_entropy(const X& logits, const L& labels,
                                                  const CrossEntropyOptions& options = {}) {
  return apply(detail::LikelihoodFor<R, X>(options), log_softmax<1>(logits), labels);
}

/// With a `weight` [C] for each class, which gets no gradient. A mean divides by the labels' total weight.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor L, AnyTensor W>
detail::CrossEntropyResult<R, X, L, W> cross_entropy(const X& logits, const L& labels, const W& weight,
                                                     const CrossEntropyOptions& options = {}) {
  return apply(detail::LikelihoodFor<R, X, W>(options), log_softmax<1>(logits), labels, detach(weight));
}

}  // namespace tessera
