#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/cuda/attention/work.hpp>
#include <tessera/device/cuda/block.hpp>

namespace tessera::detail {

/// What the three kernels of backward share. `means` has each query's dot product of `y` and `dy`: the first kernel
/// writes it, and the others read it.
template <class T>
struct BackwardWork : AttentionWork<T> {
  using Work = AttentionWork<T>;
  using W = Wide<T>;
  using Corner = typename Work::Corner;
  using Patch = typename Work::Patch;
  using Work::patch, Work::tile, Work::row, Work::column;

  const T* dy;
  const W* log_sums;
  const W* largest;
  W* means;

  /// Finds a tile's weights after dropout and the gradients of its scores, with the keys as rows if `ByKeys`. It takes
  /// `own_means` unless that is null. Returns where the keys in use end, or 0 for a tile that the masks rule out.
  template <bool ByKeys>
  TESSERA_DEVICE int differentiate(ThreadBlock block, typename Work::Shared& shared, const Corner& at,
                                   const std::array<W, patch>* own_means, Patch& scores, Patch& gradients) const {
    const Work& work = *this;
    const KeySpan reach = work.reach(at.sample, at.query);
    if (reach.begin >= at.key + tile || reach.end <= at.key) return 0;
    const Corner own{at.sample, at.head, at.query + (ByKeys ? column(block) : row(block)),
                     at.key + (ByKeys ? row(block) : column(block))};
    const unsigned bits = work.visible(own);
    if (!work.is_live(block, bits)) return 0;
    const auto query = work.query_rows(work.x.query, work.of_query, at), key = work.key_rows(work.x.key, at, reach.end);
    scores = work.dots(block, shared, ByKeys ? key : query, ByKeys ? query : key);
    const auto upstream = work.query_rows(dy, work.of_result, at), value = work.key_rows(work.x.value, at, reach.end);
    gradients = work.dots(block, shared, ByKeys ? value : upstream, ByKeys ? upstream : value);
    work.template finish_scores<ByKeys>(own, bits, scores);
    TESSERA_UNROLL
    for (int q = 0; q < patch; ++q) {
      const std::int64_t index = work.statistics(at.sample, at.head, own.query + q < work.queries ? own.query + q : 0);
      const W log_sum = log_sums[index], shift = largest != nullptr ? largest[index] : W{0};
      const W mean = own_means != nullptr ? (*own_means)[q] : means[index];
      TESSERA_UNROLL
      for (int k = 0; k < patch; ++k) {
        W& score = ByKeys ? scores[k][q] : scores[q][k];
        W& gradient = ByKeys ? gradients[k][q] : gradients[q][k];
        if (Work::sees(bits, q, k) && log_sum != Work::never) {
          const W weight = std::exp((score - shift) - log_sum), factor = work.kept(own, q, k);
          score = weight * factor;
          gradient = weight * (gradient * factor - mean);
        } else {
          score = gradient = 0;
        }
      }
    }
    return reach.end;
  }

  TESSERA_DEVICE void apply_scale(Patch& sums) const {
    TESSERA_UNROLL
    for (int i = 0; i < patch * patch; ++i) sums[i / patch][i % patch] *= this->scale;
  }
};

template <class T>
struct AttendQueryGradient : BackwardWork<T> {
  using Work = BackwardWork<T>;
  using W = Wide<T>;
  using Work::patch, Work::side, Work::tile, Work::row, Work::column;

  const T* y;
  T* dquery;

  TESSERA_DEVICE void operator()(ThreadBlock block, typename Work::Shared& shared) const {
    const Work& work = *this;
    const auto place = work.place(block, false);
    const auto [sample, head, token, feature] = place;
    const std::array<W, patch> own_means = find_means(block, place);
    const KeySpan reach = work.reach(sample, token);
    typename Work::Patch sums{}, weights, dscores;
    TESSERA_ROLLED
    for (typename Work::Corner at{sample, head, token, reach.begin / tile * tile}; at.key < reach.end; at.key += tile)
      if (work.template differentiate<false>(block, shared, at, &own_means, weights, dscores) > 0)
        work.mix(block, shared, dscores, work.key_rows(work.x.key, at, reach.end), feature, sums);
    work.apply_scale(sums);
    work.store(block, sums, dquery + work.of_query.at(sample, head, token), work.of_query.token,
               Work::within_tile(work.queries - token), feature);
  }

  [[nodiscard]] TESSERA_DEVICE std::array<W, patch> find_means(ThreadBlock block,
                                                               const typename Work::Place& place) const {
    constexpr int width = vector_width<T>;
    const Work& work = *this;
    const typename Work::Corner at{place.sample, place.head, place.token, 0};
    const auto results = work.query_rows(y, work.of_result, at),
               upstream = work.query_rows(work.dy, work.of_result, at);
    std::array<W, patch> found;
    TESSERA_UNROLL
    for (int i = 0; i < patch; ++i) {
      const int token = row(block) + i;
      W sum = 0;
      TESSERA_ROLLED
      for (std::int64_t feature = block.thread() % side * width; feature < work.depth; feature += side * width) {
        const std::array<W, width> left = work.read(results, token, feature),
                                   right = work.read(upstream, token, feature);
        TESSERA_UNROLL
        for (int lane = 0; lane < width; ++lane) sum += left[lane] * right[lane];
      }
      found[i] = block.sum(sum, side);
      if (token < results.count && place.feature == 0 && column(block) == 0)
        work.means[work.statistics(at.sample, at.head, at.query + token)] = found[i];
    }
    return found;
  }
};

/// The gradients of the key and the value, from all the query's heads that share them.
template <class T>
struct AttendKeyGradient : BackwardWork<T> {
  using Work = BackwardWork<T>;
  using Work::tile;

  T* dkey;
  T* dvalue;

  TESSERA_DEVICE void operator()(ThreadBlock block, typename Work::Shared& shared) const {
    const Work& work = *this;
    const auto [sample, head, token, feature] = work.place(block, true);
    typename Work::Patch of_key{}, of_value{}, weights, dscores;
    TESSERA_ROLLED
    for (typename Work::Corner at{sample, head * work.group, 0, token}; at.head < (head + 1) * work.group; ++at.head) {
      TESSERA_ROLLED
      for (at.query = work.causal && work.spans == nullptr ? token : 0; at.query < work.queries; at.query += tile) {
        if (work.template differentiate<true>(block, shared, at, nullptr, weights, dscores) == 0) continue;
        work.mix(block, shared, weights, work.query_rows(work.dy, work.of_result, at), feature, of_value);
        work.mix(block, shared, dscores, work.query_rows(work.x.query, work.of_query, at), feature, of_key);
      }
    }
    work.apply_scale(of_key);
    const std::int64_t start = work.of_key.at(sample, head, token);
    const int count = Work::within_tile(work.keys - token);
    work.store(block, of_key, dkey + start, work.of_key.token, count, feature);
    work.store(block, of_value, dvalue + start, work.of_key.token, count, feature);
  }
};

/// Sums of the scores' gradients, [parts, the bias's samples, its heads, rows, columns], whose own sum is the bias's
/// gradient. A part has some of the samples that share a bias. Where queries or keys share it, their tiles lie on one
/// another.
template <class T>
struct AttendBiasGradient : BackwardWork<T> {
  using Work = BackwardWork<T>;
  using W = Wide<T>;
  using Work::patch, Work::tile, Work::row, Work::column, Work::tiles_of;

  W* sums;
  int parts, bias_heads, rows, columns;

  [[nodiscard]] std::int64_t blocks_of_part() const {
    return this->bias.samples * bias_heads * tiles_of(rows) * tiles_of(columns);
  }

  TESSERA_DEVICE void operator()(ThreadBlock block, typename Work::Shared& shared) const {
    const Work& work = *this;
    const int index = static_cast<int>(block.index()), samples = static_cast<int>(work.bias.samples);
    const int across = tiles_of(columns), down = tiles_of(rows), matrix = index / across / down;
    const int first_key = index % across * tile, first_query = index / across % down * tile;
    const int head = matrix % bias_heads, slot = matrix / bias_heads % samples, part = matrix / bias_heads / samples;
    const int first_sample = (slot + samples - static_cast<int>(work.bias.first_sample)) % samples + part * samples;
    typename Work::Patch total{}, weights, dscores;
    typename Work::Corner at{};
    TESSERA_ROLLED
    for (at.sample = first_sample; at.sample < work.batch; at.sample += parts * samples) {
      TESSERA_ROLLED
      for (at.head = head; at.head < work.heads; at.head += bias_heads) {
        TESSERA_ROLLED
        for (at.query = first_query; at.query < work.queries; at.query += down * tile) {
          TESSERA_ROLLED
          for (at.key = first_key; at.key < work.keys; at.key += across * tile) {
            if (work.template differentiate<false>(block, shared, at, nullptr, weights, dscores) == 0) continue;
            TESSERA_UNROLL
            for (int i = 0; i < patch * patch; ++i) total[i / patch][i % patch] += dscores[i / patch][i % patch];
          }
        }
      }
    }
    const AttentionTiles<W> out{columns, columns % patch == 0};
    out.store(block, total, sums + (std::int64_t{matrix} * rows + first_query) * columns, columns,
              Work::within_tile(rows - first_query), first_key);
  }
};

}  // namespace tessera::detail
