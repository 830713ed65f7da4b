#pragma once

#include <algorithm>
#include <string_view>
#include <type_traits>

#include <tessera/op/gemm.hpp>
#include <tessera/ops/detail/contraction.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// `a` has `N` axes, and `b` is one matrix for all of `a`.
template <class D, class T, int N = 2>
class Matmul {
  using A = Shard<D, T, Contiguous<N>>;
  using B = Shard<D, T, Contiguous<2>>;

 public:
  static constexpr std::string_view name = "matmul";
  static constexpr bool floating_only = true;

  static constexpr Signatures<2> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    Signatures<2> list;
    for (int axis = 0; axis < N - 1; ++axis) list.add({split(axis), broadcast}, split(axis));
    return list.add({broadcast, split(1)}, split(N - 1))
        .add({split(N - 1), split(0)}, partial_sum)
        .add({partial_sum, broadcast}, partial_sum)
        .add({broadcast, partial_sum}, partial_sum);
  }

  [[nodiscard]] Shape<N> shape(Shape<N> a, const Shape<2>& b) const {
    require(a[N - 1] == b[0], "matmul: inner sizes differ: ", a, " x ", b);
    a[N - 1] = b[1];
    return a;
  }

  void forward(const OpContext& context, A& y, const A& a, const B& b) {
    multiply(y, a, b, {});
    if (context.needs_gradient(1)) a_ = a;
    if (context.needs_gradient(0)) b_ = b;
  }

  void backward(const OpContext& /*context*/, const A& dy, A& da, B& db) const {
    if (da) multiply(da, dy, b_, {.transpose_b = true});
    if (db) multiply(db, a_, dy, {.transpose_a = true});
  }

 private:
  template <class C, class Left, class Right>
  static void multiply(C& c, const Left& a, const Right& b, const GemmOptions& options) {
    if constexpr (GemmRunsBlocked<D> && FloatDtype<T>) {
      const GemmShape shape = gemm_sizes(c.shape(), a.shape(), b.shape(), options, false).shape;
      Gemm<D>::template run_blocked<T>(shape, a.data(), b.data(), nullptr, c.data());
    } else {
      gemm(c, a, b, options);
    }
  }

  A a_;
  B b_;
};

/// The batch of a tensor with `axes` axes, followed by the letters of its `matrix`.
constexpr Subscripts batch_and(int axes, std::string_view matrix) {
  Subscripts all = ellipsis_of(axes > 2 ? axes - 2 : 0);
  for (const char letter : matrix) all = with_letter(all, letter);
  return all;
}

template <class D, class T, int Na, int Nb>
using MatmulContraction =
    Contraction<D, T, batch_and(Na > Nb ? Na : Nb, Na > 1 ? (Nb > 1 ? "mn" : "m") : (Nb > 1 ? "n" : "")),
                batch_and(Na, Na > 1 ? "mk" : "k"), batch_and(Nb, Nb > 1 ? "kn" : "k")>;

/// Vectors and batches of `b`, as the `einsum` that they spell.
template <class D, class T, int Na, int Nb>
struct GeneralMatmul : MatmulContraction<D, T, Na, Nb> {
  static constexpr std::string_view name = "matmul";

  [[nodiscard]] auto shape(const Dims& a, const Dims& b) const {
    require(a[Na - 1] == b[Nb > 1 ? Nb - 2 : 0], "matmul: inner sizes differ: ", a, " x ", b);
    for (int back = 3; back <= std::min(Na, Nb); ++back)
      require(a[Na - back] == b[Nb - back] || a[Na - back] == 1 || b[Nb - back] == 1, "matmul: batch sizes differ: ", a,
              " x ", b, ". Counted from the matrices, they must be equal or 1");
    return MatmulContraction<D, T, Na, Nb>::shape(a.as_shape<Na>(), b.as_shape<Nb>());
  }
};

/// A scalar stands in as a vector, so that `apply` refuses it.
template <class A, class B>
using MatmulFor = std::conditional_t<
    (A::axes >= 2 && B::axes == 2), Matmul<typename A::Device, typename A::Dtype, A::axes>,
    GeneralMatmul<typename A::Device, typename A::Dtype, (A::axes > 0 ? A::axes : 1), (B::axes > 0 ? B::axes : 1)>>;

}  // namespace detail

/// The products of `a` [..., m, k] and `b` [..., k, n], whose leading axes broadcast. Either may be a vector [k], and
/// the result then lacks `m` or `n`.
template <AnyTensor A, AnyTensor B>
OpResult<detail::MatmulFor<A, B>, A, B> matmul(const A& a, const B& b) {
  return apply(detail::MatmulFor<A, B>{}, a, b);
}

}  // namespace tessera
