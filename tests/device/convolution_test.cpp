#include <doctest/doctest.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <tessera/device/cpu/convolution.hpp>

#include "support/tuned_kernels.hpp"

namespace tessera::test::device_convolution {

using detail::ConvolutionShape;
using detail::WindowAxis;

WindowAxis axis(std::int64_t input, std::int64_t kernel, std::int64_t stride = 1, std::int64_t padding = 0,
                std::int64_t dilation = 1) {
  return {input, (input + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1, kernel, stride, padding, dilation};
}

ConvolutionShape square(std::int64_t batch, std::int64_t in, std::int64_t out, const WindowAxis& side,
                        std::int64_t groups = 1) {
  return {batch, in, out, groups, {{{}, side, side}}};
}

/// Random operands, and the three results by plain loops in `double`.
template <class T>
struct Problem {
  ConvolutionShape shape;
  std::vector<T> x, w, bias, dy;
  std::vector<double> y, dx, dw;

  explicit Problem(const ConvolutionShape& sizes, bool rectified = false) : shape(sizes) {
    const auto& [d, h, v] = shape.window;
    const std::int64_t outputs = d.output * h.output * v.output;
    const std::int64_t taps = d.kernel * h.kernel * v.kernel;
    x = random_values<T>(shape.batch * d.input * h.input * v.input * shape.in_channels, 1);
    w = random_values<T>(shape.out_channels * taps * shape.in_channels / shape.groups, 2);
    bias = random_values<T>(shape.batch % 2 == 1 ? shape.out_channels : 0, 3);
    dy = random_values<T>(shape.batch * outputs * shape.out_channels, 4);
    if (rectified) std::replace_if(x.begin(), x.end(), [](T value) { return value < 0; }, T{0});
    solve();
  }

  void solve() {
    const auto& [d, h, v] = shape.window;
    const std::int64_t outputs = d.output * h.output * v.output;
    const std::int64_t taps = d.kernel * h.kernel * v.kernel;
    dx.assign(x.size(), 0);
    dw.assign(w.size(), 0);
    y.clear();
    for (std::size_t i = 0; i < dy.size(); ++i)
      y.push_back(bias.empty() ? 0 : static_cast<double>(bias[i % bias.size()]));
    for (std::int64_t output = 0; output < shape.batch * outputs; ++output) {
      for (std::int64_t tap = 0; tap < taps; ++tap) {
        const std::int64_t i = source(d, output / v.output / h.output, tap / v.kernel / h.kernel);
        const std::int64_t j = source(h, output / v.output, tap / v.kernel);
        const std::int64_t k = source(v, output, tap);
        if (i < 0 || i >= d.input || j < 0 || j >= h.input || k < 0 || k >= v.input) continue;
        connect(((output / outputs * d.input + i) * h.input + j) * v.input + k, output, tap, taps);
      }
    }
  }

  static std::int64_t source(const WindowAxis& along, std::int64_t output, std::int64_t tap) {
    return output % along.output * along.stride - along.padding + tap % along.kernel * along.dilation;
  }

  void connect(std::int64_t input, std::int64_t output, std::int64_t tap, std::int64_t taps) {
    const std::int64_t ins = shape.in_channels / shape.groups;
    for (std::int64_t out = 0; out < shape.out_channels; ++out) {
      const std::int64_t group = out / (shape.out_channels / shape.groups);
      const auto at_y = static_cast<std::size_t>(output * shape.out_channels + out);
      auto at_x = static_cast<std::size_t>(input * shape.in_channels + group * ins);
      auto at_w = static_cast<std::size_t>((out * taps + tap) * ins);
      for (std::int64_t in = 0; in < ins; ++in, ++at_x, ++at_w) {
        y[at_y] += static_cast<double>(x[at_x]) * w[at_w];
        dx[at_x] += static_cast<double>(dy[at_y]) * w[at_w];
        dw[at_w] += static_cast<double>(dy[at_y]) * x[at_x];
      }
    }
  }

  template <class Simd = detail::ActiveSimd>
  void check(double tolerance) const {
    using Kernels = detail::Convolution<Cpu>;
    const WindowAxis& last = shape.window[2];
    INFO("batch ", shape.batch, ", ", shape.in_channels, " to ", shape.out_channels, " channels in ", shape.groups,
         " groups, width ", last.input, ", kernel ", last.kernel, ", stride ", last.stride, ", padding ", last.padding);
    check_kernel<T>(y, tolerance, [&](T* out) {
      Kernels::forward<T, Simd>(shape, x.data(), w.data(), bias.empty() ? nullptr : bias.data(), out);
    });
    check_kernel<T>(dx, tolerance, [&](T* out) { Kernels::backward_input<T, Simd>(shape, dy.data(), w.data(), out); });
    check_kernel<T>(dw, tolerance, [&](T* out) { Kernels::backward_weight<T, Simd>(shape, dy.data(), x.data(), out); });
    if (!dx.empty() && !detail::tiled::WinogradConvolution<T, Simd>::suits(shape)) check_adding<Simd>(tolerance);
  }

  template <class Simd>
  void check_adding(double tolerance) const {
    std::vector<double> sum = dx;
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += static_cast<double>(x[i]);
    check_kernel<T>(sum, tolerance, [&](T* out) {
      std::copy(x.begin(), x.end(), out);
      CHECK(detail::Convolution<Cpu>::add_input_gradient<T, Simd>(shape, dy.data(), w.data(), out));
    });
  }

  /// The first call packs as it goes, the second packs for good, and the third finds that done.
  template <class Simd = detail::ActiveSimd>
  void check_kept(double tolerance) const {
    INFO(shape.in_channels, " to ", shape.out_channels, " channels");
    detail::Storage home(&Cpu::allocator, 1);
    const auto forward = [&](const std::vector<T>& weights, T* out) {
      detail::Convolution<Cpu>::forward<T, Simd>(shape, x.data(), weights.data(), bias.empty() ? nullptr : bias.data(),
                                                 out, {}, &home);
    };
    check_kernel<T>(y, tolerance, [&](T* out) { forward(w, out); });
    check_kernel<T>(y, tolerance, [&](T* out) { forward(std::vector<T>(w.size()), out); });
  }

  /// With `dy` as the addend.
  template <class Simd = detail::ActiveSimd>
  void check_epilogue(double tolerance) const {
    const auto channels = static_cast<std::size_t>(shape.out_channels);
    const std::vector<Wide<T>> map = random_values<Wide<T>>(3 * shape.out_channels, 5);
    const detail::ChannelAffine<T> affine{map.data(), map.data() + channels, map.data() + 2 * channels};
    for (const bool is_last : {false, true}) {
      INFO(shape.in_channels, " to ", shape.out_channels, " channels, with an addend and a ReLU: ", is_last);
      std::vector<double> wanted = y;
      for (std::size_t i = 0; i < y.size(); ++i) {
        wanted[i] = (y[i] - affine.center[i % channels]) * affine.scale[i % channels] + affine.shift[i % channels];
        if (is_last) wanted[i] = std::max(wanted[i] + static_cast<double>(dy[i]), 0.0);
      }
      check_kernel<T>(wanted, tolerance, [&](T* out) {
        detail::Convolution<Cpu>::forward<T, Simd>(shape, x.data(), w.data(), bias.empty() ? nullptr : bias.data(), out,
                                                   {affine, is_last ? dy.data() : nullptr, is_last});
      });
    }
  }
};

constexpr double float_tolerance = 2e-5;

void check_everywhere(const std::vector<ConvolutionShape>& shapes) {
  for (const ConvolutionShape& shape : shapes) {
    const Problem<float> single(shape);
    const Problem<double> twice(shape);
    on_each_cpu_setup([&] {
      single.check(float_tolerance);
      twice.check(1e-13);
    });
    const detail::CpuRuntime runtime(2, false);
    single.check<EmulatedAvx512>(float_tolerance);
  }
}

/// The results that are not the same NaN or infinity as `wanted`, nor near it.
int count_wrong(const std::vector<float>& got, const std::vector<double>& wanted) {
  int wrong = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    const bool near = std::isfinite(wanted[i]) && std::abs(got[i] - wanted[i]) <= 1e-3 + 1e-5 * std::abs(wanted[i]);
    wrong += near || got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i])) ? 0 : 1;
  }
  return wrong;
}

TEST_CASE("convolution matches plain loops on the layers of a ResNet") {
  check_everywhere({square(1, 3, 64, axis(30, 7, 2, 3)), square(3, 1, 16, axis(28, 3, 1, 1)),
                    square(2, 64, 80, axis(14, 1)), square(1, 272, 72, axis(7, 1)), square(3, 48, 64, axis(14, 1, 2)),
                    square(2, 40, 48, axis(14, 3, 2, 1))});
}

TEST_CASE("packed weights that are kept give the same bits") {
  for (const ConvolutionShape& shape :
       {square(1, 600, 300, axis(5, 1)), square(1, 3, 64, axis(3, 1)), square(2, 70, 77, axis(21, 3, 2, 1))}) {
    const Problem<float> single(shape);
    const Problem<double> twice(shape);
    on_each_cpu_setup([&] {
      single.check_kept(float_tolerance);
      twice.check_kept(1e-13);
    });
    single.check_kept<EmulatedAvx512>(float_tolerance);
  }
}

TEST_CASE("convolution matches plain loops for each kernel, stride, padding and dilation") {
  for (const std::int64_t kernel : {1, 2, 3, 5})
    for (const std::int64_t stride : {1, 2, 3, 4, 12})
      for (const std::int64_t padding : {0, 1, 2, 6})
        for (const std::int64_t dilation : {1, 2, 3, 6}) {
          if (11 + 2 * padding <= dilation * (kernel - 1)) continue;
          Problem<float>({3, 5, 6, 1, {{{}, {}, axis(11, kernel, stride, padding, dilation)}}}).check(float_tolerance);
        }
}

TEST_CASE("convolution matches plain loops in one and three dimensions") {
  check_everywhere({{2, 35, 9, 1, {{{}, {}, axis(300, 9, 2, 4)}}},
                    {1, 8, 12, 1, {{axis(6, 3, 1, 1), axis(7, 3, 1, 1), axis(9, 3, 1, 1)}}},
                    {3, 6, 10, 2, {{axis(7, 2, 2), axis(8, 3, 3, 2, 2), axis(5, 4, 1, 1)}}}});
}

TEST_CASE("grouped and depthwise convolutions match plain loops") {
  check_everywhere({square(1, 32, 32, axis(20, 3, 1, 1), 8), square(3, 72, 42, axis(9, 3, 2, 1), 2),
                    square(3, 37, 37, axis(29, 3, 1, 1), 37), square(1, 1030, 1030, axis(6, 7, 2, 3), 1030),
                    square(2, 6, 18, axis(9, 3, 1, 1), 6), square(1, 18, 6, axis(9, 3, 1, 1), 6)});
}

TEST_CASE("groups of 4 and 8 channels match plain loops, in numbers that fill no register and several blocks") {
  check_everywhere({square(3, 12, 12, axis(9, 3, 2, 1), 3),
                    square(1, 264, 264, axis(7, 3, 1, 1), 33),
                    square(3, 16, 16, axis(11, 2, 3, 1), 2),
                    square(1, 268, 268, axis(5, 1), 67),
                    {1, 16, 16, 2, {{axis(4, 3, 1, 1), axis(5, 2), axis(6, 5, 1, 4, 2)}}}});
}

TEST_CASE("a NaN stays within its group of channels") {
  for (const std::int64_t size : {1, 4, 8}) {
    Problem<float> problem(square(1, 16, 16, axis(5, 3, 1, 1), 16 / size));
    problem.x[12 * 16 + 5] = std::numeric_limits<float>::quiet_NaN();
    problem.solve();
    std::vector<float> y(problem.y.size()), dw(problem.dw.size());
    detail::Convolution<Cpu>::forward(problem.shape, problem.x.data(), problem.w.data(), problem.bias.data(), y.data());
    detail::Convolution<Cpu>::backward_weight(problem.shape, problem.dy.data(), problem.x.data(), dw.data());
    CHECK(count_wrong(y, problem.y) == 0);
    CHECK(count_wrong(dw, problem.dw) == 0);
  }
}

TEST_CASE("large images with few weights are read in place, but for their borders") {
  const ConvolutionShape volume{1, 4, 4, 1, {{axis(40, 3, 1, 1), axis(60, 2, 1, 1), axis(60, 3, 1, 2, 2)}}};
  for (const ConvolutionShape& shape :
       {volume, square(3, 16, 16, axis(111, 3, 2, 2), 4), square(3, 16, 16, axis(111, 3, 1, 3), 16)}) {
    const auto reach = [&](std::size_t i, detail::Range outputs) {
      return detail::inputs_of(shape.window[i], outputs);
    };
    const auto tranches =
        detail::tiled::plan_tranches(detail::tiled::input_layout(shape), detail::tiled::output_layout(shape),
                                     detail::tiled::weight_layout(shape).size(), reach);
    CHECK(tranches.size() == (shape == volume ? 7 : 5));
    const detail::CpuRuntime runtime(2, false);
    Problem<float>(shape).check(float_tolerance);
    Problem<BFloat16>(shape).check(0x1p-8);
  }
}

TEST_CASE("convolution pads a large batch a few images at a time") {
  for (const ConvolutionShape& shape : {square(5, 48, 34, axis(60, 3, 2, 1)), square(5, 2, 48, axis(60, 2, 1, 0)),
                                        square(5, 40, 40, axis(60, 3, 1, 14), 40)}) {
    Problem<float>(shape).check(float_tolerance);
    Problem<Half>(shape).check(0x1p-11);
  }
}

TEST_CASE("Winograd convolution matches plain loops") {
  const std::vector<ConvolutionShape> shapes{square(3, 16, 16, axis(28, 3, 1, 1)),  // Many tiles and few channels.
                                             square(2, 48, 80, axis(27, 3, 1, 0)),
                                             square(1, 144, 112, axis(7, 3, 1, 1)),  // Few tiles and many channels.
                                             square(3, 272, 64, axis(9, 3, 1, 2)),
                                             {2, 32, 16, 1, {{axis(3, 1), axis(5, 3, 1, 2), axis(18, 3, 1, 0)}}}};
  for (const ConvolutionShape& shape : shapes)
    REQUIRE(detail::tiled::WinogradConvolution<float, EmulatedAvx512>::suits(shape));
  check_everywhere(shapes);
}

TEST_CASE("a NaN, an infinity or a huge value under Winograd convolution spoils only what it reaches") {
  using Kernels = detail::Convolution<Cpu>;
  using Limits = std::numeric_limits<float>;
  for (const ConvolutionShape& shape : {square(5, 16, 16, axis(28, 3, 1, 1)), square(3, 144, 112, axis(7, 3, 1, 0))}) {
    REQUIRE(detail::tiled::WinogradConvolution<float, detail::ActiveSimd>::suits(shape));
    for (const float value : {Limits::quiet_NaN(), -Limits::infinity(), Limits::max(), 1e20F}) {
      INFO(shape.in_channels, " channels, with ", value);
      Problem<float> problem(shape);
      // Pixel (2, 2) of the first image and of the last, in different channels.
      const auto plant = [&](std::vector<float>& images, std::int64_t side, std::int64_t channels) {
        for (const std::int64_t image : {std::int64_t{0}, shape.batch - 1})
          images[static_cast<std::size_t>(((image * side + 2) * side + 2) * channels + image)] = value;
      };
      const std::vector<float> plain = problem.x;
      plant(problem.x, shape.window[2].input, shape.in_channels);
      problem.solve();
      const Problem<float> in_x = problem;
      problem.x = plain;
      plant(problem.dy, shape.window[2].output, shape.out_channels);
      problem.solve();
      const Problem<float>& in_dy = problem;
      on_each_cpu_setup([&] {
        std::vector<float> outputs(in_x.y.size()), inputs(in_x.dx.size()), weights(in_x.dw.size());
        Kernels::forward(in_x.shape, in_x.x.data(), in_x.w.data(), in_x.bias.data(), outputs.data());
        CHECK(count_wrong(outputs, in_x.y) == 0);
        Kernels::backward_input(in_dy.shape, in_dy.dy.data(), in_dy.w.data(), inputs.data());
        CHECK(count_wrong(inputs, in_dy.dx) == 0);
        for (const Problem<float>* each : {&in_x, &in_dy}) {
          Kernels::backward_weight(each->shape, each->dy.data(), each->x.data(), weights.data());
          CHECK(count_wrong(weights, each->dw) == 0);
        }
      });
    }
  }
}

TEST_CASE("Winograd convolution cuts hundreds of tiles into blocks") {
  Problem<float>(square(73, 16, 304, axis(7, 3, 1, 1))).check(float_tolerance);
  const detail::CpuRuntime runtime(32, false);
  Problem<float>(square(65, 16, 32, axis(7, 3, 1, 1))).check(float_tolerance);
  Problem<float>(square(1, 80, 112, axis(14, 3, 1, 1))).check(float_tolerance);
}

TEST_CASE("convolution matches plain loops where it skips the zeros of a ReLU") {
  for (const ConvolutionShape& shape : {square(3, 80, 150, axis(9, 1)), square(2, 64, 64, axis(15, 3, 2, 1)),
                                        square(1, 320, 128, axis(13, 1, 2)), square(3, 128, 128, axis(7, 1), 2)}) {
    const Problem<float> single(shape, true);
    const Problem<BFloat16> narrow(shape, true);
    on_each_cpu_setup([&] {
      single.check(float_tolerance);
      single.check_epilogue(float_tolerance);
      narrow.check(0x1p-8);
      if (shape.groups == 1) single.check_kept(float_tolerance);
    });
  }
}

TEST_CASE("convolution stays accurate over long sums of inputs that follow a ReLU") {
  Problem<float>(square(16, 16, 16, axis(56, 3, 1, 1)), true).check(float_tolerance);
  Problem<float>(square(2, 512, 512, axis(7, 3, 1, 1)), true).check(float_tolerance);
  const detail::CpuRuntime runtime(2, false);
  for (const ConvolutionShape& layer : {square(1, 64, 64, axis(56, 3, 1, 1)), square(1, 128, 128, axis(28, 3, 1, 1)),
                                        square(1, 256, 256, axis(14, 3, 1, 1))}) {  // ResNet-50's.
    REQUIRE(detail::tiled::WinogradConvolution<float, detail::ActiveSimd>::suits(layer));
    Problem<float>(layer, true).check(float_tolerance);
  }
  Problem<float>(square(16, 3, 8, axis(224, 7, 2, 3)), true).check(float_tolerance);  // The stem's 200,000 pixels.
}

TEST_CASE("convolution reads past 2^32 elements") {
  constexpr std::int64_t stride = (std::int64_t{1} << 32) + 5;
  constexpr std::size_t bytes = (stride + 1) * sizeof(float);
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);  // Only two of its pages are ever touched.
  auto* x = static_cast<float*>(memory);
  x[0] = 2;
  x[stride] = 3;
  const ConvolutionShape shape{1, 1, 1, 1, {{{}, {}, axis(stride + 1, 1, stride)}}};
  const std::vector<float> other{5, 7};
  check_kernel<float>({10, 15}, 0,
                      [&](float* y) { detail::Convolution<Cpu>::forward<float>(shape, x, other.data(), nullptr, y); });
  check_kernel<float>({31}, 0,
                      [&](float* dw) { detail::Convolution<Cpu>::backward_weight(shape, other.data(), x, dw); });
  munmap(memory, bytes);
}

TEST_CASE("convolution takes an empty batch and no channels") {
  for (const ConvolutionShape& shape : {square(0, 16, 16, axis(8, 3, 1, 1)), square(0, 4, 4, axis(8, 3, 2, 1), 4),
                                        square(1, 0, 16, axis(8, 3, 1, 1)), square(1, 16, 0, axis(8, 3, 1, 1))})
    Problem<float>(shape).check(0);
}

/// One of each way through the kernels: Winograd's by tiles and by channels, a stem, one block in depth and many, a
/// strided layer, and groups that are narrow and wide.
std::vector<ConvolutionShape> each_kind() {
  return {square(3, 16, 32, axis(14, 3, 1, 1)),   square(1, 48, 80, axis(7, 3, 1, 1)),
          square(1, 3, 20, axis(20, 7, 2, 3)),    square(3, 40, 19, axis(7, 1)),
          square(1, 1600, 17, axis(4, 1)),        square(2, 36, 16, axis(9, 3, 2, 1)),
          square(3, 24, 24, axis(7, 3, 2, 1), 3), square(1, 13, 13, axis(9, 3, 1, 1), 13),
          square(1, 32, 36, axis(7, 3, 1, 1), 2), square(1, 24, 18, axis(7, 1, 2))};
}

TEST_CASE("convolution of 16-bit types rounds only once") {
  for (const ConvolutionShape& shape : each_kind()) {
    const Problem<Half> half(shape);
    const Problem<BFloat16> brain(shape);
    on_each_cpu_setup([&] {
      half.check(0x1p-11);
      brain.check(0x1p-8);
    });
    brain.check<EmulatedAvx512>(0x1p-8);
    with_each_pair_kernel([&]<class Simd>(Simd) { brain.check<Simd>(0x1p-8); });
  }
}

TEST_CASE("an epilogue maps each channel, adds and rectifies") {
  for (const ConvolutionShape& shape : each_kind()) {
    const Problem<float> single(shape);
    const Problem<BFloat16> brain(shape);
    on_each_cpu_setup([&] {
      single.check_epilogue(float_tolerance);
      brain.check_epilogue(0x1p-8);
    });
    with_each_pair_kernel([&]<class Simd>(Simd) { brain.check_epilogue<Simd>(0x1p-8); });
  }
}

TEST_CASE("an epilogue's ReLU does not hide an extreme value from Winograd convolution") {
  Problem<float> problem(square(3, 16, 16, axis(28, 3, 1, 1)));
  for (float& weight : problem.w) weight = std::abs(weight);
  problem.x[(28 * 28 + 2 * 28 + 2) * 16] = -1e20F;
  problem.solve();
  problem.check_epilogue(float_tolerance);
}

}  // namespace tessera::test::device_convolution
