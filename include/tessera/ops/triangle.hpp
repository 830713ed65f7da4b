#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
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

/// On the host, a call writes one dense row: a run of zeros, and a run that is copied.
template <class T, bool Upper>
struct KeepSideOfRow {
  const T* x;
  T* y;
  std::int64_t height;
  std::int64_t width;
  std::int64_t corner;  ///< How far a matrix's first element lies above the diagonal.

  [[gnu::noinline]] void operator()(std::int64_t row) const {
    const std::int64_t cut = std::clamp<std::int64_t>(row % height - corner + (Upper ? 0 : 1), 0, width);
    const Range kept = Upper ? Range{cut, width} : Range{0, cut};
    T* const out = y + row * width;
    std::memmove(out + kept.begin, x + row * width + kept.begin, static_cast<std::size_t>(kept.size()) * sizeof(T));
    std::memset(static_cast<void*>(Upper ? out : out + cut), 0,
                static_cast<std::size_t>(width - kept.size()) * sizeof(T));
  }
};

template <class S, bool Upper>
struct Triangle {
  using D = typename S::Device;
  static constexpr std::string_view name = Upper ? "triu" : "tril";
  std::int64_t diagonal;

  static constexpr Signatures<1> signatures() { return linear_signatures(S::axes); }
  static Shape<S::axes> shape(const Shape<S::axes>& x) { return x; }

  void forward(const OpContext& /*context*/, S& y, const S& x) const {
    const std::int64_t kept = std::clamp(diagonal, -x.global_shape()[-2], x.global_shape()[-1]);
    const std::int64_t height = x.shape()[-2], width = x.shape()[-1], corner = x.offset()[-1] - x.offset()[-2] - kept;
    if constexpr (!D::asynchronous && is_row_major<typename S::Format>()) {
      using Kernel = KeepSideOfRow<typename S::Dtype, Upper>;
      if (x.size() > 0) D::for_each(x.size() / width, Kernel{x.data(), y.data(), height, width, corner}, width);
    } else {
      map_elements(KeepSide<Upper>{}, y, x, Strided<D, Counter>({height, width}, {Counter{corner}, {-1, 1}}));
    }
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
