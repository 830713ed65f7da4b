#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>

#include <tessera/core/shape.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/random_bits.hpp>
#include <tessera/device/loops/vector_math.hpp>

// What attention does between its products, a row of scores at a time. Rows have room to be read in whole registers.

namespace tessera::detail::attention {

/// The scores of some queries of one head, in rows `stride` apart.
template <class T>
struct ScoreRows {
  const AttentionShape* shape;
  Range queries;
  std::int64_t stride;
  std::int64_t position;  ///< Of the head's first weight, for dropout.
  T* scores;
  T* gradients;  ///< Of the weights that dropout leaves; null in forward.
  T* gains;      ///< Room for one row.
};

/// Sets `gains` to the dropout's gain or 0, for `count` weights from `position` on. It compares as `dropout` does.
template <class T>
void draw_gains(T* gains, const AttentionDropout& dropout, std::int64_t position, std::int64_t count) {
  const auto p = static_cast<float>(dropout.p);
  const auto gain = static_cast<T>(dropout.gain());
  RandomBits bits;
  const std::int64_t step = std::ssize(bits);
  for (std::int64_t first = -(position % 2); first < count; first += step) {
    draw_bits(bits, dropout.draw, position + first);
    for (std::int64_t i = std::max<std::int64_t>(first, 0); i < std::min(first + step, count); ++i) {
      const auto digits = static_cast<std::int32_t>(bits[static_cast<std::size_t>(i - first)] >> 40U);
      gains[i] = gain * static_cast<T>(static_cast<float>(digits) * 0x1p-24F >= p);
    }
  }
}

/// Turns scores into the weights that dropout leaves, and the gradients of those into the gradients of the scores.
/// Both are 0 for keys that a query does not see.
struct WeighRows {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(const ScoreRows<T>& rows) {
    using V = Vector<T, Bytes>;
    const AttentionShape& shape = *rows.shape;
    const bool drops = shape.dropout.p > 0;
    const std::int64_t columns = round_up(shape.keys_seen(rows.queries.end), lanes<V>);
    for (std::int64_t query = rows.queries.begin; query < rows.queries.end; ++query) {
      const std::int64_t seen = shape.keys_seen(query + 1);
      const std::int64_t count = round_up(seen, lanes<V>);
      const std::int64_t offset = (query - rows.queries.begin) * rows.stride;
      T* weights = rows.scores + offset;
      mask<V>(weights, seen, columns, -std::numeric_limits<T>::infinity());
      softmax<V>(weights, count, static_cast<T>(shape.scale));
      if (drops) draw_gains(rows.gains, shape.dropout, rows.position + query * shape.keys, count);
      if (rows.gradients != nullptr) {
        T* gradients = rows.gradients + offset;
        mask<V>(gradients, seen, columns, T{});
        if (drops) multiply<V>(gradients, rows.gains, count);
        softmax_gradient<V>(gradients, weights, count, static_cast<T>(shape.scale));
      }
      if (drops) multiply<V>(weights, rows.gains, count);
    }
  }

 private:
  template <class V>
  static constexpr std::int64_t lanes = sizeof(V) / sizeof(V{}[0]);

  /// Puts `filler` in the rest of the register where the `seen` keys end, and zeros from there on.
  template <class V, class T>
  [[gnu::always_inline]] static void mask(T* row, std::int64_t seen, std::int64_t columns, T filler) {
    std::int64_t j = seen;
    for (; j % lanes<V> != 0; ++j) row[j] = filler;
    for (; j < columns; j += lanes<V>) store(row + j, V{});
  }

  template <class V, class T>
  [[gnu::always_inline]] static void softmax(T* row, std::int64_t count, T scale) {
    V x, tops, largest, factor, sums{};
    load(tops, row);
    for (std::int64_t j = lanes<V>; j < count; j += lanes<V>) load(x, row + j), tops = x > tops ? x : tops;
    T top = tops[0];
    for (int lane = 1; lane < lanes<V>; ++lane) top = std::max(top, T{tops[lane]});
    fill_lanes(largest, top);
    fill_lanes(factor, scale);
    for (std::int64_t j = 0; j < count; j += lanes<V>) {
      load(x, row + j);
      exp_nonpositive(x, (x - largest) * factor);
      store(row + j, x);
      sums += x;
    }
    fill_lanes(factor, 1 / sum_of_lanes<T>(sums));
    for (std::int64_t j = 0; j < count; j += lanes<V>) load(x, row + j), store(row + j, x * factor);
  }

  template <class V, class T>
  [[gnu::always_inline]] static void softmax_gradient(T* row, const T* weights, std::int64_t count, T scale) {
    V g, weight, mean, factor, sums{};
    for (std::int64_t j = 0; j < count; j += lanes<V>) load(g, row + j), load(weight, weights + j), sums += g * weight;
    fill_lanes(mean, sum_of_lanes<T>(sums));
    fill_lanes(factor, scale);
    for (std::int64_t j = 0; j < count; j += lanes<V>)
      load(g, row + j), load(weight, weights + j), store(row + j, (g - mean) * weight * factor);
  }

  template <class V, class T>
  [[gnu::always_inline]] static void multiply(T* row, const T* gains, std::int64_t count) {
    V x, gain;
    for (std::int64_t j = 0; j < count; j += lanes<V>)
      load(x, row + j), load(gain, gains + j), store(row + j, x * gain);
  }
};

}  // namespace tessera::detail::attention
