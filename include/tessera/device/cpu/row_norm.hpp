#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/loops/prefetch.hpp>
#include <tessera/device/row_norm.hpp>

namespace tessera::detail {

/// Those of a row's `columns` that fill registers of N lanes. Arrays shaped like x are passed whole.
template <class T, int N>
class RowColumns {
  using W = Wide<T>;
  using V = Pack<W, N>;

 public:
  [[gnu::always_inline]] RowColumns(const NormedRows<T>& norm, std::int64_t row, Range columns)
      : norm_(&norm),
        row_(row),
        first_(row * norm.width),
        begin_(columns.begin),
        end_(columns.begin + columns.size() / N * N),
        x_(norm.x + first_),
        weight_(norm.weight) {}

  [[nodiscard]] std::int64_t end() const { return end_; }

  [[nodiscard, gnu::always_inline]] W distances(W pivot) const {
    V x, pivots, sums{};
    fill_lanes(pivots, pivot);
    for (std::int64_t j = begin_; j < end_; j += N) load_wide<N>(x, x_ + j), sums += x - pivots;
    return sum_of_lanes<W>(sums);
  }

  /// `total` gains the distances from `center`, and `squares` their squares.
  [[gnu::always_inline]] void add_moments(W center, double& total, double& squares) const {
    V x, centers, sums{}, products{};
    fill_lanes(centers, center);
    for (std::int64_t j = begin_; j < end_; j += N) {
      prefetch(x_, j + prefetch_distance);
      load_wide<N>(x, x_ + j);
      x -= centers, sums += x, products += x * x;
    }
    total += sum_of_lanes<W>(sums);
    squares += sum_of_lanes<W>(products);
  }

  [[gnu::always_inline]] void normalize(const T* bias, T* y) const {
    const Normal normal(*norm_, row_);
    V x, weight, shift{};
    for (std::int64_t j = begin_; j < end_; j += N) {
      prefetch(y, first_ + j + prefetch_distance);
      normal.load(x, x_ + j), load_wide<N>(weight, weight_ + j);
      if (bias != nullptr) load_wide<N>(shift, bias + j);
      store_narrow<N>(y + first_ + j, x * weight + shift);
    }
  }

  /// Adds to the gradients of the weight and the bias. `total` gains the gradient of the normalised row, and `along`
  /// its product with that row.
  [[gnu::always_inline]] void add_gradient_sums(const T* dy, W* dweight, W* dbias, double& total, double& along) const {
    const Normal normal(*norm_, row_);
    V x, g, weight, sum, totals{}, products{};
    for (std::int64_t j = begin_; j < end_; j += N) {
      prefetch(x_, j + prefetch_distance), prefetch(dy, first_ + j + prefetch_distance);
      normal.load(x, x_ + j), load_wide<N>(g, dy + first_ + j), load_wide<N>(weight, weight_ + j);
      load_wide<N>(sum, dweight + j), store_narrow<N>(dweight + j, sum + g * x);
      load_wide<N>(sum, dbias + j), store_narrow<N>(dbias + j, sum + g);
      totals += g * weight;
      products += g * weight * x;
    }
    total += sum_of_lanes<W>(totals);
    along += sum_of_lanes<W>(products);
  }

  /// `mean` and `along` are the whole row's sums of `add_gradient_sums`, over its width.
  [[gnu::always_inline]] void input_gradient(const T* dy, W mean, W along, T* dx) const {
    const Normal normal(*norm_, row_);
    V x, g, weight, means, alongs;
    fill_lanes(means, mean), fill_lanes(alongs, along);
    for (std::int64_t j = begin_; j < end_; j += N) {
      prefetch(dx, first_ + j + prefetch_distance);
      normal.load(x, x_ + j), load_wide<N>(g, dy + first_ + j), load_wide<N>(weight, weight_ + j);
      store_narrow<N>(dx + first_ + j, (g * weight - means - x * alongs) * normal.scales);
    }
  }

 private:
  struct Normal {
    V centers, offsets, scales;

    [[gnu::always_inline]] Normal(const NormedRows<T>& norm, std::int64_t row) {
      fill_lanes(centers, norm.center[row]), fill_lanes(offsets, norm.offset[row]), fill_lanes(scales, norm.scale[row]);
    }
    [[gnu::always_inline]] void load(V& to, const T* x) const {
      load_wide<N>(to, x), to = ((to - centers) - offsets) * scales;
    }
  };

  const NormedRows<T>* norm_;
  std::int64_t row_;
  std::int64_t first_;  // Where the row starts.
  std::int64_t begin_;
  std::int64_t end_;
  const T* x_;
  const T* weight_;
};

/// All passes over a row are made while it is in the L1 cache, so each direction goes over memory once.
template <>
struct RowNorm<Cpu> {
  template <FloatDtype T>
  static void forward(const NormedRows<T>& norm, const T* bias, double eps, T* y);

  template <FloatDtype T>
  static void backward(const NormedRows<T>& norm, const T* dy, T* dx, T* dweight, T* dbias);

 private:
  /// So many rows add to one pair of sums for the weight and the bias, however many threads there are.
  static constexpr std::int64_t block_rows = 64;

  /// So many columns are summed in registers. Those sums are added in double, so wide rows lose no more digits.
  static constexpr std::int64_t block_columns = 1024;

  struct Forward {
    template <int Bytes, class T>
    [[gnu::always_inline]] static void run(const NormedRows<T>& norm, Range rows, const T* bias, double eps, T* y) {
      using W = Wide<T>;
      using Most = RowColumns<T, Bytes / sizeof(W)>;
      const double share = 1 / static_cast<double>(norm.width);
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const Most most(norm, row, {0, norm.width});
        const RowColumns<T, 1> rest(norm, row, {most.end(), norm.width});
        // The first pass gives a center near the mean, and the second what is left over.
        const W first = widen(norm.x[row * norm.width]);
        const W center =
            norm.centered ? first + (most.distances(first) + rest.distances(first)) * static_cast<W>(share) : 0;
        double total = 0, squares = 0;
        for (std::int64_t j = 0; j < most.end(); j += block_columns)
          Most(norm, row, {j, std::min(j + block_columns, most.end())}).add_moments(center, total, squares);
        rest.add_moments(center, total, squares);
        const double offset = norm.centered ? total * share : 0;
        const double variance = squares * share - offset * offset + eps;
        if (variance > 0x1p-100 && variance < 0x1p100) [[likely]] {
          norm.center[row] = center;
          norm.offset[row] = static_cast<W>(offset);
          norm.scale[row] = 1 / std::sqrt(static_cast<W>(variance));
        } else {
          measure_in_double(norm, row, eps);
        }
        most.normalize(bias, y);
        rest.normalize(bias, y);
      }
    }
  };

  /// For a row whose squares may have left the range of `float`.
  template <class T>
  [[gnu::noinline]] static void measure_in_double(const NormedRows<T>& norm, std::int64_t row, double eps) {
    const T* x = norm.x + row * norm.width;
    const double first = norm.centered ? widen(x[0]) : 0;
    double distances = 0, squares = 0;
    for (std::int64_t j = 0; norm.centered && j < norm.width; ++j) distances += widen(x[j]) - first;
    norm.set_mean(row, first, distances / static_cast<double>(norm.width));
    for (std::int64_t j = 0; j < norm.width; ++j) squares += SquaredDeviation<T>{norm}(widen(x[j]), row);
    norm.set_scale(row, squares, eps);
  }

  struct Backward {
    template <int Bytes, class T, class W>
    [[gnu::always_inline]] static void run(const NormedRows<T>& norm, Range rows, const T* dy, T* dx, W* sums) {
      using Most = RowColumns<T, Bytes / sizeof(W)>;
      const double share = 1 / static_cast<double>(norm.width);
      std::fill_n(sums, 2 * norm.width, W{});
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const Most most(norm, row, {0, norm.width});
        const RowColumns<T, 1> rest(norm, row, {most.end(), norm.width});
        double total = 0, products = 0;
        for (std::int64_t j = 0; j < most.end(); j += block_columns)
          Most(norm, row, {j, std::min(j + block_columns, most.end())})
              .add_gradient_sums(dy, sums, sums + norm.width, total, products);
        rest.add_gradient_sums(dy, sums, sums + norm.width, total, products);
        if (dx == nullptr) continue;
        const auto mean = static_cast<W>(norm.centered ? total * share : 0), along = static_cast<W>(products * share);
        most.input_gradient(dy, mean, along, dx);
        rest.input_gradient(dy, mean, along, dx);
      }
    }
  };
};

template <FloatDtype T>
void RowNorm<Cpu>::forward(const NormedRows<T>& norm, const T* bias, double eps, T* y) {
  if (norm.width == 0) return;
  parallel_for(norm.rows, ceil_div(1 << 14, norm.width + 1),
               [&](Range rows) { run_streaming<Forward>(norm, rows, bias, eps, y); });
}

template <FloatDtype T>
void RowNorm<Cpu>::backward(const NormedRows<T>& norm, const T* dy, T* dx, T* dweight, T* dbias) {
  using W = Wide<T>;
  if (norm.width == 0) return;
  const std::int64_t blocks = ceil_div(norm.rows, block_rows);
  const Scratch<Cpu, W> sums(blocks * 2 * norm.width);
  parallel_for(blocks, ceil_div(1 << 14, block_rows * norm.width + 1), [&](Range mine) {
    for (std::int64_t block = mine.begin; block < mine.end; ++block) {
      const Range rows{block * block_rows, std::min((block + 1) * block_rows, norm.rows)};
      run_streaming<Backward>(norm, rows, dy, dx, sums.data() + block * 2 * norm.width);
    }
  });
  const auto add_blocks = [&](T* total, const W* first) {
    Cpu::reduce<ReduceOp::sum>({blocks, norm.width}, Identity{}, View<T*>{total, {0, 1}}, norm.width,
                               View<const W*>{first, {2 * norm.width, 1}});
  };
  if (dweight) add_blocks(dweight, sums.data());
  if (dbias) add_blocks(dbias, sums.data() + (blocks > 0 ? norm.width : 0));
}

TESSERA_COMPILE_ONCE(RowNorm<Cpu>::forward)
TESSERA_COMPILE_ONCE(RowNorm<Cpu>::backward)

}  // namespace tessera::detail
