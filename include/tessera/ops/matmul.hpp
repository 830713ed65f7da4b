#pragma once

#include <string_view>

#include <tessera/device/cpu/gemm.hpp>
#include <tessera/device/gemm.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <class D, class T>
class Matmul {
  static_assert(FloatDtype<T>, "matmul needs floating-point tensors. Use cast<float>(x) first.");
  using Matrix = Shard<D, T, Contiguous<2>>;

 public:
  static constexpr std::string_view name = "matmul";

  static constexpr Signatures<2> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    return {{{split(0), broadcast}, split(0)},
            {{broadcast, split(1)}, split(1)},
            {{split(1), split(0)}, partial_sum},
            {{partial_sum, broadcast}, partial_sum},
            {{broadcast, partial_sum}, partial_sum}};
  }

  [[nodiscard]] Shape<2> shape(const Shape<2>& a, const Shape<2>& b) const {
    require(a[1] == b[0], "matmul: inner sizes differ: ", a, " x ", b);
    return {a[0], b[1]};
  }

  void forward(const OpContext& context, Matrix& y, const Matrix& a, const Matrix& b) {
    multiply(y, a, false, b, false);
    if (context.needs_gradient(1)) a_ = a;
    if (context.needs_gradient(0)) b_ = b;
  }

  void backward(const OpContext& /*context*/, const Matrix& dy, Matrix& da, Matrix& db) const {
    if (da) multiply(da, dy, false, b_, true);
    if (db) multiply(db, a_, true, dy, false);
  }

 private:
  static void multiply(Matrix& c, const Matrix& a, bool transpose_a, const Matrix& b, bool transpose_b) {
    const GemmShape shape{c.shape()[0], c.shape()[1], a.shape()[transpose_a ? 0 : 1], transpose_a, transpose_b};
    Gemm<D>::template run<T>(shape, a.data(), b.data(), nullptr, c.data());
  }

  Matrix a_;
  Matrix b_;
};

template <class A>
using MatmulFor = Matmul<typename A::Device, typename A::Dtype>;

}  // namespace detail

/// The product of `a` [m, k] and `b` [k, n].
template <AnyTensor A, AnyTensor B>
OpResult<detail::MatmulFor<A>, A, B> matmul(const A& a, const B& b) {
  return apply(detail::MatmulFor<A>{}, a, b);
}

}  // namespace tessera
