#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include <tessera/device/cpu/attention.hpp>
#include <tessera/device/cpu/row_norm.hpp>
#include <tessera/ops/gelu.hpp>

#include "support/exact_values.hpp"
#include "support/plain_attention.hpp"
#include "support/tuned_kernels.hpp"

// The tuned kernels of a transformer against plain loops, at sizes that fill their registers and blocks.

namespace tessera::test::device_transformer {

using Doubles = std::vector<double>;

/// An `AttentionCase` in the host's memory.
template <class T>
struct OnHost {
  using Kernel = detail::Attention<Cpu>;

  const AttentionCase& given;
  std::array<std::vector<T>, 4> inputs;
  std::vector<T> bias = converted<T>(given.bias_values());
  std::vector<std::uint8_t> mask = converted<std::uint8_t>(given.mask_values());

  OnHost(const AttentionCase& given, const std::array<Doubles, 4>& values) : given(given) {
    for (std::size_t i = 0; i < 4; ++i) inputs[i] = converted<T>(values[i]);
  }

  [[nodiscard]] detail::AttentionOperands<const T> x() const {
    return {inputs[0].data(), inputs[1].data(), inputs[2].data()};
  }
  [[nodiscard]] detail::AttentionMasking<T> masking() const {
    const auto data = [](const std::vector<std::int64_t>& values) { return values.empty() ? nullptr : values.data(); };
    return {{data(given.lengths), data(given.documents), data(given.offsets)},
            given.per_score(reinterpret_cast<const bool*>(mask.data()), given.mask),
            given.per_score(bias.data(), given.bias)};
  }

  detail::AttentionStatistics forward(T* y, bool for_backward) const {
    return Kernel::forward(given.shape, x(), masking(), y, for_backward);
  }
};

TEST_CASE("attention agrees with plain loops") {
  std::vector<AttentionCase> cases = masked_attention_cases();
  for (const detail::AttentionShape& shape : {detail::AttentionShape{1, 2, 271, 271, 20, true, true, 0.7, {}},
                                              {2, 3, 50, 67, 64, false, false, 0.3, {0.25, {7, 1}, 0, 3 * 50 * 67}},
                                              {1, 1, 101, 9, 261, true, true, 0.2, {}},
                                              {1, 1, 200, 1030, 4, true, false, 4, {}, 1, 700},
                                              {3, 1, 1, 1, 1, true, false, 1, {}}})
    cases.push_back({shape});
  cases.push_back({.shape = {16, 2, 3, 3, 4, true, false, 1, {}}, .bias = {1, 1, 3, 3}});
  for (const AttentionCase& each : cases) {
    INFO(each.shape.queries, " queries, ", each.shape.keys, " keys");
    const OnHost<float> host(each, each.inputs());
    const auto expected = each.results(each.inputs());
    std::array<std::vector<float>, 5> room;
    for (std::size_t i = 0; i < 5; ++i) room[i].resize(expected[i].size());
    on_each_cpu_setup([&] {
      for (std::size_t i = 0; i < (host.bias.empty() ? 4 : 5); ++i)
        check_kernel<float>(expected[i], 2e-6, [&](float* out) {
          std::array at{room[0].data(), room[1].data(), room[2].data(), room[3].data(), room[4].data()};
          at[i] = out;
          const detail::AttentionStatistics found = host.forward(at[3], true);
          detail::Attention<Cpu>::backward<float>(each.shape, host.x(), host.masking(), found,
                                                  {at[3], host.inputs[3].data(), {at[0], at[1], at[2]}, at[4]});
        });
    });
  }
}

TEST_CASE_TEMPLATE("attention from a cache agrees with plain loops, and reads nothing beyond the queries", T, float,
                   double, Half, BFloat16) {
  const double tolerance = std::is_same_v<T, BFloat16> ? 0x1p-8 : (std::is_same_v<T, Half> ? 0x1p-11 : 2e-6);
  for (const AttentionCase& each :
       {AttentionCase{.shape = {3, 9, 1, 300, 64, true, true, 1, {}, 3}, .offsets = {290, 0, 128}},
        {.shape = {2, 4, 1, 600, 32, true, true, 1, {}, 4, 500},
         .offsets = {599, 30},
         .mask = {1, 1, 1, 600},
         .bias = {2, 4, 1, 600}},
        {.shape = {1, 2, 1, 5, 96, true, false, 1, {}}},
        {.shape = {2, 2, 3, 70, 12, true, true, 1, {}, 2}, .offsets = {2, 64}}}) {
    INFO(each.shape.keys, " keys");
    auto values = each.inputs();
    const Doubles expected = each.results(values)[3];
    const detail::Dims strides = each.shape.key_strides();
    for (std::int64_t i = 0; !each.offsets.empty() && i < std::ssize(values[1]); ++i)
      if (i % strides[0] / strides[2] >= each.offsets[i / strides[0]] + each.shape.queries)
        values[1][i] = values[2][i] = std::numeric_limits<double>::quiet_NaN();
    const OnHost<T> host(each, values);
    on_each_cpu_setup([&] { check_kernel<T>(expected, tolerance, [&](T* y) { host.forward(y, false); }); });
  }
}

TEST_CASE("attention skips the blocks that a mask rules out") {
  const AttentionCase each{.shape = {1, 1, 4, 800, 8, false, false, 1, {}}, .mask = {1, 1, 4, 800}};
  auto values = each.inputs();
  const Doubles expected = each.results(values)[3];
  std::fill(values[2].begin() + 256 * 8, values[2].begin() + 512 * 8, std::numeric_limits<double>::quiet_NaN());
  const OnHost<float> host(each, values);
  check_kernel<float>(expected, 2e-6, [&](float* y) { host.forward(y, true); });
}

TEST_CASE("layer norm agrees with plain loops, also far from zero") {
  constexpr std::int64_t rows = 300, width = 141;
  auto x = random_values<float>(rows * width, 1);
  for (float& each : x) each += 100;
  const auto dy = random_values<float>(rows * width, 2);
  const auto weight = random_values<float>(width, 3), bias = random_values<float>(width, 4);
  Doubles y(x.size()), dx(x.size()), dweight(width), dbias(width);
  for (std::int64_t first = 0; first < rows * width; first += width) {
    const auto mean_of = [&](const auto& term) {
      double sum = 0;
      for (std::int64_t j = 0; j < width; ++j) sum += term(j);
      return sum / width;
    };
    const double center = mean_of([&](std::int64_t j) { return x[first + j]; });
    const double scale = 1 / std::sqrt(mean_of([&](std::int64_t j) { return std::pow(x[first + j] - center, 2); }));
    const auto normal = [&](std::int64_t j) { return (x[first + j] - center) * scale; };
    const auto g = [&](std::int64_t j) { return double{dy[first + j]} * weight[j]; };
    const double mean = mean_of(g), along = mean_of([&](std::int64_t j) { return g(j) * normal(j); });
    for (std::int64_t j = 0; j < width; ++j) {
      y[first + j] = normal(j) * weight[j] + bias[j];
      dx[first + j] = (g(j) - mean - normal(j) * along) * scale;
      dweight[j] += dy[first + j] * normal(j);
      dbias[j] += dy[first + j];
    }
  }
  using Kernel = detail::RowNorm<Cpu>;
  std::vector<float> centers(rows), offsets(rows), scales(rows);
  const detail::NormedRows<float> norm{rows,          width,          true,           x.data(),
                                       weight.data(), centers.data(), offsets.data(), scales.data()};
  on_each_cpu_setup([&] {
    check_kernel<float>(y, 1e-6, [&](float* out) { Kernel::forward(norm, bias.data(), 0, out); });
    check_kernel<float>(dx, 1e-6, [&](float* out) { Kernel::backward<float>(norm, dy.data(), out, nullptr, nullptr); });
    check_kernel<float>(dweight, 1e-6,
                        [&](float* out) { Kernel::backward<float>(norm, dy.data(), nullptr, out, nullptr); });
    check_kernel<float>(dbias, 1e-6,
                        [&](float* out) { Kernel::backward<float>(norm, dy.data(), nullptr, nullptr, out); });
  });
}

TEST_CASE_TEMPLATE("gates on registers agree with the C library, in their tails too", Fn, detail::Silu,
                   detail::Gelu<GeluForm::exact>, detail::Gelu<GeluForm::tanh>) {
  using In = detail::RowOperand<const float*>;
  static_assert(detail::HasLanes<Fn, const float*> &&
                detail::HasLanes<detail::GradientOf<Fn>, const float*, const float*>);
  std::vector<float> x{std::numeric_limits<float>::quiet_NaN(), -1e12F, 1e12F, 1e-30F};
  for (int i = -9000; i <= 9000; ++i) x.push_back(static_cast<float>(i) / 90);
  const float one = 1;
  on_each_cpu_setup([&] {
    std::vector<float> y(x.size()), dx(x.size());
    detail::map_row(Fn{}, std::ssize(x), detail::RowOperand<float*>{y.data(), 1}, In{x.data(), 1});
    detail::map_row(detail::GradientOf<Fn>{}, std::ssize(x), detail::RowOperand<float*>{dx.data(), 1}, In{&one, 0},
                    In{x.data(), 1});
    CHECK((std::isnan(y[0]) && std::isnan(dx[0])));
    int wrong = 0;
    for (std::size_t i = 1; i < x.size(); ++i) {
      // A tail is exp(-t), and rounding t to float alone moves that by t epsilons.
      const double wanted = Fn{}(double{x[i]});
      const double epsilons = 4 + (x[i] < 0 ? 2 * std::abs(std::log(wanted / x[i] + 1e-40)) : 0);
      wrong += !(std::abs(y[i] - wanted) <= epsilons * 0x1p-23 * std::abs(wanted) + 1e-35);
      wrong += !(std::abs(dx[i] - Fn{}.gradient(1.0, double{x[i]})) <= 4 * 0x1p-23);
    }
    CHECK(wrong == 0);
  });
}

}  // namespace tessera::test::device_transformer
