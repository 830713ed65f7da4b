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
#include <tessera/device/key_spans.hpp>

// Attention as in FlashAttention-2 (Dao, 2023): scores exist only in registers, one tile at a time. A block owns a tile
// of one result, and adds up all of its terms in order, so there are no atomics.

namespace tessera::detail {

/// What all kernels of attention know. Statistics are [batch, heads, queries].
template <class T>
struct AttentionWork : AttentionTiles<T> {
  using Tiles = AttentionTiles<T>;
  using W = Wide<T>;
  using Patch = typename Tiles::Patch;
  using Rows = typename Tiles::Rows;
  using Tiles::tile, Tiles::patch;
  static constexpr W never = -std::numeric_limits<W>::infinity();

  struct Strides {
    std::int64_t sample;
    std::int64_t head;
    std::int64_t token;

    [[nodiscard]] TESSERA_DEVICE std::int64_t at(int which, int own_head, int first) const {
      return which * sample + own_head * head + first * token;
    }
  };

  /// A block's share: a tile of tokens and a tile of features of one head.
  struct Place {
    int sample;
    int head;
    int token;
    int feature;
  };

  /// The first of a tile of scores, or of a thread's patch of them. `head` is the query's.
  struct Corner {
    int sample;
    int head;
    int query;
    int key;
  };

  AttentionOperands<const T> x;
  Strides of_query, of_key, of_result;
  int batch, heads, group, queries, keys;
  bool causal;
  const KeySpan* spans;  ///< Null if nothing but `causal` confines the queries.
  std::int64_t span_stride;
  PerScore<bool> mask;
  PerScore<T> bias;
  W scale;
  W gain;
  float dropout_p;
  RandomDraw draw;
  std::int64_t first_position, sample_positions, head_positions, query_positions;

  TESSERA_HOST_DEVICE static int tiles_of(std::int64_t count) { return static_cast<int>((count + tile - 1) / tile); }

  [[nodiscard]] std::int64_t blocks(bool by_keys) const {
    return std::int64_t{batch} * (by_keys ? heads / group : heads) * tiles_of(by_keys ? keys : queries) *
           tiles_of(this->depth);
  }

  /// Under a causal mask the last queries and the first keys have the most work, so their blocks come first.
  [[nodiscard]] TESSERA_DEVICE Place place(ThreadBlock block, bool by_keys) const {
    const int parts = tiles_of(this->depth), tiles = tiles_of(by_keys ? keys : queries);
    const int index = static_cast<int>(block.index()), own_heads = by_keys ? heads / group : heads;
    const int own_tile = index / parts % tiles, which = index / parts / tiles;
    return {which / own_heads, which % own_heads, (by_keys ? own_tile : tiles - 1 - own_tile) * tile,
            index % parts * tile};
  }

  [[nodiscard]] TESSERA_DEVICE std::int64_t statistics(int sample, int head, int query) const {
    return (std::int64_t{sample} * heads + head) * queries + query;
  }

  [[nodiscard]] TESSERA_DEVICE KeySpan span(int sample, int query) const {
    if (spans == nullptr) return {0, causal && query < keys ? query + 1 : keys};
    const KeySpan* own = spans + sample * span_stride + query;
    return {own->begin, own->end};
  }

  /// The keys that any of a tile of queries may see.
  [[nodiscard]] TESSERA_DEVICE KeySpan reach(int sample, int first) const {
    return {span(sample, first).begin, span(sample, first + Tiles::within_tile(queries - first) - 1).end};
  }

  [[nodiscard]] TESSERA_DEVICE Rows query_rows(const T* data, const Strides& strides, const Corner& at) const {
    return {data + strides.at(at.sample, at.head, at.query), strides.token, Tiles::within_tile(queries - at.query)};
  }

  /// Of the keys or the values before `end`.
  [[nodiscard]] TESSERA_DEVICE Rows key_rows(const T* data, const Corner& at, int end) const {
    return {data + of_key.at(at.sample, at.head / group, at.key), of_key.token, Tiles::within_tile(end - at.key)};
  }

  /// Which of a patch's scores count: bit `patch * query + key`.
  [[nodiscard]] TESSERA_DEVICE unsigned visible(const Corner& own) const {
    unsigned bits = 0;
    TESSERA_UNROLL
    for (int q = 0; q < patch; ++q) {
      if (own.query + q >= queries || own.key >= keys) continue;
      const KeySpan seen = span(own.sample, own.query + q);
      std::array<bool, patch> allowed{};
      if (mask.data != nullptr) allowed = read_run(mask, own, q);
      TESSERA_UNROLL
      for (int k = 0; k < patch; ++k)
        if (own.key + k >= seen.begin && own.key + k < seen.end && (mask.data == nullptr || allowed[k]))
          bits |= 1U << static_cast<unsigned>(patch * q + k);
    }
    return bits;
  }

  TESSERA_DEVICE static bool sees(unsigned bits, int q, int k) {
    return (bits >> static_cast<unsigned>(patch * q + k) & 1U) != 0;
  }

  /// Whether the mask leaves any score of the block's tile. All threads ask.
  [[nodiscard]] TESSERA_DEVICE bool is_live(ThreadBlock block, unsigned bits) const {
    return mask.data == nullptr || block.any(bits != 0);
  }

  /// Turns dot products into scores. The one rounding of `fma` gives every kernel the same bits.
  template <bool ByKeys>
  TESSERA_DEVICE void finish_scores(const Corner& own, unsigned bits, Patch& dots) const {
    TESSERA_UNROLL
    for (int q = 0; q < patch; ++q) {
      std::array<T, patch> terms{};
      if (bias.data != nullptr && own.query + q < queries && own.key < keys) terms = read_run(bias, own, q);
      TESSERA_UNROLL
      for (int k = 0; k < patch; ++k) {
        W& score = ByKeys ? dots[k][q] : dots[q][k];
        score = sees(bits, q, k) ? std::fma(score, scale, convert<W>(terms[k])) : never;
      }
    }
  }

  /// What dropout multiplies a weight by.
  [[nodiscard]] TESSERA_DEVICE W kept(const Corner& own, int q, int k) const {
    if (dropout_p == 0) return 1;
    const std::int64_t row = own.head * head_positions + (own.query + q) * query_positions;
    const std::int64_t position = first_position + own.sample * sample_positions + row + own.key + k;
    return draw.template uniform<float>(position) >= dropout_p ? gain : W{0};
  }

 private:
  /// Row `q` of a patch of a mask or bias. Neighbouring threads load the same vector, and each picks its part.
  template <class E>
  [[nodiscard]] TESSERA_DEVICE std::array<E, patch> read_run(const PerScore<E>& term, const Corner& own, int q) const {
    constexpr int width = vector_width<E>;
    const E* from = term.data + term.offset(own.sample, own.head) + (own.query + q) * term.query_stride;
    std::array<E, patch> run{};
    if (term.key_stride != 0 && keys % width == 0 && vector_aligned<width>(term.data)) {
      const std::array<E, width> all = load_vector<width>(from + own.key / width * width);
      TESSERA_UNROLL
      for (int lane = 0; lane < width; ++lane)
        run[lane % patch] = lane / patch == own.key % width / patch ? all[lane] : run[lane % patch];
    } else {
      TESSERA_UNROLL
      for (int k = 0; k < patch; ++k)
        if (own.key + k < keys) run[k] = from[(own.key + k) * term.key_stride];
    }
    return run;
  }
};

}  // namespace tessera::detail
