#pragma once

#include <cstdint>
#include <string_view>
#include <utility>

#include <tessera/device/row_norm.hpp>
#include <tessera/ops/detail/bias.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `layer_norm` and `rms_norm`.
struct LayerNormOptions {
  double eps = 1e-5;  ///< Added under the square root.
};

/// What `add_layer_norm` and `add_rms_norm` give.
template <AnyTensor Sum, AnyTensor Y = Sum>
struct AddNorm {
  Sum sum;       ///< `x + residual`, which goes on as the next residual.
  Y normalized;  ///< Its norm.
};

namespace detail {

/// A sum that has its memory and its place in the graph, but no values yet.
template <class X>
struct PendingSum {
  X sum;
  X left;
  X right;
};

/// Leaves its work to the norm that follows, which reads the operands once for both results. It has the norm's
/// signatures, so the norm takes its result as it lies.
template <class D, class T, int N>
struct AddInNorm {
  using X = Shard<D, T, Contiguous<N>>;
  static constexpr std::string_view name = "add";
  static constexpr bool floating_only = true;
  static constexpr bool saves_weights = false;
  PendingSum<X>* pending;

  static constexpr Signatures<2> signatures() {
    Signatures<2> list;
    for (int axis = 0; axis < N - 1; ++axis) list.add({sbp::split(axis), sbp::split(axis)}, sbp::split(axis));
    return list;
  }

  [[nodiscard]] Shape<N> shape(const Shape<N>& x, const Shape<N>& residual) const {
    require(x == residual, "a norm's input is ", x, ", but its residual is ", residual, ". Give equal shapes");
    return x;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x, const X& residual) const { *pending = {y, x, residual}; }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, X& dresidual) const {
    if (dx) dx.share(dy);
    if (dresidual) dresidual.share(dy);
  }
};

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
  static constexpr unsigned added_gradients = NormAdds<RowNorm<D>> ? axis_set(0) : 0;

  /// The input may be `pending`.
  explicit LayerNorm(const LayerNormOptions& options, PendingSum<X> pending = {})
      : eps_(options.eps), pending_(std::move(pending)) {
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
    if (pending_.sum) {
      auto [sum, left, right] = std::exchange(pending_, {});
      if constexpr (NormAdds<RowNorm<D>>) {
        return RowNorm<D>::template forward<T>(normed_rows(), data_or_null<T>(bias...), eps_, y.data(),
                                               {left.data(), right.data(), sum.data()});
      } else {
        map_elements(Combine<ReduceOp::sum, Wide<T>>{}, sum, left, right);
      }
    }
    RowNorm<D>::template forward<T>(normed_rows(), data_or_null<T>(bias...), eps_, y.data());
  }

  void backward([[maybe_unused]] const OpContext& context, const X& dy, X& dx, Weight& dweight, Bias&... dbias) {
    T* bias_gradient = nullptr;
    ((bias_gradient = data_or_null<T>(dbias)), ...);
    const auto run = [&](T* to, auto... adds) {
      RowNorm<D>::backward(normed_rows(), dy.data(), to, data_or_null<T>(dweight), bias_gradient, adds...);
    };
    if constexpr (NormAdds<RowNorm<D>>) {
      if (const Array* sum = context.gradient_sum(0)) {
        if (sum->elements().dtype == dtype_id<T>) return run(static_cast<T*>(sum->data()), true);
        const Scratch<D, T> term(dy.size());
        run(term.data());
        return elements_of<D, T>.add_to_wide(sum->data(), term.data(), dy.size());
      }
    }
    run(data_or_null<T>(dx));
  }

 private:
  NormedRows<T> normed_rows() {
    return {center_.size(), weight_.size(), Centered,       x_.data(),
            weight_.data(), center_.data(), offset_.data(), scale_.data()};
  }

  double eps_;
  PendingSum<X> pending_;
  X x_;
  Weight weight_;
  Rows center_;
  Rows offset_;
  Rows scale_;
};

template <bool Centered, class X, class... Bias>
using NormFor = LayerNorm<Centered, typename X::Device, typename X::Dtype, X::axes, BiasFor<X, Bias>...>;

template <class X, class R>
using NormSum = OpResult<AddInNorm<typename X::Device, typename X::Dtype, X::axes>, X, R>;

template <bool Centered, class X, class R, class W, class... Bias>
using AddNormResult = AddNorm<NormSum<X, R>, OpResult<NormFor<Centered, X, Bias...>, NormSum<X, R>, W, Bias...>>;

template <bool Centered, class X, class R, class W, class... Bias>
AddNormResult<Centered, X, R, W, Bias...> add_norm(const LayerNormOptions& options, const X& x, const R& residual,
                                                   const W& weight, const Bias&... bias) {
  using Add = AddInNorm<typename X::Device, typename X::Dtype, X::axes>;
  using Norm = NormFor<Centered, X, Bias...>;
  static_assert(sbp_of<NormSum<X, R>> == sbp_of<OpResult<Norm, NormSum<X, R>, W, Bias...>>,
                "A Local weight needs a Local input. Use to_local(x) first.");
  PendingSum<typename Add::X> pending;
  const NormSum<X, R> sum = apply(Add{&pending}, x, residual);
  return {sum, apply(Norm(options, std::move(pending)), sum, weight, bias...)};
}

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

///@{
/// `x + residual`, of equal shapes, and its `layer_norm`. On `Cuda` the two take one pass over memory. The sum lies as
/// the norm does, so it is never partial, nor split along the features.
template <AnyTensor X, AnyTensor R, AnyTensor W, AnyTensor B>
detail::AddNormResult<true, X, R, W, B> add_layer_norm(const X& x, const R& residual, const W& weight, const B& bias,
                                                       const LayerNormOptions& options = {}) {
  return detail::add_norm<true>(options, x, residual, weight, bias);
}

template <AnyTensor X, AnyTensor R, AnyTensor W>
detail::AddNormResult<true, X, R, W> add_layer_norm(const X& x, const R& residual, const W& weight,
                                                    const LayerNormOptions& options = {}) {
  return detail::add_norm<true>(options, x, residual, weight);
}
///@}

/// The same with `rms_norm`.
template <AnyTensor X, AnyTensor R, AnyTensor W>
detail::AddNormResult<false, X, R, W> add_rms_norm(const X& x, const R& residual, const W& weight,
                                                   const LayerNormOptions& options = {}) {
  return detail::add_norm<false>(options, x, residual, weight);
}

}  // namespace tessera
