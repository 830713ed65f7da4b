#pragma once

#include <cmath>
#include <string_view>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/terms.hpp>
#include <tessera/ops/detail/added_up.hpp>
#include <tessera/ops/detail/axes.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `var` and `stddev`.
struct VarianceOptions {
  double correction = 1;  ///< The squares are divided by their number less this. With 0 it is the biased estimate.
};

namespace detail {

struct Deviation {
  template <class T>
  TESSERA_FORMULA T operator()(const T& x, const T& centre) const {
    return x - centre;
  }
};

/// Squares are measured from a `centre`, which is the mean as the elements' type can hold it.
struct VarianceSteps {
  double count, divisor;
  bool root;
};

struct CentreOfSum : VarianceSteps {
  TESSERA_HOST_DEVICE double operator()(double sum, double centre = 0) const { return sum / count - centre; }
};

struct SpreadOfSquares : VarianceSteps {
  TESSERA_HOST_DEVICE double operator()(double squares, double rest) const {
    const double about_mean = squares - count * rest * rest, variance = (about_mean < 0 ? 0 : about_mean) / divisor;
    return root ? std::sqrt(variance) : variance;
  }
};

struct SpreadSlope : VarianceSteps {
  TESSERA_HOST_DEVICE double operator()(double dy, double y) const {
    return root ? (y == 0 ? 0 : dy / (divisor * y)) : 2 * dy / divisor;
  }
};

struct SpreadGradient {
  template <class T>
  TESSERA_FORMULA T operator()(const T& x, const T& centre, const T& rest, const T& slope) const {
    return ((x - centre) - rest) * slope;
  }
};

/// Over a split axis the ranks exchange two totals for each result, which is `Broadcast`.
template <class D, class T, class Axes, bool Root>
class Variance {
  using X = Shard<D, T, typename Axes::From>;
  using Y = Shard<D, T, typename Axes::Format>;
  using Values = Shard<D, Wide<T>, typename Axes::Format>;
  using Totals = Shard<D, double, typename Axes::Format>;

 public:
  static constexpr std::string_view name = Root ? "stddev" : "var";
  static constexpr bool floating_only = true;
  static constexpr AxisSet reduces_across = Axes::over;

  explicit Variance(const VarianceOptions& options = {}) : correction_(options.correction) {}

  static constexpr Signatures<1> signatures() { return Axes::signatures(sbp::broadcast); }
  [[nodiscard]] Shape<Y::axes> shape(const Shape<X::axes>& x) const { return Axes::shape(x); }

  void forward(const OpContext& context, Y& y, const X& x) {
    x_ = x;
    centre_ = Values::empty(y.shape()), rest_ = Values::empty(y.shape()), y_ = Values::empty(y.shape());
    Totals totals = Totals::empty(y.shape());
    reduce_elements<ReduceOp::sum>(Element{}, Axes::aligned(totals), x);
    context.all_reduce(ReduceOp::sum, totals, Axes::over);
    map_elements(CentreOfSum{steps()}, centre_, totals);
    map_elements(CentreOfSum{steps()}, rest_, totals, centre_);
    reduce_elements<ReduceOp::sum>(Squared<Vectorized<Deviation>>{}, Axes::aligned(totals), x, Axes::aligned(centre_));
    context.all_reduce(ReduceOp::sum, totals, Axes::over);
    map_elements(SpreadOfSquares{steps()}, y_, totals, rest_);
    copy_into(y, y_);
  }

  void backward(const OpContext& context, const Y& dy, X& dx) const {
    Values slopes = whole_gradient(context, dy, Axes::over);
    map_elements(SpreadSlope{steps()}, slopes, slopes, y_);
    map_elements(Vectorized<SpreadGradient>{}, dx, x_, Axes::aligned(centre_), Axes::aligned(rest_),
                 Axes::aligned(slopes));
  }

 private:
  [[nodiscard]] VarianceSteps steps() const {
    const auto count = static_cast<double>(Axes::terms(x_.global_shape()));
    return {count, count <= correction_ ? 0 : count - correction_, Root};
  }

  double correction_;
  X x_;
  Values centre_, rest_, y_;
};

template <class X, bool Root, bool Keep, int... Axes>
using VarianceFor = Variance<typename X::Device, typename X::Dtype, Reducing<X, Keep, Axes...>, Root>;

}  // namespace detail

///@{
/// The variance over `Axes`, or over all. It is as accurate for data far from 0 as near it, and NaN for one value.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::VarianceFor<X, false, sizeof...(Keep) == 1, Axes...>, X> var(const X& x,
                                                                              const VarianceOptions& options = {},
                                                                              Keep... /*keepdim*/) {
  return apply(detail::VarianceFor < X, false, sizeof...(Keep) == 1, Axes... > (options), x);
}

template <int... Axes, AnyTensor X>
OpResult<detail::VarianceFor<X, false, true, Axes...>, X> var(const X& x, KeepDim keep) {
  return var<Axes...>(x, {}, keep);
}
///@}

///@{
/// The square root of `var`; PyTorch's `std`. Where it is 0, so is the gradient.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::VarianceFor<X, true, sizeof...(Keep) == 1, Axes...>, X> stddev(const X& x,
                                                                                const VarianceOptions& options = {},
                                                                                Keep... /*keepdim*/) {
  return apply(detail::VarianceFor < X, true, sizeof...(Keep) == 1, Axes... > (options), x);
}

template <int... Axes, AnyTensor X>
OpResult<detail::VarianceFor<X, true, true, Axes...>, X> stddev(const X& x, KeepDim keep) {
  return stddev<Axes...>(x, {}, keep);
}
///@}

}  // namespace tessera
