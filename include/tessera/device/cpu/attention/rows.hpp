#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>

#include <tessera/core/shape.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cpu/attention/masks.hpp>
#include <tessera/device/cpu/attention/tokens.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/loops/random_bits.hpp>
#include <tessera/device/key_spans.hpp>
#include <tessera/device/loops/vector_math.hpp>

// What attention does between its products, a row of scores at a time. Rows have room to be read in whole registers.

namespace tessera::detail::attention {

/// Between the rows of a block of scores. The spare line keeps a column from falling into few cache sets.
inline constexpr std::int64_t score_stride = block_keys + 16;

/// A block of scores, with their scale, bias and boolean mask.
template <class T>
struct ScoreRows {
  const AttentionShape* shape;
  std::int64_t count;
  Range keys;
  const KeySpan* spans;   ///< Of each row, or null if all see all the `keys`.
  std::int64_t position;  ///< For dropout, of the first row's weight for key 0.
  T* scores;
  T* largest;  ///< Of each row.
  T* totals;   ///< Of each row: in forward its sum of exp(score - largest) so far, and in backward the log of that.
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

template <class T, int Bytes>
struct RowSteps {
  using V = Vector<T, Bytes>;
  static constexpr std::int64_t lanes = Bytes / sizeof(T);
  static constexpr T never = -std::numeric_limits<T>::infinity();

  /// The whole registers that hold the keys which a row sees. It hides the other keys in them.
  [[gnu::always_inline]] static Range confine(const ScoreRows<T>& rows, std::int64_t row) {
    Range seen{0, rows.keys.size()};
    if (rows.spans != nullptr)
      seen = {std::max<std::int64_t>(rows.spans[row].begin - rows.keys.begin, 0),
              std::min(rows.spans[row].end - rows.keys.begin, seen.end)};
    if (seen.end <= seen.begin) return {0, 0};
    const Range whole{seen.begin / lanes * lanes, round_up(seen.end, lanes)};
    T* scores = rows.scores + row * score_stride;
    V x, index{}, limit, hidden;
    for (int lane = 0; lane < lanes; ++lane) index[lane] = static_cast<T>(lane);
    fill_lanes(hidden, never);
    fill_lanes(limit, static_cast<T>(seen.begin - whole.begin));
    load(x, scores + whole.begin), store(scores + whole.begin, index < limit ? hidden : x);
    fill_lanes(limit, static_cast<T>(seen.end + lanes - whole.end));
    load(x, scores + whole.end - lanes), store(scores + whole.end - lanes, index < limit ? x : hidden);
    return whole;
  }

  [[gnu::always_inline]] static void clear_around(T* row, Range kept, std::int64_t count) {
    for (std::int64_t j = 0; j < kept.begin; j += lanes) store(row + j, V{});
    for (std::int64_t j = kept.end; j < count; j += lanes) store(row + j, V{});
  }

  /// Sets `gains`, which is indexed as the row is.
  [[gnu::always_inline]] static void draw(T* gains, const ScoreRows<T>& rows, std::int64_t row, Range seen) {
    draw_gains(gains + seen.begin, rows.shape->dropout,
               rows.position + row * rows.shape->all_keys() + rows.keys.begin + seen.begin, seen.size());
  }

  [[gnu::always_inline]] static void multiply(T* row, const T* gains, Range seen) {
    V x, gain;
    for (std::int64_t j = seen.begin; j < seen.end; j += lanes)
      load(x, row + j), load(gain, gains + j), store(row + j, x * gain);
  }
};

/// One step of a softmax whose keys come in blocks. It turns scores into exp(score - largest) after dropout, and brings
/// the largest and the totals up to date. `decays` gets the factor for what each row has summed before.
struct WeighRows {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(const ScoreRows<T>& given, T* decays) {
    using Steps = RowSteps<T, Bytes>;
    constexpr std::int64_t lanes = Steps::lanes;
    const ScoreRows<T> rows = given;
    for (std::int64_t row = 0; row < rows.count; ++row) {
      const Range seen = Steps::confine(rows, row);
      T* scores = rows.scores + row * score_stride;
      const T before = rows.largest[row];
      Vector<T, Bytes> x, tops, shift, sums{};
      fill_lanes(tops, before);
      for (std::int64_t j = seen.begin; j < seen.end; j += lanes) load(x, scores + j), tops = x > tops ? x : tops;
      T top = tops[0];
      for (int lane = 1; lane < lanes; ++lane) top = std::max(top, T{tops[lane]});
      fill_lanes(shift, top == Steps::never ? T{} : top);
      for (std::int64_t j = seen.begin; j < seen.end; j += lanes) {
        load(x, scores + j);
        exp_nonpositive(x, x - shift);
        store(scores + j, x);
        sums += x;
      }
      Steps::clear_around(scores, seen, rows.keys.size());
      decays[row] = top == before || before == Steps::never ? T{1} : std::exp(before - top);
      rows.largest[row] = top;
      rows.totals[row] = rows.totals[row] * decays[row] + sum_of_lanes<T>(sums);
      if (rows.shape->dropout.p == 0) continue;
      std::array<T, block_keys> gains;
      Steps::draw(gains.data(), rows, row, seen);
      Steps::multiply(scores, gains.data(), seen);
    }
  }
};

/// Turns scores into the weights that dropout leaves, and the `gradients` of those into the gradients of the scores.
/// `means` has each row's dot product of the result and its gradient.
struct DifferentiateRows {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(const ScoreRows<T>& given, T* gradients, const T* means) {
    using Steps = RowSteps<T, Bytes>;
    const ScoreRows<T> rows = given;
    const bool drops = rows.shape->dropout.p > 0;
    std::array<T, block_keys> gains;
    for (std::int64_t row = 0; row < rows.count; ++row, gradients += score_stride) {
      const Range seen = rows.totals[row] == Steps::never ? Range{0, 0} : Steps::confine(rows, row);
      T* scores = rows.scores + row * score_stride;
      if (drops) Steps::draw(gains.data(), rows, row, seen), Steps::multiply(gradients, gains.data(), seen);
      Vector<T, Bytes> x, gradient, shift, log_sum, mean;
      fill_lanes(shift, rows.largest[row]), fill_lanes(log_sum, rows.totals[row]), fill_lanes(mean, means[row]);
      for (std::int64_t j = seen.begin; j < seen.end; j += Steps::lanes) {
        load(x, scores + j), load(gradient, gradients + j);
        exp_nonpositive(x, (x - shift) - log_sum);
        store(scores + j, x), store(gradients + j, (gradient - mean) * x);
      }
      if (drops) Steps::multiply(scores, gains.data(), seen);
      Steps::clear_around(scores, seen, rows.keys.size());
      Steps::clear_around(gradients, seen, rows.keys.size());
    }
  }
};

}  // namespace tessera::detail::attention
