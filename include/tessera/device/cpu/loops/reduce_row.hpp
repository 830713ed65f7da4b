#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>

#include <tessera/core/reduce_op.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/rows.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/loops/terms.hpp>

// The innermost loop of `Cpu::reduce`.

namespace tessera::detail {

/// Combines each f(in[i]...) into totals[i], which are one and the same if their step is 0.
template <class Combine, class F, class Total, class... In>
void reduce_row(F f, std::int64_t count, RowOperand<Total*> totals, RowOperand<In>... in) {
  if (totals.step == 0) {
    *totals.first = fold_row<Combine>(f, count, *totals.first, in...);
  } else {
    map_row([&](Total total, auto... x) { return Combine{}(total, static_cast<Total>(f(x...))); }, count, totals,
            totals, in...);
  }
}

/// Combines dense `float`s, or their squares, into totals.
template <ReduceOp Op, class Total, bool Square>
struct CombineTerms {
  template <int Bytes>
  [[gnu::always_inline]] static void run(RowOperand<Total*> totals, const float* terms, std::int64_t count) {
    constexpr int n = Bytes / sizeof(Total);
    using Totals = Pack<Total, n>;
    std::int64_t i = 0;
    if (totals.step == 0 && count >= 4 * n) {
      Totals a = Combine<Op, Total>::identity - Totals{}, b = a, c = a, d = a;
      for (; i + 4 * n <= count; i += 4 * n) {
        prefetch(terms, i + prefetch_distance), prefetch(terms, i + 2 * n + prefetch_distance);
        take<n>(a, terms + i), take<n>(b, terms + i + n), take<n>(c, terms + i + 2 * n), take<n>(d, terms + i + 3 * n);
      }
      combine(a, b), combine(c, d), combine(a, c);
      Total total = *totals.first;
      for (int lane = 0; lane < n; lane += 2) {
        Total pair = a[lane];
        combine(pair, Total{a[lane + 1]}), combine(total, pair);
      }
      *totals.first = total;
    }
    for (; totals.step == 1 && i + n <= count; i += n) {
      Totals running;
      prefetch(terms, i + prefetch_distance);
      load(running, totals.first + i);
      take<n>(running, terms + i);
      store(totals.first + i, running);
    }
    for (; i < count; ++i) take<1>(totals.first[i * totals.step], terms + i);
  }

 private:
  /// As `Combine` does: a NaN wins.
  template <class V>
  [[gnu::always_inline]] static void combine(V& total, const V& term) {
    if constexpr (Op == ReduceOp::sum) {
      total += term;
    } else if constexpr (Op == ReduceOp::product) {
      total *= term;
    } else {
      const V best = Op == ReduceOp::max ? (term > total ? term : total) : (term < total ? term : total);
      total = term == term ? best : term;  // NOLINT(misc-redundant-expression)
    }
  }

  template <int N>
  [[gnu::always_inline]] static void take(Pack<Total, N>& total, const float* terms) {
    Pack<Total, N> term;
    if constexpr (N == 1) {
      term = *terms;
    } else if constexpr (std::same_as<Total, float>) {
      load(term, terms);
    } else if constexpr (N == 4) {
      term = Pack<Total, N>{terms[0], terms[1], terms[2], terms[3]};  // One instruction, unlike g++'s conversion.
    } else {
      term = Pack<Total, N>{terms[0], terms[1]};
    }
    if constexpr (Square) term *= term;
    combine(total, term);
  }
};

/// A kernel's `lanes` fill a buffer with the terms, unless they are the input itself.
template <bool Square, ReduceOp Op, class Total, class F, class... In>
void reduce_lanes(Combine<Op, Total> /*how*/, F f, std::int64_t count, RowOperand<Total*> totals,
                  RowOperand<In>... in) {
  using Terms = CombineTerms<Op, Total, Square>;
  if constexpr (std::same_as<F, Element> && (std::same_as<In, const float*> && ...)) {
    if ((in.step * ...) == 1) return run_streaming<Terms>(totals, in.first..., count);
  }
  std::array<float, 512> terms;
  for (std::int64_t i = 0; i < count; i += std::ssize(terms)) {
    const std::int64_t length = std::min<std::int64_t>(count - i, std::ssize(terms));
    map_row(f, length, RowOperand<float*>{terms.data(), 1}, RowOperand<In>{in.first + i * in.step, in.step}...);
    const float* first = terms.data();
    run_streaming<Terms>(RowOperand<Total*>{totals.first + i * totals.step, totals.step}, first, length);
  }
}

template <class Combine, class F, class Total, class... In>
  requires HasLanes<F, In...> && std::floating_point<Total>
void reduce_row(F f, std::int64_t count, RowOperand<Total*> totals, RowOperand<In>... in) {
  reduce_lanes<false>(Combine{}, f, count, totals, in...);
}

template <class Combine, class F, class Total, class... In>
  requires HasLanes<F, In...>
void reduce_row(Squared<F> f, std::int64_t count, RowOperand<Total*> totals, RowOperand<In>... in) {
  reduce_lanes<true>(Combine{}, f.root, count, totals, in...);
}

}  // namespace tessera::detail
