#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/device/gemm.hpp>
#include <tessera/ops/detail/linear_products.hpp>
#include <tessera/ops/gelu.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera::detail {

/// Two linear layers with GELU's tanh form between them, for a device with `GemmFuses`. They are one op because the
/// first layer's product applies GELU, and the second's backward applies its gradient.
template <class D, class T, int N>
class GeluMlp {
  using X = Shard<D, T, Contiguous<N>>;
  using Matrix = Shard<D, T, Contiguous<2>>;
  using Bias = BiasShard<D, T>;
  using Activation = Gelu<GeluForm::tanh>;
  static constexpr int last = N - 1;

 public:
  static constexpr std::string_view name = "gelu_mlp";
  static constexpr bool floating_only = true;
  static constexpr unsigned added_gradients = axis_set(0, 1, 3);

  static constexpr Signatures<5> signatures() {
    using sbp::split, sbp::broadcast;
    Signatures<5> list;
    for (int axis = 0; axis < last; ++axis)
      list.add({split(axis), broadcast, broadcast, broadcast, broadcast}, split(axis));
    return list.add({broadcast, split(0), split(0), split(1), broadcast}, sbp::partial_sum);
  }

  [[nodiscard]] Shape<N> shape(const Shape<N>& x, const Shape<2>& first, const Shape<1>& first_bias,
                               const Shape<2>& second, const Shape<1>& second_bias) const {
    return linear_shape(linear_shape(x, first, first_bias), second, second_bias);
  }

  void forward(const OpContext& context, X& y, const X& x, const Matrix& first, const Bias& first_bias,
               const Matrix& second, const Bias& second_bias) {
    inner_ = {x.shape(), first.shape()};
    outer_ = {x.shape(), second.shape()};
    Matrix hidden = Matrix::empty({inner_.rows, inner_.out});
    if (reaches_first_layer(context)) gelu_input_ = Matrix::empty(hidden.shape());
    if (!Gemm<D>::try_gelu(inner_.for_result(), x.data(), first.data(), first_bias.data(), data_or_null<T>(gelu_input_),
                           hidden.data())) {
      Matrix before = gelu_input_ ? gelu_input_ : hidden;
      inner_.forward(x.data(), first.data(), first_bias.data(), before.data());
      map_elements(Activation{}, hidden, before);
    }
    outer_.forward(hidden.data(), second.data(), bias_to_add<T>(context, second_bias), y.data());
    if (context.needs_gradient(0)) first_ = first;
    if (context.needs_gradient(1)) x_ = x;
    if (context.needs_gradient(3)) hidden_ = hidden;
    if (gelu_input_) second_ = second;
  }

  void backward(const OpContext& context, const X& dy, X& dx, Matrix& dfirst, Bias& dfirst_bias, Matrix& dsecond,
                Bias& dsecond_bias) const {
    outer_.parameter_gradients(dy.data(), data_or_null<T>(hidden_), data_or_null<T>(dsecond), context.gradient_sum(3),
                               bias_gradient_to_sum<T>(context, dsecond_bias));
    if (!gelu_input_) return;
    Matrix dhidden = Matrix::empty(gelu_input_.shape());
    if (!Gemm<D>::try_gelu_gradient(outer_.for_input(), dy.data(), second_.data(), gelu_input_.data(),
                                    dhidden.data())) {
      outer_.input_gradient(dy.data(), second_.data(), dhidden.data(), nullptr);
      map_elements(GradientOf<Activation>{}, dhidden, dhidden, gelu_input_);
    }
    inner_.input_gradient(dhidden.data(), data_or_null<T>(first_), data_or_null<T>(dx), context.gradient_sum(0));
    inner_.parameter_gradients(dhidden.data(), data_or_null<T>(x_), data_or_null<T>(dfirst), context.gradient_sum(1),
                               data_or_null<T>(dfirst_bias));
  }

 private:
  static bool reaches_first_layer(const OpContext& context) {
    return context.needs_gradient(0) || context.needs_gradient(1) || context.needs_gradient(2);
  }

  LinearProducts<D, T> inner_;
  LinearProducts<D, T> outer_;
  X x_;
  Matrix first_;
  Matrix gelu_input_;
  Matrix hidden_;
  Matrix second_;
};

}  // namespace tessera::detail
