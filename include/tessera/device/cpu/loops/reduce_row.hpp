#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>

#include <tessera/core/reduce_op.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/rows.hpp>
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

/// Adds dense `float`s, or their squares, to `double` totals.
template <bool Square>
struct AddTerms {
  template <int Bytes>
  [[gnu::always_inline]] static void run(RowOperand<double*> totals, const float* terms, std::int64_t count) {
    constexpr int n = Bytes / 8;
    using Sums = Pack<double, n>;
    std::int64_t i = 0;
    if (totals.step == 0) {
      Sums a{}, b{}, c{}, d{};
      for (; i + 4 * n <= count; i += 4 * n) {
        prefetch(terms, i + prefetch_distance);
        add<n>(a, terms + i), add<n>(b, terms + i + n), add<n>(c, terms + i + 2 * n), add<n>(d, terms + i + 3 * n);
      }
      double rest = 0;
      for (; i < count; ++i) add<1>(rest, terms + i);
      *totals.first += sum_of_lanes<double>((a + b) + (c + d)) + rest;
    }
    for (; totals.step == 1 && i + n <= count; i += n) {
      Sums sums;
      load(sums, totals.first + i);
      add<n>(sums, terms + i);
      store(totals.first + i, sums);
    }
    for (; i < count; ++i) add<1>(totals.first[i * totals.step], terms + i);
  }

 private:
  template <int N>
  [[gnu::always_inline]] static void add(Pack<double, N>& sums, const float* terms) {
    Pack<double, N> wide;
    if constexpr (N == 4) {
      wide = Pack<double, N>{terms[0], terms[1], terms[2], terms[3]};  // One instruction, unlike a conversion by g++.
    } else if constexpr (N == 2) {
      wide = Pack<double, N>{terms[0], terms[1]};
    } else {
      wide = *terms;
    }
    sums += Square ? wide * wide : wide;
  }
};

/// A kernel's `lanes` fill a buffer with the terms, unless they are the input itself.
template <bool Square, class F, class... In>
void add_by_lanes(F f, std::int64_t count, RowOperand<double*> totals, RowOperand<In>... in) {
  if constexpr (std::same_as<F, Element> && (std::same_as<In, const float*> && ...)) {
    if (((in.step == 1) && ...)) return run_streaming<AddTerms<Square>>(totals, in.first..., count);
  }
  std::array<float, 512> terms;
  for (std::int64_t i = 0; i < count; i += std::ssize(terms)) {
    const std::int64_t length = std::min<std::int64_t>(count - i, std::ssize(terms));
    map_row(f, length, RowOperand<float*>{terms.data(), 1}, RowOperand<In>{in.first + i * in.step, in.step}...);
    const float* first = terms.data();
    run_streaming<AddTerms<Square>>(RowOperand<double*>{totals.first + i * totals.step, totals.step}, first, length);
  }
}

template <std::same_as<Combine<ReduceOp::sum, double>> Sum, class F, class... In>
  requires HasLanes<F, In...>
void reduce_row(F f, std::int64_t count, RowOperand<double*> totals, RowOperand<In>... in) {
  add_by_lanes<false>(f, count, totals, in...);
}

template <std::same_as<Combine<ReduceOp::sum, double>> Sum, class F, class... In>
  requires HasLanes<F, In...>
void reduce_row(Squared<F> f, std::int64_t count, RowOperand<double*> totals, RowOperand<In>... in) {
  add_by_lanes<true>(f.root, count, totals, in...);
}

}  // namespace tessera::detail
