#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/tensor/op.hpp>

// Over a split axis these reduce across the ranks inside, and the result is `Broadcast`. A NaN beats every number.

namespace tessera {
namespace detail {

struct IsBest {
  template <class T>
  TESSERA_HOST_DEVICE bool operator()(T x, T best) const {
    return x == best || __builtin_isnan(static_cast<double>(x));
  }
};

struct ShareIfBest {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x, T best, T dy, std::int64_t ties) const {
    return IsBest{}(x, best) ? dy / static_cast<T>(ties) : T{0};
  }
};

struct PositionIfBest {
  template <class T>
  TESSERA_HOST_DEVICE std::int64_t operator()(T x, T best, std::int64_t position) const {
    return IsBest{}(x, best) ? position : Combine<ReduceOp::min, std::int64_t>::identity;
  }
};

template <ReduceOp Op, class D, class T, class Axes>
class Extremum {
  using X = Shard<D, T, typename Axes::From>;
  using Y = Shard<D, T, typename Axes::Format>;
  using Counts = Shard<D, std::int64_t, typename Axes::Format>;

 public:
  static constexpr std::string_view name = Op == ReduceOp::max ? "max" : "min";
  static constexpr AxisSet reduces_across = Axes::over;

  static constexpr Signatures<1> signatures() { return Axes::signatures(sbp::broadcast); }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<X::axes>& x, std::string_view op = name) const {
    require(Axes::terms(x) > 0, op, ": there is nothing to choose from along the reduced axes of ", x);
    return Axes::shape(x);
  }

  void forward(const OpContext& context, Y& y, const X& x) {
    reduce_elements<Op>(Identity{}, Axes::aligned(y), x);
    context.all_reduce(Op, y, Axes::over);
    x_ = x;
    y_ = y;
  }

  /// Equal values share the gradient, so it does not depend on which rank holds which.
  void backward(const OpContext& context, const Y& dy, X& dx) const {
    Counts ties = Counts::empty(dy.shape());
    reduce_elements<ReduceOp::sum>(IsBest{}, Axes::aligned(ties), x_, Axes::aligned(y_));
    context.all_reduce(ReduceOp::sum, ties, Axes::over);
    Y total = Y::empty(dy.shape());  // Where the result is `Broadcast`, `dy` is a partial sum.
    copy_into(total, dy);
    context.all_reduce(ReduceOp::sum, total, Axes::over);
    map_elements(ShareIfBest{}, dx, x_, Axes::aligned(y_), Axes::aligned(total), Axes::aligned(ties));
  }

 private:
  X x_;
  Y y_;
};

template <ReduceOp Op, class D, class T, class Axes>
class ArgExtremum {
  using Best = Extremum<Op, D, T, Axes>;
  using X = Shard<D, T, typename Axes::From>;
  using Y = Shard<D, std::int64_t, typename Axes::Format>;

 public:
  static constexpr std::string_view name = Op == ReduceOp::max ? "argmax" : "argmin";
  static constexpr AxisSet reduces_across = Axes::over;

  static constexpr Signatures<1> signatures() { return Best::signatures(); }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<X::axes>& x) const { return Best{}.shape(x, name); }

  void forward(const OpContext& context, Y& y, const X& x) const {
    auto best = Shard<D, T, typename Axes::Format>::empty(y.shape());
    Best{}.forward(context, best, x);
    reduce_elements<ReduceOp::min>(PositionIfBest{}, Axes::aligned(y), x, Axes::aligned(best), x.positions(Axes::over));
    context.all_reduce(ReduceOp::min, y, Axes::over);
  }
};

template <ReduceOp Op, class X, bool Keep, int... Axes>
using ExtremumFor = Extremum<Op, typename X::Device, typename X::Dtype, Reducing<X, Keep, Axes...>>;

template <ReduceOp Op, class X, bool Keep, int... Axes>
using ArgExtremumFor = ArgExtremum<Op, typename X::Device, typename X::Dtype, Reducing<X, Keep, Axes...>>;

}  // namespace detail

/// The largest value over `Axes`, or over all; PyTorch's `amax`.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::ExtremumFor<ReduceOp::max, X, sizeof...(Keep) == 1, Axes...>, X> max(const X& x, Keep... /*keepdim*/) {
  return apply(detail::ExtremumFor<ReduceOp::max, X, sizeof...(Keep) == 1, Axes...>(), x);
}

/// The least value over `Axes`, or over all; PyTorch's `amin`.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::ExtremumFor<ReduceOp::min, X, sizeof...(Keep) == 1, Axes...>, X> min(const X& x, Keep... /*keepdim*/) {
  return apply(detail::ExtremumFor<ReduceOp::min, X, sizeof...(Keep) == 1, Axes...>(), x);
}

/// The first position of the largest value, counted in row-major order over `Axes`, or over all.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::ArgExtremumFor<ReduceOp::max, X, sizeof...(Keep) == 1, Axes...>, X> argmax(const X& x,
                                                                                            Keep... /*keepdim*/) {
  return apply(detail::ArgExtremumFor<ReduceOp::max, X, sizeof...(Keep) == 1, Axes...>(), x);
}

/// The first position of the least value, counted as for `argmax`.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::ArgExtremumFor<ReduceOp::min, X, sizeof...(Keep) == 1, Axes...>, X> argmin(const X& x,
                                                                                            Keep... /*keepdim*/) {
  return apply(detail::ArgExtremumFor<ReduceOp::min, X, sizeof...(Keep) == 1, Axes...>(), x);
}

}  // namespace tessera
