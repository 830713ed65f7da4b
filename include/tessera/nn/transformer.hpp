#pragma once

#include <concepts>
#include <cstdint>
#include <utility>

#include <tessera/device/attention.hpp>
#include <tessera/device/gemm.hpp>
#include <tessera/nn/linear.hpp>
#include <tessera/ops/attention.hpp>
#include <tessera/ops/detail/gelu_mlp.hpp>
#include <tessera/ops/detail/self_attention.hpp>
#include <tessera/ops/gelu.hpp>
#include <tessera/tensor/reuse.hpp>

// The two halves of a transformer's block. Each is a composition of plain ops, and has that composition's type. Where
// the device has kernels for the whole, and they give the same type, it is one op.

namespace tessera {
namespace detail {

/// Any other input is left to the layer, which says what is wrong with it.
template <class X, class D, class T>
concept IsInputOf = std::same_as<typename X::Device, D> && std::same_as<typename X::Dtype, T> && X::axes > 0;

template <class Layer, class X>
using LayerResult = decltype(std::declval<const Layer&>()(std::declval<const X&>()));

template <class Layer, class X>
using SelfAttentionResult = OpResult<AttentionFor<LayerResult<Layer, X>, true>, LayerResult<Layer, X>,
                                     LayerResult<Layer, Reused<X>>, LayerResult<Layer, Reused<X>>>;

template <GeluForm Form, class First, class Second, class X>
using GeluMlpResult = LayerResult<Second, UnaryResult<Gelu<Form>, LayerResult<First, X>>>;

}  // namespace detail

namespace nn {

/// `multi_head_attention(query(x), key(x), value(x), heads, options)` for `x` [batch, tokens, features]. On `Cuda`,
/// three layers of one size with biases share one matrix product, in backward too.
template <AnyTensor X, DevicePolicy D, FloatDtype T, GlobalSbp S>
detail::SelfAttentionResult<Linear<D, T, S>, X> self_attention(const X& x, const Linear<D, T, S>& query,
                                                               const Linear<D, T, S>& key, const Linear<D, T, S>& value,
                                                               std::int64_t heads,
                                                               const AttentionOptions& options = {}) {
  if constexpr (detail::FusedAttention<D> && detail::IsInputOf<X, D, T>) {
    using Op = detail::SelfAttention<D, T>;
    using W = typename Linear<D, T, S>::Weight;
    using B = typename Linear<D, T, S>::Bias;
    if constexpr (X::axes == 3 &&
                  std::same_as<OpResult<Op, X, W, W, W, B, B, B>, detail::SelfAttentionResult<Linear<D, T, S>, X>>) {
      if (query.bias && key.bias && value.bias && query.weight.shape() == key.weight.shape())
        return apply(Op(heads, options, LocalTensor<X>), x, query.weight, key.weight, value.weight, *query.bias,
                     *key.bias, *value.bias);
    }
  }
  const auto q = query(x), k = key(x), v = value(x);
  return multi_head_attention(q, k, v, heads, options);
}

/// `second(gelu<Form>(first(x)))`. On `Cuda`, with the `tanh` form, a 16-bit dtype and biases, the matrix products
/// apply GELU and its gradient, which then take no pass over memory.
template <GeluForm Form = GeluForm::exact, AnyTensor X, DevicePolicy D, FloatDtype T, GlobalSbp S1, GlobalSbp S2>
detail::GeluMlpResult<Form, Linear<D, T, S1>, Linear<D, T, S2>, X> gelu_mlp(const X& x, const Linear<D, T, S1>& first,
                                                                            const Linear<D, T, S2>& second) {
  if constexpr (detail::GemmFuses<D> && Form == GeluForm::tanh && detail::Narrow<T> && detail::IsInputOf<X, D, T>) {
    using Op = detail::GeluMlp<D, T, X::axes>;
    using First = Linear<D, T, S1>;
    using Second = Linear<D, T, S2>;
    if constexpr (std::same_as<OpResult<Op, X, typename First::Weight, typename First::Bias, typename Second::Weight,
                                        typename Second::Bias>,
                               detail::GeluMlpResult<Form, First, Second, X>>) {
      if (first.bias && second.bias) return apply(Op{}, x, first.weight, *first.bias, second.weight, *second.bias);
    }
  }
  return second(gelu<Form>(first(x)));
}

}  // namespace nn
}  // namespace tessera
