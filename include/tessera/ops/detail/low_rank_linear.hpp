#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/core/philox.hpp>
#include <tessera/device/gemm.hpp>
#include <tessera/ops/detail/bias.hpp>
#include <tessera/ops/detail/linear_products.hpp>
#include <tessera/ops/dropout.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera::detail {

struct ScaleBy {
  double scale;
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x) const {
    return x * static_cast<T>(scale);
  }
};

/// Adds a product to `c` [m, n].
template <class D, class T>
void add_product(const GemmShape& shape, const T* a, const T* b, T* c) {
  if (shape.m * shape.n * shape.k == 0) return;
  if constexpr (GemmFuses<D>) {
    Gemm<D>::add(shape, a, b, c);
  } else if constexpr (!Narrow<T>) {
    Gemm<D>::run_batched(shape, {.accumulate = true}, a, b, c);
  } else {
    auto term = Shard<D, T, Contiguous<1>>::empty({shape.m * shape.n});
    Gemm<D>::template run<T>(shape, a, b, nullptr, term.data());
    const Strided<D, T*> sum({term.size()}, {c, {1}});
    map_elements(Combine<ReduceOp::sum, Wide<T>>{}, sum, sum, term);
  }
}

/// `linear(x, weight, bias) + scale * linear(linear(dropout(x, p), a), b)`. As one op, the two thin products add to the
/// result and to the input's gradient where those lie, and a split layer sends no more than a plain one.
template <class D, class T, int N, class... Bias>
class LowRankLinear {
  using X = Shard<D, T, Contiguous<N>>;
  using Matrix = Shard<D, T, Contiguous<2>>;
  using Mask = Shard<D, bool, Contiguous<N>>;
  static constexpr int last = N - 1;

 public:
  static constexpr std::string_view name = "lora_linear";
  static constexpr bool floating_only = true;

  LowRankLinear(double scale, double p, RandomDraw draw)
      : scale_{scale}, survives_{draw, static_cast<float>(p)}, gain_{p < 1 ? 1 / (1 - p) : 0} {}

  static constexpr Signatures<4 + sizeof...(Bias)> signatures() {
    using sbp::split, sbp::broadcast;
    Signatures<5> list;
    for (int axis = 0; axis < last; ++axis)
      list.add({split(axis), broadcast, broadcast, broadcast, broadcast}, split(axis));
    list.add({broadcast, split(0), broadcast, split(0), split(0)}, split(last));
    list.add({split(last), split(1), split(1), broadcast, broadcast}, sbp::partial_sum);
    return first_operands<4 + sizeof...(Bias)>(list);
  }

  [[nodiscard]] Shape<N> shape(const Shape<N>& x, const Shape<2>& weight, const Shape<2>& a, const Shape<2>& b,
                               const Shape<Bias::axes>&... bias) const {
    require(a[1] == weight[1] && b == Shape<2>{weight[0], a[0]}, name, ": the weight is ", weight,
            ", but its adapter's factors are ", a, " and ", b, ". Give [rank, in] and [out, rank]");
    return linear_shape(x, weight, bias...);
  }

  void forward(const OpContext& context, X& y, const X& x, const Matrix& weight, const Matrix& a, const Matrix& b,
               const Bias&... bias) {
    whole_ = {x.shape(), weight.shape()};
    down_ = {x.shape(), a.shape()};
    up_ = {x.shape(), b.shape()};
    if (survives_.p > 0) {
      mask_ = Mask::empty(x.shape());
      map_elements(survives_, mask_, x.positions());
    }
    hidden_ = Matrix::empty({down_.rows, down_.out});
    down_.forward(dropped(x).data(), a.data(), nullptr, hidden_.data());
    map_elements(scale_, hidden_, hidden_);
    whole_.forward(x.data(), weight.data(), bias_to_add<T>(context, bias...), y.data());
    add_product<D, T>(up_.for_result(), hidden_.data(), b.data(), y.data());
    if (context.needs_gradient(1) || context.needs_gradient(2)) x_ = x;
    if (context.needs_gradient(0)) weight_ = weight;
    a_ = a;
    b_ = b;
  }

  void backward(const OpContext& context, const X& dy, X& dx, Matrix& dweight, Matrix& da, Matrix& db,
                Bias&... dbias) const {
    whole_.parameter_gradients(dy.data(), data_or_null<T>(x_), data_or_null<T>(dweight), nullptr,
                               bias_gradient_to_sum<T>(context, dbias...));
    if (db) up_.parameter_gradients(dy.data(), hidden_.data(), db.data(), nullptr, nullptr);
    if (!dx && !da) return;
    Matrix dhidden = Matrix::empty(hidden_.shape());
    up_.input_gradient(dy.data(), b_.data(), dhidden.data(), nullptr);
    map_elements(scale_, dhidden, dhidden);
    if (da) down_.parameter_gradients(dhidden.data(), dropped(x_).data(), da.data(), nullptr, nullptr);
    if (!dx) return;
    down_.input_gradient(dhidden.data(), a_.data(), dx.data(), nullptr);
    if (mask_) map_elements(gain_, dx, dx, mask_);
    add_product<D, T>(whole_.for_input(), dy.data(), weight_.data(), dx.data());
  }

 private:
  [[nodiscard]] X dropped(const X& x) const {
    if (!mask_) return x;
    X kept = X::empty(x.shape());
    map_elements(gain_, kept, x, mask_);
    return kept;
  }

  ScaleBy scale_;
  Survives survives_;
  ScaleSurvivors gain_;
  LinearProducts<D, T> whole_;
  LinearProducts<D, T> down_;
  LinearProducts<D, T> up_;
  Mask mask_;
  X x_;
  Matrix weight_;
  Matrix a_;
  Matrix b_;
  Matrix hidden_;
};

}  // namespace tessera::detail
