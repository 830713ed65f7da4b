// Matrix products and convolutions through cuBLAS and cuDNN, against plain loops.

#include <doctest/doctest.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <type_traits>
#include <vector>

#include <tessera/device/cuda/convolution.hpp>
#include <tessera/device/cuda/gemm.hpp>

#include "cuda/buffers.hpp"

#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/cudnn.hpp>
#include <cuda/doubles/runtime.hpp>
#endif

namespace tessera::test::cuda_products {

using namespace cuda_buffers;

TEST_CASE_TEMPLATE("products equal plain loops for every transpose, with a bias, and when empty", T, float, double,
                   Half, BFloat16) {
  const Gpu gpu;
  for (const auto& [m, n, k] :
       {std::array<Index, 3>{5, 7, 3}, {16, 8, 24}, {1, 1, 9}, {3, 4, 0}, {0, 4, 2}, {4, 0, 2}}) {
    for (unsigned variant = 0; variant < 8; ++variant) {
      const detail::GemmShape shape{m, n, k, (variant & 1U) != 0, (variant & 2U) != 0};
      const bool biased = (variant & 4U) != 0;
      const Doubles a = sixteenths(m * k, 1), b = sixteenths(k * n, 2), bias = sixteenths(n, 3);
      Doubles want(m * n);
      for (Index at = 0; at < m * n; ++at) {
        const Index i = at / n, j = at % n;
        want[at] = biased ? bias[j] : 0;
        for (Index p = 0; p < k; ++p)
          want[at] += a[shape.transpose_a ? p * m + i : i * k + p] * b[shape.transpose_b ? j * k + p : p * n + j];
      }
      const Buffer<T> on_a(a, variant % 2), on_b(b), on_bias(bias), c(m * n);
      detail::Gemm<Cuda>::run<T>(shape, on_a.data(), on_b.data(), biased ? on_bias.data() : nullptr, c.data());
      INFO(m, " x ", n, " x ", k, ", variant ", variant);
      CHECK(c.faults(want) == 0);
    }
  }
}

/// Values for x, w and y, and what each direction makes of the other two.
struct ConvolutionCase {
  std::array<Doubles, 3> given;
  std::array<Doubles, 3> wanted;

  explicit ConvolutionCase(const ConvolutionShape& shape) {
    const Window& window = shape.window;
    const Index inputs = shape.in_channels / shape.groups;
    const std::array<Index, 3> pixels{volume(window, &WindowAxis::input), volume(window, &WindowAxis::kernel),
                                      volume(window, &WindowAxis::output)};
    const std::array<Index, 3> rows{shape.batch, shape.out_channels, shape.batch};
    const std::array<Index, 3> channels{shape.in_channels, inputs, shape.out_channels};
    for (std::size_t i = 0; i < 3; ++i) {
      given[i] = sixteenths(rows[i] * channels[i] * pixels[i], i + 1);
      for (double& value : given[i]) value /= 4;
      wanted[i].resize(given[i].size());
    }
    const auto at = [&](std::size_t i, Index row, Index channel, Index pixel) {
      return shape.channels_last ? (row * pixels[i] + pixel) * channels[i] + channel
                                 : (row * channels[i] + channel) * pixels[i] + pixel;
    };
    for (Index link = 0; link < pixels[2] * pixels[1]; ++link) {
      const Index output = link / pixels[1], tap = link % pixels[1];
      Index input = 0, outputs = pixels[2], taps = pixels[1];
      bool inside = true;
      for (const WindowAxis& along : window) {
        outputs /= along.output;
        taps /= along.kernel;
        const Index position =
            output / outputs % along.output * along.stride - along.padding + tap / taps % along.kernel * along.dilation;
        inside = inside && position >= 0 && position < along.input;
        input = input * along.input + position;
      }
      for (Index term = 0; inside && term < shape.batch * shape.out_channels * inputs; ++term) {
        const Index c = term % inputs, k = term / inputs % shape.out_channels, n = term / inputs / shape.out_channels;
        const std::array<Index, 3> place{at(0, n, k / (shape.out_channels / shape.groups) * inputs + c, input),
                                         at(1, k, c, tap), at(2, n, k, output)};
        for (std::size_t i = 0; i < 3; ++i)
          wanted[i][place[i]] += given[(i + 1) % 3][place[(i + 1) % 3]] * given[(i + 2) % 3][place[(i + 2) % 3]];
      }
    }
  }
};

/// cuDNN chooses the order of its sums.
template <class T>
constexpr double convolution_slack = std::is_same_v<T, double> ? 1e-10 : 1e-4;

TEST_CASE_TEMPLATE("convolutions equal plain loops in all directions and both formats", T, float, double, Half,
                   BFloat16) {
  const Gpu gpu;
  using Kernels = detail::Convolution<Cuda>;
  const Window plane{WindowAxis{}, axis(7, 3, 2, 1), axis(6, 2, 1, 1, 2)};
  const std::vector<ConvolutionShape> shapes{
      {2, 8, 16, 1, plane},
      {3, 4, 6, 2, {axis(4, 2), axis(3, 3, 1, 1), axis(5, 1, 2)}},
      {2, 3, 3, 3, {WindowAxis{}, WindowAxis{}, axis(9, 3, 3, 2)}},
      {2, 2, 3, 1, {WindowAxis{}, axis(4, 1), WindowAxis{9, 4, 2, 1, 0, 3}}},  // Room for 6 windows: a transposed one.
      {0, 2, 3, 1, plane},
      {2, 0, 3, 1, plane},
      {2, 2, 0, 1, plane}};
  Index shift = 0;
  for (ConvolutionShape shape : shapes) {
    for (const bool channels_last : {true, false}) {
      shape.channels_last = channels_last;
      INFO(shape.in_channels, " to ", shape.out_channels, " channels, last: ", channels_last);
      auto [given, wanted] = ConvolutionCase(shape);
      const Doubles bias = sixteenths(shape.out_channels, 4);
      const Index inner = channels_last ? 1 : volume(shape.window, &WindowAxis::output);
      Doubles biased = converted<double>(converted<T>(wanted[2]));
      for (Index i = 0; i < std::ssize(biased); ++i) biased[i] += bias[i / inner % shape.out_channels];

      const Buffer<T> x(given[0], shift++ % 3), w(given[1]), dy(given[2]), on_bias(bias);
      const Buffer<T> dx(std::ssize(given[0])), dw(std::ssize(given[1])), y(std::ssize(given[2]));
      Kernels::backward_input<T>(shape, dy.data(), w.data(), dx.data());
      Kernels::backward_weight<T>(shape, dy.data(), x.data(), dw.data());
      Kernels::forward<T>(shape, x.data(), w.data(), on_bias.data(), y.data());
      CHECK(dx.faults(wanted[0], convolution_slack<T>) == 0);
      CHECK(dw.faults(wanted[1], convolution_slack<T>) == 0);
      CHECK(y.faults(biased, convolution_slack<T>) == 0);
    }
  }
}

TEST_CASE_FIXTURE(Gpu, "a batch with more elements than cuDNN indexes runs in parts") {
  const ConvolutionShape shape{5, 3, 2, 1, {WindowAxis{}, axis(3, 2), axis(3, 2)}};
  const ConvolutionCase values(shape);
  for (std::size_t i = 0; i < 3; ++i) {
    const auto operand = [&](std::size_t j) {
      return j == i ? Doubles(values.given[j].size(), not_a_number) : values.given[j];
    };
    const std::array<Buffer<float>, 3> on{Buffer<float>(operand(0)), Buffer<float>(operand(1)),
                                          Buffer<float>(operand(2))};
    const detail::CudnnConvolution limited{static_cast<ConvolutionDirection>(i), detail::elements_of<Cuda, float>,
                                           CUDNN_DATA_FLOAT, 2 * 27};
    limited.run(shape, {on[0].data(), on[1].data(), on[2].data()});
    CHECK(on[i].faults(values.wanted[i], convolution_slack<float>) == 0);
  }
}

TEST_CASE_FIXTURE(FineValues, "float keeps all its digits unless TF32 is allowed") {
  for (const bool benchmark : {false, true}) {
    Cuda::set_options({.benchmark = benchmark});
    CHECK(std::abs(convolve() - exact) < 1e-3);
    CHECK(multiply() == exact);
  }
#ifdef TESSERA_TEST_DOUBLES  // A real library is free not to use TF32.
  Cuda::set_options({.tf32 = true});
  CHECK(convolve() == size);
  CHECK(multiply() == size);
#endif
}

#ifdef TESSERA_TEST_DOUBLES

TEST_CASE_FIXTURE(FineValues, "the options choose cuDNN's engine, once for each problem") {
  const auto engine_with = [&](const CudaOptions& options) {
    Cuda::set_options(options);
    doubles::cudnn_log() = {};
    convolve();
    doubles::cudnn_log().executions = 0;
    convolve();
    CHECK(doubles::cudnn_log().graphs == 1);
    CHECK(doubles::cudnn_log().executions == 1);
    return doubles::cudnn_log().last_engine;
  };
  CHECK(engine_with({}) == "atomic");
  CHECK(engine_with({.deterministic = true}) == "roomy");
  CHECK(engine_with({.tf32 = true}) == "tensor-core");
  CHECK(engine_with({.benchmark = true}) == "quick");

  Cuda::set_options({});
  const Buffer<Half> narrow(Doubles(size * size, 1)), result(size * size);
  doubles::counts() = {};
  detail::Convolution<Cuda>::forward<Half>(shape, narrow.data(), narrow.data(), nullptr, result.data());
  CHECK(doubles::cudnn_log().last_engine == "tensor-core");
  CHECK(doubles::counts().launches == 1);
  CHECK(doubles::counts().copies + doubles::counts().host_waits == 0);
}

TEST_CASE_FIXTURE(FineValues, "an error of cuDNN's heuristics leads to their next mode, and is named if none is left") {
  doubles::fail_cudnn_heuristics(1);
  CHECK(convolve() == exact);
  CHECK(doubles::cudnn_log().last_engine == "fallback");

  Cuda::set_options({.deterministic = true});  // Another problem, which has no plan yet.
  doubles::fail_cudnn_heuristics(1000);
  CHECK_THROWS_WITH_AS(convolve(), doctest::Contains("CUDNN_STATUS_INTERNAL_ERROR"), Error);
  doubles::fail_cudnn_heuristics(0);
}

TEST_CASE("an engine whose workspace does not fit is passed over, and no handle outlives its rank") {
  const doubles::Resources before = doubles::resources();
  {
    const doubles::Machine small(
        {.gpus = 1, .memory = before.device_bytes + detail::Cublas::workspace_bytes + (3 << 20)});
    const FineValues values;
    Cuda::set_options({.deterministic = true});
    const double product = values.multiply();  // From here cuBLAS has its workspace.
    CHECK(values.convolve() == product);
    CHECK(doubles::cudnn_log().last_engine == "quick");
  }
  CHECK(doubles::resources() == before);
}

TEST_CASE_FIXTURE(FineValues, "cuBLAS and cuDNN follow the rank to another stream") {
  CHECK(convolve() == multiply());
  const detail::Stream other;
  const CudaStreamScope scope(other.get());
  CHECK(convolve() == multiply());
}

#endif

}  // namespace tessera::test::cuda_products
