#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/loops/rows.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/softmax.hpp>

namespace tessera {

struct Cpu;

namespace detail {

/// For rows of a few classes, as segmentation has for each pixel. A strip of them is transposed in the L1 cache, so
/// that a register holds one class of many rows.
template <>
struct SoftmaxRows<Cpu> {
  static constexpr bool exists = true;

  static bool suits(std::int64_t rows, std::int64_t width) { return width > 0 && width <= widest && rows >= 2 * width; }

  template <class Kernels, class T>
  static void forward(std::int64_t rows, std::int64_t width, const T* x, T* y) {
    for_each_strip(rows, width, [&](std::int64_t first, std::int64_t count) {
      Strip<T> values(x + first * width, count, width);
      Column<T> largest, scale;
      values.measure(largest.data(), scale.data());
      values.map(typename Kernels::Scale{}, scale.data(), scale.data());
      for (std::int64_t c = 0; c < width; ++c)
        values.map(typename Kernels::Output{}, values[c], values[c], largest.data(), scale.data());
      values.store(y + first * width);
    });
  }

  template <class Kernels, class T>
  static void backward(std::int64_t rows, std::int64_t width, const T* dy, const T* y, T* dx) {
    for_each_strip(rows, width, [&](std::int64_t first, std::int64_t count) {
      Strip<T> gradients(dy + first * width, count, width), values(y + first * width, count, width);
      Column<T> sum{}, term;
      for (std::int64_t c = 0; c < width; ++c) {
        values.map(typename Kernels::Term{}, term.data(), gradients[c], values[c]);
        values.map(Combine<ReduceOp::sum, Wide<T>>{}, sum.data(), sum.data(), term.data());
      }
      for (std::int64_t c = 0; c < width; ++c)
        values.map(typename Kernels::Gradient{}, values[c], gradients[c], values[c], sum.data());
      values.store(dx + first * width);
    });
  }

  template <class T, class Also>
  static void measure(std::int64_t rows, std::int64_t width, const T* x, Wide<T>* largest, Wide<T>* total,
                      const Also& also) {
    for_each_strip(rows, width, [&](std::int64_t first, std::int64_t count) {
      Strip<T>(x + first * width, count, width).measure(largest + first, total + first);
      for (std::int64_t row = first; row < first + count; ++row) also(row);
    });
  }

  template <class T, class Slopes>
  static void loss_gradient(std::int64_t rows, std::int64_t width, const Slopes& slopes, const T* x, T* dx) {
    for_each_strip(rows, width, [&](std::int64_t first, std::int64_t count) {
      Strip<T> values(x + first * width, count, width);
      Column<T> largest, gain, spread, hit;
      std::array<std::int64_t, length> columns;
      for (std::size_t i = 0; i < static_cast<std::size_t>(count); ++i) {
        const RowSlope<Wide<T>> slope = slopes(first + static_cast<std::int64_t>(i));
        largest[i] = slope.largest, gain[i] = slope.gain, spread[i] = slope.spread, hit[i] = slope.hit;
        columns[i] = slope.column;
      }
      for (std::int64_t c = 0; c < width; ++c)
        values.map(LogitGradient{}, values[c], values[c], largest.data(), gain.data(), spread.data());
      for (std::size_t i = 0; i < static_cast<std::size_t>(count); ++i)
        if (columns[i] >= 0 && columns[i] < width) values[columns[i]][i] -= hit[i];
      values.store(dx + first * width);
    });
  }

 private:
  static constexpr std::int64_t widest = 32;
  static constexpr std::int64_t length = 128;

  template <class T>
  using Column = std::array<Wide<T>, length>;

  template <class T>
  class Strip {
    using W = Wide<T>;

   public:
    Strip(const T* rows, std::int64_t count, std::int64_t width) : count_(count), width_(width) {
      for (std::int64_t c = 0; c < width; ++c)
        for (std::int64_t i = 0; i < count; ++i) (*this)[c][i] = widen(rows[i * width + c]);
    }

    W* operator[](std::int64_t column) { return values_.data() + column * length; }

    void store(T* rows) {
      for (std::int64_t c = 0; c < width_; ++c)
        for (std::int64_t i = 0; i < count_; ++i) rows[i * width_ + c] = convert<T>((*this)[c][i]);
    }

    /// Each operand has a value for each row.
    template <class F, class... In>
    void map(F f, W* out, const In*... in) const {
      map_row(f, count_, RowOperand<W*>{out, 1}, RowOperand<const In*>{in, 1}...);
    }

    void measure(W* largest, W* total) {
      using Largest = Combine<ReduceOp::max, W>;
      Column<T> shift, term;
      std::copy_n((*this)[0], count_, largest);
      for (std::int64_t c = 1; c < width_; ++c) map(Largest{}, largest, largest, (*this)[c]);
      map([](W value) { return value == Largest::lowest ? 0 : value; }, shift.data(), largest);
      std::fill_n(total, count_, W{0});
      for (std::int64_t c = 0; c < width_; ++c) {
        map(ShiftedExp{}, term.data(), (*this)[c], shift.data());
        map(Combine<ReduceOp::sum, W>{}, total, total, term.data());
      }
    }

   private:
    std::int64_t count_;
    std::int64_t width_;
    std::array<W, widest * length> values_;
  };

  template <class Body>
  static void for_each_strip(std::int64_t rows, std::int64_t width, const Body& body) {
    parallel_for(ceil_div(rows, length), ceil_div(widest, width), [&](Range strips) {
      for (std::int64_t first = strips.begin * length; first < strips.end * length; first += length)
        body(first, std::min(length, rows - first));
    });
  }
};

}  // namespace detail
}  // namespace tessera
