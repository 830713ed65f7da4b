#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>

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
};

/// out[i] = f(in[i]...). `out` may be one of the inputs.
template <class F, class Out, class... In>
void map_row(F f, std::int64_t count, RowOperand<Out*> out, RowOperand<In>... in) {
  constexpr auto block = static_cast<std::int64_t>(row_block);
  std::int64_t i = 0;
  if (out.step == 1 && ((in.step == 1) && ...)) {
    for (; i + block <= count; i += block) {
      std::array<Out, row_block> results;
      for (std::size_t lane = 0; lane < row_block; ++lane) results[lane] = convert<Out>(f(in.dense_at(i, lane)...));
      std::memcpy(out.first + i, results.data(), sizeof(results));
    }
  }
  for (; i < count; ++i) out.first[i * out.step] = convert<Out>(f(in.at(i)...));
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
    for (; i + block <= count; i += block)
      for (std::size_t lane = 0; lane < row_block; ++lane)
        chains[lane] = combine(chains[lane], static_cast<Total>(f(in.dense_at(i, lane)...)));
    for (const Total chain : chains) total = combine(total, chain);
  }
  for (; i < count; ++i) total = combine(total, static_cast<Total>(f(in.at(i)...)));
  return total;
}

}  // namespace tessera::detail
