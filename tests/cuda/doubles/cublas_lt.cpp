// A stand-in for cuBLASLt's products with an epilogue, after cublasLt.h. It knows the types and transposes that PyTorch
// and Transformer Engine use with each epilogue, and has kernels only for rows of whole 16 bytes.

#include <cublasLt.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numbers>
#include <vector>

#include <cuda/doubles/cublas.hpp>
#include <cuda/doubles/numbers.hpp>
#include <cuda/doubles/runtime.hpp>

namespace doubles {
namespace {

struct LtDescription : cublasLtMatmulDescOpaque_t {
  cublasComputeType_t arithmetic;
  cudaDataType scalars;
  std::int32_t transpose_a = CUBLAS_OP_N;
  std::int32_t transpose_b = CUBLAS_OP_N;
  std::uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  void* bias = nullptr;
  void* auxiliary = nullptr;
  std::int64_t auxiliary_leading = 0;
};

struct LtLayout : cublasLtMatrixLayoutOpaque_t {
  Matrix stored;
};

struct LtPreference : cublasLtMatmulPreferenceOpaque_t {
  std::uint64_t workspace = 0;
  std::uint32_t reductions = CUBLASLT_REDUCTION_SCHEME_MASK;
};

template <class Made, class Opaque>
cublasStatus_t create(Opaque** out, const Made& made) {
  ++cublas_lt_log().descriptors;
  *out = new Made(made);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Made, class Opaque>
cublasStatus_t destroy(Opaque* descriptor) {
  --cublas_lt_log().descriptors;
  delete static_cast<Made*>(descriptor);
  return CUBLAS_STATUS_SUCCESS;
}

template <class T>
cublasStatus_t assign(T& attribute, const void* value, std::size_t bytes) {
  if (!expect(bytes == sizeof(T), "cuBLASLt: an attribute has the wrong size")) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(static_cast<void*>(&attribute), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t unknown_attribute() {
  violation("cuBLASLt: the double has no such attribute");
  return CUBLAS_STATUS_INVALID_VALUE;
}

Matrix operand(cublasLtMatrixLayout_t layout, const void* data, std::int32_t operation = CUBLAS_OP_N) {
  const Matrix& stored = static_cast<LtLayout*>(layout)->stored;
  if (operation == CUBLAS_OP_N) return {data, stored.dtype, stored.rows, stored.columns, stored.leading, false};
  return {data, stored.dtype, stored.columns, stored.rows, stored.leading, true};
}

struct LtProduct {
  LtDescription what;
  Matrix a, b, d;

  LtProduct(cublasLtMatmulDesc_t description, cublasLtMatrixLayout_t of_a, cublasLtMatrixLayout_t of_b,
            cublasLtMatrixLayout_t of_d, const void* at_a = nullptr, const void* at_b = nullptr, void* at_d = nullptr)
      : what(*static_cast<LtDescription*>(description)),
        a(operand(of_a, at_a, what.transpose_a)),
        b(operand(of_b, at_b, what.transpose_b)),
        d(operand(of_d, at_d)) {}

  [[nodiscard]] bool has(std::uint32_t epilogue) const { return (what.epilogue & epilogue) == epilogue; }
  [[nodiscard]] bool sums_b() const { return has(CUBLASLT_EPILOGUE_BGRADB); }
  [[nodiscard]] bool saves() const { return has(CUBLASLT_EPILOGUE_GELU_AUX); }
  [[nodiscard]] bool differentiates() const { return has(CUBLASLT_EPILOGUE_DGELU); }

  [[nodiscard]] Matrix auxiliary() const {
    return {what.auxiliary,         d.dtype, d.rows, saves() || differentiates() ? d.columns : 0,
            what.auxiliary_leading, false};
  }
  [[nodiscard]] Matrix bias() const {
    const std::int64_t length = sums_b() ? d.columns : (has(CUBLASLT_EPILOGUE_BIAS) ? d.rows : 0);
    return {what.bias, d.dtype, length, 1, length, false};
  }

  [[nodiscard]] bool is_valid() const {
    const bool tf32 = what.arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32 && a.dtype == Dtype::single;
    const bool known = what.epilogue == CUBLASLT_EPILOGUE_BIAS || what.epilogue == CUBLASLT_EPILOGUE_GELU_BIAS ||
                       what.epilogue == CUBLASLT_EPILOGUE_GELU_AUX_BIAS || what.epilogue == CUBLASLT_EPILOGUE_DGELU ||
                       (what.epilogue == CUBLASLT_EPILOGUE_BGRADB && !a.transposed && b.transposed);
    const Matrix extra = auxiliary();
    return expect(known, "cuBLASLt: the double has no such epilogue for these transposes") &&
           expect(a.dtype != Dtype::unknown && a.dtype != Dtype::wide && b.dtype == a.dtype && d.dtype == a.dtype &&
                      what.scalars == CUDA_R_32F && (what.arithmetic == CUBLAS_COMPUTE_32F || tf32),
                  "cuBLASLt: the compute type does not go with the dtypes") &&
           expect(a.rows == d.rows && b.columns == d.columns && a.columns == b.rows && a.bytes() > 0 && b.bytes() > 0,
                  "cuBLASLt: the sizes are 0 or do not match") &&
           a.is_valid("A", "cuBLASLt") && b.is_valid("B", "cuBLASLt") && d.is_valid("D", "cuBLASLt") &&
           expect(bias().bytes() == 0 || what.bias != nullptr, "cuBLASLt: the epilogue lacks its bias") &&
           expect(extra.columns == 0 || (extra.data != nullptr && extra.leading >= d.rows && extra.leading % 8 == 0),
                  "cuBLASLt: GELU's input needs a pointer, and a leading dimension that is a multiple of 8");
  }

  [[nodiscard]] bool has_kernel() const {
    return !cublas_lt_log().refuses && bytes_of(a.dtype, a.leading | b.leading | d.leading) % 16 == 0;
  }

  /// That of sums which are split, as long ones are.
  [[nodiscard]] std::size_t workspace() const { return a.columns > d.rows ? 4096 : 0; }

  [[nodiscard]] double finish(double sum, std::int64_t i, std::int64_t j) const {
    if (has(CUBLASLT_EPILOGUE_BIAS)) sum += load(d.dtype, what.bias, i);
    if (saves()) store(d.dtype, what.auxiliary, auxiliary().at(i, j), sum);
    const double x = differentiates() ? load(d.dtype, what.auxiliary, auxiliary().at(i, j)) : sum;
    const double gain = std::sqrt(2 / std::numbers::pi), bent = std::tanh(gain * (x + 0.044715 * x * x * x));
    if (differentiates()) return sum * (1 + bent + x * (1 - bent * bent) * gain * (1 + 3 * 0.044715 * x * x)) / 2;
    return has(CUBLASLT_EPILOGUE_GELU) ? x * (1 + bent) / 2 : sum;
  }

  void run(double alpha, void* room) const {
    if (!touches({{a.data, a.bytes()},
                  {b.data, b.bytes()},
                  {d.data, d.bytes(), true},
                  {what.bias, bias().bytes(), sums_b()},
                  {what.auxiliary, auxiliary().bytes(), saves()},
                  {room, workspace(), true}}))
      return;
    const int bits = what.arithmetic == CUBLAS_COMPUTE_32F_FAST_TF32 ? 11 : 0;
    const std::vector<double> left = a.by_columns(bits), right = b.by_columns(bits);
    for (std::int64_t j = 0; j < d.columns; ++j) {
      std::vector<double> sums(d.rows);
      double column = 0;
      for (std::int64_t p = 0; p < a.columns; ++p) {
        column += right[j * b.rows + p];
        for (std::int64_t i = 0; i < d.rows; ++i) sums[i] += left[p * a.rows + i] * right[j * b.rows + p];
      }
      if (sums_b()) store(d.dtype, what.bias, j, column);
      for (std::int64_t i = 0; i < d.rows; ++i)
        store(d.dtype, const_cast<void*>(d.data), d.at(i, j), finish(alpha * sums[i], i, j));
    }
  }
};

}  // namespace

CublasLtLog& cublas_lt_log() {
  static thread_local CublasLtLog log;
  return log;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* out, cublasComputeType_t sums, cudaDataType_t scalars) {
  return create(out, LtDescription{{}, sums, scalars});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* out, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  const auto height = static_cast<std::int64_t>(rows), width = static_cast<std::int64_t>(columns);
  return create(out, LtLayout{{}, {nullptr, dtype_of(type), height, width, leading, false}});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* out) { return create(out, LtPreference{}); }

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t ended) { return destroy<LtDescription>(ended); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t ended) { return destroy<LtLayout>(ended); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t ended) {
  return destroy<LtPreference>(ended);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t description, cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  auto& what = *static_cast<LtDescription*>(description);
  switch (name) {
    case CUBLASLT_MATMUL_DESC_TRANSA: return assign(what.transpose_a, value, bytes);
    case CUBLASLT_MATMUL_DESC_TRANSB: return assign(what.transpose_b, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE: return assign(what.epilogue, value, bytes);
    case CUBLASLT_MATMUL_DESC_BIAS_POINTER: return assign(what.bias, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER: return assign(what.auxiliary, value, bytes);
    case CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD: return assign(what.auxiliary_leading, value, bytes);
    default: return unknown_attribute();
  }
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name, const void* value,
                                                    size_t bytes) {
  auto& limits = *static_cast<LtPreference*>(preference);
  if (name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES) return assign(limits.workspace, value, bytes);
  if (name == CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) return assign(limits.reductions, value, bytes);
  return unknown_attribute();
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t description,
                                              cublasLtMatrixLayout_t of_a, cublasLtMatrixLayout_t of_b,
                                              cublasLtMatrixLayout_t /*of_c*/, cublasLtMatrixLayout_t of_d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results, int* found) {
  const LtProduct product(description, of_a, of_b, of_d);
  const auto& limits = *static_cast<LtPreference*>(preference);
  *found = 0;
  if (!product.is_valid() || !expect(wanted > 0, "cuBLASLt: no room for a result") ||
      !expect(bytes_of(product.d.dtype) > 2 || (limits.reductions & ~CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE) == 0,
              "cuBLASLt: the preference lets split sums be kept in 16 bits"))
    return CUBLAS_STATUS_INVALID_VALUE;
  // The real library refuses in both ways.
  if (!product.has_kernel() || product.workspace() > limits.workspace)
    return product.sums_b() ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_NOT_SUPPORTED;
  *found = 1;
  *results = {};
  results->algo.data[0] = product.what.epilogue;
  results->workspaceSize = product.workspace();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* A, cublasLtMatrixLayout_t of_a, const void* B, cublasLtMatrixLayout_t of_b,
                              const void* beta, const void* C, cublasLtMatrixLayout_t of_c, void* D,
                              cublasLtMatrixLayout_t of_d, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  const LtProduct product(description, of_a, of_b, of_d, A, B, D);
  int gpu = -1;
  cudaGetDevice(&gpu);
  bool aligned = true, apart = true;
  for (const Matrix& each : {product.a, product.b, product.bias(), product.auxiliary()}) {
    aligned = aligned && is_aligned(each.data, 256);
    apart = apart && !each.overlaps(product.d);
  }
  const bool valid =
      expect(gpu == reinterpret_cast<cublasHandle_t>(handle)->gpu, "cublasLtMatmul: the handle is of another device") &&
      product.is_valid() &&
      expect(algorithm != nullptr && algorithm->data[0] == product.what.epilogue,
             "cublasLtMatmul: the algorithm is not from the heuristics for this product") &&
      expect(!is_device_memory(alpha) && !is_device_memory(beta),
             "cublasLtMatmul: alpha and beta belong on the host") &&
      expect(C == D && of_c == of_d && load(Dtype::single, beta, 0) == 0, "cublasLtMatmul: the double reads no C") &&
      expect(aligned && is_aligned(D, 256) && is_aligned(workspace, 256),
             "cublasLtMatmul: a pointer is less aligned than the heuristics assumed") &&
      expect(workspace_bytes >= product.workspace(), "cublasLtMatmul: the workspace is too small") &&
      expect(apart, "cublasLtMatmul: D overlaps another operand");
  if (!valid) return CUBLAS_STATUS_INVALID_VALUE;
  ++cublas_lt_log().products;
  const auto work = [=, gain = load(Dtype::single, alpha, 0)] { product.run(gain, workspace); };
  return enqueue(stream, "cublasLtMatmul", work) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                                : CUBLAS_STATUS_EXECUTION_FAILED;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace doubles
