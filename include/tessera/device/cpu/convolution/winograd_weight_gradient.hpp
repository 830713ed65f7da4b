#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include <tessera/core/shape.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/convolution/winograd_products.hpp>
#include <tessera/device/cpu/convolution/winograd_spectra.hpp>
#include <tessera/device/cpu/convolution/winograd_tiling.hpp>
#include <tessera/device/cpu/gemm/lookahead.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/multiply.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled::winograd {

/// At each point, dw[out, in] = dy[out, tile] x x[tile, in]. Either the images or the weights have their spectra held
/// whole, whichever are smaller.
template <class T, class Simd>
class WeightGradient {
  using W = Wide<T>;

 public:
  explicit WeightGradient(const ConvolutionShape& shape)
      : tiling_(shape),
        tiles_(Tiling<T, Simd>::count(shape)),
        ins_(shape.in_channels),
        outs_(shape.out_channels),
        width_(panel_width<W>(Simd::bytes())) {
    Axis(taps, ins_).offsets({0, taps}, tap_offsets_.data());
  }

  /// False if a result may be extreme.
  [[nodiscard]] bool run(const T* dy, const T* x, const Output<T>& dw) const {
    if (tiles_ * (ins_ + outs_) > thread_count() * ins_ * outs_) {
      run_by_tiles(dy, x, dw);
    } else {
      run_by_channels(dy, x, dw);
    }
    return !extreme_;
  }

 private:
  /// Each part of the tiles gives a whole gradient, and these are added in order.
  void run_by_tiles(const T* dy, const T* x, const Output<T>& dw) const {
    constexpr std::int64_t block = 64;
    const std::int64_t parts = part_count(tiles_, 16);
    const std::int64_t size = outs_ * taps * ins_;
    const SpectraScratch<W> inputs(parts, block, ins_, width_);
    const SpectraScratch<W> gradients(parts, block, outs_, cache_line<W>);
    const SpectraScratch<W> sums(parts, outs_, ins_, ins_);
    const Scratch<Cpu, W> others((parts - 1) * size);
    parallel_tasks(parts, [&](std::int64_t part, int) {
      const Range mine = balanced_part({0, tiles_}, parts, part);
      const std::int64_t length = piece_length(mine.size(), block, quad);
      Lookahead lookahead(Simd::bytes());
      for (std::int64_t first = mine.begin; first < mine.end; first += length) {
        const Range tiles = piece(mine, first, length);
        tiling_.transform_input(x, tiles, inputs[part]);
        tiling_.transform_output_gradient(dy, tiles, gradients[part]);
        const Range next = piece(mine, tiles.end, length);
        lookahead.add(x, tiling_.new_inputs(next));
        lookahead.add(dy, tiling_.new_outputs(next));
        multiply_points<Simd, W>(
            {gradients[part], inputs[part], sums[part], {0, outs_}, {0, tiles.size()}, ins_, true, first != mine.begin},
            lookahead);
      }
      W* const gradient = part == 0 ? dw.sums() : others.data() + (part - 1) * size;
      for (std::int64_t out = 0; out < outs_; ++out)
        restore(sums[part].from(out, 0), ins_, gradient + out * taps * ins_);
    });
    parallel_for(size, ceil_div(1 << 15, parts), [&](Range range) {
      W* const total = dw.sums() + range.begin;
      for (std::int64_t other = 0; other < parts - 1; ++other)
        add_row(total, others.data() + other * size + range.begin, range.size());
      if (dw.if_unfinished()) dw.finish(total, total, range);
    });
  }

  void run_by_channels(const T* dy, const T* x, const Output<T>& dw) const {
    // Few tiles make short sums, which are bound by stores unless they stay in the L2 cache.
    const bool few_tiles = tiles_ <= 16;
    std::int64_t rows = few_tiles ? 8 : 48;
    std::int64_t columns = piece_length(ins_, few_tiles ? 256 : 128, width_);
    // Each thread should have several blocks.
    while (ceil_div(outs_, rows) * ceil_div(ins_, columns) < 4 * thread_count() && (rows > 8 || columns > width_)) {
      if (rows > 8 && (2 * rows > columns || columns == width_)) {
        rows = rows > 16 ? 16 : 8;
      } else {
        columns = round_up(columns / 2, width_);
      }
    }
    const Scratch<Cpu, W> filters(Narrow<T> ? thread_count() * taps * ins_ : 0);
    const SpectraScratch<W> inputs(1, tiles_, ins_, width_);
    const SpectraScratch<W> gradients(1, tiles_, outs_, cache_line<W>);
    const SpectraScratch<W> sums(thread_count(), rows, columns, columns);
    parallel_for(tiles_, 1, [&](Range tiles) {
      tiling_.transform_input(x, tiles, inputs[0].from(tiles.begin, 0));
      tiling_.transform_output_gradient(dy, tiles, gradients[0].from(tiles.begin, 0));
    });
    const std::int64_t row_blocks = ceil_div(outs_, rows);
    parallel_tasks(row_blocks * ceil_div(ins_, columns), [&](std::int64_t task, int thread) {
      const Range outs = piece({0, outs_}, task % row_blocks * rows, rows);
      const Range ins = piece({0, ins_}, task / row_blocks * columns, columns);
      Lookahead lookahead(Simd::bytes());
      lookahead.add<T>({dw.result_at(dw.sums()), {outs_ * taps, ins_}, {ins_, 1}}, 0,
                       {outs.begin * taps, outs.end * taps}, ins);
      multiply_points<Simd, W>(
          {gradients[0], inputs[0].from(0, ins.begin), sums[thread], outs, {0, tiles_}, ins.size(), true}, lookahead);
      for (std::int64_t out = outs.begin; out < outs.end; ++out) {
        W* const home = dw.sums() + out * taps * ins_ + ins.begin;
        W* const filter = Narrow<T> ? filters.data() + thread * taps * ins_ : home;
        restore(sums[thread].from(out - outs.begin, 0), ins.size(), filter);
        if (dw.if_unfinished()) dw.finish({taps, ins, filter, tap_offsets_.data(), home, tap_offsets_.data()});
      }
    });
  }

  /// Writes `channels` of each tap of one filter.
  void restore(const Spectra<W>& sums, std::int64_t channels, W* filter) const {
    Simd::template run<FromSpectrum<WeightGradientTransform<W>>>(
        sums, static_cast<const W*>(nullptr),
        Square<W>{{filter, filter + 3 * ins_, filter + 6 * ins_}, {0, 3}, ins_, channels}, &extreme_);
  }

  Tiling<T, Simd> tiling_;
  std::int64_t tiles_;
  std::int64_t ins_;
  std::int64_t outs_;
  std::int64_t width_;
  std::array<std::int64_t, taps> tap_offsets_{};
  mutable std::atomic<bool> extreme_ = false;
};

}  // namespace tessera::detail::tiled::winograd
