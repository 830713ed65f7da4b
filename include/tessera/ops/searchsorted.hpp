#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/ops/detail/indexing.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `searchsorted`.
struct SearchsortedOptions {
  bool right = false;  ///< Go after equal elements, and not before them.
};

namespace detail {

/// A call bisects for `Lanes` neighbouring values of a row in step, so that none waits for another's loads.
template <class T, std::size_t Lanes, bool Right>
struct CountBefore {
  const T* sorted;
  std::int64_t length;
  const T* values;
  std::int64_t width;  ///< The values for each sorted row.
  std::int64_t* y;

  TESSERA_HOST_DEVICE static bool precedes(T element, Wide<T> value) {
    const Wide<T> own = widen(element);
    if constexpr (FloatDtype<T>) {
      if (__builtin_isnan(value)) return Right || !__builtin_isnan(own);
    }
    return Right ? own <= value : own < value;
  }

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    constexpr auto lanes = static_cast<std::int64_t>(Lanes);
    const std::int64_t row = call / ceil_div(width, lanes), last = (row + 1) * width - 1;
    const std::int64_t first = row * width + call % ceil_div(width, lanes) * lanes;
    const auto at = [=](std::size_t lane) {
      const std::int64_t own = first + static_cast<std::int64_t>(lane);
      return own < last ? own : last;
    };
    std::array<Wide<T>, Lanes> wanted;
    std::array<std::int64_t, Lanes> low{};
    for (std::size_t lane = 0; lane < Lanes; ++lane) wanted[lane] = widen(values[at(lane)]);
    for (std::int64_t count = length; count > 0;) {
      const std::int64_t half = count > 1 ? count / 2 : 1;
      for (std::size_t lane = 0; lane < Lanes; ++lane)
        low[lane] +=
            half & -static_cast<std::int64_t>(precedes(sorted[row * length + low[lane] + half - 1], wanted[lane]));
      count -= half;
    }
    for (std::size_t lane = 0; lane < Lanes; ++lane) y[at(lane)] = low[lane];
  }
};

/// The values come first, so that a split batch stays where it is. Counts in the parts of a split row add up.
template <class D, class T, int N, int SortedAxes>
struct Searchsorted {
  static constexpr std::string_view name = "searchsorted";
  static constexpr int last = SortedAxes - 1;
  bool right;

  static constexpr Signatures<2> signatures() {
    using sbp::split, sbp::broadcast;
    Signatures<2> list;
    for (int axis = 0; axis < N; ++axis) list.add({split(axis), axis < last ? split(axis) : broadcast}, split(axis));
    return list.add({broadcast, split(last)}, sbp::partial_sum);
  }

  static Shape<N> shape(const Shape<N>& values, const Shape<SortedAxes>& sorted) {
    for (int axis = 0; axis < last; ++axis)
      require(values[axis] == sorted[axis], "searchsorted: the sorted rows ", sorted, " and the values ", values,
              " must agree except along the last axis");
    return values;
  }

  void forward(const OpContext& /*context*/, Shard<D, std::int64_t, Contiguous<N>>& y,
               const Shard<D, T, Contiguous<N>>& values, const Shard<D, T, Contiguous<SortedAxes>>& sorted) const {
    if (y.size() == 0) return;
    constexpr std::int64_t lanes = loops_freely<D> ? 8 : 1;
    const std::int64_t width = last == 0 ? y.size() : y.shape()[last], length = sorted.shape()[last];
    const std::int64_t calls = y.size() / width * ceil_div(width, lanes);
    if (right)
      return D::for_each(calls, CountBefore<T, lanes, true>{sorted.data(), length, values.data(), width, y.data()},
                         8 * lanes);
    D::for_each(calls, CountBefore<T, lanes, false>{sorted.data(), length, values.data(), width, y.data()}, 8 * lanes);
  }
};

template <class S, class V>
using SearchsortedFor =
    Searchsorted<typename V::Device, typename V::Dtype, V::axes, (S::axes > 1 && V::axes > 1 ? V::axes : 1)>;

}  // namespace detail

/// For each of `values`, the `int64_t` place in `sorted` at which inserting it keeps the order of `sort`. `sorted` is a
/// rising vector, or has a rising row for each row of `values`.
template <AnyTensor S, AnyTensor V>
OpResult<detail::SearchsortedFor<S, V>, V, S> searchsorted(const S& sorted, const V& values,
                                                           const SearchsortedOptions& options = {}) {
  return apply(detail::SearchsortedFor<S, V>{options.right}, values, sorted);
}

}  // namespace tessera
