#pragma once

#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

struct Scale {
  double factor;
  TESSERA_HOST_DEVICE double operator()(double x) const { return x * factor; }
};

/// A sum over a split axis is a partial sum, so it sends nothing. A mean divides by the global count. `Pass` is the
/// kernel that passes an element on.
template <class D, class T, class Axes, bool Mean, class Pass = Identity>
class Sum {
  using X = Shard<D, T, typename Axes::From>;
  using Y = Shard<D, std::conditional_t<FloatDtype<T>, T, std::int64_t>, typename Axes::Format>;

 public:
  static constexpr std::string_view name = Mean ? "mean" : "sum";
  static constexpr bool floating_only = Mean;

  static constexpr Signatures<1> signatures() {
    return Axes::signatures(sbp::partial_sum).add({sbp::partial_sum}, sbp::partial_sum);
  }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<X::axes>& x) const { return Axes::shape(x); }

  /// Axis 0 is that of the samples. A mean within each sample, such as pooling, does not depend on their number.
  [[nodiscard]] std::int64_t mean_count(const Shape<X::axes>& x) const
    requires(Mean && contains(Axes::over, 0))
  {
    return Axes::terms(x);
  }

  void forward(const OpContext& /*context*/, Y& y, const X& x) const {
    if constexpr (!Mean) {
      reduce_elements<ReduceOp::sum>(Pass{}, Axes::aligned(y), x);
    } else if (Axes::terms(x.global_shape()) == 0) {
      map_elements(Constant<Wide<T>>{std::numeric_limits<Wide<T>>::quiet_NaN()}, y);
    } else {
      reduce_elements<ReduceOp::sum>(share_of(x), Axes::aligned(y), x);
    }
  }

  void backward(const OpContext& /*context*/, const Y& dy, X& dx) const {
    if constexpr (Mean) {
      Y each = Y::empty(dy.shape());
      map_elements(share_of(dx), each, dy);
      copy_into(dx, Axes::aligned(each));
    } else {
      map_elements(Pass{}, dx, Axes::aligned(dy));
    }
  }

 private:
  static Scale share_of(const X& x) { return {1 / static_cast<double>(Axes::terms(x.global_shape()))}; }
};

template <class X, bool Mean, bool Keep, int... Axes>
using SumFor = Sum<typename X::Device, typename X::Dtype, Reducing<X, Keep, Axes...>, Mean>;

}  // namespace detail

/// The sum over `Axes`, or over all. Integers and `bool` add up as `int64_t`.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::SumFor<X, false, sizeof...(Keep) == 1, Axes...>, X> sum(const X& x, Keep... /*keepdim*/) {
  return apply(detail::SumFor<X, false, sizeof...(Keep) == 1, Axes...>(), x);
}

/// The mean over `Axes`, or over all.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::SumFor<X, true, sizeof...(Keep) == 1, Axes...>, X> mean(const X& x, Keep... /*keepdim*/) {
  return apply(detail::SumFor<X, true, sizeof...(Keep) == 1, Axes...>(), x);
}

}  // namespace tessera
