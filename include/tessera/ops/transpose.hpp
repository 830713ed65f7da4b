#pragma once

#include <string_view>
#include <utility>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <class D, class T, class F, int A, int B>
class Transpose {
  using X = Shard<D, T, F>;

 public:
  static constexpr std::string_view name = "transpose";

  static constexpr Signatures<1> signatures() {
    Signatures<1> list;
    for (int axis = 0; axis < F::axes; ++axis)
      list.add({sbp::split(axis)}, sbp::split(axis == A ? B : (axis == B ? A : axis)));
    return list.add({sbp::partial_sum}, sbp::partial_sum);
  }

  [[nodiscard]] Shape<F::axes> shape(Shape<F::axes> x) const {
    std::swap(x[A], x[B]);
    return x;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x) const { copy_into(y, x.view().transpose(A, B)); }
  void backward(const OpContext& context, const X& dy, X& dx) const { forward(context, dx, dy); }
};

template <class X, int A, int B>
using TransposeFor =
    Transpose<typename X::Device, typename X::Dtype, typename X::Format, axis_of<A, X::axes>, axis_of<B, X::axes>>;

}  // namespace detail

/// A copy with axes `A` and `B` swapped, by default the last two. A split follows its axis.
template <int A = -2, int B = -1, AnyTensor X>
OpResult<detail::TransposeFor<X, A, B>, X> transpose(const X& x) {
  return apply(detail::TransposeFor<X, A, B>{}, x);
}

}  // namespace tessera
