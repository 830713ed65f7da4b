#pragma once

#include <concepts>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/vendor/cublas.hpp>
#include <tessera/device/gemm.hpp>
#include <tessera/device/memory/elements.hpp>

namespace tessera::detail {

/// cuBLAS is column-major, so it is asked for the transpose of c, which is op(b)' x op(a)'.
template <>
struct Gemm<Cuda> {
  template <FloatDtype T>
  static void run(const GemmShape& shape, const T* a, const T* b, const T* bias, T* c) {
    const auto [m, n, k, transpose_a, transpose_b] = shape;
    if (m == 0 || n == 0) return;
    const Elements& elements = elements_of<Cuda, T>;
    // The product is added to the bias, so a 16-bit result is rounded once.
    if (bias != nullptr) elements.copy({m, n}, {c, {n, 1}}, {bias, {0, 1}});
    if (k == 0 && bias == nullptr) elements.zero(c, m * n);
    if (k == 0) return;

    const Wide<T> alpha = 1;
    const Wide<T> beta = bias != nullptr ? 1 : 0;
    constexpr cudaDataType dtype = cublas_dtype<T>();
    check_cublas(cublasGemmEx_64(Cublas::handle(), operation(transpose_b), operation(transpose_a), n, m, k, &alpha, b,
                                 dtype, transpose_b ? k : n, a, dtype, transpose_a ? m : k, &beta, c, dtype, n,
                                 arithmetic<T>(), CUBLAS_GEMM_DEFAULT),
                 "cublasGemmEx");
  }

  template <FloatDtype T, FloatDtype Out>
  static void run_batched(const GemmShape& shape, const GemmBatch& batch, const T* a, const T* b, Out* c) {
    const auto [m, n, k, transpose_a, transpose_b] = shape;
    if (batch.count == 0 || m == 0 || n == 0) return;
    if (k == 0 && !batch.accumulate)
      Cuda::map({batch.count, m * n}, Constant<Wide<Out>>{0}, View<Out*>{c, {batch.stride_c, 1}});
    if (k == 0) return;

    const Wide<T> alpha = 1;
    const Wide<T> beta = batch.accumulate ? 1 : 0;
    constexpr cudaDataType dtype = cublas_dtype<T>();
    check_cublas(cublasGemmStridedBatchedEx_64(Cublas::handle(), operation(transpose_b), operation(transpose_a), n, m,
                                               k, &alpha, b, dtype, transpose_b ? k : n, batch.stride_b, a, dtype,
                                               transpose_a ? m : k, batch.stride_a, &beta, c, cublas_dtype<Out>(), n,
                                               batch.stride_c, batch.count, arithmetic<T>(), CUBLAS_GEMM_DEFAULT),
                 "cublasGemmStridedBatchedEx");
  }

 private:
  static cublasOperation_t operation(bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

  /// 16-bit inputs take the tensor cores unasked.
  template <class T>
  static cublasComputeType_t arithmetic() {
    if (std::same_as<T, double>) return CUBLAS_COMPUTE_64F;
    return std::same_as<T, float> && cuda_runtime().options().tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  }
};

}  // namespace tessera::detail
