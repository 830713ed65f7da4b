#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/detail/sorting.hpp>
#include <tessera/ops/gather.hpp>
#include <tessera/tensor/op.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera {

/// For `topk`.
struct TopkOptions {
  bool largest = true;  ///< Otherwise the least.
};

/// What `topk` finds, the best first.
template <AnyTensor X>
struct Topk {
  X values;                            ///< Gradients flow through these.
  WithDtype<X, std::int64_t> indices;  ///< Their global positions along the axis.
};

namespace detail {

template <class D, class T, class F, int Axis>
struct TopIndices {
  static constexpr std::string_view name = "topk";
  std::int64_t k;
  bool largest;

  static constexpr Signatures<1> signatures() {
    Signatures<1> list;
    for (int axis = 0; axis < F::axes; ++axis)
      if (axis != Axis) list.add({sbp::split(axis)}, sbp::split(axis));
    return list;
  }

  [[nodiscard]] Shape<F::axes> shape(Shape<F::axes> x) const {
    require(k >= 0 && k <= x[Axis], "topk: k is ", k, ", but axis ", Axis, " of ", x, " allows 0 to ", x[Axis]);
    x[Axis] = k;
    return x;
  }

  void forward(const OpContext& /*context*/, Shard<D, std::int64_t, F>& y, const Shard<D, T, F>& x) const {
    sort_positions(y, x, Axis, largest);
  }
};

template <class X, int Axis>
using TopIndicesFor = TopIndices<typename X::Device, typename X::Dtype, typename X::Format, axis_of<Axis, X::axes>>;

template <class X, int Axis>
using TopValues = WithDtype<OpResult<TopIndicesFor<X, Axis>, X>, typename X::Dtype>;

}  // namespace detail

/// The `k` largest or least values along `Axis` in order, and their indices. Of equal values the first comes first,
/// and a NaN is larger than any number.
template <int Axis, AnyTensor X>
Topk<detail::TopValues<X, Axis>> topk(const X& x, std::int64_t k, const TopkOptions& options = {}) {
  using Values = detail::TopValues<X, Axis>;
  if constexpr (std::same_as<Values, X>) {
    const auto indices = apply(detail::TopIndicesFor<X, Axis>{k, options.largest}, x);
    return {apply(detail::GatherFor<X, Axis>(/*checks=*/false), x, indices), indices};
  } else {
    return topk<Axis>(to_global<typename Values::Sbp>(x), k, options);  // Converted once for both steps.
  }
}

}  // namespace tessera
