#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/core/half.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/gemm.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/memory/storage.hpp>

// A linear layer on a few rows, as when a language model writes a token. Its time is that of reading the weights, so
// they are read once, in the dtype that they have, and widened in registers.

namespace tessera::detail::tiled {

#ifdef __x86_64__
/// Every processor with AVX2 has this instruction.
[[gnu::target("avx2,fma")]] inline void widen_halves(Vector<float, 32>& to, const Half* from) {
  Vector<std::int16_t, 16> raw;
  load(raw, reinterpret_cast<const std::int16_t*>(from));
  asm("vcvtph2ps %1, %0" : "=x"(to) : "x"(raw));
}
#endif

/// c [m, n] = a [m, k] times the transpose of b [n, k], plus `bias` unless that is null.
template <class T>
class FewRows {
  using W = Wide<T>;

 public:
  /// The blocked product wins on more rows, but for 16-bit weights only later, since it widens them through memory. It
  /// also keeps very long sums more accurate.
  static bool suits(const GemmShape& shape) {
    return shape.transpose_b && !shape.transpose_a && shape.m <= (Narrow<T> ? 6 : 1) * most_rows && shape.k > 0 &&
           shape.k <= 1 << 16;
  }

  static void multiply(const GemmShape& shape, const T* a, const T* b, const T* bias, T* c) {
    const Scratch<Cpu, W> wide_a(Narrow<T> ? shape.m * shape.k : 0);
    FewRows product(shape, b, bias, c);
    if constexpr (Narrow<T>) {
      run_streaming<Widen>(shape, a, wide_a.data());
      product.a_ = wide_a.data();
    } else {
      product.a_ = a;
    }
    // The first rows of `a` bring a piece of `b` into the cache, where the others find it.
    const std::int64_t piece = ceil_div(piece_bytes / std::int64_t{sizeof(T)}, shape.k);
    parallel_for(shape.n, ceil_div(piece, 4), [&](Range columns) {
      const std::int64_t step = shape.m > most_rows ? piece : columns.size();
      for (std::int64_t j = columns.begin; j < columns.end; j += step)
        for (std::int64_t i = 0; i < shape.m; i += most_rows)
          run_streaming<Multiply>(product, i, Range{j, std::min(j + step, columns.end)});
    });
  }

 private:
  static constexpr std::int64_t most_rows = 4;
  static constexpr std::int64_t piece_bytes = 1 << 17;
  static constexpr std::int64_t bytes_ahead = 1024;

  FewRows(const GemmShape& shape, const T* b, const T* bias, T* c) : shape_(shape), b_(b), bias_(bias), c_(c) {}

  /// Two registers of neighbouring elements. For `BFloat16` those are the even and the odd ones, which part cheaply.
  template <int Bytes>
  struct Pair {
    static constexpr int lanes = Bytes / sizeof(W);
    Vector<W, Bytes> first, second;

    [[gnu::always_inline]] explicit Pair(const T* from) {
      if constexpr (std::same_as<T, BFloat16>) {
        Vector<std::uint32_t, Bytes> words;
        std::memcpy(&words, from, sizeof(words));
        first = reinterpret_cast<Vector<W, Bytes>>(words << 16U);
        second = reinterpret_cast<Vector<W, Bytes>>(words & 0xffff0000U);
#ifdef __x86_64__
      } else if constexpr (std::same_as<T, Half> && Bytes == 32) {
        widen_halves(first, from), widen_halves(second, from + lanes);
#endif
      } else {
        load_wide<lanes>(first, from), load_wide<lanes>(second, from + lanes);
      }
    }
  };

  /// Leaves the elements of each row in the order in which `Pair` reads them.
  struct Widen {
    template <int Bytes>
    [[gnu::always_inline]] static void run(const GemmShape& shape, const T* from, W* to) {
      constexpr int lanes = Pair<Bytes>::lanes;
      for (std::int64_t i = 0; i < shape.m; ++i, from += shape.k, to += shape.k) {
        std::int64_t p = 0;
        for (; p + 2 * lanes <= shape.k; p += 2 * lanes) {
          const Pair<Bytes> pair(from + p);
          store(to + p, pair.first), store(to + p + lanes, pair.second);
        }
        for (; p < shape.k; ++p) to[p] = widen(from[p]);
      }
    }
  };

  struct Multiply {
    template <int Bytes>
    [[gnu::always_inline]] static void run(const FewRows& product, std::int64_t row, Range columns) {
      switch (product.shape_.m - row) {
        case 1: return product.sweep<Bytes, 1>(row, columns, std::make_index_sequence<4>{});
        case 2: return product.sweep<Bytes, 2>(row, columns, std::make_index_sequence<6>{});
        case 3: return product.sweep<Bytes, 3>(row, columns, std::make_index_sequence<6>{});
        default: return product.sweep<Bytes, 4>(row, columns, std::make_index_sequence<8>{});
      }
    }
  };

  /// Reads several runs of `b` side by side, which keeps more loads from memory in flight than one would. Sum I belongs
  /// to row I % Rows and run I / Rows. Where the last run is short, it repeats its last column.
  template <int Bytes, std::size_t Rows, std::size_t... I>
  [[gnu::always_inline]] void sweep(std::int64_t row, Range columns, std::index_sequence<I...> /*sums*/) const {
    using V = Vector<W, Bytes>;
    constexpr std::int64_t lanes = Pair<Bytes>::lanes;
    const std::int64_t depth = shape_.k;
    const std::int64_t length = ceil_div(columns.size(), sizeof...(I) / Rows);
    const std::array a{a_ + (row + std::int64_t{I % Rows}) * depth...};
    for (std::int64_t j = columns.begin; j < columns.begin + length; ++j) {
      const std::array column{std::min(j + std::int64_t{I / Rows} * length, columns.end - 1)...};
      const std::array b{b_ + column[I] * depth...};
      V sums[sizeof...(I)] = {};  // NOLINT(*-avoid-c-arrays): std::array drops the vector attribute.
      std::int64_t p = 0;
      for (; p + 2 * lanes <= depth; p += 2 * lanes) {
        ((I % Rows == 0 ? prefetch(b[I], p + bytes_ahead / std::int64_t{sizeof(T)}) : void()), ...);
        (add_products<Bytes>(sums[I], a[I] + p, Pair<Bytes>(b[I / Rows * Rows] + p)), ...);
      }
      (finish(total<Bytes>(sums[I]), row + std::int64_t{I % Rows}, column[I], p), ...);
    }
  }

  template <int Bytes>
  [[gnu::always_inline]] static void add_products(Vector<W, Bytes>& sum, const W* a, const Pair<Bytes>& b) {
    Vector<W, Bytes> first, second;
    load(first, a), load(second, a + Pair<Bytes>::lanes);
    sum += first * b.first;
    sum += second * b.second;
  }

  template <int Bytes>
  [[gnu::always_inline]] static W total(const Vector<W, Bytes>& sums) {
    if constexpr (Bytes / sizeof(W) == 8) {
      return total<16>(__builtin_shufflevector(sums, sums, 0, 1, 2, 3) +
                       __builtin_shufflevector(sums, sums, 4, 5, 6, 7));
    } else if constexpr (Bytes / sizeof(W) == 4) {
      return (sums[0] + sums[2]) + (sums[1] + sums[3]);
    } else {
      return sums[0] + sums[1];
    }
  }

  /// Adds the products from `p` on, which fill no registers.
  [[gnu::always_inline]] void finish(W sum, std::int64_t i, std::int64_t j, std::int64_t p) const {
    for (; p < shape_.k; ++p) sum += a_[i * shape_.k + p] * widen(b_[j * shape_.k + p]);
    c_[i * shape_.n + j] = convert<T>(bias_ != nullptr ? sum + widen(bias_[j]) : sum);
  }

  GemmShape shape_;
  const W* a_ = nullptr;
  const T* b_;
  const T* bias_;
  T* c_;
};

}  // namespace tessera::detail::tiled
