#pragma once

#include <cmath>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/reduce_op.hpp>
#include <tessera/device/device.hpp>
#include <tessera/device/family.hpp>
#include <tessera/device/loops/view.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// Layer norm of dense rows, or without `centered` RMS norm: y = (x - center - offset) * scale * weight + bias. A row's
/// mean is `center + offset`, in two parts so that its rounding does not show in rows far from zero. Forward finds
/// these and the scale, and backward reads them. Either size may be 0.
template <class T>
struct NormedRows {
  std::int64_t rows;
  std::int64_t width;
  bool centered;
  const T* x;
  const T* weight;
  Wide<T>* center;
  Wide<T>* offset;
  Wide<T>* scale;

  [[nodiscard]] TESSERA_HOST_DEVICE Wide<T> deviation(Wide<T> value, std::int64_t row) const {
    return (value - center[row]) - offset[row];
  }

  [[nodiscard]] TESSERA_HOST_DEVICE Wide<T> normalized(Wide<T> value, std::int64_t row) const {
    return deviation(value, row) * scale[row];
  }

  /// Sets a row's mean to `pivot + rest`.
  TESSERA_HOST_DEVICE void set_mean(std::int64_t row, double pivot, double rest) const {
    center[row] = static_cast<Wide<T>>(pivot + rest);
    offset[row] = static_cast<Wide<T>>((pivot - center[row]) + rest);
  }

  /// From the sum of a row's squared deviations.
  TESSERA_HOST_DEVICE void set_scale(std::int64_t row, double squares, double eps) const {
    scale[row] = static_cast<Wide<T>>(1 / std::sqrt(squares / static_cast<double>(width) + eps));
  }
};

/// For a device whose `RowNorm` `adds`. Its forward first writes `left + right` to `sum`, which is the rows' `x`, and
/// its backward can add to `dx`.
template <class T>
struct RowAddends {
  const T* left = nullptr;
  const T* right = nullptr;
  T* sum = nullptr;
};

template <class Kernels>
concept NormAdds = Kernels::adds;

/// A term of the mean of a row's gradient, or 0.
template <class W>
struct MeanTerm {
  W share;
  TESSERA_HOST_DEVICE W operator()(W dy, W weight) const { return dy * weight * share; }
};

/// Rows are summed as distances from their first value, which makes the mean of a constant row exact.
struct DistanceFromFirst {
  TESSERA_HOST_DEVICE double operator()(double x, double first) const { return x - first; }
};

template <class T>
struct StoreRowMean {
  NormedRows<T> norm;
  const double* distances;
  TESSERA_HOST_DEVICE void operator()(std::int64_t row) const {
    if (!norm.centered) return norm.set_mean(row, 0, 0);
    norm.set_mean(row, widen(norm.x[row * norm.width]), distances[row] / static_cast<double>(norm.width));
  }
};

/// In double, where the square of any `float` fits.
template <class T>
struct SquaredDeviation {
  NormedRows<T> norm;
  TESSERA_HOST_DEVICE double operator()(Wide<T> x, std::int64_t row) const {
    const double deviation = norm.deviation(x, row);
    return deviation * deviation;
  }
};

template <class T>
struct StoreRowScale {
  NormedRows<T> norm;
  const double* squares;
  double eps;
  TESSERA_HOST_DEVICE void operator()(std::int64_t row) const { norm.set_scale(row, squares[row], eps); }
};

template <class T>
struct NormalizeRows {
  NormedRows<T> norm;
  const T* bias;
  TESSERA_HOST_DEVICE Wide<T> operator()(Wide<T> x, Wide<T> weight, std::int64_t row, std::int64_t column) const {
    return norm.normalized(x, row) * weight + (bias != nullptr ? widen(bias[column]) : Wide<T>{});
  }
};

/// dy times the normalised value, and times the weight if that is given.
template <class T>
struct NormalizedProduct {
  NormedRows<T> norm;
  TESSERA_HOST_DEVICE Wide<T> operator()(Wide<T> dy, Wide<T> x, std::int64_t row, Wide<T> weight = 1) const {
    return dy * weight * norm.normalized(x, row);
  }
};

/// The gradient, less its parts along the constant row and along the normalised one.
template <class T>
struct RowGradient {
  NormedRows<T> norm;
  const Wide<T>* means;
  const Wide<T>* products;
  TESSERA_HOST_DEVICE Wide<T> operator()(Wide<T> dy, Wide<T> x, std::int64_t row, Wide<T> weight) const {
    const Wide<T> along = norm.normalized(x, row) * products[row] / static_cast<Wide<T>>(norm.width);
    return (dy * weight - means[row] - along) * norm.scale[row];
  }
};

/// For any device, from its `map` and `reduce`. `bias` and each gradient may be null.
template <class D>
struct RowNorm {
  template <FloatDtype T>
  static void forward(const NormedRows<T>& norm, const T* bias, double eps, T* y) {
    if (norm.width == 0) return;
    const Dims shape{norm.rows, norm.width};
    const View<const T*> x{norm.x, {norm.width, 1}}, first{norm.x, {norm.width, 0}};
    const Scratch<D, double> sums(norm.rows);
    const View<double*> per_row{sums.data(), {1, 0}};
    if (norm.centered) D::template reduce<ReduceOp::sum>(shape, DistanceFromFirst{}, per_row, norm.rows, x, first);
    D::for_each(norm.rows, StoreRowMean<T>{norm, sums.data()});
    D::template reduce<ReduceOp::sum>(shape, SquaredDeviation<T>{norm}, per_row, norm.rows, x,
                                      View<Counter>{{}, {1, 0}});
    D::for_each(norm.rows, StoreRowScale<T>{norm, sums.data(), eps});
    D::map(shape, NormalizeRows<T>{norm, bias}, View<T*>{y, x.strides}, x, View<const T*>{norm.weight, {0, 1}},
           View<Counter>{{}, {1, 0}}, View<Counter>{{}, {0, 1}});
  }

  template <FloatDtype T>
  static void backward(const NormedRows<T>& norm, const T* upstream, T* dx, T* dweight, T* dbias) {
    using W = Wide<T>;
    const Dims shape{norm.rows, norm.width};
    const View<const T*> x{norm.x, {norm.width, 1}}, dy{upstream, x.strides}, weight{norm.weight, {0, 1}};
    const View<Counter> row{{}, {1, 0}};
    const NormalizedProduct<T> product{norm};
    if (dweight) D::template reduce<ReduceOp::sum>(shape, product, View<T*>{dweight, {0, 1}}, norm.width, dy, x, row);
    if (dbias) D::template reduce<ReduceOp::sum>(shape, Identity{}, View<T*>{dbias, {0, 1}}, norm.width, dy);
    if (!dx) return;
    const Scratch<D, W> means(norm.rows), products(norm.rows);
    D::template reduce<ReduceOp::sum>(shape, mean_term(norm), View<W*>{means.data(), {1, 0}}, norm.rows, dy, weight);
    D::template reduce<ReduceOp::sum>(shape, product, View<W*>{products.data(), {1, 0}}, norm.rows, dy, x, row, weight);
    D::map(shape, RowGradient<T>{norm, means.data(), products.data()}, View<T*>{dx, x.strides}, dy, x, row, weight);
  }

 private:
  template <class T>
  static MeanTerm<Wide<T>> mean_term(const NormedRows<T>& norm) {
    return {norm.centered ? 1 / static_cast<Wide<T>>(norm.width) : 0};
  }
};

template <>
struct RowNorm<Cpu>;

}  // namespace tessera::detail
