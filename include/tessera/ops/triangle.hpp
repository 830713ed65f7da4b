#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <bool Upper>
struct KeepSide {
  /// `above` is how far the element lies above the diagonal.
  template <class T>
  TESSERA_HOST_DEVICE T operator()(T x, std::int64_t above) const {
    return (Upper ? above >= 0 : above <= 0) ? x : T{};
  }
};

template <class S, bool Upper>
struct Triangle {
  static constexpr std::string_view name = Upper ? "triu" : "tril";
  std::int64_t diagonal;

  static constexpr Signatures<1> signatures() { return linear_signatures(S::axes); }
  static Shape<S::axes> shape(const Shape<S::axes>& x) { return x; }

  void forward(const OpContext& /*context*/, S& y, const S& x) const {
    const std::int64_t kept = std::clamp(diagonal, -x.global_shape()[-2], x.global_shape()[-1]);
    const Strided<typename S::Device, Counter> above({x.shape()[-2], x.shape()[-1]},
                                                     {Counter{x.offset()[-1] - x.offset()[-2] - kept}, {-1, 1}});
    map_elements(KeepSide<Upper>{}, y, x, above);
  }
  void backward(const OpContext& context, const S& dy, S& dx) const { forward(context, dx, dy); }
};

template <class X, bool Upper>
using TriangleFor = Triangle<Shard<typename X::Device, typename X::Dtype, FormatIf<X, X::axes >= 2, 2>>, Upper>;

}  // namespace detail

/// Each matrix in the last two axes of `x`, with zeros above `diagonal`. The main one is 0, and those above are
/// positive.
template <AnyTensor X>
OpResult<detail::TriangleFor<X, false>, X> tril(const X& x, std::int64_t diagonal = 0) {
  return apply(detail::TriangleFor<X, false>{diagonal}, x);
}

/// Like `tril`, with zeros below `diagonal`.
template <AnyTensor X>
OpResult<detail::TriangleFor<X, true>, X> triu(const X& x, std::int64_t diagonal = 0) {
  return apply(detail::TriangleFor<X, true>{diagonal}, x);
}

}  // namespace tessera
