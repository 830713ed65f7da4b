// The Cuda device's batch norm kernels, against plain loops.

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include <tessera/device/cuda/batch_norm.hpp>

#include "cuda/buffers.hpp"

namespace tessera::test::cuda_batch_norm {

using namespace cuda_buffers;

/// Adds a channel's first result to its entry of `total`.
struct AddUp {
  const double* first;
  double* total;
  TESSERA_HOST_DEVICE void operator()(Index channel) const { total[channel] += first[channel]; }
};

/// Every pass of batch norm over `values`, whose sums must be exact in T's `Wide`.
template <class T>
void check_batch_norm(const detail::ChannelShape& shape, Index shift, bool fused, Index dy_shift = 0) {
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
    dx[i] = (g[i] + affine) * offset[c];
    squares[c] += (x[i] - mean[c]) * (x[i] - mean[c]);
    sum[c] += g[i];
    centered[c] += g[i] * (x[i] - center[c]);
  }

  const Buffer<T> on_x(x, shift), on_other(other), on_dy(dy, dy_shift), on_y(size), on_dx(size), on_g(size);
  const Buffer<W> on_center(center), on_scale(scale), on_offset(offset);
  const Buffer<double> first(channels), second(channels);
  const detail::ChannelAffine<T> affine{on_center.data(), on_scale.data(), on_offset.data()};
  const Buffer<double> total{Doubles(channels)};
  const AddUp then{first.data(), total.data()};
  const detail::Scratch<Cuda, std::uint8_t> bits(detail::ceil_div(size, 8));
  std::uint8_t* mask = fused ? bits.data() : nullptr;
  const detail::MaskedGradient<T> gradient{on_dy.data(), mask};
  Kernels::moments<T>(shape, on_x.data(), first.data(), second.data(), then);
  CHECK(first.faults(mean, 1e-12) + second.faults(squares, 1e-10) + total.faults(mean, 1e-12) == 0);
  Kernels::normalize<T>(shape, on_x.data(), affine, fused ? on_other.data() : nullptr, fused, on_y.data(), mask,
                        nullptr);
  CHECK(on_y.faults(y) == 0);
  Kernels::gradient_sums<T>(shape, gradient, on_x.data(), on_center.data(), first.data(), second.data(), then);
  for (Index c = 0; c < channels; ++c) mean[c] += sum[c];
  CHECK(first.faults(sum) + second.faults(centered) + total.faults(mean, 1e-12) == 0);
  Kernels::input_gradient<T>(shape, gradient, on_x.data(), on_offset.data(), affine, on_dx.data(),
                             fused ? on_g.data() : nullptr);
  CHECK(on_dx.faults(dx) + (fused ? on_g.faults(g) : 0) == 0);
}

TEST_CASE_TEMPLATE("batch norm's passes equal plain loops, in packs and without", T, float, Half) {
  const Gpu gpu;
  const std::vector<detail::ChannelShape> shapes{{37, 16, 1}, {37, 6, 1},   {17001, 1, 1}, {1100, 8, 1},  {19, 3, 8},
                                                 {3, 5, 49},  {2, 3, 2216}, {1, 2, 1031},  {300, 200, 1}, {70, 37, 1},
                                                 {1, 8, 1},   {0, 3, 4},    {4, 0, 1},     {2, 3, 0}};
  for (const detail::ChannelShape& shape : shapes)
    for (const bool fused : {false, true}) check_batch_norm<T>(shape, 0, fused);
  check_batch_norm<T>(shapes[0], 1, true);
  check_batch_norm<T>(shapes[0], 0, true, 1);  // The mask is written by packs, and read by elements.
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
    const Buffer<double> moments(2), total(1);
    for (const detail::ChannelShape& shape : {detail::ChannelShape{count, 1, 1}, {1, 1, count}}) {
      detail::BatchNorm<Cuda>::moments<float>(shape, on_x.data(), moments.data(), moments.data() + 1,
                                              AddUp{moments.data(), total.data()});
      CHECK(moments.faults({mean, squares}, 2e-6) == 0);
    }
  }
}

TEST_CASE_FIXTURE(Gpu, "batch norm's chains are short, and its blocks fill the GPU") {
  using detail::ChannelGrid;
  for (const auto& [rows, columns, widest] : {std::array<Index, 3>{256 * 112 * 112, 8, 8},
                                              {256 * 7 * 7, 256, 8},
                                              {2 * 64 * 64 * 16, 32, 1},
                                              {Index{1} << 32, 1, 1}}) {
    const ChannelGrid grid(rows, columns, static_cast<int>(widest));
    CHECK(grid.tiles * grid.slabs >= gpu_properties().multiprocessors);
    CHECK(rows * grid.tile_columns <= 256 * grid.slabs * ChannelGrid::threads);
  }
}

}  // namespace tessera::test::cuda_batch_norm
