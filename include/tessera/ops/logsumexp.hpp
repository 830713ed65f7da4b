#pragma once

#include <cmath>
#include <string_view>

#include <tessera/device/loops/lanes_exponential.hpp>
#include <tessera/device/loops/terms.hpp>
#include <tessera/ops/detail/added_up.hpp>
#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/softmax.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// An infinite largest value is the result as it stands.
struct PlusLog {
  template <class T>
  TESSERA_FORMULA T operator()(const T& largest, const T& total) const {
    return math::where(math::abs(largest) == INFINITY, largest, largest + math::log(total));
  }
};

struct OverTotal {
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T dy, T total) const {
    return dy / total;
  }
};

/// Over a split axis the ranks exchange two values for each result, which is `Broadcast`.
template <class D, class T, class Axes>
class LogSumExp {
  using X = Shard<D, T, typename Axes::From>;
  using Y = Shard<D, T, typename Axes::Format>;
  using Values = Shard<D, Wide<T>, typename Axes::Format>;

 public:
  static constexpr std::string_view name = "logsumexp";
  static constexpr bool floating_only = true;
  static constexpr AxisSet reduces_across = Axes::over;

  static constexpr Signatures<1> signatures() { return Axes::signatures(sbp::broadcast); }
  [[nodiscard]] Shape<Y::axes> shape(const Shape<X::axes>& x) const { return Axes::shape(x); }

  void forward(const OpContext& context, Y& y, const X& x) {
    x_ = x;
    largest_ = Values::empty(y.shape()), total_ = Values::empty(y.shape());
    reduce_elements<ReduceOp::max>(Element{}, Axes::aligned(largest_), x);
    context.all_reduce(ReduceOp::max, largest_, Axes::over);
    reduce_elements<ReduceOp::sum>(ShiftedExp{}, Axes::aligned(total_), x, Axes::aligned(largest_));
    context.all_reduce(ReduceOp::sum, total_, Axes::over);
    map_elements(Vectorized<PlusLog>{}, y, largest_, total_);
  }

  void backward(const OpContext& context, const Y& dy, X& dx) const {
    Values scale = whole_gradient(context, dy, Axes::over);
    map_elements(OverTotal{}, scale, scale, total_);
    map_elements(SoftmaxKernels<false>::Output{}, dx, x_, Axes::aligned(largest_), Axes::aligned(scale));
  }

 private:
  X x_;
  Values largest_, total_;
};

template <class X, bool Keep, int... Axes>
using LogSumExpFor = LogSumExp<typename X::Device, typename X::Dtype, Reducing<X, Keep, Axes...>>;

}  // namespace detail

/// `log(sum(exp(x)))` over `Axes`, or over all, which does not overflow.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::LogSumExpFor<X, sizeof...(Keep) == 1, Axes...>, X> logsumexp(const X& x, Keep... /*keepdim*/) {
  return apply(detail::LogSumExpFor<X, sizeof...(Keep) == 1, Axes...>(), x);
}

}  // namespace tessera
