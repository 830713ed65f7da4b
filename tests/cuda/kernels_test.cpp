// The Cuda device's tuned kernels that have a twin on the CPU, against that twin.

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include <tessera/device/cpu/pooling.hpp>
#include <tessera/device/cpu/roi_align.hpp>
#include <tessera/device/cpu/truncated_normal.hpp>
#include <tessera/device/cuda/pooling.hpp>
#include <tessera/device/cuda/roi_align.hpp>
#include <tessera/device/cuda/truncated_normal.hpp>

#include "cuda/buffers.hpp"

namespace tessera::test::cuda_kernels {

using namespace cuda_buffers;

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

}  // namespace tessera::test::cuda_kernels
