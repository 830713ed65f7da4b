#pragma once

#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/where.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <class T>
struct FillIf {
  T value;
  TESSERA_HOST_DEVICE T operator()(T x, bool masked) const { return either(masked, value, x); }
};

/// The shape rule of an op whose `mask` broadcasts to `x`.
inline void check_mask(std::string_view op, const Dims& x, const Dims& mask) {
  const auto common = broadcast_shape({x, mask});
  require(common && *common == x, op, ": the mask ", mask, " does not broadcast to ", x,
          ". From the last axis on, its extents must be the tensor's or 1");
}

template <class X, class M>
using MaskFormatFor = FormatIf<M, M::axes <= X::axes, X::axes>;

template <class X, class MaskFormat>
struct MaskedFill {
  using T = Wide<typename X::Dtype>;
  using Mask = Shard<typename X::Device, bool, MaskFormat>;
  static constexpr std::string_view name = "masked_fill";
  static constexpr bool broadcasts = true;
  T value;
  Mask saved{};

  static constexpr Signatures<2> signatures() {
    return elementwise_signatures<2>({X::axes, Mask::axes}).add({sbp::partial_sum, sbp::broadcast}, sbp::partial_sum);
  }

  static Shape<X::axes> shape(const Shape<X::axes>& x, const Shape<Mask::axes>& mask) {
    check_mask(name, x, mask);
    return x;
  }

  void forward(const OpContext& context, X& y, const X& x, const Mask& mask) {
    map_elements(FillIf<T>{context.is_first_summand() ? value : T{}}, y, x, mask);
    saved = mask;
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Mask& /*none*/) const {
    map_elements(FillIf<T>{}, dx, dy, saved);
  }
};

template <class X, class M>
using MaskedFillFor = MaskedFill<ShardOf<X>, MaskFormatFor<X, M>>;

}  // namespace detail

/// `x` with `value` where the `bool` tensor `mask` holds. The mask broadcasts to the shape of `x`.
template <AnyTensor X, AnyTensor M, Number V>
OpResult<detail::MaskedFillFor<X, M>, X, M> masked_fill(const X& x, const M& mask, V value) {
  return apply(detail::MaskedFillFor<X, M>{kit::scalar_as<typename X::Dtype>("masked_fill", value)}, x, mask);
}

/// `masked_fill` in place.
template <AnyTensor X, AnyTensor M, Number V>
X& masked_fill_(X& x, const M& mask, V value) {
  return apply_(detail::MaskedFillFor<X, M>{kit::scalar_as<typename X::Dtype>("masked_fill_", value)}, x, mask);
}

}  // namespace tessera
