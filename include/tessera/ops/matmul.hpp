#pragma once

#include <string_view>

#include <tessera/op/gemm.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// `a` has `N` axes. `b` has as many, or is one matrix for all of `a`.
template <class D, class T, int N = 2, bool Batched = false>
class Matmul {
  using A = Shard<D, T, Contiguous<N>>;
  using B = Shard<D, T, Contiguous<Batched ? N : 2>>;
  static constexpr int b_rows = B::axes - 2;

 public:
  static constexpr std::string_view name = "matmul";
  static constexpr bool floating_only = true;

  static constexpr Signatures<2> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    Signatures<2> list;
    for (int axis = 0; axis < N - 1; ++axis)
      list.add({split(axis), axis < b_rows ? split(axis) : broadcast}, split(axis));
    return list.add({broadcast, split(b_rows + 1)}, split(N - 1))
        .add({split(N - 1), split(b_rows)}, partial_sum)
        .add({partial_sum, broadcast}, partial_sum)
        .add({broadcast, partial_sum}, partial_sum);
  }

  [[nodiscard]] Shape<N> shape(Shape<N> a, const Shape<B::axes>& b) const {
    require(a[N - 1] == b[b_rows], "matmul: inner sizes differ: ", a, " x ", b);
    for (int axis = 0; axis < b_rows; ++axis)
      require(a[axis] == b[axis], "matmul: batch sizes differ: ", a, " x ", b,
              ". They do not broadcast: give equal ones, or one matrix as the second operand");
    a[N - 1] = b[b_rows + 1];
    return a;
  }

  void forward(const OpContext& context, A& y, const A& a, const B& b) {
    gemm(y, a, b);
    if (context.needs_gradient(1)) a_ = a;
    if (context.needs_gradient(0)) b_ = b;
  }

  void backward(const OpContext& /*context*/, const A& dy, A& da, B& db) const {
    if (da) gemm(da, dy, b_, {.transpose_b = true});
    if (db) gemm(db, a_, dy, {.transpose_a = true});
  }

 private:
  A a_;
  B b_;
};

template <class A, class B>
using MatmulFor =
    Matmul<typename A::Device, typename A::Dtype, (A::axes > 2 ? A::axes : 2), (A::axes > 2 && B::axes > 2)>;

}  // namespace detail

/// The products of `a` [..., m, k] and `b` [..., k, n], whose leading sizes are equal, or of `a` and one matrix [k, n].
template <AnyTensor A, AnyTensor B>
OpResult<detail::MatmulFor<A, B>, A, B> matmul(const A& a, const B& b) {
  return apply(detail::MatmulFor<A, B>{}, a, b);
}

}  // namespace tessera
