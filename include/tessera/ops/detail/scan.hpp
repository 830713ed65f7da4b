#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include <tessera/core/reduce_op.hpp>
#include <tessera/device/loops/lines.hpp>
#include <tessera/tensor/op.hpp>

// Running totals along an axis, which may be split. What is totalled is given as `Steps`:
//
//     using Total;                                          // with `Number`, `identity()` and an associative `then`
//     Total read(std::int64_t at) const;                    // the element at an offset in the shard
//     void write(std::int64_t at, Total before, Total after) const;

namespace tessera::detail {

template <ReduceOp Op, class N>
struct RunningTotal {
  using Number = N;
  N value;

  TESSERA_HOST_DEVICE static RunningTotal identity() { return {Combine<Op, N>::identity}; }
  [[nodiscard]] TESSERA_HOST_DEVICE RunningTotal then(RunningTotal next) const {
    return {Combine<Op, N>{}(value, next.value)};
  }
};

/// Replaces the totals of pieces with the totals of all that precedes each.
template <class Stored>
struct StoredSteps {
  using Total = Stored;
  Total* totals;

  [[nodiscard]] TESSERA_HOST_DEVICE Total read(std::int64_t at) const { return totals[at]; }
  TESSERA_HOST_DEVICE void write(std::int64_t at, Total before, Total /*after*/) const { totals[at] = before; }
};

/// A call takes one piece of up to `Width` lines that are neighbours in memory. With `Writes` it starts from the
/// pieces' `totals`, unless those are null. Without, it only finds them.
template <class Steps, std::int64_t Width, bool Writes>
struct ScanPieces {
  using Total = typename Steps::Total;
  Steps steps;
  Lines lines;
  std::int64_t piece, pieces;
  bool reverse;
  Total* totals;  ///< They lie like the elements.

  [[nodiscard]] std::int64_t calls() const {
    return lines.count / lines.stride * pieces * ceil_div(lines.stride, Width);
  }

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    const std::int64_t blocks = ceil_div(lines.stride, Width), column = call % blocks * Width, row = call / blocks;
    const std::int64_t width = lines.stride - column < Width ? lines.stride - column : Width;
    const std::int64_t begin = row % pieces * piece,
                       length = lines.length - begin < piece ? lines.length - begin : piece;
    const std::int64_t step = reverse ? -lines.stride : lines.stride;
    const std::int64_t first =
        (row / pieces * lines.length + begin + (reverse ? length - 1 : 0)) * lines.stride + column;

    std::array<Total, Width> running;
    for (std::int64_t i = 0; i < width; ++i)
      running[i] = Writes && totals != nullptr ? totals[row * lines.stride + column + i] : Total::identity();
    if (width == 1) {
      running[0] = along_line(steps, running[0], first, step, length);
    } else {
      for (std::int64_t j = 0; j < length; ++j)
        for (std::int64_t i = 0; i < width; ++i) running[i] = advance(steps, running[i], first + j * step + i);
    }
    for (std::int64_t i = 0; !Writes && i < width; ++i) totals[row * lines.stride + column + i] = running[i];
  }

 private:
  TESSERA_HOST_DEVICE static Total advance(const Steps& steps, Total before, std::int64_t at) {
    const Total after = before.then(steps.read(at));
    if constexpr (Writes) steps.write(at, before, after);
    return after;
  }

  /// In pairs, which halves the chain of operations that wait for each other.
  TESSERA_HOST_DEVICE static Total along_line(Steps steps, Total before, std::int64_t at, std::int64_t step,
                                              std::int64_t length) {
    for (; length >= 2; length -= 2, at += 2 * step) {
      const Total one = steps.read(at), between = before.then(one),
                  after = before.then(one.then(steps.read(at + step)));
      if constexpr (Writes) steps.write(at, before, between), steps.write(at + step, between, after);
      before = after;
    }
    return length > 0 ? advance(steps, before, at) : before;
  }
};

/// With `Writes`, scans each line from its entry in `totals`, if any. Without, gives each line's total there. A line
/// that is too long for one thread goes in pieces, whose totals are a shorter line.
template <class D, bool Writes, class Steps>
void scan_lines(const Steps& steps, const Lines& lines, bool reverse, typename Steps::Total* totals) {
  using Total = typename Steps::Total;
  constexpr bool whole_lines = D::longest_loop == std::numeric_limits<std::int64_t>::max();
  constexpr std::int64_t width = whole_lines ? 256 : 1;
  const std::int64_t piece = std::min(lines.length, D::longest_loop);
  const auto run = [&](const auto& kernel) {
    D::for_each(kernel.calls(), kernel, piece * std::min(lines.stride, width));
  };
  if (piece == lines.length) return run(ScanPieces<Steps, width, Writes>{steps, lines, piece, 1, reverse, totals});
  if constexpr (!whole_lines) {
    Lines shorter = lines;
    shorter.length = ceil_div(lines.length, piece);
    const Scratch<D, Total> of_pieces(shorter.count * shorter.length);
    run(ScanPieces<Steps, width, false>{steps, lines, piece, shorter.length, reverse, of_pieces.data()});
    scan_lines<D, Writes>(StoredSteps<Total>{of_pieces.data()}, shorter, reverse, totals);
    if constexpr (Writes)
      run(ScanPieces<Steps, width, true>{steps, lines, piece, shorter.length, reverse, of_pieces.data()});
  }
}

template <class Total>
struct NoTotal {
  Total* totals;
  TESSERA_HOST_DEVICE void operator()(std::int64_t line) const { totals[line] = Total::identity(); }
};

/// Combines a line's totals from the `ranks` before this one.
template <class Total>
struct EarlierRanks {
  const Total* all;
  Total* totals;
  std::int64_t lines;
  Range ranks;
  bool reverse;

  TESSERA_HOST_DEVICE void operator()(std::int64_t line) const {
    Total total = Total::identity();
    for (std::int64_t i = 0; i < ranks.end - ranks.begin; ++i)
      total = total.then(all[(reverse ? ranks.end - 1 - i : ranks.begin + i) * lines + line]);
    totals[line] = total;
  }
};

/// Scans along `axis` of what lies like the first operand `x`. If that is split, the ranks gather one total a line.
template <class Steps, class X>
void scan(const OpContext& context, const Steps& steps, const X& x, int axis, bool reverse = false) {
  using D = typename X::Device;
  using Total = typename Steps::Total;
  using Numbers = Shard<D, typename Total::Number, Contiguous<1>>;
  const Lines lines(x, axis);
  const std::int64_t ranks = context.ranks_splitting(axis_set(axis));
  if (ranks == 1) {
    Numbers nothing;
    context.all_reduce(ReduceOp::sum, nothing, axis_set(axis));  // What is refused on many ranks is on one too.
    if (x.size() > 0) scan_lines<D, true>(steps, lines, reverse, nullptr);
    return;
  }
  Numbers own =
      Numbers::empty({lines.count * static_cast<std::int64_t>(sizeof(Total) / sizeof(typename Total::Number))});
  auto* totals = reinterpret_cast<Total*>(own.data());
  if (x.size() > 0) {
    scan_lines<D, false>(steps, lines, reverse, totals);
  } else {
    D::for_each(lines.count, NoTotal<Total>{totals});
  }
  const auto all = context.all_gather(own, axis_set(axis));
  if (x.size() == 0) return;
  const Boundaries cuts = array_ptr_of(x)->distribution().boundaries(axis);
  const std::int64_t mine = std::upper_bound(cuts.begin(), cuts.end(), x.offset()[axis]) - cuts.begin() - 1;
  const Range earlier = reverse ? Range{mine + 1, ranks} : Range{0, mine};
  D::for_each(lines.count,
              EarlierRanks<Total>{reinterpret_cast<const Total*>(all.data()), totals, lines.count, earlier, reverse},
              ranks);
  scan_lines<D, true>(steps, lines, reverse, totals);
}

/// The running sums or products of `x`, in `double` or `int64_t`. `y` may be `x`.
template <ReduceOp Op, class T, class Out>
struct Accumulate {
  using Total = RunningTotal<Op, std::conditional_t<FloatDtype<T>, double, std::int64_t>>;
  const T* x;
  Out* y;

  [[nodiscard]] TESSERA_HOST_DEVICE Total read(std::int64_t at) const {
    return {convert<typename Total::Number>(x[at])};
  }
  TESSERA_HOST_DEVICE void write(std::int64_t at, Total /*before*/, Total after) const {
    y[at] = convert<Out>(after.value);
  }
};

}  // namespace tessera::detail
