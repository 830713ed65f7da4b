#pragma once

#include <cmath>
#include <string_view>

#include <tessera/op/kernels.hpp>
#include <tessera/ops/detail/pointwise_loss.hpp>
#include <tessera/ops/fuse.hpp>
#include <tessera/ops/reduction.hpp>

// Losses whose terms are one fused function of an input and a target of the same shape.

namespace tessera {

/// For `kl_div`.
struct KlDivOptions {
  bool log_target = false;  ///< The target holds log-probabilities, as the input does.
};

/// PyTorch's `pos_weight`: what `binary_cross_entropy_with_logits` multiplies the terms of positive targets by.
template <AnyTensor W>
struct PositiveWeight {
  W weight;  ///< It broadcasts to the logits, and so usually has one value for each class of the last axis.
};
/// \cond
template <AnyTensor W>
PositiveWeight(W) -> PositiveWeight<W>;
/// \endcond

namespace detail {

struct AbsoluteError : Branchless {
  static constexpr std::string_view name = "l1_loss";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x, const T& target) const {
    return abs(x - target);
  }
};

/// A target of 0 adds nothing, whatever the input.
template <bool LogTarget>
struct Divergence : Branchless {
  static constexpr std::string_view name = "kl_div";
  template <class T>
  TESSERA_FORMULA T operator()(const T& x, const T& target) const {
    if constexpr (LogTarget) {
      return where(target == -INFINITY, 0, exp(target) * (target - x));
    } else {
      return where(target == 0, 0, target * (log(target) - x));
    }
  }
};

/// Each side is a `softplus` of its own, so that neither is a difference of large numbers.
struct BinaryCrossEntropy : Branchless {
  static constexpr std::string_view name = "binary_cross_entropy_with_logits";
  template <class T, class... Weight>
  TESSERA_FORMULA T operator()(const T& x, const T& target, const Weight&... weight) const {
    return (term(x, target, 1 - target) * ... * weight);
  }

  template <class T>
  TESSERA_FORMULA static T term(const T& x, const T& positive, const T& negative) {
    const auto small = math::decay(x.value), shared = math::log1p_of_fraction(small), inverse = 1 / (1 + small);
    const T near = x.chain(shared, where(x < 0, 1, -1).value * (small * inverse));
    const T far = x.chain(shared + math::abs(x.value), where(x < 0, -1, 1).value * inverse);
    const T wrong = where(x < 0, positive, negative);
    return where(x < 0, negative, positive) * near + where(wrong == 0 && isinf(x), 0, wrong * far);
  }
};

struct BalancedBinaryCrossEntropy : BinaryCrossEntropy {
  template <class T, class... Weight>
  TESSERA_FORMULA T operator()(const T& x, const T& target, const T& positive_weight, const Weight&... weight) const {
    return (term(x, target * positive_weight, 1 - target) * ... * weight);
  }
};

template <Reduction R, class Fn, class X, class Y, class... Weight>
auto fused_loss(const X& input, const Y& target, const Weight&... weight) {
  check_same_shape(Fn::name, input, target);
  (require(broadcast_shape({input.shape(), weight.shape()}) == Dims(input.shape()), Fn::name, ": a weight of ",
           weight.shape(), " does not broadcast to the input's ", input.shape(),
           ". From the last axis on, its extents must be equal or 1"),
   ...);
  return reduce_loss<R>(fuse(Fn{}, input, target, detach(weight)...));
}

}  // namespace detail

/// The absolute differences of two tensors of one shape.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor Y>
auto l1_loss(const X& input, const Y& target) {
  return detail::fused_loss<R, detail::AbsoluteError>(input, target);
}

/// The terms `target * (log(target) - input)` of the Kullback-Leibler divergence, where `input` holds
/// log-probabilities. `Reduction::batchmean` gives the mean divergence of the samples; the default is PyTorch's, a mean
/// of all terms.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor Y>
auto kl_div(const X& input, const Y& target, const KlDivOptions& options = {}) {
  return options.log_target ? detail::fused_loss<R, detail::Divergence<true>>(input, target)
                            : detail::fused_loss<R, detail::Divergence<false>>(input, target);
}

///@{
/// The cross-entropy of `sigmoid(logits)` and `targets` from 0 to 1, of one shape. It is accurate for logits of any
/// size. A `weight` multiplies each term. Weights broadcast to the logits and get no gradient, and a mean is over all
/// terms.
template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor Y, AnyTensor... W>
  requires(sizeof...(W) <= 1)
auto binary_cross_entropy_with_logits(const X& logits, const Y& targets, const W&... weight) {
  return detail::fused_loss<R, detail::BinaryCrossEntropy>(logits, targets, weight...);
}

template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor Y, AnyTensor P>
auto binary_cross_entropy_with_logits(const X& logits, const Y& targets, const PositiveWeight<P>& positive) {
  return detail::fused_loss<R, detail::BalancedBinaryCrossEntropy>(logits, targets, positive.weight);
}

template <Reduction R = Reduction::mean, AnyTensor X, AnyTensor Y, AnyTensor W, AnyTensor P>
auto binary_cross_entropy_with_logits(const X& logits, const Y& targets, const W& weight,
                                      const PositiveWeight<P>& positive) {
  return detail::fused_loss<R, detail::BalancedBinaryCrossEntropy>(logits, targets, positive.weight, weight);
}
///@}

}  // namespace tessera
