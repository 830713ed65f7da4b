#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/lookahead.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/nonzeros.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/loops/vector.hpp>

// A ReLU leaves about half of a layer's inputs zero. This kernel skips those terms and adds the others in the order of
// `MultiplyBlock`, so the sums are the same. One line of the sparse factor meets a strip of the dense one at a time.

namespace tessera::detail::tiled::sparse {

/// Eight registers of sums keep both multipliers busy, and a segment of such a strip takes half of the L1 cache.
inline constexpr std::int64_t strip = 4 * width;
/// The lines that pass over that before the next segment is fetched.
inline constexpr std::int64_t max_lines = 2 * strip;

template <class = std::make_index_sequence<strip / lanes>>
class LineSums;

template <std::size_t... I>
class LineSums<std::index_sequence<I...>> {
 public:
  using Strip = std::array<const float*, strip / width>;

  [[gnu::always_inline]] void read(const float* from) { (load(sums_[I], from + I * lanes), ...); }
  [[gnu::always_inline]] void write(float* to) const { (store(to + I * lanes, sums_[I]), ...); }

  [[gnu::always_inline]] void add(const float* terms) {
    Floats term;
    ((load(term, terms + I * lanes), sums_[I] += term), ...);
  }

  /// Adds `values[k * Step]` times row k of `panels`, for each bit k of `steps`.
  template <std::size_t Step>
  [[gnu::always_inline]] void add_products(std::uint64_t steps, const float* values, const Strip& panels) {
    for (; steps != 0; steps &= steps - 1) {
      const auto k = static_cast<std::size_t>(std::countr_zero(steps));
      const Floats left = values[k * Step] - Floats{};
      const std::size_t row = opaque(k * width);
      Floats right;
      ((load(right, panels[I / 2] + row + I % 2 * lanes), sums_[I] += left * right), ...);
    }
  }

  [[nodiscard, gnu::always_inline]] bool are_finite() const {
    const Floats zeros = ((sums_[I] * 0) + ...);
    return (zeros[I] + ...) == 0;
  }

 private:
  Floats sums_[sizeof...(I)] = {};  // NOLINT(*-avoid-c-arrays): std::array drops the vector attribute.
};

/// Computes whole strips of a `Block`: of its columns if `a` is the sparse factor, or with `OfB`, of its rows. Then `a`
/// lies in panels as `b` does.
template <bool OfB>
class SkipZeros {
 public:
  /// Sets `done` to the columns, or rows, that it has computed. It stops at a strip with an infinity or a NaN, since
  /// zero times those is not zero.
  template <int Bytes>
  [[gnu::always_inline]] static void run(const Block<float>& block, const Nonzeros* nonzeros, std::int64_t* done) {
    if constexpr (Bytes == register_bytes) {
      const std::int64_t strips = (OfB ? block.rows : block.columns) / strip, lines = OfB ? block.columns : block.rows;
      CacheLines upcoming = block.upcoming;
      const std::int64_t fetches = ceil_div(upcoming.size(), strips * lines * ceil_div(block.depth, segment));
      const std::int64_t length = piece_length(lines, max_lines, OfB ? strip : 1);
      for (; *done < strips * strip; *done += strip)
        for (std::int64_t line = 0; line < lines; line += length)
          if (!multiply(block, nonzeros, *done, piece({0, lines}, line, length), upcoming, fetches)) return;
    }
  }

 private:
  using Sums = LineSums<>;

  /// False if the strip may not be finite. Line 0 tells that, before any of the strip's results is written.
  [[gnu::always_inline]] static bool multiply(const Block<float>& block, const Nonzeros* nonzeros, std::int64_t first,
                                              Range lines, CacheLines& upcoming, std::int64_t fetches) {
    alignas(64) std::array<float, max_lines * strip> partial;
    for (std::int64_t k = 0; k < block.depth; k += segment) {
      const bool is_last = k + segment >= block.depth;
      const auto panel = [&](std::int64_t i) {
        return opaque(
            (OfB ? block.a + block.a_rows[first + i * width] : block.b.data + (first / width + i) * block.b.stride) +
            k * width);
      };
      const Sums::Strip panels{panel(0), panel(1), panel(2), panel(3)};
      const float* const sparse = OfB ? block.b.data + k * width : block.a + block.a_columns[k];
      const auto index = static_cast<std::size_t>(k / segment);
      // The first line skips nothing. That brings the strip into the cache, and shows whether it is finite.
      std::uint64_t steps = ~std::uint64_t{0} >> (segment - std::min(segment, block.depth - k));
      float* kept = partial.data();
      for (std::int64_t line = lines.begin; line < lines.end; ++line, kept += strip) {
        const std::uint64_t next = opaque(nonzeros[std::min(line + 1, lines.end - 1)][index]);
        for (std::int64_t left = std::min(fetches, upcoming.size()); left > 0; --left) upcoming.fetch<register_bytes>();
        if (k == 0) prefetch_result(block, first, line);
        Sums sums;
        if (k > 0) sums.read(kept);
        sums.add_products<OfB ? width : 1>(
            steps, opaque(sparse + (OfB ? line / width * block.b.stride + line % width : block.a_rows[line])), panels);
        steps = next;
        if (is_last && line == 0 && !sums.are_finite()) return false;
        if (OfB || !is_last) {
          sums.write(kept);
          continue;
        }
        float* const c = block.c + block.c_rows[line] + first;
        if (block.accumulate || block.bias != nullptr) sums.add(block.accumulate ? c : block.bias + first);
        sums.write(c);
      }
    }
    if constexpr (OfB) write_transposed(block, first, lines, partial.data());
    return true;
  }

  [[gnu::always_inline]] static void prefetch_result(const Block<float>& block, std::int64_t first, std::int64_t line) {
    const float* c = OfB ? block.c + block.c_rows[first + line % strip] + line / strip * strip
                         : block.c + block.c_rows[std::min(line + 2, block.rows - 1)] + first;
    prefetch<2>(c, 0), prefetch<2>(c, width), prefetch<2>(c, 2 * width), prefetch<2>(c, 3 * width);
  }

  [[gnu::always_inline]] static void write_transposed(const Block<float>& block, std::int64_t first, Range columns,
                                                      const float* sums) {
    for (std::int64_t i = 0; i < strip; i += quad) {
      const std::int64_t* rows = block.c_rows + first + i;
      const std::array c{block.c + rows[0], block.c + rows[1], block.c + rows[2], block.c + rows[3]};
      std::array<const float*, quad> addends{c[0], c[1], c[2], c[3]};
      if (!block.accumulate) addends.fill(block.bias);
      const float* from = sums + i;
      for (std::int64_t j = columns.begin; j < columns.end; j += lanes, from += lanes * strip) {
        Floats p, q, r, s;
        load_halves(p, from), load_halves(q, from + strip);
        load_halves(r, from + 2 * strip), load_halves(s, from + 3 * strip);
        const Floats pq01 = __builtin_shufflevector(p, q, 0, 8, 1, 9, 4, 12, 5, 13);
        const Floats pq23 = __builtin_shufflevector(p, q, 2, 10, 3, 11, 6, 14, 7, 15);
        const Floats rs01 = __builtin_shufflevector(r, s, 0, 8, 1, 9, 4, 12, 5, 13);
        const Floats rs23 = __builtin_shufflevector(r, s, 2, 10, 3, 11, 6, 14, 7, 15);
        store_sum(c[0], addends[0], j, __builtin_shufflevector(pq01, rs01, 0, 1, 8, 9, 4, 5, 12, 13));
        store_sum(c[1], addends[1], j, __builtin_shufflevector(pq01, rs01, 2, 3, 10, 11, 6, 7, 14, 15));
        store_sum(c[2], addends[2], j, __builtin_shufflevector(pq23, rs23, 0, 1, 8, 9, 4, 5, 12, 13));
        store_sum(c[3], addends[3], j, __builtin_shufflevector(pq23, rs23, 2, 3, 10, 11, 6, 7, 14, 15));
      }
    }
  }

  /// `addend` may be null.
  [[gnu::always_inline]] static void store_sum(float* c, const float* addend, std::int64_t j, const Floats& sum) {
    Floats term{};
    if (addend != nullptr) load(term, addend + j);
    store(c + j, sum + term);
  }

  /// Four sums of a line, and the same of the fourth line after it.
  [[gnu::always_inline]] static void load_halves(Floats& to, const float* sums) {
    Quad<float> low, high;
    load(low, sums), load(high, sums + quad * strip);
    to = __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
  }
};

}  // namespace tessera::detail::tiled::sparse
