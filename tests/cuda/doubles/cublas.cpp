// A stand-in for cuBLAS, after its manual: column-major products by plain loops, with every argument checked.

#include <cublas_v2.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include <cuda/doubles/cublas.hpp>
#include <cuda/doubles/ledger.hpp>
#include <cuda/doubles/numbers.hpp>
#include <cuda/doubles/runtime.hpp>

namespace doubles {
namespace {

void multiply(double alpha, const Matrix& a, const Matrix& b, double beta, const Matrix& c, void* out, int bits) {
  if (!touches({{a.data, a.bytes()}, {b.data, b.bytes()}, {out, beta != 0 ? c.bytes() : 0}, {out, c.bytes(), true}}))
    return;
  const std::vector<double> left = a.by_columns(bits);
  const std::vector<double> right = b.by_columns(bits);
  for (std::int64_t j = 0; j < c.columns; ++j) {
    std::vector<double> sums(c.rows);
    for (std::int64_t p = 0; p < a.columns; ++p)
      for (std::int64_t i = 0; i < c.rows; ++i) sums[i] += left[p * a.rows + i] * right[j * b.rows + p];
    for (std::int64_t i = 0; i < c.rows; ++i)
      store(c.dtype, out, c.at(i, j), alpha * sums[i] + (beta != 0 ? beta * load(c.dtype, out, c.at(i, j)) : 0));
  }
}

}  // namespace
}  // namespace doubles

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  cublasContext made;
  if (cudaGetDevice(&made.gpu) != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (cudaMalloc(&made.memory, 1024) != cudaSuccess) return CUBLAS_STATUS_ALLOC_FAILED;
  *handle = new cublasContext(made);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
  cudaFree(handle->memory);
  delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->workspace = nullptr;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t /*bytes*/) {
  if (!doubles::expect(doubles::is_device_memory(workspace) && doubles::is_aligned(workspace, 256),
                       "cublasSetWorkspace: not device memory that is aligned to 256 bytes"))
    return CUBLAS_STATUS_INVALID_VALUE;
  handle->workspace = workspace;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math = mode;
  return CUBLAS_STATUS_SUCCESS;
}

const char* cublasGetStatusName(cublasStatus_t status) {
  switch (status) {
    case CUBLAS_STATUS_NOT_INITIALIZED: return "CUBLAS_STATUS_NOT_INITIALIZED";
    case CUBLAS_STATUS_ALLOC_FAILED: return "CUBLAS_STATUS_ALLOC_FAILED";
    case CUBLAS_STATUS_INVALID_VALUE: return "CUBLAS_STATUS_INVALID_VALUE";
    case CUBLAS_STATUS_EXECUTION_FAILED: return "CUBLAS_STATUS_EXECUTION_FAILED";
    default: return "another status";
  }
}

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int64_t m,
                               int64_t n, int64_t k, const void* alpha, const void* A, cudaDataType Atype, int64_t lda,
                               const void* B, cudaDataType Btype, int64_t ldb, const void* beta, void* C,
                               cudaDataType Ctype, int64_t ldc, cublasComputeType_t computeType,
                               cublasGemmAlgo_t /*algo*/) {
  using namespace doubles;
  const Matrix a{A, dtype_of(Atype), m, k, lda, transa != CUBLAS_OP_N};
  const Matrix b{B, dtype_of(Btype), k, n, ldb, transb != CUBLAS_OP_N};
  const Matrix c{C, dtype_of(Ctype), m, n, ldc, false};
  const bool narrow = bytes_of(a.dtype) == 2;
  const bool tf32 = computeType == CUBLAS_COMPUTE_32F_FAST_TF32;
  const bool types_fit = a.dtype == Dtype::wide ? computeType == CUBLAS_COMPUTE_64F
                                                : computeType == CUBLAS_COMPUTE_32F || (tf32 && !narrow);
  const bool result_fits = c.dtype == a.dtype || (narrow && c.dtype == Dtype::single);
  int gpu = -1;
  cudaGetDevice(&gpu);
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  cudaStreamIsCapturing(handle->stream, &capture);
  const bool valid =
      expect(gpu == handle->gpu, "cublasGemmEx: the handle is of another device") &&
      expect(capture == cudaStreamCaptureStatusNone || handle->workspace != nullptr,
             "cublasGemmEx: a captured product without a workspace allocates in the graph") &&
      expect(a.dtype != Dtype::unknown && b.dtype == a.dtype && result_fits && types_fit,
             "cublasGemmEx: the compute type does not go with the dtypes") &&
      expect(!narrow || (handle->math & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) != 0,
             "cublasGemmEx: the math mode lets split sums be kept in 16 bits") &&
      expect(!is_device_memory(alpha) && !is_device_memory(beta), "cublasGemmEx: alpha and beta belong on the host") &&
      a.is_valid("A") && b.is_valid("B") && c.is_valid("C") &&
      expect(!c.overlaps(a) && !c.overlaps(b), "cublasGemmEx: C overlaps an input");
  if (!valid) return CUBLAS_STATUS_INVALID_VALUE;
  if (m == 0 || n == 0 || k == 0) return CUBLAS_STATUS_SUCCESS;  // Not every version scales C when k is 0.

  const Dtype scalar = a.dtype == Dtype::wide ? Dtype::wide : Dtype::single;
  const bool rounds = a.dtype == Dtype::single && (tf32 || (handle->math & 0xf) == CUBLAS_TF32_TENSOR_OP_MATH);
  const auto work = [=, gain = load(scalar, alpha, 0), kept = load(scalar, beta, 0)] {
    multiply(gain, a, b, kept, c, C, rounds ? 11 : 0);
  };
  return enqueue(handle->stream, "cublasGemmEx", work) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                                      : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasGemmStridedBatchedEx_64(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb,
                                             int64_t m, int64_t n, int64_t k, const void* alpha, const void* A,
                                             cudaDataType Atype, int64_t lda, long long strideA, const void* B,
                                             cudaDataType Btype, int64_t ldb, long long strideB, const void* beta,
                                             void* C, cudaDataType Ctype, int64_t ldc, long long strideC,
                                             int64_t batchCount, cublasComputeType_t computeType,
                                             cublasGemmAlgo_t algo) {
  using namespace doubles;
  if (!expect(batchCount >= 0, "cublasGemmStridedBatchedEx: a negative count") ||
      !expect(batchCount <= 1 || strideC >= ldc * (n - 1) + m, "cublasGemmStridedBatchedEx: the results overlap"))
    return CUBLAS_STATUS_INVALID_VALUE;
  const OneLaunch batch;
  cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
  for (std::int64_t i = 0; i < batchCount && status == CUBLAS_STATUS_SUCCESS; ++i)
    status = cublasGemmEx_64(
        handle, transa, transb, m, n, k, alpha, static_cast<const char*>(A) + bytes_of(dtype_of(Atype), i * strideA),
        Atype, lda, static_cast<const char*>(B) + bytes_of(dtype_of(Btype), i * strideB), Btype, ldb, beta,
        static_cast<char*>(C) + bytes_of(dtype_of(Ctype), i * strideC), Ctype, ldc, computeType, algo);
  return status;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
