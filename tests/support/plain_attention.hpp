#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include <tessera/device/attention.hpp>

// Cases for the kernels of attention on either device, and their results by plain loops.

namespace tessera::test {

struct AttentionCase {
  using Doubles = std::vector<double>;
  using Index = std::int64_t;
  static constexpr double never = -std::numeric_limits<double>::infinity();

  detail::AttentionShape shape;
  std::vector<Index> lengths{}, documents{}, offsets{};
  Shape<4> mask{0, 0, 0, 0}, bias{0, 0, 0, 0};  ///< All 0 for none.
  Index first_sample = 0;

  /// Multiples of 1/64 in [-1/2, 1/2), which every dtype holds.
  static Doubles numbers(Index count, unsigned seed) {
    std::minstd_rand engine(seed);
    Doubles values(static_cast<std::size_t>(count));
    for (double& value : values) value = static_cast<double>(engine() / 7 % 64) / 64 - 0.5;
    return values;
  }

  /// The query, the key, the value and `dy`.
  [[nodiscard]] std::array<Doubles, 4> inputs() const {
    const Index queries = shape.batch * shape.query_strides()[0], keys = shape.batch * shape.key_strides()[0];
    return {numbers(queries, 1), numbers(keys, 2), numbers(keys, 3), numbers(queries, 4)};
  }

  /// Besides single scores it hides query 1, and keys 0 to 69 and 130 to 519 of those that have more. It hides nothing
  /// else from 520 on.
  [[nodiscard]] Doubles mask_values() const {
    Doubles values = numbers(detail::Dims(mask).product(), 5);
    for (Index i = 0; i < std::ssize(values); ++i) {
      const Index key = i % mask[3], query = i / mask[3] % mask[2];
      const bool in_gap = (key < 70 && mask[3] > 70) || (key >= 130 && key < 520 && mask[3] > 520);
      values[i] = (query != 1 || mask[3] > 520) && !in_gap && (key >= 520 || values[i] > -0.3) ? 1 : 0;
    }
    return values;
  }

  /// It hides query 2.
  [[nodiscard]] Doubles bias_values() const {
    Doubles values = numbers(detail::Dims(bias).product(), 6);
    for (Index i = 0; i < std::ssize(values); ++i) values[i] = i / bias[3] % bias[2] == 2 ? never : 4 * values[i];
    return values;
  }

  template <class T>
  [[nodiscard]] detail::PerScore<T> per_score(const T* data, const Shape<4>& of) const {
    return of[0] > 0 ? detail::PerScore<T>::of(data, of, first_sample) : detail::PerScore<T>{};
  }

  [[nodiscard]] bool is_within_limits(Index sample, Index query, Index key) const {
    const Index position = query + (offsets.empty() ? 0 : offsets[sample]);
    if ((shape.causal && key > position) || (shape.window > 0 && std::abs(key - position) >= shape.window))
      return false;
    for (Index j = std::min(key, position); !documents.empty() && j < std::max(key, position); ++j)
      if (documents[sample * shape.keys + j] != documents[sample * shape.keys + j + 1]) return false;
    return lengths.empty() || key < lengths[sample];
  }

  /// The gradients of the query, the key and the value; `y`; and the gradient of the bias.
  [[nodiscard]] std::array<Doubles, 5> results(const std::array<Doubles, 4>& given) const {
    const auto& [q, k, v, dy] = given;
    const Doubles allowed = mask_values(), terms = bias_values();
    std::array<Doubles, 5> out{Doubles(q.size()), Doubles(k.size()), Doubles(k.size()), Doubles(q.size()),
                               Doubles(terms.size())};
    auto& [dq, dk, dv, y, dbias] = out;
    const detail::Dims of_query = shape.query_strides(), of_key = shape.key_strides();
    for (Index row = 0; row < shape.batch * shape.heads * shape.queries; ++row) {
      const Index i = row % shape.queries, head = row / shape.queries % shape.heads;
      const Index sample = row / shape.queries / shape.heads, query = detail::dot({sample, head, i, 0}, of_query);
      const Index first_key = detail::dot({sample, head / shape.group, 0, 0}, of_key);
      const auto in = [&](const Shape<4>& of, Index j) {
        return (((first_sample + sample) % of[0] * of[1] + head % of[1]) * of[2] + i % of[2]) * of[3] + j % of[3];
      };
      std::vector<Index> seen;
      for (Index j = 0; j < shape.keys; ++j)
        if (is_within_limits(sample, i, j) && (allowed.empty() || allowed[in(mask, j)] != 0) &&
            (terms.empty() || terms[in(bias, j)] != never))
          seen.push_back(j);
      Doubles weights(shape.keys), gains(shape.keys), dweights(shape.keys);
      double largest = never, total = 0, mean = 0;
      for (const Index j : seen) {
        const Index position =
            shape.dropout.first + sample * shape.dropout.batch_stride + (head * shape.queries + i) * shape.keys + j;
        gains[j] = shape.dropout.p == 0 || shape.dropout.draw.uniform<float>(position) >= shape.dropout.p
                       ? shape.dropout.gain()
                       : 0;
        weights[j] = terms.empty() ? 0 : terms[in(bias, j)];
        for (Index d = 0, key = first_key + j * of_key[2]; d < shape.depth; ++d) {
          weights[j] += shape.scale * q[query + d] * k[key + d];
          dweights[j] += gains[j] * dy[query + d] * v[key + d];
        }
        largest = std::max(largest, weights[j]);
      }
      for (const Index j : seen) total += weights[j] = std::exp(weights[j] - largest);
      for (const Index j : seen) mean += (weights[j] /= total) * dweights[j];
      for (const Index j : seen) {
        const double dscore = weights[j] * (dweights[j] - mean);
        if (!terms.empty()) dbias[in(bias, j)] += dscore;
        for (Index d = 0, key = first_key + j * of_key[2]; d < shape.depth; ++d) {
          y[query + d] += gains[j] * weights[j] * v[key + d];
          dv[key + d] += gains[j] * weights[j] * dy[query + d];
          dq[query + d] += shape.scale * dscore * k[key + d];
          dk[key + d] += shape.scale * dscore * q[query + d];
        }
      }
    }
    return out;
  }
};

/// Numbers tokens by documents of these lengths. Every other document has the same number.
inline std::vector<std::int64_t> documents_of(const std::vector<std::int64_t>& lengths) {
  std::vector<std::int64_t> numbers;
  for (std::size_t i = 0; i < lengths.size(); ++i) numbers.insert(numbers.end(), lengths[i], i % 2 == 0 ? 7 : -3);
  return numbers;
}

/// Each kind of mask and each way to broadcast, across the edges of blocks and tiles.
inline std::vector<AttentionCase> masked_attention_cases() {
  return {
      {.shape = {2, 2, 70, 70, 8, true, true, 0.7, {}, 2}, .lengths = {0, 66}},
      {.shape = {1, 1, 150, 150, 3, false, true, 1, {}, 1, 20}, .documents = documents_of({3, 97, 1, 49})},
      {.shape = {1, 2, 9, 140, 8, true, false, 1, {0.25, {7, 1}, 0, 2 * 9 * 140}, 1, 5}, .offsets = {126}},
      {.shape = {2, 2, 5, 90, 4, true, true, 1, {}, 2}, .offsets = {80, 0}},
      {.shape = {1, 1, 4, 800, 8, false, false, 1, {}}, .mask = {1, 1, 4, 800}, .bias = {1, 1, 1, 800}},
      {.shape = {5, 2, 9, 9, 8, true, false, 0.5, {}}, .mask = {2, 1, 9, 9}, .bias = {1, 2, 9, 9}, .first_sample = 1},
      {.shape = {3, 2, 67, 8, 2, true, false, 1, {}}, .mask = {1, 2, 67, 1}, .bias = {2, 1, 67, 8}, .first_sample = 3},
      {.shape = {2, 1, 70, 75, 1, true, false, 1, {}}, .mask = {2, 1, 1, 75}, .bias = {2, 1, 1, 75}}};
}

}  // namespace tessera::test
