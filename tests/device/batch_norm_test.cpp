#include <doctest/doctest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <tessera/device/cpu/batch_norm.hpp>

#include "support/exact_values.hpp"
#include "support/tuned_kernels.hpp"

namespace tessera::test::device_batch_norm {

using detail::ChannelShape;
using Kernels = detail::BatchNorm<Cpu>;

struct Moments {
  Doubles mean;
  Doubles squares;
};

template <class T>
Moments moments(const ChannelShape& shape, const std::vector<T>& x) {
  Moments result{unwritten<double>(shape.channels), unwritten<double>(shape.channels)};
  Kernels::moments(shape, x.data(), result.mean.data(), result.squares.data());
  return result;
}

Moments two_pass_moments(const ChannelShape& shape, const Doubles& x) {
  const auto count = static_cast<long double>(std::max<std::int64_t>(shape.outer * shape.inner, 1));
  std::vector<long double> sums(shape.channels);
  std::vector<long double> squares(shape.channels);
  for (std::size_t i = 0; i < x.size(); ++i) sums[i / shape.inner % shape.channels] += x[i];
  for (std::size_t i = 0; i < x.size(); ++i) {
    const std::size_t c = i / shape.inner % shape.channels;
    squares[c] += (x[i] - sums[c] / count) * (x[i] - sums[c] / count);
  }
  for (long double& sum : sums) sum /= count;
  return {converted<double>(sums), converted<double>(squares)};
}

/// Inputs, and what plain loops make of them. The arithmetic is exact in `float`, so results must match to the bit.
struct Problem {
  Problem(const ChannelShape& channel_shape, bool with_residual, bool with_relu)
      : shape(channel_shape), add(with_residual), relu(with_relu) {
    for (std::size_t i = 0; i < x.size(); ++i) {
      const std::size_t c = i / shape.inner % shape.channels;
      const double affine = (x[i] - center[c]) * scale[c] + shift[c];
      const double value = affine + (add ? residual[i] : 0);
      y.push_back(relu ? std::max(value, 0.0) : value);
      g.push_back(relu && value <= 0 ? 0 : dy[i]);
      dx.push_back((g[i] + affine) * gain[c]);
      sum[c] += g[i];
      centered_sum[c] += g[i] * (x[i] - center[c]);
    }
  }

  ChannelShape shape;
  bool add;
  bool relu;
  std::int64_t size = shape.outer * shape.channels * shape.inner;
  Doubles x = sixteenths(size, 1), residual = sixteenths(size, 2), dy = sixteenths(size, 3);
  Doubles center = sixteenths(shape.channels, 4), scale = sixteenths(shape.channels, 5);
  Doubles shift = sixteenths(shape.channels, 6), gain = sixteenths(shape.channels, 7);
  Doubles sum = Doubles(shape.channels), centered_sum = sum;
  Doubles y, g, dx;
  Moments moments = two_pass_moments(shape, x);
};

template <class T>
void check_passes(const Problem& want, bool with_mask = false) {
  INFO("elements of ", sizeof(T), " bytes");
  const ChannelShape& shape = want.shape;
  const auto x = converted<T>(want.x), residual = converted<T>(want.residual), dy = converted<T>(want.dy);
  const auto center = converted<Wide<T>>(want.center), scale = converted<Wide<T>>(want.scale);
  const auto shift = converted<Wide<T>>(want.shift), gain = converted<Wide<T>>(want.gain);
  const detail::ChannelAffine<T> affine{center.data(), scale.data(), shift.data()};

  const Moments got = moments(shape, x);
  CHECK(mismatches(got.mean, want.moments.mean, 1e-14) == 0);
  CHECK(mismatches(got.squares, want.moments.squares, 1e-13) == 0);

  auto y = unwritten<T>(x.size());
  std::vector<std::uint8_t> bits(x.size() / 8, 0x5a);
  std::uint8_t* const mask = with_mask ? bits.data() : nullptr;
  Kernels::normalize<T>(shape, x.data(), affine, want.add ? residual.data() : nullptr, want.relu, y.data(), mask);
  CHECK(rounding_mismatches(y, want.y) == 0);

  const detail::NormalizedGradient<T> g{dy.data(), want.relu && want.add && !with_mask ? y.data() : nullptr,
                                        want.relu && !want.add ? affine : detail::ChannelAffine<T>{}, mask};
  auto sum = unwritten<double>(shape.channels), centered_sum = sum;
  Kernels::gradient_sums<T>(shape, g, x.data(), center.data(), sum.data(), centered_sum.data());
  CHECK(mismatches(sum, want.sum) == 0);
  CHECK(mismatches(centered_sum, want.centered_sum) == 0);

  // Either both outputs at once, or each with the other null.
  auto dx = unwritten<T>(x.size()), dresidual = dx;
  Kernels::input_gradient<T>(shape, g, x.data(), gain.data(), affine, dx.data(), want.add ? dresidual.data() : nullptr);
  if (!want.add) Kernels::input_gradient<T>(shape, g, x.data(), gain.data(), affine, nullptr, dresidual.data());
  CHECK(rounding_mismatches(dx, want.dx) == 0);
  CHECK(rounding_mismatches(dresidual, want.g) == 0);
  if (!with_mask && want.relu && want.add && Kernels::masks<T>(shape)) check_passes<T>(want, true);
}

/// Passes every value of a 16-bit type through `normalize`, times each scale.
template <class T>
void check_conversions() {
  std::vector<T> x(1 << 16);
  for (std::size_t i = 0; i < x.size(); ++i) x[i] = std::bit_cast<T>(static_cast<std::uint16_t>(i));
  for (const float scale : {1.0F, 0.5F, 1.5F, 1.0009F, 1e-3F, 300.7F}) {
    const float zero = 0;
    auto y = unwritten<T>(x.size());
    Kernels::normalize<T>({1, 1, 1 << 16}, x.data(), {&zero, &scale, &zero}, nullptr, false, y.data());
    Doubles want(x.size());
    for (std::size_t i = 0; i < x.size(); ++i) want[i] = static_cast<float>(x[i]) * scale;
    CHECK(rounding_mismatches(y, want) == 0);
  }
}

TEST_CASE("the four passes match plain loops") {
  const std::vector<ChannelShape> shapes{{1, 1, 1}, {7, 3, 1},  {1603, 16, 1}, {531, 47, 1},  {13, 2048, 1},
                                         {3, 5, 2}, {2, 3, 49}, {5, 7, 787},   {1, 1, 25001}, {0, 4, 1},
                                         {0, 4, 9}, {3, 0, 1},  {3, 0, 5},     {3, 4, 0}};
  for (const ChannelShape& shape : shapes) {
    for (const int fused : {0, 1, 2, 3}) {
      INFO("shape ", shape.outer, " x ", shape.channels, " x ", shape.inner, ", fused ", fused);
      const Problem problem(shape, fused % 2 == 1, fused >= 2);
      on_each_cpu_setup([&] {
        check_passes<float>(problem);
        check_passes<double>(problem);
        check_passes<Half>(problem);
        check_passes<BFloat16>(problem);
      });
    }
  }
}

TEST_CASE("results that are stored past the caches match plain loops") {
  const std::int64_t count = detail::uncached_bytes / std::int64_t{sizeof(float)};
  // On several threads, the plane is cut where no vector starts.
  for (const ChannelShape shape : {ChannelShape{count / 24 + 2, 24, 1}, ChannelShape{1, 1, count + 8}}) {
    const Problem problem(shape, true, true);
    on_each_cpu_setup([&] {
      check_passes<float>(problem);
      check_passes<double>(problem);
    });
  }
}

TEST_CASE("16-bit values are read and rounded as the scalar types do") {
  on_each_cpu_setup([] {
    check_conversions<Half>();
    check_conversions<BFloat16>();
  });
}

TEST_CASE("float 10000 and 10001 have a variance of 0.25") {
  on_each_cpu_setup([] {
    for (const ChannelShape shape : {ChannelShape{2, 1, 1}, ChannelShape{1, 1, 2}}) {
      const Moments got = moments<float>(shape, {10000, 10001});
      CHECK(got.mean[0] == 10000.5);
      CHECK(got.squares[0] / 2 == 0.25);
    }
  });
}

TEST_CASE("moments of millions of values far from zero, led by an outlier, are accurate") {
  for (const ChannelShape shape : {ChannelShape{2'000'003, 4, 1}, ChannelShape{3, 1, 1'000'003}}) {
    auto x = converted<float>(sixteenths(shape.outer * shape.channels * shape.inner, 8));
    for (float& value : x) value = 10000 + value / 7;
    x[0] = 0;
    const Moments want = two_pass_moments(shape, converted<double>(x));
    on_each_cpu_setup([&] {
      const Moments got = moments(shape, x);
      CHECK(mismatches(got.mean, want.mean, 1e-13) == 0);
      CHECK(mismatches(got.squares, want.squares, 1e-11) == 0);
    });
  }
}

TEST_CASE("sums that round repeat bit for bit") {
  const ChannelShape shape{9001, 19, 1};
  Doubles x = sixteenths(shape.outer * shape.channels, 9);
  for (double& value : x) value = std::exp(value);
  on_each_cpu_setup([&] {
    const Moments first = moments(shape, x);
    for (int run = 0; run < 10; ++run) CHECK(mismatches(moments(shape, x).squares, first.squares) == 0);
  });
}

TEST_CASE("Half sums go past 65504") {
  const std::vector<Half> x(100'000, Half(3));
  const float center = 1;
  double sum = 0;
  double centered_sum = 0;
  Kernels::gradient_sums<Half>({100'000, 1, 1}, {x.data()}, x.data(), &center, &sum, &centered_sum);
  CHECK(sum == 300'000);
  CHECK(centered_sum == 600'000);
}

TEST_CASE("a NaN passes the fused ReLU and spoils only its own channel's moments") {
  const ChannelShape shape{3, 9, 1};
  const std::vector<float> zeros(9), ones(9, 1);
  std::vector<float> x(27, -1);
  x[2] = x[8] = std::numeric_limits<float>::quiet_NaN();
  on_each_cpu_setup([&] {
    std::vector<float> y(27, 5);
    Kernels::normalize<float>(shape, x.data(), {zeros.data(), ones.data(), zeros.data()}, nullptr, true, y.data());
    for (std::size_t i = 0; i < y.size(); ++i) CHECK((std::isnan(x[i]) ? std::isnan(y[i]) : y[i] == 0));
    const Moments got = moments(shape, x);
    for (std::size_t c = 0; c < 9; ++c) CHECK(std::isnan(got.squares[c]) == std::isnan(x[c]));
  });
}

}  // namespace tessera::test::device_batch_norm
