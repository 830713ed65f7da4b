#pragma once

#include <array>
#include <cstdint>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/cuda/block.hpp>

namespace tessera::detail {

/// The two products of attention, on square tiles in shared memory. A block's threads form a square too, and each
/// keeps a patch of the result in registers. All threads of the block make each call.
template <class T>
struct AttentionTiles {
  using W = Wide<T>;
  static constexpr int side = 16;  ///< In threads. Those of one row are half a warp.
  static constexpr int threads = side * side;
  static constexpr int patch = vector_width<W>;
  static constexpr int tile = side * patch;

  struct alignas(16) Run {
    std::array<W, patch> at;
  };
  using Patch = std::array<std::array<W, patch>, patch>;
  /// By step of the sum. A spare run keeps the steps on different banks.
  using Factor = std::array<std::array<Run, side + 1>, tile>;
  struct Shared {
    Factor left;
    Factor right;
  };

  /// Up to `tile` tokens of one head.
  struct Rows {
    const T* first;
    std::int64_t stride;
    int count;
  };

  std::int64_t depth;
  bool has_vectors;  ///< Whether every row is whole, aligned vectors.

  /// The first row and column of a thread's patch.
  TESSERA_DEVICE static int row(ThreadBlock block) { return block.thread() / side * patch; }
  TESSERA_DEVICE static int column(ThreadBlock block) { return block.thread() % side * patch; }
  TESSERA_DEVICE static int within_tile(std::int64_t count) { return count < tile ? static_cast<int>(count) : tile; }

  /// The dot product of each of `a` with each of `b`. Swapping the two gives the same bits, transposed.
  TESSERA_DEVICE Patch dots(ThreadBlock block, Shared& shared, const Rows& a, const Rows& b) const {
    Patch sums{};
    TESSERA_ROLLED
    for (std::int64_t first = 0; first < depth; first += tile) {
      block.sync();
      load<true>(block, shared.left, a, first);
      load<true>(block, shared.right, b, first);
      block.sync();
      if (row(block) < a.count && column(block) < b.count) multiply(block, shared, within_tile(depth - first), sums);
    }
    return sums;
  }

  /// Adds `weights` times the features of `b` from `first` on to `sums`.
  TESSERA_DEVICE void mix(ThreadBlock block, Shared& shared, const Patch& weights, const Rows& b, std::int64_t first,
                          Patch& sums) const {
    block.sync();
    TESSERA_UNROLL
    for (int j = 0; j < patch; ++j) {
      Run run;
      TESSERA_UNROLL
      for (int i = 0; i < patch; ++i) run.at[i] = weights[i][j];
      shared.left[column(block) + j][row(block) / patch] = run;
    }
    load<false>(block, shared.right, b, first);
    block.sync();
    if (first + column(block) < depth) multiply(block, shared, b.count, sums);
  }

  /// Writes the features from `first` on of `count` tokens.
  TESSERA_DEVICE void store(ThreadBlock block, const Patch& sums, T* to, std::int64_t stride, int count,
                            std::int64_t first) const {
    if constexpr (Narrow<T>) {
      if (has_vectors) return store_in_pairs(block, sums, to, stride, count, first);
    }
    first += column(block);
    TESSERA_UNROLL
    for (int i = 0; i < patch; ++i) {
      if (row(block) + i >= count || first >= depth) continue;
      T* at = to + (row(block) + i) * stride + first;
      if constexpr (!Narrow<T>) {
        if (has_vectors) {
          store_vector(at, sums[i]);
          continue;
        }
      }
      TESSERA_UNROLL
      for (int j = 0; j < patch; ++j)
        if (first + j < depth) at[j] = convert<T>(sums[i][j]);
    }
  }

  /// Zeros where the rows end.
  TESSERA_DEVICE std::array<W, vector_width<T>> read(const Rows& rows, int token, std::int64_t feature) const {
    constexpr int width = vector_width<T>;
    std::array<W, width> values{};
    if (token >= rows.count || feature >= depth) return values;
    const T* from = rows.first + token * rows.stride + feature;
    if (has_vectors) {
      const std::array<T, width> loaded = load_vector<width>(from);
      TESSERA_UNROLL
      for (int lane = 0; lane < width; ++lane) values[lane] = convert<W>(loaded[lane]);
    } else {
      TESSERA_UNROLL
      for (int lane = 0; lane < width; ++lane)
        if (feature + lane < depth) values[lane] = convert<W>(from[lane]);
    }
    return values;
  }

 private:
  /// A row of a patch is half a vector of 16-bit elements. So two neighbours trade halves, and each writes every other
  /// row.
  TESSERA_DEVICE void store_in_pairs(ThreadBlock block, const Patch& sums, T* to, std::int64_t stride, int count,
                                     std::int64_t first) const {
    const int odd = block.thread() % 2;
    first += column(block) - odd * patch;
    TESSERA_UNROLL
    for (int i = 0; i < patch; i += 2) {
      std::array<W, 2 * patch> whole;
      TESSERA_UNROLL
      for (int j = 0; j < patch; ++j) {
        // Choosing before the trade would index the patch at run time, which puts it in local memory.
        const W upper = block.shuffle_xor(sums[i][j], 1), lower = block.shuffle_xor(sums[i + 1][j], 1);
        whole[j] = odd != 0 ? lower : sums[i][j];
        whole[patch + j] = odd != 0 ? sums[i + 1][j] : upper;
      }
      const int token = row(block) + i + odd;
      if (token < count && first < depth) store_vector(to + token * stride + first, whole);
    }
  }

  /// The features from `first` on, as the steps if `ByFeature`, and otherwise with the tokens as the steps.
  template <bool ByFeature>
  TESSERA_DEVICE void load(ThreadBlock block, Factor& to, const Rows& rows, std::int64_t first) const {
    constexpr int width = vector_width<T>, vectors = tile / width;
    TESSERA_UNROLL
    for (int round = 0; round < tile * vectors / threads; ++round) {
      const int index = round * threads + block.thread();
      const int token = ByFeature ? index % tile : index / vectors;
      const int feature = (ByFeature ? index / tile : index % vectors) * width;
      const std::array<W, width> values = read(rows, token, first + feature);
      TESSERA_UNROLL
      for (int lane = 0; lane < width; ++lane) {
        const int step = ByFeature ? feature + lane : token, across = ByFeature ? token : feature + lane;
        to[step][across / patch].at[across % patch] = values[lane];
      }
    }
  }

  TESSERA_DEVICE static void multiply(ThreadBlock block, const Shared& shared, int steps, Patch& sums) {
    const int own_row = row(block) / patch, own_column = column(block) / patch;
    for (int step = 0; step < steps; ++step) {
      const Run left = shared.left[step][own_row], right = shared.right[step][own_column];
      TESSERA_UNROLL
      for (int i = 0; i < patch; ++i) {
        TESSERA_UNROLL
        for (int j = 0; j < patch; ++j) sums[i][j] += left.at[i] * right.at[j];
      }
    }
  }
};

}  // namespace tessera::detail
