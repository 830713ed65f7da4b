#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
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

/// Along a split `Axis`, only each rank's own best `k` can win. This is the base of the two ops that pick those.
template <int Axis>
struct Finalists {
  static constexpr int shifted_axis = Axis;
  Boundaries cuts;  ///< Of the operand.
  std::int64_t k;

  /// How many finalists lie before `boundary`.
  [[nodiscard]] std::int64_t result_boundary(std::int64_t boundary) const {
    std::int64_t count = 0;
    for (std::size_t i = 1; i < cuts.size() && cuts[i] <= boundary; ++i) count += std::min(k, cuts[i] - cuts[i - 1]);
    return count;
  }
};

template <class X, int Axis>
struct FinalistIndices : Finalists<Axis> {
  static constexpr std::string_view name = "topk";
  bool largest;

  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({X::axes}); }

  [[nodiscard]] Shape<X::axes> shape(Shape<X::axes> x) const {
    x[Axis] = this->result_boundary(x[Axis]);
    return x;
  }

  void forward(const OpContext& /*context*/, Shard<typename X::Device, std::int64_t, typename X::Format>& y,
               const X& x) const {
    sort_positions(y, x, Axis, largest);
    const Strided<typename X::Device, Counter> offset({}, {Counter{x.offset()[Axis]}, {}});
    map_elements(Combine<ReduceOp::sum, std::int64_t>{}, y, y, offset);
  }
};

template <class X, int Axis>
struct FinalistValues : Finalists<Axis>, Gather<typename X::Device, typename X::Dtype, typename X::Format, Axis> {
  explicit FinalistValues(const Finalists<Axis>& finalists)
      : Finalists<Axis>(finalists), FinalistValues::Gather(/*checks=*/false) {}

  static constexpr Signatures<2> signatures() { return elementwise_signatures<2>({X::axes, X::axes}); }
};

}  // namespace detail

/// The `k` largest or least values along `Axis` in order, and their indices. Of equal values the first comes first,
/// and a NaN is larger than any number. Along a split axis, each rank sends only its own best `k`.
template <int Axis, AnyTensor X>
Topk<detail::TopValues<X, Axis>> topk(const X& x, std::int64_t k, const TopkOptions& options = {}) {
  using Values = detail::TopValues<X, Axis>;
  if constexpr (std::same_as<Values, X>) {
    const auto indices = apply(detail::TopIndicesFor<X, Axis>{k, options.largest}, x);
    return {apply(detail::GatherFor<X, Axis>(/*checks=*/false), x, indices), indices};
  } else {
    constexpr int axis = kit::axis_of<Axis, X::axes>;
    if constexpr (kit::axes_splitting(X::Sbp::value, axis_set(axis)) != 0) {
      const detail::Finalists<axis> finalists{detail::array_of(x).distribution().boundaries(axis), k};
      const std::int64_t extent = x.shape()[axis];
      if (k > 0 && 3 * finalists.result_boundary(extent) < extent) {  // An index takes twice the bytes of a float.
        using Find = detail::FinalistIndices<ShardOf<X>, axis>;
        const auto held = to_global<typename OpResult<Find, X>::Sbp>(x);
        const auto indices = apply(Find{finalists, options.largest}, held);
        const auto values = apply(detail::FinalistValues<ShardOf<X>, axis>(finalists), held, indices);
        const Topk<Values> best = topk<Axis>(to_global<typename Values::Sbp>(values), k, options);
        const auto all = to_global<typename Values::Sbp>(indices);
        return {best.values, apply(detail::GatherFor<decltype(all), Axis>(/*checks=*/false), all, best.indices)};
      }
    }
    return topk<Axis>(to_global<typename Values::Sbp>(x), k, options);  // Converted once for both steps.
  }
}

}  // namespace tessera
