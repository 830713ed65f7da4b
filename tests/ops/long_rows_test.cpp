// Ops along rows that are long enough for a GPU's vectors, warps and blocks, against plain loops.

#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <utility>
#include <vector>

#include <tessera/nn/layer_norm.hpp>
#include <tessera/ops/arithmetic.hpp>
#include <tessera/ops/cross_entropy.hpp>
#include <tessera/ops/embedding.hpp>
#include <tessera/ops/softmax.hpp>
#include <tessera/ops/topk.hpp>

#include "support/op_checks.hpp"

namespace tessera::test::ops_long_rows {

using Index = std::int64_t;

constexpr double infinity = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

/// Rows for a part of a warp, a warp, a block, and a block that loops. Some start between two vectors. A CPU
/// takes the first two in strips.
constexpr std::array<std::array<Index, 2>, 7> sizes{
    {{70, 3}, {300, 21}, {37, 40}, {9, 257}, {5, 768}, {3, 1603}, {2, 16400}}};

/// The error of one rounding to `T`, and of a few steps before it.
template <class T>
constexpr double tolerance = Same<T, Half> ? 0x1p-10 : 1e-13;

/// Values up to 2 that every dtype holds.
Values exact(const detail::Dims& shape, std::uint64_t seed) {
  Values values = integers(shape, -64, 64, seed);
  for (double& value : values.data) value /= 32;
  return values;
}

Values log_probabilities(Values x) {
  for (auto row = x.data.begin(); row != x.data.end(); row += x.shape[1]) {
    const double largest = *std::max_element(row, row + x.shape[1]);
    long double total = 0;
    for (Index c = 0; c < x.shape[1]; ++c) total += std::exp(row[c] - largest);
    for (Index c = 0; c < x.shape[1]; ++c) row[c] -= largest + std::log(static_cast<double>(total));
  }
  return x;
}

template <class Y>
void backward_from(const Y& y, const Values& dy) {
  backward(y, make_tensor<typename Y::Gradient>(y.placement(), dy));
}

TEST_CASE_TEMPLATE("softmax of long rows, with masked and spoiled ones", T, double, Half) {
  on_ranks(1, [](World& world) {
    for (const auto [rows, width] : sizes) {
      Values logits = exact({rows, width}, 1);
      std::fill_n(logits.data.begin(), width - 2, -infinity);
      if (rows > 4) {
        std::fill_n(logits.data.begin() + width, width, -infinity);
        logits.data[2 * width + width / 2] = not_a_number;
        logits.data[3 * width + width / 2] = infinity;
      }
      const auto x = leaf<Of<3, B, T>>(world, {{1, rows, width}, logits.data});
      const auto y = softmax<-1>(x);
      Values want{x.shape(), log_probabilities(logits).data};
      for (double& value : want.data) value = std::exp(value);
      const Values got = values_of(y), dy = exact(x.shape(), 2);
      expect(compare(got, want, tolerance<T>));
      backward_from(y, dy);
      for (Index at = 0; at < rows * width; at += width) {
        const double sum = std::inner_product(&dy.data[at], &dy.data[at] + width, &got.data[at], 0.0);
        for (Index i = at; i < at + width; ++i) want.data[i] = got.data[i] * (dy.data[i] - sum);
      }
      expect(compare(values_of(x.grad()), want, tolerance<T>));
    }
  });
}

TEST_CASE("the float cross-entropy of long 16-bit rows, whole and split") {
  for (const int ranks : {1, 2})
    on_ranks(ranks, [](World& world) {
      for (const auto [rows, width] : sizes) {
        const double smoothing = width % 8 == 0 ? 0.125 : 0;
        const Values logits = exact({rows, width}, 1), logs = log_probabilities(logits);
        Values labels = integers({rows}, 0, static_cast<int>(width - 1));
        labels.data[0] = -100;
        labels.data[1] = static_cast<double>(width - 1);
        Values want{{}, {0}}, slopes{logits.shape, std::vector<double>(logits.data.size())};
        for (Index i = width; i < rows * width; ++i) {
          const bool is_label = labels.data[i / width] == static_cast<double>(i % width);
          const double share = (is_label ? 1 - smoothing : 0) + smoothing / static_cast<double>(width);
          want.data[0] -= share * logs.data[i] / static_cast<double>(rows - 1);
          slopes.data[i] = 4096 * (std::exp(logs.data[i]) - share) / static_cast<double>(rows - 1);
        }
        const auto x = leaf<Of<2, S1, Half>>(world, logits);
        const auto targets = make_tensor<Of<1, B, Index>>(world.placement(), labels);
        const auto loss = cross_entropy<Reduction::mean, float>(x, targets, {.label_smoothing = smoothing});
        expect(compare(values_of(loss), want, 3e-7));
        backward_from(loss, {{}, {4096}});
        expect(compare(values_of(x.grad()), slopes, tolerance<Half>));
      }
    });
}

/// The layer norm of `x` and its gradients, where `x` has `carried` as a gradient already.
struct Normed {
  Values y, dx, dweight, dbias;

  Normed(const Values& x, const Values& weight, const Values& bias, const Values& dy, Values carried)
      : y(x), dx(std::move(carried)), dweight{weight.shape, std::vector<double>(weight.data.size())}, dbias(dweight) {
    const Index width = weight.shape[0];
    const auto n = static_cast<double>(width);
    for (Index at = 0; at < std::ssize(x.data); at += width) {
      const double mean = std::accumulate(&x.data[at], &x.data[at] + width, 0.0) / n;
      long double squares = 0;
      for (Index i = at; i < at + width; ++i) squares += (x.data[i] - mean) * (x.data[i] - mean);
      const double scale = 1 / std::sqrt(static_cast<double>(squares) / n + 1e-5);
      const auto normalized = [&](Index c) { return (x.data[at + c] - mean) * scale; };
      double total = 0, along = 0;
      for (Index c = 0; c < width; ++c) {
        y.data[at + c] = normalized(c) * weight.data[c] + bias.data[c];
        dweight.data[c] += dy.data[at + c] * normalized(c);
        dbias.data[c] += dy.data[at + c];
        total += dy.data[at + c] * weight.data[c];
        along += dy.data[at + c] * weight.data[c] * normalized(c);
      }
      for (Index c = 0; c < width; ++c)
        dx.data[at + c] += (dy.data[at + c] * weight.data[c] - total / n - normalized(c) * along / n) * scale;
    }
  }
};

TEST_CASE_TEMPLATE("a layer norm adds its residual, and its gradient to those that the sum has", T, double, Half) {
  using Rows = Of<3, S0, T>;
  on_ranks(1, [](World& world) {
    const auto all = world.placement();
    int uses = 0;
    for (const auto [count, width] : sizes) {
      const Index rows = width == 768 ? 150 : count;  // More than run at once on the doubles.
      const Values a = exact({1, rows, width}, 1), b = exact(a.shape, 2), dy = exact(a.shape, 3);
      const Values weights = exact({width}, 4), biases = exact({width}, 5);
      const auto x = leaf<Rows>(world, a), residual = leaf<Rows>(world, b);
      const auto weight = leaf<Of<1, B, T>>(world, weights), bias = leaf<Of<1, B, T>>(world, biases);
      const auto [total, normalized] = add_layer_norm(x, residual, weight, bias);
      Values sum = a, carried = dy;
      uses = (uses + 1) % 3;
      for (std::size_t i = 0; i < a.data.size(); ++i) sum.data[i] += b.data[i], carried.data[i] *= uses;
      const Normed want(sum, weights, biases, dy, carried);
      expect(compare(values_of(total), sum));
      expect(compare(values_of(normalized), want.y, tolerance<T>));
      Rows y = normalized;
      for (int i = 0; i < uses; ++i) y = y + total * ones<Rows>(all, x.shape());
      backward_from(y, dy);
      expect(compare(values_of(x.grad()), want.dx, 4 * tolerance<T>));  // Terms that are rounded may cancel.
      expect(compare(values_of(residual.grad()), values_of(x.grad())));
      expect(compare(values_of(weight.grad()), want.dweight, tolerance<T>));
      expect(compare(values_of(bias.grad()), want.dbias, tolerance<T>));
    }
  });
}

TEST_CASE("a norm with a residual is the norm of the sum in every layout") {
  static_assert(Same<decltype(add_rms_norm(an<3, S1>, an<3, B>, an<1, S0>)), AddNorm<Of<3, S1>>>);
  static_assert(Same<decltype(add_layer_norm(an<3, P>, an<3, B>, an<1, B>)), AddNorm<Of<3, B>>>);
  const std::vector operands{sample({3, 2, 4}), sample({3, 2, 4}, 1), sample({4}, 2)};
  CHECK(sweep(detail::NormFor<false, X>({}), {sample({0, 2, 4}), operands[2]}));
  CHECK(sweep<X, X, Of<1, B>>(
      [](Variables x) {
        detail::PendingSum<ShardOf<X>> pending;
        const auto sum = apply_below_types(detail::AddInNorm<Device, double, 3>{&pending}, x[0], x[1]);
        return apply_below_types(detail::NormFor<false, X>({}, pending), sum, x[2]);
      },
      operands));
  on_ranks(2, [&](World& world) {
    const auto x = leaf<X>(world, operands[0]), residual = leaf<X>(world, operands[1]);
    const nn::RmsNorm<Device, double, S0> rms(world.placement(), 4);
    const nn::LayerNorm<Device, double> layer(world.placement(), 4, {.bias = false});
    expect(compare(values_of(rms(x, residual).normalized), values_of(rms(x + residual))));
    expect(compare(values_of(layer(x, residual).normalized), values_of(layer(x + residual))));
  });
  CHECK(fails_with("input is [2, 3, 4], but its residual is [1, 3, 4]", 1, [](World& world) {
    const auto all = world.placement();
    add_rms_norm(zeros<X>(all, {2, 3, 4}), zeros<X>(all, {1, 3, 4}), ones<Of<1, B>>(all, {4}));
  }));
}

TEST_CASE("topk of long lines keeps ties in order, and ranks zeros, infinities and NaN") {
  on_ranks(1, [](World& world) {
    for (const auto [length, k] : {std::array<Index, 2>{1, 1}, {100, 100}, {2500, 1}, {2500, 1100}, {17000, 50}}) {
      Values x = integers({length, 2}, -300, 300);
      for (double& value : x.data)
        if (std::abs(value) > 297)
          value = std::array{not_a_number, -0.0, infinity, -infinity}[(&value - x.data.data()) / 2 % 4];
      for (const bool largest : {false, true}) {
        const auto best = topk<0>(make_tensor<Of<2, B>>(world.placement(), x), k, {.largest = largest});
        const Values got = values_of(best.indices);
        for (const Index line : {0, 1}) {
          std::vector<Index> order(length);
          std::iota(order.begin(), order.end(), 0);
          std::stable_sort(order.begin(), order.end(), [&](Index i, Index j) {
            const double low = x.data[2 * (largest ? j : i) + line], high = x.data[2 * (largest ? i : j) + line];
            return low < high || (std::isnan(high) && !std::isnan(low));
          });
          for (Index rank = 0; rank < k; ++rank) expect(got.data[2 * rank + line] == static_cast<double>(order[rank]));
        }
      }
    }
  });
}

TEST_CASE("an embedding's gradient adds up thousands of picks, in a split vocabulary") {
  on_ranks(2, [](World& world) {
    constexpr Index count = 2500, width = 24;
    Values tokens = integers({1, count}, 0, 99);
    for (double& token : tokens.data) token = std::floor(token * token / 100);  // Some are frequent, and some absent.
    const Values rows = exact({101, width}, 1), dy = integers({1, count, width}, -2, 2);
    Values y = dy, gradient{rows.shape, std::vector<double>(rows.data.size())};
    for (Index i = 0; i < count * width; ++i) {
      const Index at = static_cast<Index>(tokens.data[i / width]) * width + i % width;
      y.data[i] = rows.data[at];
      gradient.data[at] += dy.data[i];
    }
    const auto table = leaf<Of<2, S0, Half>>(world, rows);
    const auto picked = embedding(make_tensor<Of<2, B, Index>>(world.placement(), tokens), table);
    backward_from(picked, dy);
    expect(compare(values_of(picked), y));
    expect(compare(values_of(table.grad()), gradient));
  });
}

}  // namespace tessera::test::ops_long_rows
