#pragma once

#include <concepts>
#include <cstdint>
#include <string_view>

#include <tessera/ops/axes.hpp>
#include <tessera/ops/gather.hpp>
#include <tessera/ops/indexing.hpp>
#include <tessera/tensor/op.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera {

struct TopkOptions {
  bool largest = true;
};

template <AnyTensor X>
struct Topk {
  X values;
  WithDtype<X, std::int64_t> indices;
};

namespace detail {

/// Selects and sorts in the output itself, as a heap with the worst of the k at its root: n log k steps a line.
template <class T>
struct BestOfLine {
  const T* x;
  Lines from;
  std::int64_t* indices;
  Lines to;
  bool largest;

  TESSERA_HOST_DEVICE void operator()(std::int64_t line) const {
    const T* values = x + from.start(line);
    std::int64_t* heap = indices + to.start(line);
    const std::int64_t k = to.length;
    for (std::int64_t i = k - 1; i >= 0; --i) sink(values, heap, k, i, i);
    for (std::int64_t i = k; i < from.length; ++i)
      if (precedes(values, i, heap[0])) sink(values, heap, k, 0, i);
    for (std::int64_t size = k - 1; size > 0; --size) {
      const std::int64_t worst = heap[0];
      sink(values, heap, size, 0, heap[size * to.stride]);
      heap[size * to.stride] = worst;
    }
  }

  TESSERA_HOST_DEVICE static bool above(Wide<T> a, Wide<T> b) {
    return a > b || (__builtin_isnan(static_cast<double>(a)) && !__builtin_isnan(static_cast<double>(b)));
  }

  TESSERA_HOST_DEVICE bool precedes(const T* values, std::int64_t i, std::int64_t j) const {
    const Wide<T> a = widen(values[(largest ? i : j) * from.stride]);
    const Wide<T> b = widen(values[(largest ? j : i) * from.stride]);
    return above(a, b) || (i < j && !above(b, a));
  }

  /// Puts `index` in the free `slot` of a heap of `size`, or further down.
  TESSERA_HOST_DEVICE void sink(const T* values, std::int64_t* heap, std::int64_t size, std::int64_t slot,
                                std::int64_t index) const {
    for (std::int64_t child = 2 * slot + 1; child < size; child = 2 * slot + 1) {
      if (child + 1 < size && precedes(values, heap[child * to.stride], heap[(child + 1) * to.stride])) ++child;
      if (precedes(values, heap[child * to.stride], index)) break;
      heap[slot * to.stride] = heap[child * to.stride];
      slot = child;
    }
    heap[slot * to.stride] = index;
  }
};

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
    const Lines from(x, Axis);
    if (k > 0) D::for_each(from.count, BestOfLine<T>{x.data(), from, y.data(), {y, Axis}, largest}, from.length);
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
    return {apply(detail::GatherFor<X, Axis>{}, x, indices), indices};
  } else {
    return topk<Axis>(to_global<typename Values::Sbp>(x), k, options);  // Converted once for both steps.
  }
}

}  // namespace tessera
