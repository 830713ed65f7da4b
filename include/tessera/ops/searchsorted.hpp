#pragma once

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

template <class T>
struct CountBefore {
  const T* sorted;
  std::int64_t length;
  bool right;

  TESSERA_HOST_DEVICE std::int64_t operator()(Wide<T> value, std::int64_t line) const {
    const auto at = [&](std::int64_t i) { return widen(sorted[line + i]); };
    if constexpr (FloatDtype<T>) {
      if (__builtin_isnan(value))
        return right ? length : count_leading(length, [&](std::int64_t i) { return !__builtin_isnan(at(i)); });
    }
    if (right) return count_leading(length, [&](std::int64_t i) { return at(i) <= value; });
    return count_leading(length, [&](std::int64_t i) { return at(i) < value; });
  }
};

template <int SortedAxes, int Axes>
constexpr bool check_searchable() {
  static_assert(SortedAxes == 1 || (SortedAxes > 1 && SortedAxes == Axes),
                "searchsorted takes a sorted vector, or sorted rows with as many axes as the values. Use flatten or "
                "unsqueeze.");
  return true;
}

/// The values come first, so that a split batch stays where it is. Counts in the parts of a split row add up.
template <class D, class T, int N, int SortedAxes>
struct Searchsorted {
  static_assert(check_searchable<SortedAxes, N>());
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
    Dims lines = Dims::filled(N, 0);
    for (int axis = 0; axis < last; ++axis) lines[axis] = sorted.strides()[axis];
    map_elements(CountBefore<T>{sorted.data(), sorted.shape()[last], right}, y, values, offsets<D>(y.shape(), lines));
  }
};

template <class S, class V>
using SearchsortedFor = Searchsorted<typename V::Device, typename V::Dtype, V::axes, S::axes>;

}  // namespace detail

/// For each of `values`, the `int64_t` place in `sorted` at which inserting it keeps the order of `sort`. `sorted` is a
/// rising vector, or has a rising row for each row of `values`.
template <AnyTensor S, AnyTensor V>
OpResult<detail::SearchsortedFor<S, V>, V, S> searchsorted(const S& sorted, const V& values,
                                                           const SearchsortedOptions& options = {}) {
  return apply(detail::SearchsortedFor<S, V>{options.right}, values, sorted);
}

}  // namespace tessera
