#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/transpose.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/memory/storage.hpp>
#include <tessera/device/roi_align.hpp>

namespace tessera::detail {

/// A task writes whole rows of its output, and a register's lanes are adjacent channels. Each element is summed by one
/// thread in the order of the boxes, so the bits do not depend on the number of threads.
template <>
struct RoiAlign<Cpu> {
  template <class W>
  struct Plan : RoiAlignShape {
    Taps<W> rows;     ///< From [images * height] to [boxes * bin_rows].
    Taps<W> columns;  ///< From [width] to [boxes * bin_columns].

    template <FloatDtype Coordinate>
    Plan(const RoiAlignShape& shape, const Coordinate* coordinates) : RoiAlignShape(shape) {
      const auto add_bins = [](Taps<W>& taps, const BoxAxis<W>& axis, std::int64_t bins, std::int64_t first) {
        for (std::int64_t bin = 0; bin < bins; ++bin) {
          axis.for_each_tap(bin, [&](std::int64_t pixel, W weight) { taps.add(first + pixel, weight); });
          taps.end_output();
        }
      };
      for (std::int64_t number = 0; number < boxes; ++number) {
        const auto box = RoiBox<W>::at(coordinates, number);
        add_bins(rows, box.rows(shape), bin_rows, static_cast<std::int64_t>(box.image) * height);
        add_bins(columns, box.columns(shape), bin_columns, 0);
      }
    }
  };

  template <FloatDtype T>
  static void forward(const Plan<Wide<T>>& plan, const T* x, T* y);

  template <FloatDtype T>
  static void backward(const Plan<Wide<T>>& plan, const T* dy, T* dx);

 private:
  struct Images {
    std::int64_t count;
    std::int64_t pixels;
  };

  template <class W>
  static Images features(const Plan<W>& plan) {
    return {plan.images, plan.height * plan.width};
  }

  template <class W>
  static Images pooled(const Plan<W>& plan) {
    return {plan.boxes, plan.bin_rows * plan.bin_columns};
  }

  /// Planes are transposed on the way in and out, which costs far less than sampling them one by one.
  template <class Kernel, class W, class T>
  static void with_channels_last(Kernel kernel, const Plan<W>& plan, const T* in, Images from, T* out, Images to) {
    if (plan.channels_last) return kernel(plan, in, out);
    const Scratch<Cpu, T> input(from.count * from.pixels * plan.channels);
    const Scratch<Cpu, T> output(to.count * to.pixels * plan.channels);
    transpose_matrices(from.count, plan.channels, from.pixels, in, input.data());
    kernel(plan, input.data(), output.data());
    transpose_matrices(to.count, to.pixels, plan.channels, output.data(), out);
  }

  template <class T>
  static void pool_rows(const Plan<Wide<T>>& plan, const T* x, T* y) {
    const Pool<T> pool{&plan, view_of(plan.rows), view_of(plan.columns), x, y};
    for_each_row(plan.rows.outputs(), plan.bin_columns * plan.channels,
                 [&](std::int64_t row, int) { run_streaming<Pool<T>>(pool, row); });
  }

  template <class T>
  static void spread_rows(const Plan<Wide<T>>& plan, const T* dy, T* dx) {
    const Taps<Wide<T>> readers = plan.rows.transposed(plan.images * plan.height);
    const std::int64_t length = plan.width * plan.channels;
    const Scratch<Cpu, Wide<T>> wide_rows(Narrow<T> ? thread_count() * length : 0);
    const Spread<T> spread{&plan, view_of(readers), view_of(plan.columns), dy};
    for_each_row(readers.outputs(), length, [&](std::int64_t row, int thread) {
      if constexpr (Narrow<T>) {
        float* sums = wide_rows.data() + thread * length;
        run_streaming<Spread<T>>(spread, row, sums);
        std::copy_n(sums, length, dx + row * length);
      } else {
        run_streaming<Spread<T>>(spread, row, dx + row * length);
      }
    });
  }

  /// Rows differ in work, so threads take a few at a time.
  static void for_each_row(std::int64_t rows, std::int64_t length, FunctionRef<void(std::int64_t, int)> body) {
    if (length == 0) return;
    const std::int64_t batch = ceil_div(1 << 14, length);
    parallel_tasks(ceil_div(rows, batch), [&](std::int64_t task, int thread) {
      for (std::int64_t row = task * batch; row < std::min(rows, (task + 1) * batch); ++row) body(row, thread);
    });
  }

  /// Has `bin.run<N, Registers...>(channel)` cover the channels with registers of N lanes.
  template <int N, class Bin>
  [[gnu::always_inline]] static void over_channels(std::int64_t channels, const Bin& bin) {
    std::int64_t c = 0;
    for (; c + 8 * N <= channels; c += 8 * N) bin.template run<N, 0, 1, 2, 3, 4, 5, 6, 7>(c);
    for (; c + N <= channels; c += N) bin.template run<N, 0>(c);
    for (; c < channels; ++c) bin.template run<1, 0>(c);
  }

  static Range taps_of(const std::int64_t* starts, std::int64_t output) { return {starts[output], starts[output + 1]}; }

  /// One row of a box's bins.
  template <class T, class W = Wide<T>>
  struct Pool {
    const Plan<W>* plan;
    TapsView<W> rows;
    TapsView<W> columns;
    const T* x;
    T* y;

    struct Bin {
      const Pool& pool;
      Range row_taps;
      Range column_taps;
      T* out;

      template <int N, int... Register>
      [[gnu::always_inline]] void run(std::int64_t c) const {
        std::array<Pack<W, N>, sizeof...(Register)> sums{};
        for (std::int64_t i = row_taps.begin; i < row_taps.end; ++i) {
          for (std::int64_t j = column_taps.begin; j < column_taps.end; ++j) {
            const std::int64_t pixel = pool.rows.inputs[i] * pool.plan->width + pool.columns.inputs[j];
            const T* from = pool.x + pixel * pool.plan->channels + c;
            Pack<W, N> weight;
            Pack<W, N> value;
            fill_lanes(weight, pool.rows.weights[i] * pool.columns.weights[j]);
            ((load_wide<N>(value, from + Register * N), std::get<Register>(sums) += weight * value), ...);
          }
        }
        (store_narrow<N>(out + c + Register * N, std::get<Register>(sums)), ...);
      }
    };

    template <int Bytes>
    [[gnu::always_inline]] static void run(Pool pool, std::int64_t row) {
      const std::int64_t bins = pool.plan->bin_columns;
      const std::int64_t first = row / pool.plan->bin_rows * bins;
      for (std::int64_t bin = 0; bin < bins; ++bin)
        over_channels<Bytes / sizeof(W)>(
            pool.plan->channels, Bin{pool, taps_of(pool.rows.starts, row), taps_of(pool.columns.starts, first + bin),
                                     pool.y + (row * bins + bin) * pool.plan->channels});
    }
  };

  /// One row of an image's gradient, which stays in the cache while every bin that read it adds its share.
  template <class T, class W = Wide<T>>
  struct Spread {
    const Plan<W>* plan;
    TapsView<W> readers;
    TapsView<W> columns;
    const T* dy;

    struct Bin {
      const Spread& spread;
      const T* gradient;
      W row_weight;
      Range column_taps;
      W* sums;

      template <int N, int... Register>
      [[gnu::always_inline]] void run(std::int64_t c) const {
        std::array<Pack<W, N>, sizeof...(Register)> values;
        (load_wide<N>(std::get<Register>(values), gradient + c + Register * N), ...);
        for (std::int64_t j = column_taps.begin; j < column_taps.end; ++j) {
          W* to = sums + spread.columns.inputs[j] * spread.plan->channels + c;
          Pack<W, N> weight;
          Pack<W, N> sum;
          fill_lanes(weight, row_weight * spread.columns.weights[j]);
          ((load_wide<N>(sum, to + Register * N),
            store_narrow<N>(to + Register * N, sum + weight * std::get<Register>(values))),
           ...);
        }
      }
    };

    template <int Bytes>
    [[gnu::always_inline]] static void run(Spread spread, std::int64_t row, W* sums) {
      const std::int64_t bins = spread.plan->bin_columns;
      const std::int64_t channels = spread.plan->channels;
      std::fill_n(sums, spread.plan->width * channels, W{0});
      for (std::int64_t i = spread.readers.starts[row]; i < spread.readers.starts[row + 1]; ++i) {
        const std::int64_t reader = spread.readers.inputs[i];
        const std::int64_t first = reader / spread.plan->bin_rows * bins;
        for (std::int64_t bin = 0; bin < bins; ++bin)
          over_channels<Bytes / sizeof(W)>(
              channels, Bin{spread, spread.dy + (reader * bins + bin) * channels, spread.readers.weights[i],
                            taps_of(spread.columns.starts, first + bin), sums});
      }
    }
  };
};

template <FloatDtype T>
void RoiAlign<Cpu>::forward(const Plan<Wide<T>>& plan, const T* x, T* y) {
  with_channels_last(pool_rows<T>, plan, x, features(plan), y, pooled(plan));
}

template <FloatDtype T>
void RoiAlign<Cpu>::backward(const Plan<Wide<T>>& plan, const T* dy, T* dx) {
  with_channels_last(spread_rows<T>, plan, dy, pooled(plan), dx, features(plan));
}

TESSERA_COMPILE_ONCE(RoiAlign<Cpu>::forward)
TESSERA_COMPILE_ONCE(RoiAlign<Cpu>::backward)

}  // namespace tessera::detail
