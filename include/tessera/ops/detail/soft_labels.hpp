#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/device/loops/terms.hpp>
#include <tessera/ops/cast.hpp>
#include <tessera/ops/detail/labels.hpp>
#include <tessera/ops/detail/per_channel.hpp>
#include <tessera/ops/detail/pointwise_loss.hpp>
#include <tessera/ops/fuse.hpp>
#include <tessera/ops/softmax.hpp>
#include <tessera/ops/sum.hpp>

// The cross-entropy with a probability for each class.

namespace tessera::detail {

template <class L, class X>
concept SoftLabels = FloatDtype<typename L::Dtype> && L::axes == X::axes;

/// As with hard labels, a class with no share adds nothing even at a logit of -infinity.
struct SoftLabelTerm : Branchless {
  static constexpr std::string_view name = "cross_entropy";
  double label_share = 1, even_share = 0;
  template <class T, class... Weight>
  TESSERA_FORMULA T operator()(const T& log_probability, const T& target, const Weight&... weight) const {
    const T share = ((target * label_share + even_share) * ... * weight);
    return where(share == 0 && log_probability == -INFINITY, 0, -share * log_probability);
  }
};

template <class Out, AnyTensor X>
auto cast_if_named(const X& x) {
  if constexpr (std::is_void_v<Out> || std::same_as<Out, typename X::Dtype>) {
    return x;
  } else {
    return cast<Out>(x);
  }
}

template <Reduction R, class Out, class X, class L, class... Weight>
auto soft_cross_entropy(std::int64_t ignore_index, double smoothing, const X& logits, const L& targets,
                        const Weight&... weight) {
  static_assert(X::axes >= 2, "cross_entropy needs logits [N, C, ...]. Use unsqueeze<0>(x) for one sample.");
  check_label_reduction<R>();
  check_smoothing(smoothing);
  check_same_shape("cross_entropy", logits, targets);
  check_class_weights("cross_entropy", "logits", logits.shape(), weight.shape()...);
  require(ignore_index < 0, "cross_entropy: soft labels have no ignore_index, but it is ", ignore_index,
          ". Give those samples targets of 0");
  const SoftLabelTerm term{{}, 1 - smoothing, smoothing / static_cast<double>(logits.shape()[1])};
  const auto terms = fuse(term, log_softmax<1>(cast_if_named<Out>(logits)), cast_if_named<Out>(targets),
                          per_channel<X::axes>(cast_if_named<Out>(weight))...);
  using Terms = decltype(terms);
  using OverClasses = Sum<typename X::Device, typename Terms::Dtype, Reducing<Terms, false, 1>, false, Element>;
  return reduce_loss<R>(apply(OverClasses{}, terms));
}

}  // namespace tessera::detail
