#pragma once

#include <string_view>

#include <tessera/device/gemm.hpp>
#include <tessera/ops/detail/bias.hpp>
#include <tessera/ops/detail/linear_products.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <class D, class T, int N, class... Bias>
class Linear {
  static_assert(N >= 1, "linear needs an axis of features. Use unsqueeze<0>(x) first.");
  using X = Shard<D, T, Contiguous<N>>;
  using Weight = Shard<D, T, Contiguous<2>>;
  static constexpr int last = N - 1;

 public:
  static constexpr std::string_view name = "linear";
  static constexpr bool floating_only = true;
  static constexpr unsigned added_gradients = GemmFuses<D> ? axis_set(0, 1) : 0;

  static constexpr Signatures<2 + sizeof...(Bias)> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    Signatures<3> list;
    for (int axis = 0; axis < last; ++axis) list.add({split(axis), broadcast, broadcast}, split(axis));
    list.add({broadcast, split(0), split(0)}, split(last));
    list.add({split(last), split(1), broadcast}, partial_sum);
    list.add({partial_sum, broadcast, broadcast}, partial_sum);
    list.add({broadcast, partial_sum, broadcast}, partial_sum);
    return first_operands<2 + sizeof...(Bias)>(list);
  }

  [[nodiscard]] Shape<N> shape(const Shape<N>& x, const Shape<2>& weight, const Shape<Bias::axes>&... bias) const {
    return linear_shape(x, weight, bias...);
  }

  void forward(const OpContext& context, X& y, const X& x, const Weight& weight, const Bias&... bias) {
    products_ = {x.shape(), weight.shape()};
    products_.forward(x.data(), weight.data(), bias_to_add<T>(context, bias...), y.data());
    if (context.needs_gradient(1)) x_ = x;
    if (context.needs_gradient(0)) weight_ = weight;
  }

  void backward(const OpContext& context, const X& dy, X& dx, Weight& dweight, Bias&... dbias) const {
    products_.input_gradient(dy.data(), data_or_null<T>(weight_), data_or_null<T>(dx), context.gradient_sum(0));
    products_.parameter_gradients(dy.data(), data_or_null<T>(x_), data_or_null<T>(dweight), context.gradient_sum(1),
                                  bias_gradient_to_sum<T>(context, dbias...));
  }

 private:
  LinearProducts<D, T> products_;
  X x_;
  Weight weight_;
};

template <class X, class... Bias>
using LinearFor = Linear<typename X::Device, typename X::Dtype, X::axes, BiasFor<X, Bias>...>;

}  // namespace detail

/// `x` [..., in] times the transpose of `weight` [out, in], plus an optional `bias` [out]; returns [..., out].
template <AnyTensor X, AnyTensor W, AnyTensor... Bias>
  requires(sizeof...(Bias) <= 1)
OpResult<detail::LinearFor<X, Bias...>, X, W, Bias...> linear(const X& x, const W& weight, const Bias&... bias) {
  return apply(detail::LinearFor<X, Bias...>{}, x, weight, bias...);
}

}  // namespace tessera
