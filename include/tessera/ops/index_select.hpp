#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/ops/axes.hpp>
#include <tessera/ops/indexing.hpp>
#include <tessera/ops/resample.hpp>
#include <tessera/tensor/op.hpp>
#include <tessera/tensor/read.hpp>

namespace tessera {
namespace detail {

template <class D, class T, class F, int Axis>
class IndexSelect {
  using X = Shard<D, T, F>;
  using Index = Shard<D, std::int64_t, Contiguous<1>>;

 public:
  static constexpr std::string_view name = "index_select";

  static constexpr Signatures<2> signatures() { return picking_signatures<T>(F::axes, Axis, true); }

  [[nodiscard]] Shape<F::axes> shape(Shape<F::axes> x, const Shape<1>& index) const {
    x[Axis] = index[0];
    return x;
  }

  void forward(const OpContext& /*context*/, X& y, const X& x, const Index& index) {
    const Dims whole = x.global_shape();
    const Range held{x.offset()[Axis], x.offset()[Axis] + x.shape()[Axis]};
    for (const std::int64_t i : download_shard<D, std::int64_t>(*array_ptr_of(index))) {
      check_index(name, i, Axis, whole);
      if (i >= held.begin && i < held.end) selection_.taps[0].add(i - held.begin, 1);
      selection_.taps[0].end_output();
    }
    selection_.forward(y, x);
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx, Index& /*none*/) const {
    selection_.backward(dy, dx);
  }

 private:
  Resampling<D, T, 1> selection_{Axis};
};

template <class X, int Axis>
using IndexSelectFor = IndexSelect<typename X::Device, typename X::Dtype, typename X::Format, axis_of<Axis, X::axes>>;

}  // namespace detail

/// The slices of `x` along `Axis` that the `int64_t` vector `index` names, in its order. Indices are global: if `Axis`
/// is split, the result is a partial sum and `x` stays where it is.
template <int Axis, AnyTensor X, AnyTensor I>
OpResult<detail::IndexSelectFor<X, Axis>, X, I> index_select(const X& x, const I& index) {
  return apply(detail::IndexSelectFor<X, Axis>{}, x, index);
}

}  // namespace tessera
