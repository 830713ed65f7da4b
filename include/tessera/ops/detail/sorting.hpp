#pragma once

#include <cstdint>
#include <utility>

#include <tessera/device/selection.hpp>
#include <tessera/ops/detail/indexing.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera::detail {

/// Compares two positions of a line by their values. Of equal ones the first precedes, and a NaN is the largest.
template <class T>
struct LineOrder {
  const T* values;
  std::int64_t stride;
  bool largest;

  TESSERA_HOST_DEVICE static bool above(Wide<T> a, Wide<T> b) {
    return a > b || (__builtin_isnan(static_cast<double>(a)) && !__builtin_isnan(static_cast<double>(b)));
  }

  TESSERA_HOST_DEVICE bool operator()(std::int64_t i, std::int64_t j) const {
    const Wide<T> a = widen(values[(largest ? i : j) * stride]);
    const Wide<T> b = widen(values[(largest ? j : i) * stride]);
    return above(a, b) || (i < j && !above(b, a));
  }
};

/// One pass of a merge sort. A line is cut into runs of `run` positions, each holding the best k of its own in order;
/// a call moves one of those to its rank in the union of two neighbouring runs.
template <class T>
struct MergeRuns {
  const T* x;
  Lines from;
  const std::int64_t* in;  ///< Lies like `x`. Null in the first pass, where each position holds itself.
  std::int64_t* out;
  Lines to;
  bool largest;
  std::int64_t k;
  std::int64_t run;

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t kept() const { return run < k ? run : k; }
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t calls_per_line() const { return ceil_div(from.length, run) * kept(); }

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t neighbour = call % from.stride;  // Lines that are adjacent in memory go side by side.
    const std::int64_t within = call / from.stride % calls_per_line();
    const std::int64_t line = call / from.stride / calls_per_line() * from.stride + neighbour;
    const std::int64_t own_run = within / kept();
    const std::int64_t slot = within % kept();
    if (own_run * run + slot >= from.length) return;

    const std::int64_t start = from.start(line);
    const auto held_at = [&](std::int64_t at) { return in != nullptr ? in[start + at * from.stride] : at; };
    const LineOrder<T> precedes{x + start, from.stride, largest};
    const std::int64_t own = held_at(own_run * run + slot);
    const std::int64_t other = (own_run ^ 1) * run;
    const std::int64_t others = from.length - other < kept() ? from.length - other : kept();
    const std::int64_t rank =
        slot + count_leading(others, [&](std::int64_t i) { return precedes(held_at(other + i), own); });
    if (rank < k) out[to.start(line) + (own_run / 2 * 2 * run + rank) * to.stride] = own;
  }
};

/// Fills `y` with the positions of the least or `largest` values along `axis` of `x`, in order; as many as fit.
template <class D, class T, class F>
void sort_positions(Shard<D, std::int64_t, F>& y, const Shard<D, T, F>& x, int axis, bool largest) {
  if (y.size() == 0) return;
  const Lines from(x, axis);
  const Lines to(y, axis);
  std::int64_t run = 1;
  if constexpr (SortedRuns<D>::exists) {
    run = SortedRuns<D>::run(from, to.length);
    if (run >= from.length) return SortedRuns<D>::sort(x.data(), from, y.data(), to, largest, to.length);
  }
  const Scratch<D, std::int64_t> buffers(2 * x.size());
  std::int64_t* next = buffers.data();
  std::int64_t* spare = next + x.size();
  if constexpr (SortedRuns<D>::exists) SortedRuns<D>::sort(x.data(), from, spare, from, largest, to.length);
  for (;; run *= 2, std::swap(next, spare)) {
    const bool last = 2 * run >= from.length;
    const MergeRuns<T> pass{
        x.data(), from, run > 1 ? spare : nullptr, last ? y.data() : next, last ? to : from, largest, to.length, run};
    D::for_each(from.count * pass.calls_per_line(), pass);
    if (last) return;
  }
}

}  // namespace tessera::detail
