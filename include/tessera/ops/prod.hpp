#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tessera/device/loops/lanes.hpp>
#include <tessera/device/loops/terms.hpp>
#include <tessera/ops/detail/added_up.hpp>
#include <tessera/ops/detail/axes.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

struct OneForZero {
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return math::where(x == 0, T(1), x);
  }
};

struct CountOfZero {
  template <class T>
  TESSERA_FORMULA T operator()(const T& x) const {
    return math::where(x == 0, T(1), T(0));
  }
};

/// dy times the product of the other elements, from that of all which are not 0.
struct OtherFactors {
  template <class T>
  TESSERA_FORMULA T operator()(const T& x, const T& product, const T& zeros, const T& dy) const {
    return math::where(zeros > CountOfZero{}(x), T(0), dy * (product / OneForZero{}(x)));
  }
};

/// Over a split axis the ranks exchange one value for each result, which is `Broadcast`.
template <class D, class T, class Axes>
class Prod {
  using X = Shard<D, T, typename Axes::From>;
  using Y = Shard<D, std::conditional_t<FloatDtype<T>, T, std::int64_t>, typename Axes::Format>;
  using Values = Shard<D, Wide<typename Y::Dtype>, typename Axes::Format>;

 public:
  static constexpr std::string_view name = "prod";
  static constexpr AxisSet reduces_across = Axes::over;

  static constexpr Signatures<1> signatures() { return Axes::signatures(sbp::broadcast); }
  [[nodiscard]] Shape<Y::axes> shape(const Shape<X::axes>& x) const { return Axes::shape(x); }

  void forward(const OpContext& context, Y& y, const X& x) {
    x_ = x;
    copy_into(y, total<ReduceOp::product>(context, Element{}, y));
  }

  void backward(const OpContext& context, const Y& dy, X& dx) const {
    const Values product = total<ReduceOp::product>(context, Vectorized<OneForZero>{}, dy);
    const Values zeros = total<ReduceOp::sum>(context, Vectorized<CountOfZero>{}, dy);
    const Values whole = whole_gradient(context, dy, Axes::over);
    map_elements(Vectorized<OtherFactors>{}, dx, x_, Axes::aligned(product), Axes::aligned(zeros),
                 Axes::aligned(whole));
  }

 private:
  template <ReduceOp Op, class Kernel>
  [[nodiscard]] Values total(const OpContext& context, const Kernel& kernel, const Y& like) const {
    Values values = Values::empty(like.shape());
    reduce_elements<Op>(kernel, Axes::aligned(values), x_);
    context.all_reduce(Op, values, Axes::over);
    return values;
  }

  X x_;
};

template <class X, bool Keep, int... Axes>
using ProdFor = Prod<typename X::Device, typename X::Dtype, Reducing<X, Keep, Axes...>>;

}  // namespace detail

/// The product over `Axes`, or over all. Integers and `bool` multiply as `int64_t`.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::ProdFor<X, sizeof...(Keep) == 1, Axes...>, X> prod(const X& x, Keep... /*keepdim*/) {
  return apply(detail::ProdFor<X, sizeof...(Keep) == 1, Axes...>(), x);
}

}  // namespace tessera
