#pragma once

#include <algorithm>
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
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled::winograd {

/// At each point, dw[out, in] = dy[out, tile] x x[tile, in]. Either the images or the weights have their spectra held
/// whole, whichever are smaller.
template <class T, class Simd>
class WeightGradient {
 public:
  explicit WeightGradient(const ConvolutionShape& shape)
      : tiling_(shape),
        tiles_(Tiling<T, Simd>::count(shape)),
        ins_(shape.in_channels),
        outs_(shape.out_channels),
        width_(panel_width<T>(Simd::bytes())) {}

  /// False if a result may be extreme.
  [[nodiscard]] bool run(const T* dy, const T* x, T* dw) const {
    if (tiles_ * (ins_ + outs_) > thread_count() * ins_ * outs_) {
      run_by_tiles(dy, x, dw);
    } else {
      run_by_channels(dy, x, dw);
    }
    return !extreme_;
  }

 private:
  /// Each part of the tiles gives a whole gradient, and these are added in order.
  void run_by_tiles(const T* dy, const T* x, T* dw) const {
    constexpr std::int64_t block = 64;
    const std::int64_t parts = part_count(tiles_, 16);
    const std::int64_t size = outs_ * taps * ins_;
    const SpectraScratch<T> inputs(parts, block, ins_, width_);
    const SpectraScratch<T> gradients(parts, block, outs_, cache_line<T>);
    const SpectraScratch<T> sums(parts, outs_, ins_, ins_);
    const Scratch<Cpu, T> others((parts - 1) * size);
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
        multiply_points<Simd, T>(
            {gradients[part], inputs[part], sums[part], {0, outs_}, {0, tiles.size()}, ins_, true, first != mine.begin},
            lookahead);
      }
      restore(sums[part], {0, outs_}, {0, ins_}, part == 0 ? dw : others.data() + (part - 1) * size);
    });
    parallel_for(size, 1 << 14, [&](Range range) {
      for (std::int64_t other = 0; other < parts - 1; ++other)
        add_row(dw + range.begin, others.data() + other * size + range.begin, range.size());
    });
  }

  void run_by_channels(const T* dy, const T* x, T* dw) const {
    // Few tiles make short sums, which are bound by stores unless they stay in the L2 cache.
    const bool few_tiles = tiles_ <= 16;
    const std::int64_t rows = few_tiles ? 8 : 48;
    const std::int64_t columns = piece_length(ins_, few_tiles ? 256 : 128, width_);
    const SpectraScratch<T> inputs(1, tiles_, ins_, width_);
    const SpectraScratch<T> gradients(1, tiles_, outs_, cache_line<T>);
    const SpectraScratch<T> sums(thread_count(), rows, columns, columns);
    parallel_for(tiles_, 2, [&](Range tiles) {
      tiling_.transform_input(x, tiles, inputs[0].from(tiles.begin, 0));
      tiling_.transform_output_gradient(dy, tiles, gradients[0].from(tiles.begin, 0));
    });
    const std::int64_t row_blocks = ceil_div(outs_, rows);
    parallel_tasks(row_blocks * ceil_div(ins_, columns), [&](std::int64_t task, int thread) {
      const Range outs = piece({0, outs_}, task % row_blocks * rows, rows);
      const Range ins = piece({0, ins_}, task / row_blocks * columns, columns);
      Lookahead lookahead(Simd::bytes());
      lookahead.add<T>({dw, {outs_ * taps, ins_}, {ins_, 1}}, 0, {outs.begin * taps, outs.end * taps}, ins);
      multiply_points<Simd, T>(
          {gradients[0], inputs[0].from(0, ins.begin), sums[thread], outs, {0, tiles_}, ins.size(), true}, lookahead);
      restore(sums[thread], outs, ins, dw);
    });
  }

  void restore(const Spectra<T>& sums, Range outs, Range ins, T* dw) const {
    for (std::int64_t out = outs.begin; out < outs.end; ++out) {
      T* const filter = dw + out * taps * ins_ + ins.begin;
      Simd::template run<FromSpectrum<WeightGradientTransform<T>>>(
          sums.from(out - outs.begin, 0), static_cast<const T*>(nullptr),
          Square<T>{{filter, filter + 3 * ins_, filter + 6 * ins_}, {0, 3}, ins_, ins.size()}, &extreme_);
    }
  }

  Tiling<T, Simd> tiling_;
  std::int64_t tiles_;
  std::int64_t ins_;
  std::int64_t outs_;
  std::int64_t width_;
  mutable std::atomic<bool> extreme_ = false;
};

}  // namespace tessera::detail::tiled::winograd
