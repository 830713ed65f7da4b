#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/scan.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// The function t -> slope * t + shift.
struct AffineStep {
  using Number = double;
  double slope, shift;

  TESSERA_HOST_DEVICE static AffineStep identity() { return {1, 0}; }
  [[nodiscard]] TESSERA_HOST_DEVICE AffineStep then(AffineStep next) const {
    return {slope * next.slope, next.of(shift)};
  }
  /// A slope that has overflowed does no harm at 0.
  [[nodiscard]] TESSERA_HOST_DEVICE double of(double t) const { return t == 0 ? shift : slope * t + shift; }
};

// The gradient of x[i] in a running product is the product before it times dy[i] + t[i + 1], where
// t[i] = x[i] (dy[i] + t[i + 1]). Nothing is divided, so zeros need no care.

template <class T>
struct ProductsBefore : Accumulate<ReduceOp::product, T, Wide<T>> {
  using Total = RunningTotal<ReduceOp::product, double>;
  TESSERA_HOST_DEVICE void write(std::int64_t at, Total before, Total /*after*/) const {
    this->y[at] = static_cast<Wide<T>>(before.value);
  }
};

template <class T>
struct ProductsAfter {
  using Total = AffineStep;
  const T* x;
  const T* dy;
  const Wide<T>* products_before;
  T* dx;

  [[nodiscard]] TESSERA_HOST_DEVICE Total read(std::int64_t at) const {
    return {convert<double>(x[at]), convert<double>(x[at]) * widen(dy[at])};
  }
  TESSERA_HOST_DEVICE void write(std::int64_t at, Total later, Total /*with_this*/) const {
    dx[at] = convert<T>(products_before[at] * (widen(dy[at]) + later.shift));
  }
};

template <ReduceOp Op, class D, class T, class F, int Axis>
class Cumulative {
  using X = Shard<D, T, F>;
  using Y = Shard<D, std::conditional_t<FloatDtype<T>, T, std::int64_t>, F>;
  static constexpr bool sums = Op == ReduceOp::sum;

 public:
  static constexpr std::string_view name = sums ? "cumsum" : "cumprod";
  static constexpr AxisSet gathers_across = axis_set(Axis);

  static constexpr Signatures<1> signatures() {
    return sums ? linear_signatures(F::axes) : elementwise_signatures<1>({F::axes});
  }
  [[nodiscard]] Shape<F::axes> shape(const Shape<F::axes>& x) const { return x; }

  void forward(const OpContext& context, Y& y, const X& x) {
    scan(context, Accumulate<Op, T, typename Y::Dtype>{x.data(), y.data()}, x, Axis);
    if constexpr (!sums) x_ = x;
  }

  void backward(const OpContext& context, const Y& dy, X& dx) const {
    if constexpr (sums) {
      scan(context, Accumulate<Op, T, T>{dy.data(), dx.data()}, dx, Axis, true);
    } else {
      auto before = Shard<D, Wide<T>, F>::empty(dx.shape());
      scan(context, ProductsBefore<T>{{x_.data(), before.data()}}, x_, Axis);
      scan(context, ProductsAfter<T>{x_.data(), dy.data(), before.data(), dx.data()}, x_, Axis, true);
    }
  }

 private:
  X x_;
};

template <ReduceOp Op, class X, int Axis>
using CumulativeFor = Cumulative<Op, typename X::Device, typename X::Dtype, typename X::Format, axis_of<Axis, X::axes>>;

}  // namespace detail

///@{
/// The running sums or products along `Axis`. They are kept in `double`, and integers and `bool` give `int64_t`. If the
/// axis is split it stays so, and the ranks exchange one total for each line.
template <int Axis, AnyTensor X>
OpResult<detail::CumulativeFor<ReduceOp::sum, X, Axis>, X> cumsum(const X& x) {
  return apply(detail::CumulativeFor<ReduceOp::sum, X, Axis>{}, x);
}

template <int Axis, AnyTensor X>
OpResult<detail::CumulativeFor<ReduceOp::product, X, Axis>, X> cumprod(const X& x) {
  return apply(detail::CumulativeFor<ReduceOp::product, X, Axis>{}, x);
}
///@}

}  // namespace tessera
