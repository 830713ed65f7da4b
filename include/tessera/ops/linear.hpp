#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/device/gemm.hpp>
#include <tessera/ops/detail/bias.hpp>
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

  [[nodiscard]] Shape<N> shape(Shape<N> x, const Shape<2>& weight, const Shape<Bias::axes>&... bias) const {
    require(x[last] == weight[1], "linear: the input ", x, " has ", x[last], " features, but the weight ", weight,
            " takes ", weight[1]);
    (check_bias(name, bias, weight), ...);
    x[last] = weight[0];
    return x;
  }

  void forward(const OpContext& context, X& y, const X& x, const Weight& weight, const Bias&... bias) {
    for (int axis = 0; axis < last; ++axis) rows_ *= x.shape()[axis];
    in_ = weight.shape()[1];
    out_ = weight.shape()[0];
    Gemm<D>::template run<T>({rows_, out_, in_, false, true}, x.data(), weight.data(), bias_to_add<T>(context, bias...),
                             y.data());
    if (context.needs_gradient(1)) x_ = x;
    if (context.needs_gradient(0)) weight_ = weight;
  }

  void backward([[maybe_unused]] const OpContext& context, const X& dy, X& dx, Weight& dweight, Bias&... dbias) const {
    if (dx) Gemm<D>::template run<T>({rows_, in_, out_, false, false}, dy.data(), weight_.data(), nullptr, dx.data());
    const GemmShape shape{out_, in_, rows_, true, false};
    if constexpr (sizeof...(Bias) == 1 && GemmSumsRows<D>) {
      if (dweight && (dbias && ...) && in_ > 0 && context.is_first_summand())
        return Gemm<D>::template run_with_row_sums<T>(shape, dy.data(), x_.data(), dweight.data(), dbias.data()...);
    }
    if (dweight) Gemm<D>::template run<T>(shape, dy.data(), x_.data(), nullptr, dweight.data());
    (bias_gradient<last>(context, dy, dbias), ...);
  }

 private:
  std::int64_t rows_ = 1;
  std::int64_t in_ = 0;
  std::int64_t out_ = 0;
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
