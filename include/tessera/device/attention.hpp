#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>

#include <tessera/core/philox.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/family.hpp>
#include <tessera/device/memory/storage.hpp>

namespace tessera::detail {

/// Drops the weights that `dropout` would drop from the global tensor [batch, heads, queries, keys] of them.
struct AttentionDropout {
  double p = 0;
  RandomDraw draw;
  std::int64_t first = 0;  ///< The position there of this rank's first weight.
  std::int64_t batch_stride = 0;

  [[nodiscard]] double gain() const { return p < 1 ? 1 / (1 - p) : 0; }
};

/// One rank's share of softmax(scale * q k') v. No size is 0.
struct AttentionShape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t depth = 0;
  bool tokens_first = false;  ///< Whether operands lie as [batch, tokens, heads, depth], or with the heads first.
  bool causal = false;
  double scale = 1;
  AttentionDropout dropout;
  bool packed =
      false;  ///< Whether the operands are thirds of [batch, tokens, 3, heads, depth], as are their gradients.

  /// Of a dense tensor with `tokens`, along batch, heads, tokens and depth.
  [[nodiscard]] Dims strides(std::int64_t tokens) const {
    return {heads * tokens * depth, tokens_first ? depth : tokens * depth, tokens_first ? heads * depth : depth, 1};
  }

  [[nodiscard]] Dims operand_strides(std::int64_t tokens) const {
    return packed ? Dims{3 * heads * tokens * depth, depth, 3 * heads * depth, 1} : strides(tokens);
  }

  /// How many keys the first `count` queries see.
  [[nodiscard]] std::int64_t keys_seen(std::int64_t count) const { return causal ? std::min(count, keys) : keys; }
};

/// The operands, or their gradients.
template <class T>
struct AttentionOperands {
  T* query;
  T* key;
  T* value;
};

/// What turns a query's scores into weights: `exp((score - largest) * scale - log_sum)`. Each is `Wide<T>`
/// [batch, heads, queries]. Where `largest` is null it is 0.
struct AttentionStatistics {
  std::shared_ptr<Storage> log_sums;
  std::shared_ptr<Storage> largest;
};

/// Scores exist for one block of queries at a time, and backward computes them again. For every `FloatDtype` T:
///
///     static void forward(const AttentionShape&, const AttentionOperands<const T>& x, T* y);
///     static void backward(const AttentionShape&, const AttentionOperands<const T>& x, const T* dy,
///                          const AttentionOperands<T>& dx);
///
/// One that says `is_fused` takes `packed` operands too, and its backward starts from what forward found:
///
///     static AttentionStatistics forward(const AttentionShape&, const AttentionOperands<const T>& x, T* y);
///     static void backward(const AttentionShape&, const AttentionOperands<const T>& x, const T* y,
///                          const AttentionStatistics&, const T* dy, const AttentionOperands<T>& dx);
///
/// A device need not define it: the op then composes it from batched products.
template <class Device>
struct Attention {
  static constexpr bool is_tuned = false;
};

template <>
struct Attention<Cpu>;
template <>
struct Attention<Cuda>;

template <class Device>
concept FusedAttention = Attention<Device>::is_fused;

}  // namespace tessera::detail
