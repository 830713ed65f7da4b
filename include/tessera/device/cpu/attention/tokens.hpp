#pragma once

#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/loops/vector.hpp>

// Moves some tokens of one head between a tensor and a thread's working memory, which is never 16-bit.

namespace tessera::detail::attention {

template <class T>
struct TokenRows {
  T* first;
  std::int64_t stride;

  [[nodiscard]] T* operator[](std::int64_t row) const { return first + row * stride; }
  [[nodiscard]] TokenRows from(std::int64_t row) const { return {(*this)[row], stride}; }
};

template <class To, class From>
struct TokenCopy {
  TokenRows<To> to;
  TokenRows<const From> from;
  std::int64_t rows;
  std::int64_t depth;
  Wide<To> factor = 1;
  const Wide<To>* factors = nullptr;  ///< One for each row, in place of `factor`.
};

struct CopyTokens {
  static constexpr std::int64_t rows_ahead = 16;

  template <int Bytes, class To, class From>
  [[gnu::always_inline]] static void run(const TokenCopy<To, From>& given) {
    constexpr int lanes = Bytes / sizeof(Wide<To>);
    const TokenCopy<To, From> copy = given;
    for (std::int64_t row = 0; row < copy.rows; ++row) {
      const Wide<To> factor = copy.factors != nullptr ? copy.factors[row] : copy.factor;
      // A head's rows are short and far apart, which the processor's own prefetcher does not follow.
      for (std::int64_t j = 0; j < copy.depth; j += 16)
        prefetch(copy.from[row], rows_ahead * copy.from.stride + j),
            prefetch(copy.to[row], rows_ahead * copy.to.stride + j);
      Vector<Wide<To>, Bytes> x, factors;
      fill_lanes(factors, factor);
      std::int64_t j = 0;
      for (; j + lanes <= copy.depth; j += lanes)
        load_wide<lanes>(x, copy.from[row] + j), store_narrow<lanes>(copy.to[row] + j, x * factors);
      for (; j < copy.depth; ++j) copy.to[row][j] = convert<To>(widen(copy.from[row][j]) * factor);
    }
  }
};

template <class To, class From>
void copy_tokens(const TokenCopy<To, From>& copy) {
  run_streaming<CopyTokens>(copy);
}

/// Sets each of `out` to the dot product of two dense rows.
struct DotTokens {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(T* out, const T* a, const T* b, std::int64_t rows, std::int64_t depth) {
    constexpr int lanes = Bytes / sizeof(T);
    for (std::int64_t row = 0; row < rows; ++row, a += depth, b += depth) {
      Vector<T, Bytes> left, right, sums{};
      std::int64_t j = 0;
      for (; j + lanes <= depth; j += lanes) load(left, a + j), load(right, b + j), sums += left * right;
      T sum = sum_of_lanes<T>(sums);
      for (; j < depth; ++j) sum += a[j] * b[j];
      out[row] = sum;
    }
  }
};

}  // namespace tessera::detail::attention
