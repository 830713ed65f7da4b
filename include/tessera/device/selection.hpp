#pragma once

// Kernels for ops that sort and pick, where a device has them. Otherwise those ops use `map` and `for_each`.

namespace tessera::detail {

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
