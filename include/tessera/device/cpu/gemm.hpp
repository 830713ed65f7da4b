#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cpu/compile_once.hpp>
#include <tessera/device/cpu/gemm/few_rows.hpp>
#include <tessera/device/cpu/gemm/multiply.hpp>
#include <tessera/device/cpu/gemm/output.hpp>
#include <tessera/device/cpu/gemm/product.hpp>
#include <tessera/device/cpu/gemm/wide_bias.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/cpu/simd.hpp>
#include <tessera/device/gemm.hpp>

namespace tessera::detail {

template <>
struct Gemm<Cpu> {
  template <FloatDtype T, class Simd = ActiveSimd>
  static void run(const GemmShape& shape, const T* a, const T* b, const T* bias, T* c);

  template <FloatDtype T, class Simd = ActiveSimd>
  static void run_blocked(const GemmShape& shape, const T* a, const T* b, const T* bias, T* c);

  template <FloatDtype T, class Simd = ActiveSimd>
  static void run_with_row_sums(const GemmShape& shape, const T* a, const T* b, T* c, T* sums);

  template <FloatDtype T, FloatDtype Out = T>
  static void run_batched(const GemmShape& shape, const GemmBatch& batch, const T* a, const T* b, Out* c);

 private:
  template <class T>
  static tiled::Matrix<T> matrix(T* data, std::int64_t rows, std::int64_t columns, bool transposed,
                                 std::int64_t stride) {
    return {data, {rows, transposed ? 1 : columns}, {columns, transposed ? rows : 1}, stride};
  }

  template <class T>
  static tiled::Product<T> product_of(const GemmShape& shape, const GemmBatch& batch, const T* a, const T* b,
                                      Wide<T>* c) {
    return {.a = matrix(a, shape.m, shape.k, shape.transpose_a, batch.stride_a),
            .b = matrix(b, shape.k, shape.n, shape.transpose_b, batch.stride_b),
            .c = matrix(c, shape.m, shape.n, false, batch.stride_c),
            .groups = batch.count,
            .accumulate = batch.accumulate};
  }
};

template <FloatDtype T, class Simd>
void Gemm<Cpu>::run(const GemmShape& shape, const T* a, const T* b, const T* bias, T* c) {
  if (tiled::FewRows<T>::suits(shape)) return tiled::FewRows<T>::multiply(shape, a, b, bias, c);
  run_blocked<T, Simd>(shape, a, b, bias, c);
}

template <FloatDtype T, class Simd>
void Gemm<Cpu>::run_blocked(const GemmShape& shape, const T* a, const T* b, const T* bias, T* c) {
  const tiled::WideBias<T> wide_bias(bias, shape.n);
  const tiled::Output<T> output(c, shape.m * shape.n);
  tiled::Product<T> product = product_of(shape, {}, a, b, output.sums());
  product.bias = wide_bias.data();
  product.output = output.if_unfinished();
  // For a linear layer on a small batch, packing the weights would take longer than using them.
  if (shape.transpose_b && shape.m <= 32 && shape.m < std::min(shape.n, shape.k)) {
    tiled::multiply_transposed(product, tiled::multiply<Simd, T>);
  } else {
    tiled::multiply<Simd>(product);
  }
}

template <FloatDtype T, class Simd>
void Gemm<Cpu>::run_with_row_sums(const GemmShape& shape, const T* a, const T* b, T* c, T* sums) {
  const Scratch<Cpu, double> totals(shape.m);
  const tiled::Output<T> output(c, shape.m * shape.n);
  tiled::Product<T> product = product_of(shape, {}, a, b, output.sums());
  product.row_sums = totals.data();
  product.output = output.if_unfinished();
  tiled::multiply<Simd>(product);
  for (std::int64_t i = 0; i < shape.m; ++i) sums[i] = convert<T>(static_cast<Wide<T>>(totals.data()[i]));
}

template <FloatDtype T, FloatDtype Out>
void Gemm<Cpu>::run_batched(const GemmShape& shape, const GemmBatch& batch, const T* a, const T* b, Out* c) {
  if (batch.count == 0) return;
  const tiled::Output<Out> output(c, batch.count * shape.m * shape.n);
  tiled::Product<T> product = product_of(shape, batch, a, b, output.sums());
  if constexpr (std::same_as<Out, T>) product.output = output.if_unfinished();
  tiled::multiply<ActiveSimd>(product);
}

TESSERA_COMPILE_ONCE(Gemm<Cpu>::run)
TESSERA_COMPILE_ONCE(Gemm<Cpu>::run_blocked)
TESSERA_COMPILE_ONCE(Gemm<Cpu>::run_with_row_sums)
TESSERA_COMPILE_ONCE(Gemm<Cpu>::run_batched)

}  // namespace tessera::detail
