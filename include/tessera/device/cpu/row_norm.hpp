#pragma once

#include <algorithm>
#include <cstdint>

#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/cpu.hpp>
#include <tessera/device/cpu/pack.hpp>
#include <tessera/device/cpu/rows.hpp>
#include <tessera/device/row_norm.hpp>

namespace tessera::detail {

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

  template <class T>
  static RowOperand<T*> dense(T* first) {
    return {first, 1};
  }

  template <class W, class F, class... T>
  static W sum_of(std::int64_t width, F term, const T*... in) {
    return fold_row<Combine<ReduceOp::sum, W>>(term, width, W{}, dense(in)...);
  }

  struct Forward {
    template <int Bytes, class T, class W>
    [[gnu::always_inline]] static void run(const NormedRows<T>& norm, Range rows, const T* bias, W eps, T* y) {
      const std::int64_t width = norm.width;
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const T* x = norm.x + row * width;
        const W center = norm.centered ? sum_of<W>(width, Identity{}, x) / static_cast<W>(width) : 0;
        const W squares = sum_of<W>(width, [=](W value) { return SquaredDeviation{}(value, center); }, x);
        const W scale = RowScale<W>{static_cast<W>(width), eps}(squares);
        norm.center[row] = center;
        norm.scale[row] = scale;
        const auto scaled = [=](W value, W weight, auto... shift) {
          return (((value - center) * scale * weight) + ... + shift);
        };
        if (bias != nullptr) {
          map_row(scaled, width, dense(y + row * width), dense(x), dense(norm.weight), dense(bias));
        } else {
          map_row(scaled, width, dense(y + row * width), dense(x), dense(norm.weight));
        }
      }
    }
  };

  struct Backward {
    template <int Bytes, class T, class W>
    [[gnu::always_inline]] static void run(const NormedRows<T>& norm, Range rows, const T* upstream, T* dx, W* sums) {
      const std::int64_t width = norm.width;
      const RowOperand<W*> dweight = dense(sums), dbias = dense(sums + width);
      std::fill_n(sums, 2 * width, W{});
      for (std::int64_t row = rows.begin; row < rows.end; ++row) {
        const T* x = norm.x + row * width;
        const T* dy = upstream + row * width;
        const W center = norm.center[row], scale = norm.scale[row];
        map_row([=](W sum, W g, W value) { return sum + g * ((value - center) * scale); }, width, dweight, dweight,
                dense(dy), dense(x));
        map_row([](W sum, W g) { return sum + g; }, width, dbias, dbias, dense(dy));
        if (dx == nullptr) continue;
        const auto weighted = [](W g, W weight) { return g * weight; };
        const auto product = [=](W g, W weight, W value) { return g * weight * ((value - center) * scale); };
        const W mean = norm.centered ? sum_of<W>(width, weighted, dy, norm.weight) / static_cast<W>(width) : 0;
        const W along = sum_of<W>(width, product, dy, norm.weight, x) / static_cast<W>(width) * scale;
        map_row([=](W g, W weight, W value) { return (g * weight - mean - (value - center) * along) * scale; }, width,
                dense(dx + row * width), dense(dy), dense(norm.weight), dense(x));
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
