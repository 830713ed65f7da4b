// The Cuda device's tuned kernels, below the ops: against plain loops, or against the CPU's kernels in double.

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <tessera/device/cpu/pooling.hpp>
#include <tessera/device/cpu/roi_align.hpp>
#include <tessera/device/cpu/truncated_normal.hpp>
#include <tessera/device/cuda/batch_norm.hpp>
#include <tessera/device/cuda/convolution.hpp>
#include <tessera/device/cuda/gemm.hpp>
#include <tessera/device/cuda/pooling.hpp>
#include <tessera/device/cuda/roi_align.hpp>
#include <tessera/device/cuda/truncated_normal.hpp>

#include "support/exact_values.hpp"
#ifdef TESSERA_TEST_DOUBLES
#include <cuda/doubles/numbers.hpp>
#include <cuda/doubles/runtime.hpp>
#endif

namespace tessera::test::cuda_kernels {

using detail::ConvolutionDirection, detail::ConvolutionShape, detail::Window, detail::WindowAxis;
using Index = std::int64_t;

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// A runtime of its own, so that options and plans do not outlive a test.
struct Gpu {
  detail::CudaRuntime runtime{std::nullopt};
};

/// Values on the GPU, `shift` elements past an aligned address, and followed by NaN that no kernel may touch.
template <class T>
class Buffer {
 public:
  explicit Buffer(Doubles values, Index shift = 0) : size_(std::ssize(values)), shift_(shift) {
    values.resize(values.size() + margin, not_a_number);
    const std::vector<T> host = converted<T>(values);
    Cuda::upload({size_ + margin}, detail::View<T*>{data(), {1}}, detail::View<const T*>{host.data(), {1}});
  }
  explicit Buffer(Index size, Index shift = 0) : Buffer(Doubles(size, not_a_number), shift) {}

  [[nodiscard]] T* data() const { return memory_.data() + shift_; }

  [[nodiscard]] Doubles values() const {
    std::vector<T> host(size_ + margin);
    Cuda::download({size_ + margin}, detail::View<T*>{host.data(), {1}}, detail::View<const T*>{data(), {1}});
    Doubles all = converted<double>(host);
    CHECK(std::all_of(all.end() - margin, all.end(), [](double value) { return std::isnan(value); }));
    all.resize(size_);
    return all;
  }

  /// Against `want`, to T's rounding and `slack`.
  [[nodiscard]] std::size_t faults(const Doubles& want, double slack = 0) const {
    const double rounding = std::is_same_v<T, Half> ? 0x1p-10 : (std::is_same_v<T, BFloat16> ? 0x1p-7 : 0);
    return mismatches(values(), want, rounding + slack);
  }

 private:
  static constexpr Index margin = 16;
  Index size_;
  Index shift_;
  detail::Scratch<Cuda, T> memory_{shift_ + size_ + margin};
};

WindowAxis axis(Index input, Index kernel, Index stride = 1, Index padding = 0, Index dilation = 1) {
  return {input, (input + 2 * padding - (kernel - 1) * dilation - 1) / stride + 1, kernel, stride, padding, dilation};
}

Index volume(const Window& window, Index WindowAxis::* size) {
  return window[0].*size * window[1].*size * window[2].*size;
}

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

/// cuDNN may take FFT or Winograd, which are not exact.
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

/// A 1 x 1 convolution, or the same as a product, of values that TF32 rounds to 1.
struct FineValues : Gpu {
  static constexpr Index size = 64;
  static constexpr double exact = size * (1 + 0x1p-12);
  ConvolutionShape shape{size, size, size};
  Buffer<float> x{Doubles(size * size, 1 + 0x1p-12)};
  Buffer<float> w{Doubles(size * size, 1)};
  Buffer<float> y{size * size};

  double convolve() const {
    detail::Convolution<Cuda>::backward_input<float>(shape, x.data(), w.data(), y.data());
    return y.values().back();
  }
  double multiply() const {
    detail::Gemm<Cuda>::run<float>({size, size, size}, x.data(), w.data(), nullptr, y.data());
    return y.values().back();
  }
};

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

/// Every pass of batch norm over `values`, whose sums must be exact in T's `Wide`.
template <class T>
void check_batch_norm(const detail::ChannelShape& shape, Index shift, bool fused) {
  using Kernels = detail::BatchNorm<Cuda>;
  using W = Wide<T>;
  INFO(shape.outer, " x ", shape.channels, " x ", shape.inner, ", shift ", shift, ", fused ", fused);
  const Index channels = shape.channels, count = shape.outer * shape.inner, size = count * channels;
  const Doubles x = sixteenths(size, 1), other = sixteenths(size, 2), dy = sixteenths(size, 3);
  const Doubles center = sixteenths(channels, 4), scale = sixteenths(channels, 5), offset = sixteenths(channels, 6);
  Doubles mean(channels), squares(channels), sum(channels), centered(channels), y(size), g(size), dx(size);
  for (Index i = 0; i < size; ++i) mean[i / shape.inner % channels] += x[i] / static_cast<double>(count);
  for (Index i = 0; i < size; ++i) {
    const Index c = i / shape.inner % channels;
    const double affine = (x[i] - center[c]) * scale[c] + offset[c];
    y[i] = fused ? std::max(affine + other[i], 0.0) : affine;
    g[i] = fused && y[i] <= 0 ? 0 : dy[i];
    dx[i] = g[i] * offset[c] + affine;
    squares[c] += (x[i] - mean[c]) * (x[i] - mean[c]);
    sum[c] += g[i];
    centered[c] += g[i] * (x[i] - center[c]);
  }

  const Buffer<T> on_x(x, shift), on_other(other), on_dy(dy), on_y(size), on_dx(size), on_g(size);
  const Buffer<W> on_center(center), on_scale(scale), on_offset(offset);
  const Buffer<double> first(channels), second(channels);
  const detail::ChannelAffine<T> affine{on_center.data(), on_scale.data(), on_offset.data()};
  const detail::NormalizedGradient<T> gradient{on_dy.data(), fused ? on_y.data() : nullptr};
  Kernels::moments<T>(shape, on_x.data(), first.data(), second.data());
  CHECK(first.faults(mean, 1e-12) + second.faults(squares, 1e-10) == 0);
  Kernels::normalize<T>(shape, on_x.data(), affine, fused ? on_other.data() : nullptr, fused, on_y.data());
  CHECK(on_y.faults(y) == 0);
  Kernels::gradient_sums<T>(shape, gradient, on_x.data(), on_center.data(), first.data(), second.data());
  CHECK(first.faults(sum) + second.faults(centered) == 0);
  Kernels::input_gradient<T>(shape, gradient, on_x.data(), on_offset.data(), affine, on_dx.data(),
                             fused ? on_g.data() : nullptr);
  CHECK(on_dx.faults(dx) + (fused ? on_g.faults(g) : 0) == 0);
}

TEST_CASE_TEMPLATE("batch norm's passes equal plain loops, in packs and without", T, float, Half) {
  const Gpu gpu;
  const std::vector<detail::ChannelShape> shapes{{37, 16, 1}, {37, 6, 1}, {17001, 1, 1}, {1100, 8, 1},
                                                 {19, 3, 8},  {3, 5, 49}, {2, 3, 2216},  {1, 2, 1031},
                                                 {1, 8, 1},   {0, 3, 4},  {4, 0, 1},     {2, 3, 0}};
  for (const detail::ChannelShape& shape : shapes)
    for (const bool fused : {false, true}) check_batch_norm<T>(shape, 0, fused);
  check_batch_norm<T>(shapes[0], 1, true);
}

TEST_CASE_FIXTURE(Gpu, "moments keep their digits far from zero, and after an outlier") {
  constexpr Index count = 20000;
  for (const double first : {10000.0, -3e6}) {
    Doubles x = sixteenths(count, 1);
    for (double& value : x) value = 10000 + value / 64;
    x[0] = first;
    double mean = 0, squares = 0;
    for (const double value : x) mean += value / count;
    for (const double value : x) squares += (value - mean) * (value - mean);
    const Buffer<float> on_x(x);
    const Buffer<double> moments(2);
    for (const detail::ChannelShape& shape : {detail::ChannelShape{count, 1, 1}, {1, 1, count}}) {
      detail::BatchNorm<Cuda>::moments<float>(shape, on_x.data(), moments.data(), moments.data() + 1);
      CHECK(moments.faults({mean, squares}, 2e-6) == 0);
    }
  }
}

TEST_CASE_FIXTURE(Gpu, "batch norm's chains are short, and neighbouring threads read neighbouring packs") {
  for (const detail::ChannelShape& shape : {detail::ChannelShape{2 * 64 * 64 * 64, 32, 1},
                                            {2, 32, 64 * 64 * 64},
                                            {256, 64, 112 * 112},
                                            {1, 1, Index{1} << 34}}) {
    const detail::SumChains<detail::DeviationTerms<float, 4>, 4> chains({}, shape);
    const Index threads = chains.shares() * chains.packs.columns.value();
    CHECK(threads >= 1 << 17);
    CHECK(chains.packs.size() <= 256 * threads);
    CHECK((chains.along_outer || chains.inner_threads.value() % 32 == 0));
  }
}

TEST_CASE_TEMPLATE("pooling equals the CPU's, ties, NaN and padding included", T, float, Half) {
  const Gpu gpu;
  using Want = detail::Pooling<Cpu>;
  using Got = detail::Pooling<Cuda>;
  const Window plane{WindowAxis{}, axis(9, 3, 2, 1), WindowAxis{8, 5, 3, 2, 1, 1}};  // The width is in ceil_mode.
  const std::vector<detail::PoolingShape> shapes{{2, 16, plane, true},
                                                 {2, 3, plane, false},
                                                 {3, 1, {axis(4, 2, 2), axis(7, 2, 1, 1, 3), axis(8, 2, 3)}, false},
                                                 {1, 8, {WindowAxis{}, WindowAxis{}, axis(2, 2, 1, 1, 3)}, false},
                                                 {0, 8, plane},
                                                 {2, 0, plane}};
  for (const detail::PoolingShape& shape : shapes) {
    INFO(shape.batch, " x ", shape.channels);
    const Index inputs = shape.batch * shape.channels * volume(shape.window, &WindowAxis::input);
    const Index outputs = shape.batch * shape.channels * volume(shape.window, &WindowAxis::output);
    Doubles x = sixteenths(inputs, 1), y(outputs), dx(inputs);
    for (double& value : x) value = value < -3.9 ? not_a_number : std::floor(value);
    const Doubles dy = sixteenths(outputs, 2);
    std::vector<std::int32_t> taps(outputs);
    const Buffer<T> on_x(x), on_dy(dy), on_y(outputs), on_dx(inputs);
    const detail::Scratch<Cuda, std::int32_t> on_taps(outputs);

    Want::max_forward<double>(shape, x.data(), y.data(), taps.data());
    Want::max_backward<double>(shape, dy.data(), taps.data(), dx.data());
    Got::max_forward<T>(shape, on_x.data(), on_y.data(), on_taps.data());
    Got::max_backward<T>(shape, on_dy.data(), on_taps.data(), on_dx.data());
    CHECK(on_y.faults(y) + on_dx.faults(dx) == 0);
    Want::average_forward<double>(shape, x.data(), y.data());
    Want::average_backward<double>(shape, dy.data(), dx.data());
    Got::average_forward<T>(shape, on_x.data(), on_y.data());
    Got::average_backward<T>(shape, on_dy.data(), on_dx.data());
    CHECK(on_y.faults(y, 1e-6) + on_dx.faults(dx, 1e-6) == 0);
  }
}

TEST_CASE_TEMPLATE("RoiAlign equals the CPU's, and an unsound box reads nothing", T, float, Half) {
  const Gpu gpu;
  for (unsigned variant = 0; variant < 9; ++variant) {
    INFO("variant ", variant);
    const detail::RoiAlignShape shape{.images = 2,
                                      .height = 7,
                                      .width = 9,
                                      .channels = variant % 3 == 0 ? 3 : 8,
                                      .boxes = variant < 8 ? 70 : 0,
                                      .bin_rows = 2,
                                      .bin_columns = 4,
                                      .channels_last = (variant & 1U) != 0,
                                      .spatial_scale = 2,
                                      .sampling_ratio = (variant & 2U) != 0 ? 2 : -1,
                                      .aligned = (variant & 4U) != 0};
    Doubles boxes = sixteenths(5 * shape.boxes, 3);  // Some are reversed, and some off the image.
    for (Index i = 0; i < std::ssize(boxes); ++i) boxes[i] = i % 5 == 0 ? (boxes[i] < 0 ? 0 : 1) : boxes[i] + 2;
    Doubles unsound = boxes;
    for (Index box = 0; box < std::min<Index>(shape.boxes, 3); ++box) {
      std::fill_n(boxes.begin() + 5 * box + 1, 4, -100);
      unsound[5 * box + box] = std::array{2.0, not_a_number, 3e38}[box];
    }
    const Doubles x = sixteenths(2 * 7 * 9 * shape.channels, 1), dy = sixteenths(shape.boxes * 8 * shape.channels, 2);
    Doubles y(dy.size()), dx(x.size());
    const detail::RoiAlign<Cpu>::Plan<double> want(shape, boxes.data());
    detail::RoiAlign<Cpu>::forward<double>(want, x.data(), y.data());
    detail::RoiAlign<Cpu>::backward<double>(want, dy.data(), dx.data());

    const Buffer<T> on_x(x), on_dy(dy), on_y(std::ssize(y)), on_dx(std::ssize(dx));
    const detail::RoiAlign<Cuda>::Plan<float> plan(shape, Buffer<float>(unsound).data());
    detail::RoiAlign<Cuda>::forward<T>(plan, on_x.data(), on_y.data());
    detail::RoiAlign<Cuda>::backward<T>(plan, on_dy.data(), on_dx.data());
    CHECK(on_y.faults(y, 1e-5) + on_dx.faults(dx, 1e-5) == 0);
  }
}

TEST_CASE_FIXTURE(Gpu, "a truncated normal has the CPU's values") {
  constexpr Index count = 3000;
  const detail::View<detail::Counter> positions{{5}, {3}};
  for (const auto& [low, high] : {std::array{-2.0F, 2.0F}, {-9.0F, 9.0F}, {5.0F, 6.0F}, {40.0F, 41.0F}}) {
    const detail::TruncatedNormal normal(0, 1, low, high);
    std::vector<float> want(count);
    const Buffer<float> got(count);
    detail::TruncatedNormalSampler<Cpu>::fill<float>({count}, {want.data(), {1}}, positions, {7, 1}, normal, low, high);
    detail::TruncatedNormalSampler<Cuda>::fill<float>({count}, {got.data(), {1}}, positions, {7, 1}, normal, low, high);
    CHECK(got.faults(converted<double>(want), 2e-6) == 0);
  }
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

TEST_CASE("an engine whose workspace does not fit is passed over, and no handle outlives its rank") {
  const doubles::Resources before = doubles::resources();
  {
    const doubles::Machine small({.gpus = 1, .memory = 3 << 20});
    const FineValues values;
    Cuda::set_options({.deterministic = true});
    CHECK(values.convolve() == values.multiply());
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

void expect_caught(const char* message, const std::function<void()>& mistake) {
  CHECK(doubles::violations_of(mistake).c_str() == doctest::Contains(message));
}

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

#endif

}  // namespace tessera::test::cuda_kernels
