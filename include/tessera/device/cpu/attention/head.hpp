#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cpu/attention/masks.hpp>
#include <tessera/device/cpu/attention/products.hpp>
#include <tessera/device/cpu/attention/rows.hpp>
#include <tessera/device/cpu/attention/tokens.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/key_spans.hpp>

namespace tessera::detail::attention {

/// What all threads know of one call. Statistics that are null are not wanted.
template <class T>
struct Problem {
  const AttentionShape& shape;
  const AttentionOperands<const T>& x;
  const AttentionMasking<T>& masking;
  Wide<T>* log_sums;
  Wide<T>* largest;
  KeySpans<Cpu> spans{shape, masking.limits};
  Dims of_query = shape.query_strides(), of_key = shape.key_strides(), of_result = shape.result_strides();

  template <class E>
  static TokenRows<E> rows(E* data, const Dims& strides, std::int64_t sample, std::int64_t head) {
    return {data + sample * strides[0] + head * strides[1], strides[2]};
  }
};

/// One thread's working memory, and its way through a head, as in FlashAttention-2 (Dao, 2023). Keys and values are
/// packed once. A block of scores stays in the cache from the product that makes it to those that use it.
template <class T>
class Head {
  using W = Wide<T>;
  using Panels = tiled::Panels<W>;
  static constexpr std::int64_t max_rows = 16 * tiled::tile_rows;

 public:
  /// Whole tiles. More rows reuse a block of keys more, but compute more scores that a causal mask hides.
  static std::int64_t rows_for(const AttentionShape& shape) {
    return shape.queries <= 64 ? shape.queries : (shape.keys < 1024 ? max_rows / 2 : max_rows);
  }

  Head(const Problem<T>& problem, bool backward)
      : problem_(problem),
        shape_(problem.shape),
        block_rows_(rows_for(shape_)),
        products_(shape_.depth),
        turned_keys_(products_.room(shape_.keys, true)),
        turned_values_(backward ? products_.room(shape_.keys, true) : 0),
        straight_(products_.room(shape_.keys, false)),
        packed_queries_(backward ? products_.room(block_rows_, false) : 0),
        packed_upstream_(backward ? products_.room(block_rows_, false) : 0),
        staged_(block_keys * shape_.depth),
        queries_(block_rows_ * shape_.depth),
        upstream_(backward ? block_rows_ * shape_.depth : 0),
        sums_(block_rows_ * shape_.depth),
        scores_((backward ? 2 : 1) * block_rows_ * score_stride) {}

  /// Computes every `parts`-th block of queries, from block `part` on.
  void forward(std::int64_t sample, std::int64_t head, std::int64_t part, std::int64_t parts, T* y) {
    begin_head(sample, head);
    const Panels keys = products_.panels(turned_keys_.data(), shape_.keys, true);
    const Panels values = products_.panels(straight_.data(), shape_.keys, false);
    pack(problem_.x.key, &keys, nullptr);
    pack(problem_.x.value, nullptr, &values);
    std::array<W, max_rows> largest, totals, factors;
    for (std::int64_t first = part * block_rows_; first < shape_.queries; first += parts * block_rows_) {
      ScoreRows<W> rows = begin_rows(first, largest.data(), totals.data());
      largest.fill(-std::numeric_limits<W>::infinity());
      totals.fill(0);
      bool has_sums = false;
      while (next_scores(rows, first, keys)) {
        run_streaming<WeighRows>(rows, factors.data());
        if (has_sums) copy_tokens<W, W>({dense(sums_), source(sums_), rows.count, shape_.depth, 1, factors.data()});
        products_.mix_keys(rows, rows.scores, values, sums_.data());
        has_sums = true;
      }
      for (std::int64_t row = 0; row < rows.count; ++row) {
        const W total = rows.totals[row];
        if (total == 0) std::fill_n(dense(sums_)[row], shape_.depth, W{});
        factors.data()[row] = total == 0 ? 0 : 1 / total;
        if (problem_.log_sums == nullptr) continue;
        problem_.log_sums[statistics(first + row)] = std::log(total);
        problem_.largest[statistics(first + row)] = rows.largest[row];
      }
      copy_tokens<T, W>(
          {own(y, problem_.of_result, first), source(sums_), rows.count, shape_.depth, 1, factors.data()});
    }
  }

  /// Writes the query's gradient. Adds to `dkey` and `dvalue` [keys, depth], and to all of `dbias` unless that is null.
  void backward(std::int64_t sample, std::int64_t head, const AttentionGradients<T>& given, W* dkey, W* dvalue,
                W* dbias) {
    begin_head(sample, head);
    const Panels keys = products_.panels(turned_keys_.data(), shape_.keys, true);
    const Panels values = products_.panels(turned_values_.data(), shape_.keys, true);
    const Panels straight_keys = products_.panels(straight_.data(), shape_.keys, false);
    const Panels queries = products_.panels(packed_queries_.data(), block_rows_, false);
    const Panels upstream = products_.panels(packed_upstream_.data(), block_rows_, false);
    pack(problem_.x.key, &keys, &straight_keys);
    pack(problem_.x.value, &values, nullptr);
    W* gradients = scores_.data() + block_rows_ * score_stride;
    std::array<W, max_rows> means;
    for (std::int64_t first = 0; first < shape_.queries; first += block_rows_) {
      ScoreRows<W> rows =
          begin_rows(first, problem_.largest + statistics(first), problem_.log_sums + statistics(first));
      copy_tokens<W, T>({dense(upstream_), own(given.dy, problem_.of_result, first), rows.count, shape_.depth});
      copy_tokens<W, T>({dense(staged_), own(given.y, problem_.of_result, first), rows.count, shape_.depth});
      run_streaming<DotTokens>(means.data(), upstream_.data(), staged_.data(), rows.count, shape_.depth);
      products_.pack(queries, {0, rows.count}, queries_.data(), false);
      products_.pack(upstream, {0, rows.count}, upstream_.data(), false);
      while (next_scores(rows, first, keys)) {
        products_.against_keys(rows, upstream_.data(), values, gradients);
        run_streaming<DifferentiateRows>(rows, gradients, means.data());
        if (dbias != nullptr)
          run_streaming<AddOverlay>(overlay(problem_.masking.bias, dbias, first, rows.keys.begin),
                                    Overlay<const W>{{gradients, score_stride}, 1}, rows.count, rows.keys.size());
        products_.mix_queries(rows, rows.scores, upstream, dvalue);
        products_.mix_queries(rows, gradients, queries, dkey);
        products_.mix_keys(rows, gradients, straight_keys, sums_.data());
      }
      copy_tokens<T, W>({own(given.dx.query, problem_.of_query, first), source(sums_), rows.count, shape_.depth,
                         static_cast<W>(shape_.scale)});
    }
  }

 private:
  [[nodiscard]] TokenRows<W> dense(const Scratch<Cpu, W>& room) const { return {room.data(), shape_.depth}; }
  [[nodiscard]] TokenRows<const W> source(const Scratch<Cpu, W>& room) const { return {room.data(), shape_.depth}; }

  template <class E>
  [[nodiscard]] TokenRows<E> own(E* data, const Dims& strides, std::int64_t first) const {
    return Problem<T>::rows(data, strides, sample_, head_).from(first);
  }

  [[nodiscard]] std::int64_t statistics(std::int64_t query) const {
    return (sample_ * shape_.heads + head_) * shape_.queries + query;
  }

  /// Of `data`, which lies as `term` does.
  template <class Term, class E>
  [[nodiscard]] Overlay<E> overlay(const Term& term, E* data, std::int64_t query, std::int64_t key) const {
    return {{data + term.offset(sample_, head_) + query * term.query_stride + key * term.key_stride, term.query_stride},
            term.key_stride};
  }

  static std::int64_t aligned(std::int64_t key) { return key - key % BlockProducts<W>::key_unit; }

  void begin_head(std::int64_t sample, std::int64_t head) {
    sample_ = sample;
    head_ = head;
    spans_ = problem_.spans.of(sample);
  }

  /// Packs the keys or values that any query may see, as either factor that is not null.
  void pack(const T* data, const Panels* transposed, const Panels* straight) {
    const TokenRows<const T> tokens = Problem<T>::rows(data, problem_.of_key, sample_, head_ / shape_.group);
    const Range all{aligned(spans_[0].begin), spans_[shape_.queries - 1].end};
    for (std::int64_t first = all.begin; first < all.end; first += block_keys) {
      const Range some = tiled::piece(all, first, block_keys);
      copy_tokens<W, T>({dense(staged_), tokens.from(first), some.size(), shape_.depth});
      if (transposed != nullptr) products_.pack(*transposed, some, staged_.data(), true);
      if (straight != nullptr) products_.pack(*straight, some, staged_.data(), false);
    }
  }

  /// Fetches a block of queries, times the scale, and clears their sums.
  ScoreRows<W> begin_rows(std::int64_t first, W* largest, W* totals) {
    const std::int64_t count = std::min(block_rows_, shape_.queries - first);
    copy_tokens<W, T>({dense(queries_), own(problem_.x.query, problem_.of_query, first), count, shape_.depth,
                       static_cast<W>(shape_.scale)});
    std::fill_n(sums_.data(), count * shape_.depth, W{});
    keys_left_ = {aligned(spans_[first].begin), spans_[first + count - 1].end};
    const std::int64_t position = shape_.dropout.first + sample_ * shape_.dropout.batch_stride +
                                  (head_ * shape_.all_queries() + first) * shape_.all_keys();
    return {&shape_, count, {}, spans_ + first, position, scores_.data(), largest, totals};
  }

  /// Moves `rows` on to the next block of keys that the masks leave them, and computes its scores.
  bool next_scores(ScoreRows<W>& rows, std::int64_t first, const Panels& keys) {
    const PerScore<bool>& mask = problem_.masking.mask;
    const PerScore<T>& bias = problem_.masking.bias;
    MaskSurvey survey{{0, 0}, true};
    while (survey.live.size() == 0) {
      if (keys_left_.begin >= keys_left_.end) return false;
      const Range block = tiled::piece(keys_left_, keys_left_.begin, block_keys);
      keys_left_.begin = block.end;
      survey.live = {0, block.size()};
      if (mask.data != nullptr)
        run_streaming<SurveyMask>(&survey, overlay(mask, mask.data, first, block.begin), rows.count, block.size());
      rows.keys = {block.begin + aligned(survey.live.begin), block.begin + survey.live.end};
    }
    products_.against_keys(rows, queries_.data(), keys, rows.scores);
    const TokenRows<W> scores{rows.scores, score_stride};
    if (bias.data != nullptr)
      run_streaming<AddOverlay>(Overlay<W>{scores, 1}, overlay(bias, bias.data, first, rows.keys.begin), rows.count,
                                rows.keys.size());
    if (!survey.is_clear)
      run_streaming<ApplyMask>(scores, overlay(mask, mask.data, first, rows.keys.begin), rows.count, rows.keys.size());
    return true;
  }

  const Problem<T>& problem_;
  const AttentionShape& shape_;
  std::int64_t block_rows_;
  BlockProducts<W> products_;
  Scratch<Cpu, W> turned_keys_, turned_values_, straight_, packed_queries_, packed_upstream_;
  Scratch<Cpu, W> staged_, queries_, upstream_, sums_, scores_;
  std::int64_t sample_ = 0;
  std::int64_t head_ = 0;
  const KeySpan* spans_ = nullptr;
  Range keys_left_{};
};

}  // namespace tessera::detail::attention
