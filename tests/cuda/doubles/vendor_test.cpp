// Plants the mistakes that the doubles of cuBLAS and cuDNN are there to catch.

#include <doctest/doctest.h>

#include <vector>

#include <tessera/device/cuda/vendor/attention_plans.hpp>

#include <cuda/doubles/expect_caught.hpp>
#include <cuda/doubles/runtime.hpp>

#include "cuda/buffers.hpp"

namespace tessera::test::vendor_doubles {

using namespace cuda_buffers;
using doubles::expect_caught;

TEST_CASE_FIXTURE(FineValues, "the cuBLAS double catches planted mistakes") {
  struct Call {
    const float* a = nullptr;
    Index lda = size;
    Index k = size;
    const float* alpha = nullptr;
    cublasComputeType_t sums = CUBLAS_COMPUTE_32F;
    cudaStream_t stream = Cuda::stream();
  };
  const auto gemm = [&](const Call& call) {
    return [&, call] {
      const float one = 1, zero = 0;
      cublasHandle_t handle = detail::Cublas::handle();
      cublasSetStream(handle, call.stream);
      cublasGemmEx_64(handle, CUBLAS_OP_T, CUBLAS_OP_N, size, size, call.k, call.alpha != nullptr ? call.alpha : &one,
                      call.a != nullptr ? call.a : x.data(), CUDA_R_32F, call.lda, w.data(), CUDA_R_32F, size, &zero,
                      y.data(), CUDA_R_32F, size, call.sums, CUBLAS_GEMM_DEFAULT);
    };
  };
  const std::vector<float> host(size * size);
  const detail::Stream other;
  CHECK(doubles::violations_of(gemm({})).empty());
  expect_caught("leading dimension of A", gemm({.lda = size - 1}));
  expect_caught("leading dimension of A", gemm({.lda = 0, .k = 0}));
  expect_caught("overlaps", gemm({.a = y.data()}));
  expect_caught("belong on the host", gemm({.alpha = x.data()}));
  expect_caught("compute type", gemm({.sums = CUBLAS_COMPUTE_64F}));
  expect_caught("cublasGemmEx", gemm({.a = host.data()}));
  expect_caught("cublasGemmEx", gemm({.stream = other.get()}));
  CHECK_THROWS_WITH(detail::check_cublas(CUBLAS_STATUS_ALLOC_FAILED, "cublasCreate"),
                    doctest::Contains("cublasCreate: CUBLAS_STATUS_ALLOC_FAILED. cuBLAS needs GPU memory"));
}

TEST_CASE_FIXTURE(FineValues, "the doubles of cuBLASLt and of fused attention catch planted mistakes") {
  const auto product = [&](cublasLtEpilogue_t epilogue, const void* bias) {
    return [&, epilogue, bias] {
      const detail::EpilogueProduct planted{{8, 8, 8}, CUDA_R_32F, CUBLAS_COMPUTE_32F, x.data(),
                                            w.data(),  y.data(),   epilogue,           bias};
      static_cast<void>(planted.run());
    };
  };
  CHECK(doubles::violations_of(product(CUBLASLT_EPILOGUE_BIAS, x.data())).empty());
  expect_caught("lacks its bias", product(CUBLASLT_EPILOGUE_BIAS, nullptr));
  expect_caught("GELU's input", product(CUBLASLT_EPILOGUE_DGELU, nullptr));
  expect_caught("transposes", product(CUBLASLT_EPILOGUE_BGRADB, x.data()));

  const detail::AttentionShape heads{1, 1, 2, 64, 8, false, false, 1, {}};
  const auto attend = [&](const void* key, const void* log_sums) {
    const detail::CudnnAttentionMemory memory{x.data(), key, w.data(), y.data(), log_sums};
    detail::AttentionPlans::run(heads, false, memory);
  };
  const std::vector<float> host(size * size);
  CHECK(doubles::violations_of([&] { attend(w.data(), y.data() + size); }).empty());
  expect_caught("cuDNN's attention", [&] { attend(host.data(), y.data() + size); });
  expect_caught("pointer is missing",
                [&] { CHECK_THROWS_WITH(attend(w.data(), nullptr), doctest::Contains("cuDNN's attention: invalid")); });
}

TEST_CASE_FIXTURE(FineValues, "cuDNN's descriptors and its double catch planted mistakes") {
  const auto run = [&](const ConvolutionShape& planted, void* input) {
    runtime.state<detail::ConvolutionPlans>().run(
        {ConvolutionDirection::forward, planted, CUDNN_DATA_FLOAT, {16, 16, 16}, false, false, false},
        {input, w.data(), y.data()});
  };
  const auto refusal = doctest::Contains("cudnnBackendFinalize: CUDNN_STATUS_BAD_PARAM");
  CHECK_THROWS_WITH(run({0, size, size}, x.data()), refusal);
  CHECK_THROWS_WITH(run({1, 4, 5, 2}, x.data()), refusal);
  CHECK_THROWS_WITH(run({1, 4, 4, 1, {WindowAxis{}, WindowAxis{}, WindowAxis{4, 3}}}, x.data()), refusal);
  std::vector<float> host(size * size);
  expect_caught("less aligned", [&] { run({1, 4, 4}, x.data() + 1); });
  expect_caught("overlaps", [&] { run({2, 4, 4}, y.data()); });
  expect_caught("cudnnBackendExecute", [&] { run({3, 4, 4}, host.data()); });
}

}  // namespace tessera::test::vendor_doubles
