#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include <tessera/ops/attention.hpp>
#include <tessera/ops/detail/copy_together.hpp>
#include <tessera/ops/detail/linear_products.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera::detail {

/// Attention with the linear layers of its query, key and value, for a device that `stacks_projections`. A rank stacks
/// its parts of the three weights, so one product gives [batch, tokens, 3, heads * depth], which attention reads where
/// it lies. The stack is made again in backward, so that a gathered weight can be released in between.
template <class D, class T>
class SelfAttention : public AttentionBase<D, T, true> {
  using Base = AttentionBase<D, T, true>;
  using X = Shard<D, T, Contiguous<3>>;
  using Matrix = Shard<D, T, Contiguous<2>>;
  using Bias = BiasShard<D, T>;

 public:
  static constexpr std::string_view name = "self_attention";
  static constexpr unsigned added_gradients = axis_set(0);

  SelfAttention(std::int64_t heads, const AttentionOptions& options, bool local) : Base(heads, options, local, true) {}

  static constexpr Signatures<7> signatures() {
    constexpr AxisSbp whole = sbp::broadcast, first = sbp::split(0);
    return {{{first, whole, whole, whole, whole, whole, whole}, first},
            {{whole, first, first, first, first, first, first}, sbp::split(2)}};
  }

  Shape<3> shape(const Shape<3>& x, const Shape<2>& query, const Shape<2>& key, const Shape<2>& value,
                 const Shape<1>& query_bias, const Shape<1>& key_bias, const Shape<1>& value_bias) {
    return this->fit(linear_shape(x, query, query_bias), linear_shape(x, key, key_bias),
                     linear_shape(x, value, value_bias));
  }

  void forward(const OpContext& context, X& y, const X& x, const Matrix& query, const Matrix& key, const Matrix& value,
               const Bias& query_bias, const Bias& key_bias, const Bias& value_bias) {
    width_ = query.shape()[0];
    products_ = {x.shape(), Shape<2>{3 * width_, query.shape()[1]}};
    projected_ = Matrix::empty({products_.rows, products_.out});
    Matrix weight = stacked_weight();
    Bias bias = Bias::empty({products_.out});
    stack(weight.data(), {query.data(), key.data(), value.data()}, bias.data(),
          {query_bias.data(), key_bias.data(), value_bias.data()});
    products_.forward(x.data(), weight.data(), bias.data(), projected_.data());
    if (y.size() > 0) this->attend(context, y, y.shape()[1], thirds<const T>(projected_.data(), width_));
    if (context.needs_gradient(0)) weights_ = {query, key, value};
    if (context.needs_gradient(1) || context.needs_gradient(2) || context.needs_gradient(3)) x_ = x;
  }

  void backward(const OpContext& context, const X& dy, X& dx, Matrix& dquery, Matrix& dkey, Matrix& dvalue,
                Bias& dquery_bias, Bias& dkey_bias, Bias& dvalue_bias) const {
    Matrix dprojected = Matrix::empty(projected_.shape());
    if (dy.size() > 0) this->attend_backward(dy, thirds(projected_.data(), width_), thirds(dprojected.data(), width_));
    if (context.needs_gradient(0)) {
      Matrix weight = stacked_weight();
      stack(weight.data(), {weights_[0].data(), weights_[1].data(), weights_[2].data()}, nullptr, {});
      products_.input_gradient(dprojected.data(), weight.data(), data_or_null<T>(dx), context.gradient_sum(0));
    }
    Matrix dweight = x_ ? stacked_weight() : Matrix();
    Bias dbias = dquery_bias || dkey_bias || dvalue_bias ? Bias::empty({products_.out}) : Bias();
    products_.parameter_gradients(dprojected.data(), data_or_null<T>(x_), data_or_null<T>(dweight), nullptr,
                                  data_or_null<T>(dbias));
    copy({data_or_null<T>(dquery), data_or_null<T>(dkey), data_or_null<T>(dvalue)},
         thirds<const T>(data_or_null<T>(dweight), width_ * products_.in),
         {data_or_null<T>(dquery_bias), data_or_null<T>(dkey_bias), data_or_null<T>(dvalue_bias)},
         thirds<const T>(data_or_null<T>(dbias), width_));
  }

 private:
  using To = AttentionOperands<T>;
  using From = AttentionOperands<const T>;

  template <class E>
  static AttentionOperands<E> thirds(E* first, std::int64_t apart) {
    return AttentionOperands<E>::thirds(first, apart);
  }

  [[nodiscard]] Matrix stacked_weight() const { return Matrix::empty({products_.out, products_.in}); }

  void stack(T* weight, const From& weights, T* bias, const From& biases) const {
    copy(thirds(weight, width_ * products_.in), weights, thirds(bias, width_), biases);
  }

  void copy(const To& to_weights, const From& weights, const To& to_biases, const From& biases) const {
    const std::int64_t size = width_ * products_.in;
    copy_together<D>(std::array<DenseCopy<T>, 6>{{{to_weights.query, weights.query, size},
                                                  {to_weights.key, weights.key, size},
                                                  {to_weights.value, weights.value, size},
                                                  {to_biases.query, biases.query, width_},
                                                  {to_biases.key, biases.key, width_},
                                                  {to_biases.value, biases.value, width_}}});
  }

  std::int64_t width_ = 0;  // This rank's features of the query.
  LinearProducts<D, T> products_;
  X x_;
  std::array<Matrix, 3> weights_;
  Matrix projected_;
};

}  // namespace tessera::detail
