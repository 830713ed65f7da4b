#include <doctest/doctest.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <tessera/device/cpu/pooling.hpp>

#include "support/exact_values.hpp"
#include "support/tuned_kernels.hpp"

namespace tessera::test::device_pooling {

using detail::PoolingShape;
using detail::WindowAxis;
using Kernels = detail::Pooling<Cpu>;

/// Inputs, and what plain loops make of them.
struct Problem {
  explicit Problem(const PoolingShape& pooling_shape, double fill = 0) : shape(pooling_shape) {
    if (fill != 0)
      for (std::size_t i = 0; i < x.size(); ++i) x[i] = i % 7 < 3 || std::isinf(fill) ? fill : x[i];
    for (std::size_t out = 0; out < dy.size(); ++out) pool(static_cast<std::int64_t>(out));
  }

  void pool(std::int64_t out) {
    const auto& [depth, height, width] = shape.window;
    const std::int64_t pixel = out / shape.channels;
    const std::int64_t line = pixel / width.output;
    std::vector<std::int64_t> inputs;
    std::int64_t winner = -1;
    double padded = 0;
    for (std::int32_t tap = 0; tap < depth.kernel * height.kernel * width.kernel; ++tap) {
      std::int64_t in = line / height.output / depth.output;
      bool inside = true;
      bool inside_padding = true;
      const auto step = [&](const WindowAxis& axis, std::int64_t output, std::int64_t k) {
        const std::int64_t at = output % axis.output * axis.stride - axis.padding + k % axis.kernel * axis.dilation;
        inside = inside && at >= 0 && at < axis.input;
        inside_padding = inside_padding && at < axis.input + axis.padding;
        in = in * axis.input + at;
      };
      step(depth, line / height.output, tap / width.kernel / height.kernel);
      step(height, line, tap / width.kernel);
      step(width, pixel, tap);
      in = in * shape.channels + out % shape.channels;
      padded += inside_padding ? 1 : 0;
      if (!inside) continue;
      inputs.push_back(in);
      if (winner < 0 || x[in] > x[winner] || std::isnan(x[in])) {
        winner = in;
        taps[out] = tap;
      }
    }
    if (winner < 0) return;
    max[out] = x[winner];
    max_dx[winner] += dy[out];
    const double divisor = shape.count_include_pad ? padded : static_cast<double>(inputs.size());
    for (const std::int64_t in : inputs) {
      average[out] += x[in];
      average_dx[in] += dy[out] / divisor;
    }
    average[out] /= divisor;
  }

  std::int64_t size(std::int64_t WindowAxis::* side) const {
    return shape.batch * shape.channels * shape.window[0].*side * shape.window[1].*side * shape.window[2].*side;
  }

  PoolingShape shape;
  Doubles x = sixteenths(size(&WindowAxis::input), 1), dy = sixteenths(size(&WindowAxis::output), 2);
  Doubles max = Doubles(dy.size()), average = max, taps = max;
  Doubles max_dx = Doubles(x.size()), average_dx = max_dx;
};

/// Maxima and their gradients are exact. Averages are within `tolerance`, a rounding or two of T.
template <class T>
void check_kernels(const Problem& want, double tolerance) {
  INFO("tolerance ", tolerance);
  const auto x = converted<T>(want.x), dy = converted<T>(want.dy);
  std::vector<std::int32_t> taps(dy.size(), -1);
  for (std::int32_t* saved : {static_cast<std::int32_t*>(nullptr), taps.data()}) {
    auto y = unwritten<T>(dy.size());
    Kernels::max_forward(want.shape, x.data(), y.data(), saved);
    CHECK(rounding_mismatches(y, want.max) == 0);
  }
  CHECK(mismatches(converted<double>(taps), want.taps) == 0);

  auto dx = unwritten<T>(x.size());
  Kernels::max_backward(want.shape, dy.data(), taps.data(), dx.data());
  CHECK(rounding_mismatches(dx, want.max_dx) == 0);

  auto y = unwritten<T>(dy.size());
  Kernels::average_forward(want.shape, x.data(), y.data());
  CHECK(mismatches(converted<double>(y), want.average, tolerance) == 0);

  dx = unwritten<T>(x.size());
  Kernels::average_backward(want.shape, dy.data(), dx.data());
  CHECK(mismatches(converted<double>(dx), want.average_dx, tolerance) == 0);
}

void check_all(const Problem& want) {
  on_each_cpu_setup([&] {
    check_kernels<double>(want, 0x1p-49);
    check_kernels<float>(want, 0x1p-20);
    check_kernels<Half>(want, 0x1p-10);
    check_kernels<BFloat16>(want, 0x1p-7);
  });
}

WindowAxis axis(std::int64_t input, std::int64_t kernel, std::int64_t stride, std::int64_t padding = 0,
                std::int64_t dilation = 1, bool ceil_mode = false) {
  const std::int64_t room = input + 2 * padding - (kernel - 1) * dilation - 1;
  return {input, (room + (ceil_mode ? stride - 1 : 0)) / stride + 1, kernel, stride, padding, dilation};
}

TEST_CASE("pooling matches plain loops") {
  const WindowAxis none;
  const std::vector<PoolingShape> shapes{
      {3, 64, {none, axis(17, 3, 2, 1), axis(15, 3, 2, 1)}},                  // ResNet's stem
      {2, 59, {none, axis(8, 2, 2), axis(9, 2, 2)}},                          // A column that no window reads
      {5, 256, {none, axis(7, 7, 1), axis(7, 7, 1)}},                         // Global
      {1, 17, {none, none, axis(3001, 4, 3, 2)}},                             // Threads share one line
      {2, 19, {none, axis(8, 3, 2, 1, 1, true), axis(6, 3, 2, 0, 1, true)}},  // Windows past the padding
      {2, 9, {none, axis(11, 3, 2, 1, 2), axis(13, 2, 3, 1, 2)}},             // Dilation
      {2, 11, {axis(5, 2, 1, 1), axis(6, 3, 2, 1), axis(7, 2, 4)}},           // Three axes
      {2, 9, {none, axis(4, 2, 2), axis(1, 2, 1, 1, 2)}},                     // Windows that meet no input
      {1, 1, {none, none, none}},
      {0, 4, {none, axis(4, 2, 2), axis(4, 2, 2)}},
      {2, 0, {none, axis(4, 2, 2), axis(4, 2, 2)}}};
  for (std::size_t i = 0; i < shapes.size(); ++i) {
    for (const bool count_include_pad : {false, true}) {
      INFO("shape ", i, ", count_include_pad ", count_include_pad);
      PoolingShape shape = shapes[i];
      shape.count_include_pad = count_include_pad;
      check_all(Problem(shape));
    }
  }
}

TEST_CASE("a NaN beats any number, and minus infinity beats the padding") {
  const PoolingShape shape{2, 27, {WindowAxis{}, axis(5, 3, 2, 1), axis(6, 2, 2, 1)}};
  check_all(Problem(shape, std::numeric_limits<double>::quiet_NaN()));
  check_all(Problem(shape, -std::numeric_limits<double>::infinity()));
}

TEST_CASE("Half averages are summed in float") {
  const std::vector<Half> x(300 * 300, Half(100));
  Half y = 0;
  Kernels::average_forward({1, 1, {WindowAxis{}, axis(300, 300, 1), axis(300, 300, 1)}}, x.data(), &y);
  CHECK(static_cast<float>(y) == 100);
}

}  // namespace tessera::test::device_pooling
