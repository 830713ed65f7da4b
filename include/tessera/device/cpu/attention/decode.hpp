#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <utility>

#include <tessera/core/dtype.hpp>
#include <tessera/device/cpu/attention/head.hpp>
#include <tessera/device/cpu/attention/masks.hpp>
#include <tessera/device/cpu/attention/rows.hpp>
#include <tessera/device/cpu/attention/tokens.hpp>
#include <tessera/device/cpu/loops/pack.hpp>
#include <tessera/device/cpu/runtime.hpp>
#include <tessera/device/loops/prefetch.hpp>

// One query for each head, as in generating text. Packing would cost more than the products, so keys and values are
// read where they lie, once for all the heads that share them. Threads take stretches of keys, and the results are
// merged in order, so they do not depend on the number of threads.

#ifdef __CUDACC__  // nvcc hands `GCC unroll` to the host's compiler, but warns that it does not know it.
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1675
#endif

namespace tessera::detail::attention {

/// Some keys or values of one head, and up to `max_heads` of the query's heads that share it.
template <class T>
struct Stretch {
  static constexpr std::int64_t max_heads = 3;  ///< Their sums fill 12 of 16 registers.

  TokenRows<const T> tokens;
  std::int64_t ahead;  ///< From the first token to as many dense elements, which it fetches for the next stretch.
  std::int64_t count;
  std::int64_t depth;
  std::int64_t heads;
  Wide<T>* per_head;  ///< [heads, depth]: the queries, in the order of `load_pair`, or the results.
  Wide<T>* scores;
};

/// Reads two registers' worth. Of `BFloat16` they are the even and the odd elements, which takes no shuffle.
template <class V, class T>
[[gnu::always_inline]] inline void load_pair(V& first, V& second, const T* from) {
  constexpr int lanes = sizeof(V) / sizeof(Wide<T>);
  if constexpr (std::same_as<T, BFloat16>) {
    Vector<std::uint32_t, sizeof(V)> bits;
    load(bits, reinterpret_cast<const std::uint32_t*>(from));
    first = reinterpret_cast<V>(bits << 16U), second = reinterpret_cast<V>(bits & 0xffff0000U);
  } else {
    load_wide<lanes>(first, from), load_wide<lanes>(second, from + lanes);
  }
}

/// Writes the queries of a stretch: its tokens times `scale`.
struct ArrangeQueries {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(const Stretch<T>& queries, Wide<T> scale) {
    constexpr std::int64_t lanes = Bytes / sizeof(Wide<T>);
    Vector<Wide<T>, Bytes> first, second;
    for (std::int64_t head = 0; head < queries.count; ++head) {
      for (std::int64_t j = 0; j < queries.depth; j += 2 * lanes) {
        Wide<T>* to = queries.per_head + head * queries.depth + j;
        load_pair(first, second, queries.tokens[head] + j);
        store(to, first * scale), store(to + lanes, second * scale);
      }
    }
  }
};

/// The scores of a stretch of keys, or if `Mixes` the weighted sums of a stretch of values.
template <bool Mixes>
struct WalkStretch {
  template <int Bytes, class T>
  [[gnu::always_inline]] static void run(const Stretch<T>& stretch) {
    if (stretch.heads == 3) return walk<Bytes, 3>(stretch);
    if (stretch.heads == 2) return walk<Bytes, 2>(stretch);
    walk<Bytes, 1>(stretch);
  }

 private:
  // NOLINTBEGIN(*-avoid-c-arrays): std::array drops the vector attribute.
  template <int Bytes, int Heads, class T>
  [[gnu::always_inline]] static void walk(const Stretch<T> at) {
    using W = Wide<T>;
    using V = Vector<W, Bytes>;
    constexpr std::int64_t lanes = Bytes / sizeof(W);
    V first, second;
    std::int64_t ahead = at.ahead;
    if constexpr (Mixes) {
      for (std::int64_t j = 0; j < at.depth; j += 4 * lanes) {
        V sums[Heads][4] = {};
        for (std::int64_t key = 0; key < at.count; ++key) {
#pragma GCC unroll 2
          for (int pair = 0; pair < 2; ++pair, ahead += 2 * lanes) {
            const T* from = at.tokens[key] + j + 2 * pair * lanes;
            if (pair == 0 || !Narrow<T>) prefetch<2>(at.tokens.first, ahead);
            load_pair(first, second, from);
#pragma GCC unroll 3
            for (int head = 0; head < Heads; ++head) {
              const W weight = at.scores[head * score_stride + key];
              sums[head][2 * pair] += weight * first, sums[head][2 * pair + 1] += weight * second;
            }
          }
        }
#pragma GCC unroll 6
        for (int i = 0; i < 2 * Heads; ++i)
          store_pair<T>(at.per_head + i / 2 * at.depth + j + i % 2 * 2 * lanes, sums[i / 2][i % 2 * 2],
                        sums[i / 2][i % 2 * 2 + 1]);
      }
    } else {
      for (std::int64_t key = 0; key < at.count; key += 4) {
        V sums[Heads][4] = {};
#pragma GCC unroll 2
        for (int two = 0; two < 4; two += 2) {
          const T* rows[2] = {at.tokens[std::min(key + two, at.count - 1)],
                              at.tokens[std::min(key + two + 1, at.count - 1)]};
          for (std::int64_t j = 0; j < at.depth; j += 2 * lanes) {
#pragma GCC unroll 2
            for (int i = 0; i < 2; ++i, ahead += 2 * lanes) {
              if (i == 0 || !Narrow<T>) prefetch<2>(at.tokens.first, ahead);
              load_pair(first, second, rows[i] + j);
#pragma GCC unroll 3
              for (int head = 0; head < Heads; ++head) {
                V query;
                load(query, at.per_head + head * at.depth + j), sums[head][two + i] += query * first;
                load(query, at.per_head + head * at.depth + j + lanes), sums[head][two + i] += query * second;
              }
            }
          }
        }
#pragma GCC unroll 3
        for (int head = 0; head < Heads; ++head) store_totals(at.scores + head * score_stride + key, sums[head]);
      }
    }
  }

  /// Writes the sum of the lanes of each of four registers.
  template <class W, class V>
  [[gnu::always_inline]] static void store_totals(W* to, const V (&x)[4]) {
    if constexpr (sizeof(V) == 8 * sizeof(W)) {
      const V ab = __builtin_shufflevector(x[0], x[1], 0, 8, 1, 9, 4, 12, 5, 13) +
                   __builtin_shufflevector(x[0], x[1], 2, 10, 3, 11, 6, 14, 7, 15);
      const V cd = __builtin_shufflevector(x[2], x[3], 0, 8, 1, 9, 4, 12, 5, 13) +
                   __builtin_shufflevector(x[2], x[3], 2, 10, 3, 11, 6, 14, 7, 15);
      const V all = __builtin_shufflevector(ab, cd, 0, 1, 8, 9, 4, 5, 12, 13) +
                    __builtin_shufflevector(ab, cd, 2, 3, 10, 11, 6, 7, 14, 15);
      store(to, __builtin_shufflevector(all, all, 0, 1, 2, 3) + __builtin_shufflevector(all, all, 4, 5, 6, 7));
    } else {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) to[i] = sum_of_lanes<W>(x[i]);
    }
  }
  // NOLINTEND(*-avoid-c-arrays)

  /// Writes what is in the order of `load_pair` in plain order.
  template <class T, class V>
  [[gnu::always_inline]] static void store_pair(Wide<T>* to, const V& first, const V& second) {
    constexpr int lanes = sizeof(V) / sizeof(Wide<T>);
    if constexpr (!std::same_as<T, BFloat16>) {
      store(to, first), store(to + lanes, second);
    } else if constexpr (lanes == 8) {
      store(to, __builtin_shufflevector(first, second, 0, 8, 1, 9, 2, 10, 3, 11));
      store(to + lanes, __builtin_shufflevector(first, second, 4, 12, 5, 13, 6, 14, 7, 15));
    } else {
      store(to, __builtin_shufflevector(first, second, 0, 4, 1, 5));
      store(to + lanes, __builtin_shufflevector(first, second, 2, 6, 3, 7));
    }
  }
};

/// The whole forward pass, without statistics.
template <class T>
class Decoder {
  using W = Wide<T>;
  static constexpr std::int64_t stretch_keys = 64;
  static constexpr W never = -std::numeric_limits<W>::infinity();

 public:
  static bool suits(const AttentionShape& shape) {
    return shape.queries == 1 && shape.depth % 32 == 0 && shape.dropout.p == 0;
  }

  explicit Decoder(const Problem<T>& problem)
      : problem_(problem),
        shape_(problem.shape),
        stretches_(most_stretches(problem)),
        queries_(shape_.batch * shape_.heads * shape_.depth),
        sums_(shape_.batch * stretches_ * shape_.heads * shape_.depth),
        largest_(shape_.batch * stretches_ * shape_.heads),
        totals_(shape_.batch * stretches_ * shape_.heads) {}

  void run(T* y) const {
    for (std::int64_t sample = 0; sample < shape_.batch; ++sample)
      run_streaming<ArrangeQueries>(Stretch<T>{{problem_.x.query + sample * problem_.of_query[0], problem_.of_query[1]},
                                               0,
                                               shape_.heads,
                                               shape_.depth,
                                               0,
                                               query(sample, 0),
                                               nullptr},
                                    static_cast<W>(shape_.scale));
    const std::int64_t count = shape_.batch * stretches_;
    const std::int64_t parts = std::min(shape_.key_heads(), ceil_div(4 * thread_count() - 3, count));
    parallel_tasks(count * parts, [&](std::int64_t task, int /*thread*/) {
      attend(task / parts, balanced_part({0, shape_.key_heads()}, parts, task % parts));
    });
    parallel_for(shape_.batch * shape_.heads, ceil_div(1 << 14, stretches_ * shape_.depth), [&](Range heads) {
      for (std::int64_t i = heads.begin; i < heads.end; ++i) merge(i / shape_.heads, i % shape_.heads, y);
    });
  }

 private:
  static std::int64_t most_stretches(const Problem<T>& problem) {
    std::int32_t keys = 1;
    for (std::int64_t sample = 0; sample < problem.shape.batch; ++sample)
      keys = std::max(keys, problem.spans.of(sample)->end - problem.spans.of(sample)->begin);
    return ceil_div(keys, stretch_keys);
  }

  [[nodiscard]] W* query(std::int64_t sample, std::int64_t head) const {
    return queries_.data() + (sample * shape_.heads + head) * shape_.depth;
  }

  /// Stretch `index` of those of all samples.
  void attend(std::int64_t index, Range key_heads) const {
    const std::int64_t sample = index / stretches_;
    const KeySpan span = *problem_.spans.of(sample);
    const Range keys = tiled::piece({0, span.end}, span.begin + index % stretches_ * stretch_keys, stretch_keys);
    const auto tokens = [&](const T* data, std::int64_t head) {
      return Problem<T>::rows(data, problem_.of_key, sample, head).from(keys.begin);
    };
    const Range all{index * shape_.heads + key_heads.begin * shape_.group,
                    index * shape_.heads + key_heads.end * shape_.group};
    std::fill_n(largest_.data() + all.begin, all.size(), never);
    std::fill_n(totals_.data() + all.begin, all.size(), W{});
    if (keys.size() <= 0) return;

    std::array<W, Stretch<T>::max_heads * score_stride> scores;
    std::array<W, Stretch<T>::max_heads> decays;
    const std::int64_t turns = ceil_div(shape_.group, Stretch<T>::max_heads);
    for (std::int64_t shared = key_heads.begin; shared < key_heads.end; ++shared) {
      const TokenRows<const T> key = tokens(problem_.x.key, shared), value = tokens(problem_.x.value, shared);
      // Memory is fastest in order. So where heads lie side by side, each fetches a run of the next stretch of all.
      const std::int64_t share = shape_.tokens_first ? shared * (stretch_keys - 1) * shape_.depth : 0;
      const std::int64_t ahead = share + (keys.end < span.end ? stretch_keys * key.stride : 0);
      for (std::int64_t turn = 0; turn < turns; ++turn) {
        const Range heads = balanced_part({shared * shape_.group, (shared + 1) * shape_.group}, turns, turn);
        const std::int64_t at = index * shape_.heads + heads.begin;
        run_streaming<WalkStretch<false>>(
            Stretch<T>{key, ahead, keys.size(), shape_.depth, heads.size(), query(sample, heads.begin), scores.data()});
        apply_masks(sample, heads, keys, scores.data());
        run_streaming<WeighRows>(ScoreRows<W>{&shape_, heads.size(), keys, nullptr, 0, scores.data(),
                                              largest_.data() + at, totals_.data() + at},
                                 decays.data());
        run_streaming<WalkStretch<true>>(Stretch<T>{value, ahead, keys.size(), shape_.depth, heads.size(),
                                                    sums_.data() + at * shape_.depth, scores.data()});
      }
    }
  }

  void apply_masks(std::int64_t sample, Range heads, Range keys, W* first) const {
    const auto overlay = [&]<class E>(const PerScore<E>& term) {
      return Overlay<const E>{
          {term.data + term.offset(sample, heads.begin) + keys.begin * term.key_stride, term.head_stride},
          term.key_stride};
    };
    const auto& [limits, mask, bias] = problem_.masking;
    const TokenRows<W> scores{first, score_stride};
    if (bias.data != nullptr)
      run_streaming<AddOverlay>(Overlay<W>{scores, 1}, overlay(bias), heads.size(), keys.size());
    if (mask.data != nullptr) run_streaming<ApplyMask>(scores, overlay(mask), heads.size(), keys.size());
  }

  /// It sums in the place of the query.
  void merge(std::int64_t sample, std::int64_t head, T* y) const {
    const Range all{sample * stretches_ * shape_.heads + head, (sample + 1) * stretches_ * shape_.heads};
    W top = never, total = 0;
    for (std::int64_t at = all.begin; at < all.end; at += shape_.heads) top = std::max(top, largest_.data()[at]);
    W* result = query(sample, head);
    std::fill_n(result, shape_.depth, W{});
    for (std::int64_t at = all.begin; at < all.end; at += shape_.heads) {
      if (totals_.data()[at] == 0) continue;
      const W share = std::exp(largest_.data()[at] - top);
      total += share * totals_.data()[at];
      for (std::int64_t j = 0; j < shape_.depth; j += 16 / sizeof(W)) {
        Vector<W, 16> sum, term;
        load(sum, result + j), load(term, sums_.data() + at * shape_.depth + j), store(result + j, sum + share * term);
      }
    }
    copy_tokens<T, W>({Problem<T>::rows(y, problem_.of_result, sample, head),
                       {result, 0},
                       1,
                       shape_.depth,
                       total == 0 ? 0 : 1 / total});
  }

  const Problem<T>& problem_;
  const AttentionShape& shape_;
  std::int64_t stretches_;
  Scratch<Cpu, W> queries_, sums_, largest_, totals_;
};

}  // namespace tessera::detail::attention

#ifdef __CUDACC__
#pragma nv_diagnostic pop
#endif
