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

#include "support/tuned_kernels.hpp"

// The tuned kernels of a transformer against plain loops, at sizes that fill their registers and blocks.

namespace tessera::test::device_transformer {

using Doubles = std::vector<double>;

/// `y`, and the gradients of the query, the key and the value.
std::array<Doubles, 4> plain_attention(const detail::AttentionShape& shape,
                                       const detail::AttentionOperands<const float>& x, const float* dy) {
  const detail::Dims at_query = shape.strides(shape.queries), at_key = shape.strides(shape.keys);
  const Doubles per_query(shape.batch * at_query[0]), per_key(shape.batch * at_key[0]);
  std::array<Doubles, 4> out{per_query, per_query, per_key, per_key};
  auto& [y, dquery, dkey, dvalue] = out;
  for (std::int64_t row = 0; row < shape.batch * shape.heads * shape.queries; ++row) {
    const std::int64_t i = row % shape.queries, head = row / shape.queries;
    const std::int64_t query = detail::dot({head / shape.heads, head % shape.heads, i, 0}, at_query);
    const auto key = [&](std::int64_t j) {
      return detail::dot({head / shape.heads, head % shape.heads, j, 0}, at_key);
    };
    const std::int64_t seen = shape.causal ? std::min(i + 1, shape.keys) : shape.keys;
    Doubles weights(seen), gains(seen), dweights(seen);
    double total = 0, mean = 0;
    for (std::int64_t j = 0; j < seen; ++j) {
      const bool kept = shape.dropout.draw.uniform<float>(row * shape.keys + j) >= shape.dropout.p;
      gains[j] = kept ? 1 / (1 - shape.dropout.p) : 0;
      for (std::int64_t d = 0, at = key(j); d < shape.depth; ++d) {
        weights[j] += shape.scale * x.query[query + d] * x.key[at + d];
        dweights[j] += gains[j] * dy[query + d] * x.value[at + d];
      }
      total += weights[j] = std::exp(weights[j]);
    }
    for (std::int64_t j = 0; j < seen; ++j) mean += (weights[j] /= total) * dweights[j];
    for (std::int64_t j = 0; j < seen; ++j) {
      const double dscore = shape.scale * weights[j] * (dweights[j] - mean);
      for (std::int64_t d = 0, at = key(j); d < shape.depth; ++d) {
        y[query + d] += gains[j] * weights[j] * x.value[at + d];
        dvalue[at + d] += gains[j] * weights[j] * dy[query + d];
        dquery[query + d] += dscore * x.key[at + d];
        dkey[at + d] += dscore * x.query[query + d];
      }
    }
  }
  return out;
}

TEST_CASE("attention agrees with plain loops") {
  using Kernel = detail::Attention<Cpu>;
  for (const detail::AttentionShape& shape : {detail::AttentionShape{1, 2, 271, 271, 20, true, true, 0.7, {}},
                                              {2, 3, 50, 67, 64, false, false, 0.3, {0.25, {7, 1}, 0, 3 * 50 * 67}},
                                              {1, 1, 101, 9, 261, true, true, 0.2, {}},
                                              {3, 1, 1, 1, 1, true, false, 1, {}}}) {
    INFO(shape.queries, " queries");
    const std::int64_t queries = shape.batch * shape.strides(shape.queries)[0];
    const std::int64_t keys = shape.batch * shape.strides(shape.keys)[0];
    const auto query = random_values<float>(queries, 1), dy = random_values<float>(queries, 2);
    const auto key = random_values<float>(keys, 3), value = random_values<float>(keys, 4);
    const detail::AttentionOperands<const float> x{query.data(), key.data(), value.data()};
    const auto expected = plain_attention(shape, x, dy.data());
    std::vector<float> dquery(queries), dkey(keys), dvalue(keys);
    on_each_cpu_setup([&] {
      check_kernel<float>(expected[0], 2e-6, [&](float* y) { Kernel::forward(shape, x, y); });
      for (std::size_t i = 0; i < 3; ++i)
        check_kernel<float>(expected[1 + i], 2e-6, [&](float* out) {
          std::array dx{dquery.data(), dkey.data(), dvalue.data()};
          dx[i] = out;
          Kernel::backward<float>(shape, x, dy.data(), {dx[0], dx[1], dx[2]});
        });
    });
  }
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
