#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/gemm/lanewise_kernels.hpp>
#include <tessera/device/cpu/gemm/multiply.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/gemm/progress.hpp>
#include <tessera/device/cpu/loops/pack.hpp>

namespace tessera::detail::tiled {

/// The products of a convolution whose groups have as many inputs as outputs, and too few to fill a tile. The groups
/// lie side by side in memory, so each lane of a vector takes a channel.
template <class T>
class Lanewise {
  using W = Wide<T>;

 public:
  static bool suits(std::int64_t groups, std::int64_t ins, std::int64_t outs) {
    return groups > 1 && ins == outs && (ins == 1 || ins == 4 || ins == 8) &&
           ins * std::int64_t{sizeof(W)} <= streaming_bytes();
  }

  /// The depth is (tap, channel).
  static void correlate(const Product<T>& product) {
    const std::int64_t workspace = (product.depth() + max_rows) * channels_at_once(product);
    multiply_in_parts(product, {&correlate_part, nullptr, workspace, units(product, tile_rows, product.depth() + 1)});
  }

  /// The rows are (tap, channel), and the depth is pixels. The channels of `b` are contiguous.
  static void sum_over_pixels(const Product<T>& product) {
    const std::int64_t workspace = product.rows() * max_channels;
    multiply_in_parts(product, {&sum_part, nullptr, workspace, units(product, product.rows(), max_rows)});
  }

 private:
  static constexpr std::int64_t max_rows = 8 * tile_rows;
  static constexpr std::int64_t max_channels = 256;

  static Extents units(const Product<T>& product, std::int64_t rows, std::int64_t depth) {
    return {max_channels / product.columns(), rows, product.columns(), depth};
  }

  /// As many as keep their weights in the L2 cache.
  static std::int64_t channels_at_once(const Product<T>& product) {
    return std::min(round_up(cached_elements<W> / 2 / (product.depth() + 1) + 1, cache_line<W>), max_channels);
  }

  static List<std::int64_t> offsets_of(const Axis& axis) {
    List<std::int64_t> offsets(static_cast<std::size_t>(axis.size()));
    axis.offsets({0, axis.size()}, offsets.data());
    return offsets;
  }

  static void correlate_part(const Product<T>& product, const Part& part, W* workspace, Progress& /*unshared*/) {
    const auto& [a, b, c, bias, groups, accumulate, row_sums, output, packed_b] = product;
    const std::int64_t size = product.columns(), length = channels_at_once(product);
    const Range all{part.groups.begin * size, part.groups.end * size};
    const List<std::int64_t> taps = offsets_of(a.columns), b_rows = offsets_of(b.rows);
    const Panels<W> weights{workspace + max_rows * length, lane_panel, product.depth() * lane_panel};
    std::array<std::int64_t, max_rows> a_rows, c_rows, own_rows;
    Axis(max_rows, length).offsets({0, max_rows}, own_rows.data());
    for (std::int64_t first = all.begin; first < all.end; first += length) {
      const Range channels = piece(all, first, length);
      for (std::int64_t lane = 0; lane < channels.size(); ++lane) {
        const T* group = b.data + (first + lane) / size * b.group_stride;
        W* const column = weights.data + weights.offset(lane);
        for (std::int64_t k = 0, in = lane % size; k < product.depth(); k += size)
          for (std::int64_t flip = 0; flip < size; ++flip)
            column[(k + flip) * lane_panel] = widen(group[b_rows.data()[k + in] + (in ^ flip) * b.columns.step()]);
      }
      for (std::int64_t i = part.rows.begin; i < part.rows.end; i += max_rows) {
        const Range rows = piece(part.rows, i, max_rows);
        a.rows.offsets(rows, a_rows.data());
        c.rows.offsets(rows, c_rows.data());
        const bool stays = output != nullptr && !accumulate;
        const LaneBlock<T> block{rows.size(),
                                 channels.size(),
                                 product.depth(),
                                 a.data + first,
                                 a_rows.data(),
                                 taps.data(),
                                 weights.read_only(),
                                 stays ? workspace : c.data + first,
                                 stays ? own_rows.data() : c_rows.data(),
                                 bias != nullptr ? bias + first : nullptr,
                                 accumulate,
                                 a.rows.step(),
                                 stays ? 0 : c.rows.step()};
        run_streaming<InLanes<CorrelateLanes>>(block, size);
        if (output != nullptr)
          output->finish({rows.size(), channels, block.c, block.c_rows, c.data + first, c_rows.data()});
      }
    }
  }

  /// For a dense `c` with no bias and no epilogue.
  static void sum_part(const Product<T>& product, const Part& part, W* sums, Progress& /*unshared*/) {
    const auto& [a, b, c, bias, groups, accumulate, row_sums, output, packed_b] = product;
    const std::int64_t size = product.columns();
    const Range all{part.groups.begin * size, part.groups.end * size};
    const List<std::int64_t> taps = offsets_of(a.rows);
    std::array<std::int64_t, max_rows> a_pixels, b_pixels;
    for (std::int64_t first = all.begin; first < all.end; first += max_channels) {
      const Range channels = piece(all, first, max_channels);
      std::fill_n(sums, product.rows() * max_channels, W{});
      for (std::int64_t k = part.depth.begin; k < part.depth.end; k += max_rows) {
        const Range pixels = piece(part.depth, k, max_rows);
        a.columns.offsets(pixels, a_pixels.data());
        b.rows.offsets(pixels, b_pixels.data());
        run_streaming<InLanes<SumLanes>>(
            LaneSums<T>{pixels.size(), channels.size(), product.rows(), a.data + first, a_pixels.data(), taps.data(),
                        b.data + first, b_pixels.data(), sums, max_channels, max_rows * a.columns.step(),
                        max_rows * b.rows.step()},
            size);
      }
      for (std::int64_t row = 0; row < product.rows(); ++row) {
        W* const out = c.data + c.rows.offset(row) + first;
        for (std::int64_t lane = 0, in = row % size; lane < channels.size(); ++lane) {
          const std::int64_t flip = in ^ (lane & (size - 1));
          out[lane] = sums[(row - in + flip) * max_channels + (lane ^ flip)];
        }
      }
    }
  }
};

}  // namespace tessera::detail::tiled
