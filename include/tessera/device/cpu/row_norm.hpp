#pragma once

#include <algorithm>
#include <cstdint>

#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/prefetch.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/row_norm.hpp>

namespace tessera::detail {

/// The columns of one row from `begin` on that fill registers of N lanes. Arrays shaped like x are passed whole.
template <class T, int N>
class RowColumns {
  using W = Wide<T>;
  using V = Pack<W, N>;

 public:
  [[gnu::always_inline]] RowColumns(const NormedRows<T>& norm, std::int64_t row, std::int64_t begin)
      : first_(row * norm.width),
        begin_(begin),
        end_(begin + (norm.width - begin) / N * N),
        x_(norm.x + first_),
        weight_(norm.weight) {}

  [[nodiscard]] std::int64_t end() const { return end_; }

  [[nodiscard, gnu::always_inline]] W sum() const {
    V x, sums{};
    for (std::int64_t j = begin_; j < end_; j += N) load_wide<N>(x, x_ + j), sums += x;
    return sum_of_lanes<W>(sums);
  }

  [[nodiscard, gnu::always_inline]] W squares(W center) const {
    V x, centers, sums{};
    fill_lanes(centers, center);
    for (std::int64_t j = begin_; j < end_; j += N) {
      prefetch(x_, j + prefetch_distance);
      load_wide<N>(x, x_ + j);
      sums += (x - centers) * (x - centers);
    }
    return sum_of_lanes<W>(sums);
  }

  [[gnu::always_inline]] void normalize(W center, W scale, const T* bias, T* y) const {
    const Normal normal(center, scale);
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
  [[gnu::always_inline]] void add_gradient_sums(W center, W scale, const T* dy, W* dweight, W* dbias, W& total,
                                                W& along) const {
    const Normal normal(center, scale);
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
  [[gnu::always_inline]] void input_gradient(W center, W scale, const T* dy, W mean, W along, T* dx) const {
    const Normal normal(center, scale);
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
    V centers, scales;

    [[gnu::always_inline]] Normal(W center, W scale) { fill_lanes(centers, center), fill_lanes(scales, scale); }
    [[gnu::always_inline]] void load(V& to, const T* x) const { load_wide<N>(to, x), to = (to - centers) * scales; }
  };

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

  struct Forward {
    template <int Bytes, class T, class W>
    [[gnu::always_inline]] static void run(const NormedRows<T>& norm, Range rows, const T* bias, W eps, T* y) {
      constexpr int lanes = Bytes / sizeof(W);
      const auto width = static_cast<W>(norm.width);
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const RowColumns<T, lanes> most(norm, row, 0);
        const RowColumns<T, 1> rest(norm, row, most.end());
        const W center = norm.centered ? (most.sum() + rest.sum()) / width : 0;
        const W scale = RowScale<W>{width, eps}(most.squares(center) + rest.squares(center));
        norm.center[row] = center;
        norm.scale[row] = scale;
        most.normalize(center, scale, bias, y);
        rest.normalize(center, scale, bias, y);
      }
    }
  };

  struct Backward {
    template <int Bytes, class T, class W>
    [[gnu::always_inline]] static void run(const NormedRows<T>& norm, Range rows, const T* dy, T* dx, W* sums) {
      constexpr int lanes = Bytes / sizeof(W);
      const auto width = static_cast<W>(norm.width);
      std::fill_n(sums, 2 * norm.width, W{});
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const RowColumns<T, lanes> most(norm, row, 0);
        const RowColumns<T, 1> rest(norm, row, most.end());
        const W center = norm.center[row], scale = norm.scale[row];
        W mean = 0, along = 0;
        most.add_gradient_sums(center, scale, dy, sums, sums + norm.width, mean, along);
        rest.add_gradient_sums(center, scale, dy, sums, sums + norm.width, mean, along);
        if (dx == nullptr) continue;
        mean = norm.centered ? mean / width : 0;
        most.input_gradient(center, scale, dy, mean, along / width, dx);
        rest.input_gradient(center, scale, dy, mean, along / width, dx);
      }
    }
  };
};

template <FloatDtype T>
void RowNorm<Cpu>::forward(const NormedRows<T>& norm, const T* bias, double eps, T* y) {
  parallel_for(norm.rows, ceil_div(1 << 14, norm.width + 1),
               [&](Range rows) { run_streaming<Forward>(norm, rows, bias, static_cast<Wide<T>>(eps), y); });
}

template <FloatDtype T>
void RowNorm<Cpu>::backward(const NormedRows<T>& norm, const T* dy, T* dx, T* dweight, T* dbias) {
  using W = Wide<T>;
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
