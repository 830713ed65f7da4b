#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <limits>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/core/philox.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cuda/attention/tiles.hpp>
#include <tessera/device/cuda/block.hpp>

// Attention as in FlashAttention-2 (Dao, 2023): scores exist only in registers, one tile at a time. A block owns a tile
// of tokens and a tile of features of one head's result, and adds up all of its terms in order, so there are no
// atomics.

namespace tessera::detail {

/// What the three kernels know. Statistics are [batch, heads, queries].
template <class T>
struct AttentionWork : AttentionTiles<T> {
  using Tiles = AttentionTiles<T>;
  using W = Wide<T>;
  using Tiles::tile;

  struct Strides {
    std::int64_t sample;
    std::int64_t head;
    std::int64_t token;
  };

  /// A block's share.
  struct Place {
    std::int64_t sample;
    std::int64_t head;
    std::int64_t token;
    std::int64_t feature;
    std::int64_t statistics;  ///< Where the head's start.
    std::int64_t position;    ///< For dropout, of the head's first weight.

    [[nodiscard]] TESSERA_DEVICE std::int64_t offset(const Strides& strides, std::int64_t first) const {
      return sample * strides.sample + head * strides.head + first * strides.token;
    }
  };

  AttentionOperands<const T> x;
  Strides of_query, of_key, of_result;
  std::int64_t batch, heads, queries, keys;
  bool causal;
  W scale;
  W gain;
  float dropout_p;
  RandomDraw draw;
  std::int64_t first_position, sample_positions;

  [[nodiscard]] std::int64_t blocks_for(std::int64_t tokens) const {
    return batch * heads * ((tokens + tile - 1) / tile) * ((this->depth + tile - 1) / tile);
  }

  /// Under a causal mask the last queries and the first keys have the most work, so their blocks come first.
  [[nodiscard]] TESSERA_DEVICE Place place(ThreadBlock block, bool by_keys) const {
    const auto parts = static_cast<unsigned>((this->depth + tile - 1) / tile);
    const auto tiles = static_cast<unsigned>(((by_keys ? keys : queries) + tile - 1) / tile);
    const auto index = static_cast<unsigned>(block.index());
    const unsigned own_tile = index / parts % tiles, which = index / parts / tiles;
    const std::int64_t sample = which / static_cast<unsigned>(heads), head = which % static_cast<unsigned>(heads);
    return {sample,
            head,
            std::int64_t{by_keys ? own_tile : tiles - 1 - own_tile} * tile,
            std::int64_t{index % parts} * tile,
            which * queries,
            first_position + sample * sample_positions + head * queries * keys};
  }

  [[nodiscard]] TESSERA_DEVICE static typename Tiles::Rows rows(const T* data, const Strides& strides, const Place& at,
                                                                std::int64_t first, std::int64_t tokens) {
    return {data + at.offset(strides, first), strides.token, Tiles::within_tile(tokens - first)};
  }

  [[nodiscard]] TESSERA_DEVICE std::int64_t keys_seen(const Place& at) const {
    return causal && at.token + tile < keys ? at.token + tile : keys;
  }

  [[nodiscard]] TESSERA_DEVICE bool sees(std::int64_t query, std::int64_t key) const {
    return query < queries && key < keys && (!causal || key <= query);
  }

  /// What dropout multiplies a weight by.
  [[nodiscard]] TESSERA_DEVICE W kept(const Place& at, std::int64_t query, std::int64_t key) const {
    return dropout_p == 0 || draw.template uniform<float>(at.position + query * keys + key) >= dropout_p ? gain : W{0};
  }
};

template <class T>
struct AttendForward : AttentionWork<T> {
  using Work = AttentionWork<T>;
  using W = Wide<T>;
  using Work::patch, Work::side, Work::tile, Work::row, Work::column, Work::rows;
  static constexpr W never = -std::numeric_limits<W>::infinity();

  T* y;
  W* log_sums;
  W* largest;

  struct Larger {
    TESSERA_HOST_DEVICE W operator()(W a, W b) const { return a < b ? b : a; }
  };

  TESSERA_DEVICE void operator()(ThreadBlock block, typename Work::Shared& shared) const {
    const Work& work = *this;
    const auto at = work.place(block, false);
    const auto own = rows(work.x.query, work.of_query, at, at.token, work.queries);
    const std::int64_t first_query = at.token + row(block);
    typename Work::Patch result{};
    std::array<W, patch> most, sums{};
    TESSERA_UNROLL
    for (int i = 0; i < patch; ++i) most[i] = never;

    TESSERA_ROLLED
    for (std::int64_t first = 0; first < work.keys_seen(at); first += tile) {
      auto weights = work.dots(block, shared, own, rows(work.x.key, work.of_key, at, first, work.keys));
      const std::int64_t first_key = first + column(block);
      TESSERA_UNROLL
      for (int i = 0; i < patch; ++i) {
        W next = most[i];
        TESSERA_UNROLL
        for (int j = 0; j < patch; ++j)
          if (work.sees(first_query + i, first_key + j)) next = Larger{}(next, weights[i][j]);
        next = block.warp_reduce(next, Larger{}, side);
        const W shift = next == never ? W{0} : next, decay = std::exp((most[i] - shift) * work.scale);
        most[i] = next;
        sums[i] *= decay;
        TESSERA_UNROLL
        for (int j = 0; j < patch; ++j) {
          result[i][j] *= decay;
          const W score = weights[i][j];
          weights[i][j] = 0;
          if (!work.sees(first_query + i, first_key + j)) continue;
          const W weight = std::exp((score - shift) * work.scale);
          sums[i] += weight;
          weights[i][j] = weight * work.kept(at, first_query + i, first_key + j);
        }
      }
      work.mix(block, shared, weights, rows(work.x.value, work.of_key, at, first, work.keys), at.feature, result);
    }

    TESSERA_UNROLL
    for (int i = 0; i < patch; ++i) {
      const W sum = block.sum(sums[i], side), share = 1 / sum;
      TESSERA_UNROLL
      for (int j = 0; j < patch; ++j) result[i][j] *= share;
      if (at.feature != 0 || column(block) != 0 || first_query + i >= work.queries) continue;
      log_sums[at.statistics + first_query + i] = std::log(sum);
      largest[at.statistics + first_query + i] = most[i];
    }
    work.store(block, result, y + at.offset(work.of_result, at.token), work.of_result.token, own.count, at.feature);
  }
};

/// The gradient of the query, or if `ByKeys` those of the key and the value. The first writes `means`, each query's
/// dot product of `y` and `dy`, and the second reads them.
template <class T, bool ByKeys>
struct AttendBackward : AttentionWork<T> {
  using Work = AttentionWork<T>;
  using W = Wide<T>;
  using Place = typename Work::Place;
  using Patch = typename Work::Patch;
  using Work::patch, Work::side, Work::tile, Work::row, Work::column, Work::rows;

  const T* y;
  const T* dy;
  const W* log_sums;
  const W* largest;
  W* means;
  AttentionOperands<T> dx;

  TESSERA_DEVICE void operator()(ThreadBlock block, typename Work::Shared& shared) const {
    const Work& work = *this;
    const Place at = work.place(block, ByKeys);
    std::array<W, patch> own_means{};
    if constexpr (!ByKeys) own_means = find_means(block, at);
    Patch gradient{};
    [[maybe_unused]] Patch dvalue{};

    const std::int64_t end = ByKeys ? work.queries : work.keys_seen(at);
    TESSERA_ROLLED
    for (std::int64_t first = ByKeys && work.causal ? at.token : 0; first < end; first += tile) {
      const std::int64_t first_query = ByKeys ? first : at.token, first_key = ByKeys ? at.token : first;
      const auto query = rows(work.x.query, work.of_query, at, first_query, work.queries);
      const auto upstream = rows(dy, work.of_result, at, first_query, work.queries);
      const auto key = rows(work.x.key, work.of_key, at, first_key, work.keys);
      const auto value = rows(work.x.value, work.of_key, at, first_key, work.keys);
      Patch weights = work.dots(block, shared, ByKeys ? key : query, ByKeys ? query : key);
      Patch dscores = work.dots(block, shared, ByKeys ? value : upstream, ByKeys ? upstream : value);
      differentiate(at, first_query + (ByKeys ? column(block) : row(block)),
                    first_key + (ByKeys ? row(block) : column(block)), own_means, weights, dscores);
      if constexpr (ByKeys) work.mix(block, shared, weights, upstream, at.feature, dvalue);
      work.mix(block, shared, dscores, ByKeys ? query : key, at.feature, gradient);
    }

    const auto strides = ByKeys ? work.of_key : work.of_query;
    const std::int64_t start = at.offset(strides, at.token);
    const int count = Work::within_tile((ByKeys ? work.keys : work.queries) - at.token);
    work.store(block, gradient, (ByKeys ? dx.key : dx.query) + start, strides.token, count, at.feature);
    if constexpr (ByKeys) work.store(block, dvalue, dx.value + start, strides.token, count, at.feature);
  }

  [[nodiscard]] TESSERA_DEVICE std::array<W, patch> find_means(ThreadBlock block, const Place& at) const {
    std::array<W, patch> found;
    TESSERA_UNROLL
    for (int i = 0; i < patch; ++i) {
      const std::int64_t query = at.token + row(block) + i, start = at.offset(this->of_result, query);
      const bool exists = query < this->queries;
      W sum = 0;
      TESSERA_ROLLED
      for (std::int64_t feature = block.thread() % side; exists && feature < this->depth; feature += side)
        sum += convert<W>(y[start + feature]) * convert<W>(dy[start + feature]);
      found[i] = block.sum(sum, side);
      if (exists && at.feature == 0 && column(block) == 0) means[at.statistics + query] = found[i];
    }
    return found;
  }

  /// Turns scores into the weights after dropout, and those weights' gradients into the scores'.
  TESSERA_DEVICE void differentiate(const Place& at, std::int64_t first_query, std::int64_t first_key,
                                    const std::array<W, patch>& own_means, Patch& scores, Patch& gradients) const {
    TESSERA_UNROLL
    for (int q = 0; q < patch; ++q) {
      const std::int64_t query = first_query + q;
      const std::int64_t index = at.statistics + (query < this->queries ? query : 0);
      const W log_sum = log_sums[index], shift = largest != nullptr ? largest[index] : W{0};
      const W mean = ByKeys ? means[index] : own_means[q];
      TESSERA_UNROLL
      for (int k = 0; k < patch; ++k) {
        W& score = ByKeys ? scores[k][q] : scores[q][k];
        W& gradient = ByKeys ? gradients[k][q] : gradients[q][k];
        if (this->sees(query, first_key + k)) {
          const W weight = std::exp((score - shift) * this->scale - log_sum);
          const W factor = this->kept(at, query, first_key + k);
          score = weight * factor;
          gradient = this->scale * weight * (gradient * factor - mean);
        } else {
          score = gradient = 0;
        }
      }
    }
  }
};

}  // namespace tessera::detail
