#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/device/row_norm.hpp>
#include <tessera/ops/detail/bias.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `layer_norm` and `rms_norm`.
struct LayerNormOptions {
  double eps = 1e-5;  ///< Added under the square root.
};

namespace detail {

/// Layer norm, or without `Centered` RMS norm. Every rank needs whole rows.
template <bool Centered, class D, class T, int N, class... Bias>
class LayerNorm {
  static_assert(N >= 1, "layer_norm and rms_norm need an axis of features. Use unsqueeze<0>(x) first.");
  using X = Shard<D, T, Contiguous<N>>;
  using Weight = Shard<D, T, Contiguous<1>>;
  using Rows = Shard<D, Wide<T>, Contiguous<1>>;

 public:
  static constexpr std::string_view name = Centered ? "layer_norm" : "rms_norm";
  static constexpr bool floating_only = true;

  explicit LayerNorm(const LayerNormOptions& options) : eps_(options.eps) {
    require(options.eps >= 0, name, ": eps is ", options.eps, ". Give 0 or more");
  }

  static constexpr Signatures<2 + sizeof...(Bias)> signatures() {
    Signatures<3> list;
    for (int axis = 0; axis < N - 1; ++axis)
      list.add({sbp::split(axis), sbp::broadcast, sbp::broadcast}, sbp::split(axis));
    return first_operands<2 + sizeof...(Bias)>(list);
  }

  [[nodiscard]] Shape<N> shape(const Shape<N>& x, const Shape<1>& weight, const Shape<Bias::axes>&... bias) const {
    require(weight[0] == x[N - 1], name, ": the input ", x, " has ", x[N - 1], " features, but the weight is ", weight);
    (check_bias(name, bias, weight), ...);
    return x;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x, const Weight& weight, const Bias&... bias) {
    std::int64_t rows = 1;
    for (int axis = 0; axis < N - 1; ++axis) rows *= x.shape()[axis];
    x_ = x;
    weight_ = weight;
    center_ = Rows::empty({rows});
    offset_ = Rows::empty({rows});
    scale_ = Rows::empty({rows});
    RowNorm<D>::template forward<T>(normed_rows(), data_or_null<T>(bias...), eps_, y.data());
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Weight& dweight, Bias&... dbias) {
    T* bias_gradient = nullptr;
    ((bias_gradient = data_or_null<T>(dbias)), ...);
    RowNorm<D>::backward(normed_rows(), dy.data(), data_or_null<T>(dx), data_or_null<T>(dweight), bias_gradient);
  }

 private:
  NormedRows<T> normed_rows() {
    return {center_.size(), weight_.size(), Centered,       x_.data(),
            weight_.data(), center_.data(), offset_.data(), scale_.data()};
  }

  double eps_;
  X x_;
  Weight weight_;
  Rows center_;
  Rows offset_;
  Rows scale_;
};

template <bool Centered, class X, class... Bias>
using NormFor = LayerNorm<Centered, typename X::Device, typename X::Dtype, X::axes, BiasFor<X, Bias>...>;

}  // namespace detail

///@{
/// Gives each row of `x` [..., features] mean 0 and variance 1, then multiplies by `weight` and adds `bias` [features].
template <AnyTensor X, AnyTensor W, AnyTensor B>
OpResult<detail::NormFor<true, X, B>, X, W, B> layer_norm(const X& x, const W& weight, const B& bias,
                                                          const LayerNormOptions& options = {}) {
  return apply(detail::NormFor<true, X, B>(options), x, weight, bias);
}

template <AnyTensor X, AnyTensor W>
OpResult<detail::NormFor<true, X>, X, W> layer_norm(const X& x, const W& weight, const LayerNormOptions& options = {}) {
  return apply(detail::NormFor<true, X>(options), x, weight);
}
///@}

/// Divides each row of `x` [..., features] by its root mean square, then multiplies by `weight` [features].
template <AnyTensor X, AnyTensor W>
OpResult<detail::NormFor<false, X>, X, W> rms_norm(const X& x, const W& weight, const LayerNormOptions& options = {}) {
  return apply(detail::NormFor<false, X>(options), x, weight);
}

}  // namespace tessera
