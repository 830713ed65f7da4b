#pragma once

#include <array>
#include <cmath>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/cuda/attention/work.hpp>
#include <tessera/device/cuda/block.hpp>

namespace tessera::detail {

template <class T>
struct AttendForward : AttentionWork<T> {
  using Work = AttentionWork<T>;
  using W = Wide<T>;
  using Corner = typename Work::Corner;
  using Work::patch, Work::side, Work::tile, Work::row, Work::column, Work::never;

  T* y;
  W* log_sums;
  W* largest;

  struct Larger {
    TESSERA_HOST_DEVICE W operator()(W a, W b) const { return a < b ? b : a; }
  };

  TESSERA_DEVICE void operator()(ThreadBlock block, typename Work::Shared& shared) const {
    const Work& work = *this;
    const auto [sample, head, token, feature] = work.place(block, false);
    const KeySpan reach = work.reach(sample, token);
    typename Work::Patch result{};
    std::array<W, patch> most, sums{};
    TESSERA_UNROLL
    for (int i = 0; i < patch; ++i) most[i] = never;

    TESSERA_ROLLED
    for (Corner at{sample, head, token, reach.begin / tile * tile}; at.key < reach.end; at.key += tile) {
      const Corner own{sample, head, token + row(block), at.key + column(block)};
      const unsigned bits = work.visible(own);
      if (!work.is_live(block, bits)) continue;
      auto weights = work.dots(block, shared, work.query_rows(work.x.query, work.of_query, at),
                               work.key_rows(work.x.key, at, reach.end));
      work.template finish_scores<false>(own, bits, weights);
      TESSERA_UNROLL
      for (int i = 0; i < patch; ++i) {
        W next = most[i];
        TESSERA_UNROLL
        for (int j = 0; j < patch; ++j) next = Larger{}(next, weights[i][j]);
        next = block.warp_reduce(next, Larger{}, side);
        const W shift = next == never ? W{0} : next, decay = std::exp(most[i] - shift);
        most[i] = next;
        sums[i] *= decay;
        TESSERA_UNROLL
        for (int j = 0; j < patch; ++j) {
          result[i][j] *= decay;
          const W weight = std::exp(weights[i][j] - shift);
          sums[i] += weight;
          weights[i][j] = Work::sees(bits, i, j) ? weight * work.kept(own, i, j) : W{0};
        }
      }
      work.mix(block, shared, weights, work.key_rows(work.x.value, at, reach.end), feature, result);
    }

    TESSERA_UNROLL
    for (int i = 0; i < patch; ++i) {
      const W sum = block.sum(sums[i], side), share = 1 / sum;
      TESSERA_UNROLL
      for (int j = 0; j < patch; ++j) result[i][j] = sum == 0 ? W{0} : result[i][j] * share;
      const int query = token + row(block) + i;
      if (feature != 0 || column(block) != 0 || query >= work.queries) continue;
      log_sums[work.statistics(sample, head, query)] = std::log(sum);
      largest[work.statistics(sample, head, query)] = most[i];
    }
    work.store(block, result, y + work.of_result.at(sample, head, token), work.of_result.token,
               Work::within_tile(work.queries - token), feature);
  }
};

}  // namespace tessera::detail
