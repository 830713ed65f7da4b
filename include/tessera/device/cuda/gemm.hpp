#pragma once

#include <concepts>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/runtime/arguments.hpp>
#include <tessera/device/cuda/vendor/cublas.hpp>
#include <tessera/device/cuda/vendor/cublas_lt.hpp>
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
    if constexpr (!std::same_as<T, double>) {
      if (bias != nullptr && try_epilogue(shape, a, b, c, CUBLASLT_EPILOGUE_BIAS, bias)) return;
    }
    const Elements& elements = elements_of<Cuda, T>;
    // The product is added to the bias, so a 16-bit result is rounded once.
    if (bias != nullptr) elements.copy({m, n}, {c, {n, 1}}, {bias, {0, 1}});
    if (k == 0 && bias == nullptr) elements.zero(c, m * n);
    multiply(shape, a, b, bias != nullptr, c);
  }

  template <FloatDtype T, FloatDtype Out>
  static void add(const GemmShape& shape, const T* a, const T* b, Out* c) {
    multiply(shape, a, b, true, c);
  }

  /// cuBLASLt's sums, and its GELU, are as good as ours only once they are rounded to 16 bits.
  template <FloatDtype T>
  static void run_with_row_sums(const GemmShape& shape, const T* a, const T* b, T* c, T* sums) {
    const auto [m, n, k, transpose_a, transpose_b] = shape;
    if (Narrow<T> && transpose_a && !transpose_b && try_epilogue(shape, a, b, c, CUBLASLT_EPILOGUE_BGRADB, sums))
      return;
    run<T>(shape, a, b, nullptr, c);
    Cuda::reduce<ReduceOp::sum>({k, m}, Identity{}, View<T*>{sums, {0, 1}}, m,
                                View<const T*>{a, transpose_a ? Dims{m, 1} : Dims{1, k}});
  }

  template <FloatDtype T>
  static bool try_gelu(const GemmShape& shape, const T* a, const T* b, const T* bias, T* before, T* c) {
    const auto epilogue = before != nullptr ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_BIAS;
    return Narrow<T> && try_epilogue(shape, a, b, c, epilogue, bias, before);
  }

  template <FloatDtype T>
  static bool try_gelu_gradient(const GemmShape& shape, const T* a, const T* b, const T* before, T* c) {
    return Narrow<T> && try_epilogue(shape, a, b, c, CUBLASLT_EPILOGUE_DGELU, nullptr, before);
  }

  template <FloatDtype T, FloatDtype Out>
  static void run_batched(const GemmShape& shape, const GemmBatch& batch, const T* a, const T* b, Out* c) {
    const auto [m, n, k, transpose_a, transpose_b] = shape;
    if (batch.count == 0 || m == 0 || n == 0) return;
    if (k == 0 && !batch.accumulate)
      Cuda::map({batch.count, m * n}, Constant<Wide<Out>>{0}, View<Out*>{c, {batch.stride_c, 1}});
    if (k == 0) return;

    note_arguments(shape, batch, a, b, c);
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
  template <class T, class Out>
  static void multiply(const GemmShape& shape, const T* a, const T* b, bool adds, Out* c) {
    const auto [m, n, k, transpose_a, transpose_b] = shape;
    if (m == 0 || n == 0 || k == 0) return;
    note_arguments(shape, a, b, adds, c);
    const Wide<T> alpha = 1;
    const Wide<T> beta = adds ? 1 : 0;
    constexpr cudaDataType dtype = cublas_dtype<T>();
    check_cublas(cublasGemmEx_64(Cublas::handle(), operation(transpose_b), operation(transpose_a), n, m, k, &alpha, b,
                                 dtype, transpose_b ? k : n, a, dtype, transpose_a ? m : k, &beta, c,
                                 cublas_dtype<Out>(), n, arithmetic<T>(), CUBLAS_GEMM_DEFAULT),
                 "cublasGemmEx");
  }

  template <class T>
  static bool try_epilogue(const GemmShape& shape, const T* a, const T* b, T* c, cublasLtEpilogue_t epilogue,
                           const void* bias, const void* gelu_input = nullptr) {
    return shape.m > 0 && shape.n > 0 && shape.k > 0 &&
           EpilogueProduct{shape, cublas_dtype<T>(), arithmetic<T>(), a, b, c, epilogue, bias, gelu_input}.run();
  }

  static cublasOperation_t operation(bool transposed) { return transposed ? CUBLAS_OP_T : CUBLAS_OP_N; }

  /// 16-bit inputs take the tensor cores unasked.
  template <class T>
  static cublasComputeType_t arithmetic() {
    if (std::same_as<T, double>) return CUBLAS_COMPUTE_64F;
    return std::same_as<T, float> && cuda_runtime().options().tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  }
};

}  // namespace tessera::detail
