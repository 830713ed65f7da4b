#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/ops/detail/cross_entropy_kernels.hpp>
#include <tessera/ops/detail/labels.hpp>
#include <tessera/ops/reduction.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `nll_loss`.
struct NllLossOptions {
  /// Samples with this label add nothing, and do not count in a mean.
  std::int64_t ignore_index = -100;
};

namespace detail {

/// A sample's loss is its label's log-probability times `factor`.
template <class T, int Axes>
struct LabelTerms {
  Targets<T> targets;
  LogitLayout<Axes> layout;
  const double* total_weight;

  [[nodiscard]] TESSERA_HOST_DEVICE double factor(std::int64_t label) const {
    return *total_weight == 0 ? 0 : -targets(label) / *total_weight;
  }
};

template <class T, int Axes>
struct LabelTerm : LabelTerms<T, Axes> {
  const T* x;
  TESSERA_HOST_DEVICE double operator()(std::int64_t label, std::int64_t sample) const {
    const std::int64_t column = this->targets.column(label);
    return column < 0 ? 0 : widen(x[this->layout.offset(sample, column)]) * this->factor(label);
  }
};

template <class T, int Axes>
struct LabelTermGradient : LabelTerms<T, Axes> {
  const std::int64_t* labels;
  const T* dy;
  std::int64_t dy_step;
  T* dx;
  TESSERA_HOST_DEVICE void operator()(std::int64_t sample) const {
    if (const std::int64_t column = this->targets.column(labels[sample]); column >= 0)
      dx[this->layout.offset(sample, column)] = convert<T>(widen(dy[sample * dy_step]) * this->factor(labels[sample]));
  }
};

/// A mean divides by the weight of the labels on all ranks, which takes one all-reduce of one number.
template <Reduction R, class D, class T, class F, class... Weight>
class NllLoss {
  static_assert(F::axes >= 2, "nll_loss needs log-probabilities [N, C, ...]. Use unsqueeze<0>(x) for one sample.");
  using X = Shard<D, T, F>;
  using Labels = Shard<D, std::int64_t, Contiguous<F::axes - 1>>;
  using Y = Shard<D, T, Contiguous<R == Reduction::none ? F::axes - 1 : 0>>;
  using Total = Shard<D, double, Contiguous<0>>;
  static constexpr std::size_t arity = 2 + sizeof...(Weight);

 public:
  static constexpr std::string_view name = "nll_loss";
  static constexpr bool floating_only = true;
  static constexpr AxisSet reduces_across = R == Reduction::mean ? ~axis_set(1) : 0;

  explicit NllLoss(const NllLossOptions& options = {}) : ignored_(options.ignore_index) {}

  static constexpr Signatures<arity> signatures() {
    check_label_reduction<R>();
    using sbp::broadcast, sbp::partial_sum;
    return first_operands<arity>(label_signatures<R>(F::axes).add({partial_sum, broadcast, broadcast}, partial_sum));
  }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<F::axes>& x, const Shape<Labels::axes>& labels,
                                     const Shape<Weight::axes>&... weight) const {
    check_label_shapes(name, "log-probabilities", x, labels, weight...);
    return Dims(labels).as_shape<Y::axes>();
  }

  void forward(const OpContext& context, Y& y, const X& x, const Labels& labels, const Weight&... weight) {
    check_labels(name, labels, x.global_shape()[1], ignored_);
    labels_ = labels;
    ((weight_ = weight), ...);
    total_weight_ = Total::empty({});
    if constexpr (R == Reduction::mean) {
      reduce_elements<ReduceOp::sum>(terms(x).targets, total_weight_, labels);
      context.all_reduce(ReduceOp::sum, total_weight_, reduces_across);
    } else {
      map_elements(Constant<double>{1}, total_weight_);
    }
    reduce_elements<ReduceOp::sum>(LabelTerm<T, F::axes>{terms(x), x.data()}, y, labels,
                                   offsets<D>(labels.shape(), labels.strides()));
  }

  [[nodiscard]] Total mean_count(const OpContext& /*context*/) const
    requires(R == Reduction::mean)
  {
    return total_weight_;
  }

  void backward(const OpContext& /*context*/, const Y& dy, X& dx, Labels& /*none*/, Weight&... /*none*/) const {
    zero(dx);
    D::for_each(labels_.size(), LabelTermGradient<T, F::axes>{terms(dx), labels_.data(), dy.data(),
                                                              R == Reduction::none ? 1 : 0, dx.data()});
  }

 private:
  [[nodiscard]] LabelTerms<T, F::axes> terms(const X& x) const {
    const Range held{x.offset()[1], x.offset()[1] + x.shape()[1]};
    return {{data_or_null<T>(weight_), x.global_shape()[1], ignored_, held, 1, 0},
            {x.shape(), x.strides()},
            total_weight_.data()};
  }

  std::int64_t ignored_;
  Labels labels_;
  Shard<D, T, Contiguous<1>> weight_;
  Total total_weight_;
};

template <Reduction R, class X, class... Weight>
using NllLossFor =
    NllLoss<R, typename X::Device, typename X::Dtype, typename X::Format,
            std::conditional_t<true, Shard<typename X::Device, typename X::Dtype, Contiguous<1>>, Weight>...>;

}  // namespace detail

/// Minus the `log_probabilities` [N, C, ...] of the `int64_t` `labels` [N, ...]. A mean over no labels is 0, not NaN.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor L>
OpResult<detail::NllLossFor<R, X>, X, L> nll_loss(const X& log_probabilities, const L& labels,
                                                  const NllLossOptions& options = {}) {
  return apply(detail::NllLossFor<R, X>(options), log_probabilities, labels);
}

/// With a `weight` [C] for each class, which gets no gradient. A mean divides by the labels' total weight.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor L, AnyTensor W>
OpResult<detail::NllLossFor<R, X, W>, X, L, W> nll_loss(const X& log_probabilities, const L& labels, const W& weight,
                                                        const NllLossOptions& options = {}) {
  return apply(detail::NllLossFor<R, X, W>(options), log_probabilities, labels, detach(weight));
}

}  // namespace tessera
