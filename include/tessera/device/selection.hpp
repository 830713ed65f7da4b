#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>

// Kernels for ops that sort and pick, where a device has them. Otherwise those ops use `map` and `for_each`.

namespace tessera::detail {

template <class T>
using SortKey = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;

/// Keys rise as values do. Both zeros get one key, and every NaN the last.
template <class T>
TESSERA_HOST_DEVICE SortKey<T> sort_key(T element) {
  using Key = SortKey<T>;
  constexpr Key sign = ~(~Key{0} >> 1U);
  if constexpr (FloatDtype<T>) {
    const Wide<T> value = widen(element);
    if (__builtin_isnan(value)) return ~Key{0};
    const Key bits = value == 0 ? 0 : std::bit_cast<Key>(value);
    return bits ^ (sign | (Key{0} - bits / sign));  // A negative one flips all bits, without a branch.
  } else {
    return static_cast<Key>(element) ^ sign;
  }
}

/// Sorts runs of neighbouring positions along the `Lines` `from` of `x`. Of equal values the first precedes, and a NaN
/// is the largest.
///
/// - `run(from, k)`: how long a run is.
/// - `sort(x, from, out, to, largest, k)`: writes the positions of each run's best `k` values, in order, where the run
///   starts in the lines `to` of `out`.
template <class D>
struct SortedRuns {
  static constexpr bool exists = false;
};

/// Picks whole rows of a dense `table` [rows, width], which holds the rows `held` of a larger one.
///
/// - `suits(width, from, to)`: whether they serve such rows between these two arrays.
/// - `pick(table, held, width, index, count, y)`: row i of `y` is row `index[i]`, or zeros if that is not held.
/// - `sum(dy, order, starts, rows, width, dtable)`: row r of `dtable` is the sum of the rows `order[starts[r]]` up to
///   `order[starts[r + 1] - 1]` of `dy`, in that order.
template <class D>
struct SelectedRows {
  static constexpr bool exists = false;
};

}  // namespace tessera::detail
