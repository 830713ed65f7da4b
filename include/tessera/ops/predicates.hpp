#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/elementwise.hpp>

// Questions about values, whose answers are tensors of `bool`.

namespace tessera {
namespace detail {

struct IsNan : Predicate {
  static constexpr std::string_view name = "isnan";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()([[maybe_unused]] T x) const {
    if constexpr (std::floating_point<T>) {
      return std::isnan(x);
    } else {
      return false;
    }
  }
};

struct IsInf : Predicate {
  static constexpr std::string_view name = "isinf";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()([[maybe_unused]] T x) const {
    if constexpr (std::floating_point<T>) {
      return std::abs(x) == INFINITY;
    } else {
      return false;
    }
  }
};

struct IsFinite : Predicate {
  static constexpr std::string_view name = "isfinite";
  template <class T>
  TESSERA_HOST_DEVICE bool operator()([[maybe_unused]] T x) const {
    if constexpr (std::floating_point<T>) {
      return std::abs(x) < INFINITY;
    } else {
      return true;
    }
  }
};

struct OneIfSet {
  template <class T>
  TESSERA_HOST_DEVICE std::uint8_t operator()(T x) const {
    return x != T{0} ? 1 : 0;
  }
};

/// It reduces bytes, which compilers vectorise where they do not `bool`. Over a split axis the ranks exchange one for
/// each result, which is `Broadcast`.
template <ReduceOp Op, class D, class T, class Axes>
struct AnyOrAll {
  using X = Shard<D, T, typename Axes::From>;
  using Y = Shard<D, bool, typename Axes::Format>;
  static constexpr std::string_view name = Op == ReduceOp::max ? "any" : "all";
  static constexpr AxisSet reduces_across = Axes::over;

  static constexpr Signatures<1> signatures() { return Axes::signatures(sbp::broadcast); }
  [[nodiscard]] Shape<Y::axes> shape(const Shape<X::axes>& x) const { return Axes::shape(x); }

  void forward(const OpContext& context, Y& y, const X& x) const {
    auto found = Shard<D, std::uint8_t, typename Axes::Format>::empty(y.shape());
    if constexpr (sizeof(T) == 1) {
      const Strided<D, const std::uint8_t*> bytes(x.shape(),
                                                  {reinterpret_cast<const std::uint8_t*>(x.data()), x.strides()});
      reduce_elements<Op>(Identity{}, Axes::aligned(found), bytes);
    } else {
      reduce_elements<Op>(OneIfSet{}, Axes::aligned(found), x);
    }
    context.all_reduce(Op, found, Axes::over);
    map_elements(OneIfSet{}, y, found);
  }
};

template <ReduceOp Op, class X, bool Keep, int... Axes>
using AnyOrAllFor = AnyOrAll<Op, typename X::Device, typename X::Dtype, Reducing<X, Keep, Axes...>>;

}  // namespace detail

///@{
/// Whether each element is NaN, is infinite, or is neither. Integers are all finite.
template <AnyTensor X>
kit::UnaryResult<detail::IsNan, X> isnan(const X& x) {
  return kit::unary<detail::IsNan>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::IsInf, X> isinf(const X& x) {
  return kit::unary<detail::IsInf>(x);
}

template <AnyTensor X>
kit::UnaryResult<detail::IsFinite, X> isfinite(const X& x) {
  return kit::unary<detail::IsFinite>(x);
}
///@}

///@{
/// Whether any or all elements over `Axes`, or of the whole tensor, are not 0. Of none, `any` is false and `all` true.
template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::AnyOrAllFor<ReduceOp::max, X, sizeof...(Keep) == 1, Axes...>, X> any(const X& x, Keep... /*keepdim*/) {
  return apply(detail::AnyOrAllFor<ReduceOp::max, X, sizeof...(Keep) == 1, Axes...>(), x);
}

template <int... Axes, AnyTensor X, class... Keep>
  requires kit::OptionalKeepDim<Keep...>
OpResult<detail::AnyOrAllFor<ReduceOp::min, X, sizeof...(Keep) == 1, Axes...>, X> all(const X& x, Keep... /*keepdim*/) {
  return apply(detail::AnyOrAllFor<ReduceOp::min, X, sizeof...(Keep) == 1, Axes...>(), x);
}
///@}

}  // namespace tessera
