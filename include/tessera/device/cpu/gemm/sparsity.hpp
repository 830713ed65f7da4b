#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/nonzeros.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/gemm/sparse_kernel.hpp>

namespace tessera::detail::tiled {

/// Skips the zeros of one factor in a part of a product, if a sample finds enough of them. That is `a` where its rows
/// are read in place, as in a layer's forward, and `b` where `a` is packed, as in its weight gradient. The choice
/// changes no result, so one sample's values never reach another's last bits.
template <class T, class Simd, std::size_t MaxLines>
class Sparsity {
  using W = Wide<T>;
  static constexpr bool has_kernels = std::same_as<W, float>;

 public:
  Sparsity(const Product<T>& product, const Part& part, bool packs_a)
      : may_skip_a_(!packs_a && is_large(part.rows, part.columns, part.depth) &&
                    product.a.columns.dense_in(sparse::segment)),
        skips_a_(may_skip_a_ && has_many_zeros(product.a, part.groups.begin, part.rows, part.depth)),
        skips_b_(packs_a && is_large(part.columns, part.rows, part.depth) && part.columns.size() % sparse::width == 0 &&
                 has_many_zeros(product.b, part.groups.begin, part.depth, part.columns)) {}

  /// Then blocks should start at whole segments of `a`. That orders the sums, so it goes by the sizes alone.
  [[nodiscard]] bool may_skip_a() const { return may_skip_a_; }
  /// Then `a` is to be packed as `b` is, a strip at a time.
  [[nodiscard]] bool skips_b() const { return skips_b_; }

  /// For the blocks that follow.
  void set_b(const Panels<const W>& b, std::int64_t depth, std::int64_t columns) {
    if constexpr (has_kernels)
      if (skips_b_) Simd::template run<sparse::MarkColumns>(b, depth, columns, nonzeros_.data());
  }

  void multiply(Block<W> block) {
    if constexpr (has_kernels) {
      std::int64_t done = 0;
      if (skips_a_ && block.columns >= sparse::strip &&
          (block.a_spacing.run >= block.depth || block.a_spacing.run % sparse::segment == 0)) {
        Simd::template run<sparse::MarkRows>(block, nonzeros_.data());
        Simd::template run<sparse::SkipZeros<false>>(block, nonzeros_.data(), &done);
        if (done == block.columns) return;
        block.columns -= done, block.c += done, block.b.data += block.b.offset(done);
        if (block.bias != nullptr) block.bias += done;
      } else if (skips_b_ && block.rows >= sparse::strip) {
        Simd::template run<sparse::SkipZeros<true>>(block, nonzeros_.data(), &done);
        if (done == block.rows) return;
        block.rows -= done, block.a_rows += done, block.c_rows += done;
      }
      if (done > 0) block.upcoming.end = block.upcoming.begin;  // The strips have fetched those.
    }
    Simd::template run<MultiplyBlock>(block);
  }

 private:
  /// `lines` are of the sparse factor, and `others` of the dense one. With so many rows, `b` is always packed.
  static bool is_large(Range lines, Range others, Range depth) {
    return has_kernels && Simd::bytes() == sparse::register_bytes && lines.size() >= 4 * tile_rows &&
           others.size() >= sparse::strip && depth.size() >= sparse::segment;
  }

  /// By its bits. All threads that share a part must cut it alike, even if some take subnormal numbers for 0. Clang
  /// would turn a plain test of bits back into one of floats.
  static bool is_zero(float value) { return opaque(std::bit_cast<std::uint32_t>(value)) << 1U == 0; }

  /// Skipping pays from a quarter of zeros on. It asks for a little more, as the sample is small.
  [[gnu::noinline]] static bool has_many_zeros(const Matrix<const T>& matrix, std::int64_t group, Range rows,
                                               Range columns) {
    constexpr std::int64_t runs = 24, run = sparse::width;
    std::int64_t zeros = 0;
    for (std::int64_t i = 0; i < runs && (zeros > 0 || i < runs / 4); ++i) {
      // The primes spread the runs over the images, their pixels and the channels.
      const std::int64_t row = rows.begin + (i * 5 % runs * rows.size() / runs + i * 37) % rows.size();
      const std::int64_t column = columns.begin + i * 7 % runs * (columns.size() / run) / runs * run;
      std::array<std::int64_t, run> offsets;
      matrix.columns.offsets({column, column + run}, offsets.data());
      const T* values = matrix.data + group * matrix.group_stride + matrix.rows.offset(row);
      for (const std::int64_t offset : offsets) zeros += is_zero(static_cast<float>(widen(values[offset])));
    }
    return 10 * zeros >= 3 * runs * run;
  }

  bool may_skip_a_;
  bool skips_a_;
  bool skips_b_;
  std::array<sparse::Nonzeros, has_kernels ? MaxLines : 0> nonzeros_;
};

}  // namespace tessera::detail::tiled
