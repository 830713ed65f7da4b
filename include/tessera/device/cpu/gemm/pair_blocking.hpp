#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <tessera/core/half.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/pair_kernels.hpp>
#include <tessera/device/cpu/gemm/pair_packing.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/gemm/progress.hpp>
#include <tessera/device/cpu/loops/pack.hpp>

namespace tessera::detail::tiled {

/// Computes a part of a `BFloat16` product with a `PairKernel`, in blocks that fit an L2 cache of 1 MB.
template <class Simd>
class PairBlocking {
  static constexpr std::int64_t max_rows = 3 * pair_tile;
  static constexpr std::int64_t max_columns = 12 * pair_tile;
  static constexpr std::int64_t max_pairs = 16 * pair_step;
  // The spare line keeps rows from falling into one cache set.
  static constexpr std::int64_t a_stride = max_pairs + cache_line<float>;
  static constexpr std::int64_t c_stride = max_columns + cache_line<float>;
  static constexpr std::int64_t b_size = max_columns / pair_tile * Panels<float>::stride_for(max_pairs, pair_tile);
  static constexpr std::int64_t staging_size = max_rows * a_stride;

 public:
  static constexpr std::int64_t workspace = max_rows * (a_stride + c_stride) + b_size + staging_size;

  /// Smaller products would be mostly padding.
  static bool suits(const Product<BFloat16>& product) {
    return pair_kernel<Simd>() != nullptr && product.columns() >= pair_tile / 2 && product.depth() >= pair_step;
  }

  static void multiply(const Product<BFloat16>& product, const Part& part, float* memory, Progress& /*unshared*/) {
    PairBlocking blocks(product, part, memory);
    const std::int64_t columns = piece_length(part.columns.size(), max_columns, pair_tile);
    const std::int64_t depth = piece_length(part.depth.size(), 2 * max_pairs, 2 * pair_step);
    for (std::int64_t group = part.groups.begin; group < part.groups.end; ++group)
      for (std::int64_t j = part.columns.begin; j < part.columns.end; j += columns)
        for (std::int64_t k = part.depth.begin; k < part.depth.end; k += depth)
          blocks.multiply_block(group, piece(part.columns, j, columns), piece(part.depth, k, depth));
  }

 private:
  PairBlocking(const Product<BFloat16>& product, const Part& part, float* memory)
      : product_(product),
        part_(part),
        a_(memory),
        c_(a_ + max_rows * a_stride),
        b_(c_ + max_rows * c_stride),
        staging_(b_ + b_size) {
    Axis(max_pairs, 1).offsets({0, max_pairs}, steps_.data());
    Axis(max_pairs, max_rows).offsets({0, max_pairs}, staged_pairs_.data());
    Axis(max_rows, a_stride).offsets({0, max_rows}, staged_lines_.data());
    Axis(max_rows, c_stride).offsets({0, max_rows}, sum_rows_.data());
  }

  void multiply_block(std::int64_t group, Range columns, Range depth) {
    const auto& [a, b, c, bias, groups, accumulate, row_sums, output, packed_b] = product_;
    const std::int64_t pairs = round_up(ceil_div(depth.size(), 2), pair_step);
    const Panels<float> panels{b_, pair_tile, Panels<float>::stride_for(pairs, pair_tile)};
    b.rows.offsets(depth, depths_.data());
    b.columns.offsets(columns, lines_.data());
    pack_b({b.data + group * b.group_stride, depths_.data(), lines_.data(), depth.size(), columns.size()}, depth, pairs,
           panels);
    a.columns.offsets(depth, depths_.data());
    const Range channels{group * product_.columns() + columns.begin, group * product_.columns() + columns.end};
    const bool adds = accumulate || depth.begin != part_.depth.begin;
    const bool finishes = output != nullptr && depth.end == part_.depth.end;
    float* const home = c.data + group * c.group_stride + columns.begin;
    for (std::int64_t i = part_.rows.begin; i < part_.rows.end; i += max_rows) {
      const Range rows = piece(part_.rows, i, max_rows);
      a.rows.offsets(rows, lines_.data());
      pack_a({a.data + group * a.group_stride, lines_.data(), depths_.data(), rows.size(), depth.size()}, depth, pairs);
      if (row_sums != nullptr && columns.begin == 0) sum_packed_rows(rows, depth, pairs);
      pair_kernel<Simd>()({round_up(rows.size(), pair_tile), round_up(columns.size(), pair_tile), pairs, a_, a_stride,
                           panels.read_only(), c_, c_stride});
      c.rows.offsets(rows, lines_.data());
      for (std::int64_t row = 0; row < rows.size(); ++row) {
        float* const sums = c_ + row * c_stride;
        float* const stored = home + lines_.data()[row];
        const float* addend = adds ? stored : bias != nullptr ? bias + channels.begin : nullptr;
        if (addend != nullptr || !finishes)
          run_streaming<AddRow>(finishes ? sums : stored, sums, addend, columns.size());
      }
      if (finishes) output->finish({rows.size(), channels, c_, sum_rows_.data(), home, lines_.data()});
    }
  }

  /// Rows and columns of padding are computed and dropped, so any values will do.
  void pack_a(const Source<BFloat16>& from, Range depth, std::int64_t pairs) {
    const Matrix<const BFloat16>& a = product_.a;
    if (a.columns.step() == 1 || a.rows.step() != 1)
      return pack_pairs_along_rows(from, a.columns.runs(depth), pairs, a_, a_stride);
    pack_pairs_across_rows(from.transposed(), a.rows.dense_in(quad), pairs, {staging_, max_rows, 0});
    transpose_squares<float>({staging_, steps_.data(), staged_pairs_.data(), round_up(from.rows, quad), pairs},
                             round_up(from.rows, quad), pairs, {a_, a_stride, 0});
  }

  void pack_b(const Source<BFloat16>& from, Range depth, std::int64_t pairs, const Panels<float>& to) {
    const Matrix<const BFloat16>& b = product_.b;
    if (b.columns.dense_in(quad) || b.rows.step() != 1)
      return pack_pairs_across_rows(from, b.columns.dense_in(quad), pairs, to);
    for (std::int64_t j = 0; j < from.columns; j += pair_tile) {
      const std::int64_t count = std::min(pair_tile, from.columns - j);
      pack_pairs_along_rows({from.data, from.column_offsets + j, from.row_offsets, count, from.rows},
                            b.rows.runs(depth), pairs, staging_, a_stride);
      transpose_squares<float>({staging_, steps_.data(), staged_lines_.data(), pairs, pair_tile}, pairs, pair_tile,
                               {to.data + to.offset(j), pair_tile, 0});
    }
  }

  void sum_packed_rows(Range rows, Range depth, std::int64_t pairs) const {
    for (std::int64_t i = rows.begin; i < rows.end; ++i) {
      Quad<float> sums{}, packed;
      for (std::int64_t k = 0; k < pairs; k += quad) {
        load(packed, a_ + (i - rows.begin) * a_stride + k);
        const auto bits = reinterpret_cast<Quad<std::uint32_t>>(packed);
        sums += reinterpret_cast<Quad<float>>(bits << 16U) + reinterpret_cast<Quad<float>>(bits & 0xffff0000U);
      }
      product_.row_sums[i] = sum_of_lanes<float>(sums) + (depth.begin == part_.depth.begin ? 0 : product_.row_sums[i]);
    }
  }

  /// to = from + addend, which may be null.
  struct AddRow {
    template <int Bytes>
    [[gnu::always_inline]] static void run(float* to, const float* from, const float* addend, std::int64_t count) {
      constexpr std::int64_t lanes = Bytes / sizeof(float);
      Vector<float, Bytes> sum, term{};
      std::int64_t j = 0;
      for (; j + lanes <= count; j += lanes) {
        if (addend != nullptr) load(term, addend + j);
        load(sum, from + j), store(to + j, sum + term);
      }
      for (; j < count; ++j) to[j] = from[j] + (addend != nullptr ? addend[j] : 0);
    }
  };

  const Product<BFloat16>& product_;
  Part part_;
  float* a_;
  float* c_;
  float* b_;
  float* staging_;  // Pairs on their way to be transposed.
  std::array<std::int64_t, 2 * max_pairs> depths_;
  std::array<std::int64_t, max_columns> lines_;
  std::array<std::int64_t, max_pairs> steps_, staged_pairs_;
  std::array<std::int64_t, max_rows> staged_lines_, sum_rows_;
};

}  // namespace tessera::detail::tiled
