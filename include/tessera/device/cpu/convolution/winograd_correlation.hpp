#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/convolution.hpp>
#include <tessera/device/cpu/convolution/winograd_products.hpp>
#include <tessera/device/cpu/convolution/winograd_spectra.hpp>
#include <tessera/device/cpu/convolution/winograd_tiling.hpp>
#include <tessera/device/cpu/gemm/lookahead.hpp>
#include <tessera/device/cpu/gemm/micro_kernel.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/panels.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail::tiled::winograd {

/// The forward convolution: at each point, y[tile, out] = x[tile, in] x w[in, out]. The smaller of x and w is
/// transformed whole, and the larger block by block, so that its spectra never leave the cache.
template <class T, class Simd>
class Correlation {
  using W = Wide<T>;

 public:
  /// `filters` is [(tap, in), out].
  Correlation(const ConvolutionShape& shape, const Matrix<const T>& filters)
      : tiling_(shape),
        filters_(filters),
        tiles_(Tiling<T, Simd>::count(shape)),
        ins_(shape.in_channels),
        outs_(shape.out_channels),
        width_(panel_width<W>(Simd::bytes())),
        staging_(thread_count() * staging_size()),
        planes_(shape.window[0].output),
        extreme_(static_cast<std::size_t>(shape.batch * planes_)) {}

  /// False if a result may be extreme.
  [[nodiscard]] bool run(const T* x, const W* bias, const Output<T>& y) const {
    if (tiles_ >= std::max(outs_, 2 * tile_rows * thread_count())) {
      run_by_tiles(x, bias, y);
    } else {
      run_by_channels(x, bias, y);
    }
    return !any_extreme({0, std::ssize(extreme_)});
  }

  /// Whether that is so for a result of `image`.
  [[nodiscard]] bool is_spoiled(std::int64_t image) const {
    return any_extreme({image * planes_, (image + 1) * planes_});
  }

 private:
  static constexpr std::int64_t staged_ins = 32;

  [[nodiscard]] bool any_extreme(Range planes) const {
    for (std::int64_t plane = planes.begin; plane < planes.end; ++plane)
      if (extreme_.data()[plane]) return true;
    return false;
  }

  void run_by_tiles(const T* x, const W* bias, const Output<T>& y) const {
    const int threads = thread_count();
    const std::int64_t block = tiles_per_block();
    const SpectraScratch<W> weights(1, ins_, outs_, width_);
    const SpectraScratch<W> inputs(threads, block, ins_, ins_);
    const SpectraScratch<W> outputs(threads, block, outs_, outs_);
    const std::int64_t stages = ceil_div(ins_, staged_ins);
    parallel_tasks(ceil_div(outs_, width_) * stages, [&](std::int64_t task, int thread) {
      const Range ins = piece({0, ins_}, task % stages * staged_ins, staged_ins);
      const Range outs = piece({0, outs_}, task / stages * width_, width_);
      transform_weights(ins, outs, weights[0].from(ins.begin, outs.begin), thread);
    });
    const std::int64_t blocks = round_up(ceil_div(tiles_, block), threads);
    parallel_tasks(blocks, [&](std::int64_t index, int thread) {
      const Range tiles = aligned_part(tiles_, 2, blocks, index);
      if (tiles.size() == 0) return;
      tiling_.transform_input(x, tiles, inputs[thread]);
      Lookahead lookahead(Simd::bytes());
      lookahead.add(y.result_at(y.sums()), tiling_.new_outputs(tiles));
      lookahead.add(x, tiling_.new_inputs(piece({0, tiles_}, tiles.end, block)));
      multiply_points<Simd, W>({inputs[thread], weights[0], outputs[thread], {0, tiles.size()}, {0, ins_}, outs_},
                               lookahead);
      tiling_.restore_output(outputs[thread], bias, tiles, {0, outs_}, y, thread, extreme_.data());
    });
  }

  void run_by_channels(const T* x, const W* bias, const Output<T>& y) const {
    const int threads = thread_count();
    const std::int64_t columns = round_up(32, width_);
    // With few tiles the weights are the work, and their spectra should fit the L2 cache; with many, long sums matter.
    const std::int64_t depth = std::min(ins_, tiles_ <= 16 ? max_block_depth / 4 : max_block_depth);
    const SpectraScratch<W> inputs(1, tiles_, ins_, ins_);
    const SpectraScratch<W> weights(threads, depth, columns, width_);
    // Threads that outnumber the panels share out the tiles as well.
    const std::int64_t across = std::min<std::int64_t>(threads, ceil_div(outs_, width_));
    const std::int64_t down = std::min(threads / across, ceil_div(tiles_, quad));
    const SpectraScratch<W> outputs(threads, ceil_div(tiles_, down), columns, columns);
    parallel_for(tiles_, 1, [&](Range tiles) { tiling_.transform_input(x, tiles, inputs[0].from(tiles.begin, 0)); });
    parallel_tasks(across * down, [&](std::int64_t part, int thread) {
      const Range mine = aligned_part(outs_, width_, across, part % across);
      const Range tiles = balanced_part({0, tiles_}, down, part / across);
      Lookahead lookahead(Simd::bytes());
      for (std::int64_t out = mine.begin; out < mine.end; out += columns) {
        const Range outs = piece(mine, out, columns);
        for (std::int64_t in = 0; in < ins_; in += depth) {
          const Range ins = piece({0, ins_}, in, depth);
          transform_weights(ins, outs, weights[thread], thread);
          const bool last = ins.end == ins_;
          add_weights(lookahead, piece({0, ins_}, last ? 0 : ins.end, depth),
                      last ? piece(mine, outs.end, columns) : outs);
          multiply_points<Simd, W>(
              {inputs[0], weights[thread], outputs[thread], tiles, ins, outs.size(), false, in > 0}, lookahead);
        }
        tiling_.restore_output(outputs[thread], bias, tiles, outs, y, thread, extreme_.data());
      }
    });
  }

  void add_weights(Lookahead& lookahead, Range ins, Range outs) const {
    for (std::int64_t tap = 0; tap < taps; ++tap)
      lookahead.add(filters_, 0, {tap * ins_ + ins.begin, tap * ins_ + ins.end}, outs);
  }

  /// As many as keep their spectra in the L2 cache, but enough to pay for reading the weights.
  [[nodiscard]] std::int64_t tiles_per_block() const {
    const std::int64_t fitting = cached_elements<W> / (points * (ins_ + outs_));
    return std::max<std::int64_t>(fitting / tile_rows, 4) * tile_rows;
  }

  [[nodiscard]] std::int64_t staging_size() const { return taps * staged_ins * width_; }

  /// Packs a few input channels of a panel at a time; a tap of those is then one long run of vectors.
  void transform_weights(Range ins, Range outs, const Spectra<W>& to, int thread) const {
    W* const staging = staging_.data() + thread * staging_size();
    std::array<std::int64_t, taps * staged_ins> rows;
    std::array<std::int64_t, panel_width<W>(64)> columns;
    for (std::int64_t in = ins.begin; in < ins.end; in += staged_ins) {
      const std::int64_t count = piece(ins, in, staged_ins).size();
      for (std::int64_t tap = 0; tap < taps; ++tap)
        filters_.rows.offsets({tap * ins_ + in, tap * ins_ + in + count}, rows.data() + tap * count);
      for (std::int64_t out = outs.begin; out < outs.end; out += width_) {
        const Range panel = piece(outs, out, width_);
        const std::int64_t run = count * width_;
        filters_.columns.offsets(panel, columns.data());
        pack(filters_, {filters_.data, rows.data(), columns.data(), taps * count, panel.size()}, {staging, width_, 0});
        Spectra<W> target = to.from(in - ins.begin, out - outs.begin);
        target.first.width = run;
        Simd::template run<ToSpectrum<WeightTransform<W>>>(
            Square<const W>{{staging, staging + 3 * run, staging + 6 * run}, {0, 3}, run, run}, target);
      }
    }
  }

  Tiling<T, Simd> tiling_;
  Matrix<const T> filters_;
  std::int64_t tiles_;
  std::int64_t ins_;
  std::int64_t outs_;
  std::int64_t width_;
  Scratch<Cpu, W> staging_;
  std::int64_t planes_;  // Of an image.
  mutable List<std::atomic<bool>> extreme_;
};

}  // namespace tessera::detail::tiled::winograd
