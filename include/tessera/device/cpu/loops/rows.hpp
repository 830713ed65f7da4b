#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/loops/prefetch.hpp>

// The innermost loops of `Cpu`'s launches. Dense rows go in blocks of a fixed length through a local array:
// with no alias to rule out and no remainder to peel, compilers vectorise them at plain -O2.

namespace tessera::detail {

inline constexpr std::size_t row_block = 16;

/// Calls `kernel(i)` for each index. The calls are independent, which g++ needs to be told; clang checks at run time.
template <class F>
void for_each_in(Range range, const F& shared) {
  const F kernel = shared;  // A copy that the kernel's stores cannot alias.
  std::int64_t i = range.begin;
#ifndef __clang__
  constexpr auto block = static_cast<std::int64_t>(row_block);
  for (; i + block <= range.end; i += block) {
#pragma GCC ivdep
    for (std::int64_t lane = 0; lane < block; ++lane) kernel(i + lane);
  }
#endif
  for (; i < range.end; ++i) kernel(i);
}

/// An operand along one row.
template <class Cursor>
struct RowOperand {
  Cursor first;
  std::int64_t step;

  [[nodiscard]] auto at(std::int64_t i) const { return widen(first[i * step]); }
  [[nodiscard]] auto dense_at(std::int64_t i, std::size_t lane) const {
    return widen(first[i + static_cast<std::int64_t>(lane)]);
  }

  /// For a dense row that has come to `i`.
  [[gnu::always_inline]] void fetch_ahead([[maybe_unused]] std::int64_t i) const {
    if constexpr (std::is_pointer_v<Cursor>) prefetch(first, i + prefetch_distance);
  }
};

/// Compilers do not vectorise a call of `std::exp`. A kernel that makes one may offer `lanes(out, in...)`, the same
/// function on registers of `float`, which then serves the 16- and 32-bit dtypes.
template <class F, class... In>
concept HasLanes = (std::same_as<decltype(std::declval<RowOperand<In>>().at(0)), float> && ...) &&
                   requires(const F& f, Pack<float, 4>& out, std::conditional_t<true, Pack<float, 4>, In>&... in) {
                     f.lanes(out, in...);
                   };

/// `map_row` by a kernel's `lanes`. The last few elements take the same path, so none depends on where a row ends.
struct MapLanes {
  template <int Bytes, class F, class Out, class... In>
  [[gnu::always_inline]] static void run(const F& f, std::int64_t count, RowOperand<Out*> out, RowOperand<In>... in) {
    constexpr int n = Bytes / sizeof(float);
    std::int64_t i = 0;
    if (out.step == 1 && ((in.step == 0 || in.step == 1) && ...))
      for (; i + n <= count; i += n) {
        out.fetch_ahead(i);
        store_narrow<n>(out.first + i, Result<n>(f, Operand<n>(in, i)...).value);
      }
    for (; i < count; i += n) {
      const Result<n> result(f, Operand<n>(in, i, count)...);
      for (int lane = 0; lane < n && i + lane < count; ++lane)
        out.first[(i + lane) * out.step] = convert<Out>(float{result.value[lane]});
    }
  }

 private:
  template <int N>
  struct Operand {
    Pack<float, N> value{};

    template <class In>
    [[gnu::always_inline]] Operand(RowOperand<In> dense_or_repeated, std::int64_t i) {
      if (dense_or_repeated.step == 0) {
        fill_lanes(value, dense_or_repeated.at(0));
      } else {
        dense_or_repeated.fetch_ahead(i);
        load_wide<N>(value, dense_or_repeated.first + i);
      }
    }
    template <class In>
    [[gnu::always_inline]] Operand(RowOperand<In> in, std::int64_t i, std::int64_t count) {
      for (int lane = 0; lane < N; ++lane) value[lane] = in.at(std::min(i + lane, count - 1));
    }
  };

  template <int N>
  struct Result {
    Pack<float, N> value;

    template <class F, class... Operands>
    [[gnu::always_inline]] explicit Result(const F& f, const Operands&... in) {
      f.lanes(value, in.value...);
    }
  };
};

/// out[i] = f(in[i]...). `out` may be one of the inputs.
template <class F, class Out, class... In>
void map_row(F f, std::int64_t count, RowOperand<Out*> out, RowOperand<In>... in) {
  constexpr auto block = static_cast<std::int64_t>(row_block);
  std::int64_t i = 0;
  if (out.step == 1 && ((in.step == 1) && ...)) {
    for (; i + block <= count; i += block) {
      (out.fetch_ahead(i), ..., in.fetch_ahead(i));
      std::array<Out, row_block> results;
      for (std::size_t lane = 0; lane < row_block; ++lane) results[lane] = convert<Out>(f(in.dense_at(i, lane)...));
      std::memcpy(out.first + i, results.data(), sizeof(results));
    }
  }
  for (; i < count; ++i) out.first[i * out.step] = convert<Out>(f(in.at(i)...));
}

template <class F, class Out, class... In>
  requires HasLanes<F, In...>
void map_row(F f, std::int64_t count, RowOperand<Out*> out, RowOperand<In>... in) {
  run_streaming<MapLanes>(f, count, out, in...);
}

/// `total` combined with every f(in[i]...), over several independent chains.
template <class Combine, class F, class Total, class... In>
Total fold_row(F f, std::int64_t count, Total total, RowOperand<In>... in) {
  constexpr auto block = static_cast<std::int64_t>(row_block);
  const Combine combine;
  std::int64_t i = 0;
  if (count >= 2 * block && ((in.step == 1) && ...)) {
    std::array<Total, row_block> chains;
    chains.fill(Combine::identity);
    for (; i + block <= count; i += block) {
      (in.fetch_ahead(i), ...);
      for (std::size_t lane = 0; lane < row_block; ++lane)
        chains[lane] = combine(chains[lane], static_cast<Total>(f(in.dense_at(i, lane)...)));
    }
    for (const Total chain : chains) total = combine(total, chain);
  }
  for (; i < count; ++i) total = combine(total, static_cast<Total>(f(in.at(i)...)));
  return total;
}

}  // namespace tessera::detail
