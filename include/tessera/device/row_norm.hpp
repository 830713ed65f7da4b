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

/// Layer norm of dense rows, or without `centered` RMS norm: y = (x - center) * scale * weight + bias. Forward finds
/// each row's center and scale, and backward reads them. Either size may be 0.
template <class T>
struct NormedRows {
  std::int64_t rows;
  std::int64_t width;
  bool centered;
  const T* x;
  const T* weight;
  Wide<T>* center;
  Wide<T>* scale;

  [[nodiscard]] TESSERA_HOST_DEVICE Wide<T> normalized(Wide<T> value, std::int64_t row) const {
    return (value - center[row]) * scale[row];
  }
};

/// A term of a row's mean, or 0.
template <class W>
struct MeanTerm {
  W share;
  TESSERA_HOST_DEVICE W operator()(W x) const { return x * share; }
  TESSERA_HOST_DEVICE W operator()(W dy, W weight) const { return dy * weight * share; }
};

struct SquaredDeviation {
  template <class W>
  TESSERA_HOST_DEVICE W operator()(W x, W center) const {
    return (x - center) * (x - center);
  }
};

template <class W>
struct RowScale {
  W width;
  W eps;
  TESSERA_HOST_DEVICE W operator()(W squares) const { return 1 / std::sqrt(squares / width + eps); }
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
    using W = Wide<T>;
    const Dims shape{norm.rows, norm.width};
    const View<const T*> x{norm.x, {norm.width, 1}};
    D::template reduce<ReduceOp::sum>(shape, mean_term(norm), View<W*>{norm.center, {1, 0}}, norm.rows, x);
    D::template reduce<ReduceOp::sum>(shape, SquaredDeviation{}, View<W*>{norm.scale, {1, 0}}, norm.rows, x,
                                      View<const W*>{norm.center, {1, 0}});
    D::map({norm.rows}, RowScale<W>{static_cast<W>(norm.width), static_cast<W>(eps)}, View<W*>{norm.scale, {1}},
           View<const W*>{norm.scale, {1}});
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
