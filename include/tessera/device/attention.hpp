#pragma once

#include <cstdint>
#include <memory>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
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

/// One rank's share of softmax(scale * q k' + bias) v. No size is 0, and tokens are fewer than 2^31.
struct AttentionShape {
  std::int64_t batch = 0;
  std::int64_t heads = 0;  ///< Of the query.
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t depth = 0;
  bool tokens_first = false;  ///< Whether operands lie as [batch, tokens, heads, depth], or with the heads first.
  bool causal = false;
  double scale = 1;
  AttentionDropout dropout;
  std::int64_t group = 1;   ///< So many neighbouring heads of the query share one of the key and the value.
  std::int64_t window = 0;  ///< Unless it is 0, a query sees only keys less than this far from its own position.
  /// Whether the operands are thirds of [batch, tokens, 3, heads, depth], as are their gradients.
  bool packed = false;
  /// If the tokens are runs of longer sequences: where they start there, and those lengths. Causality, the window,
  /// `KeyLimits` and dropout's rows then count in the whole sequences.
  struct {
    std::int64_t first_query = 0, first_key = 0, queries = 0, keys = 0;
  } within{};

  [[nodiscard]] bool is_shifted() const { return within.first_query != 0 || within.first_key != 0; }
  [[nodiscard]] std::int64_t all_queries() const { return within.queries > 0 ? within.queries : queries; }
  [[nodiscard]] std::int64_t all_keys() const { return within.keys > 0 ? within.keys : keys; }
  [[nodiscard]] std::int64_t key_heads() const { return heads / group; }

  // Along batch, heads, tokens and depth. The value lies as the key does, and each gradient as its tensor.
  [[nodiscard]] Dims result_strides() const { return strides(heads, queries, 1); }
  [[nodiscard]] Dims query_strides() const { return strides(heads, queries, packed ? 3 : 1); }
  [[nodiscard]] Dims key_strides() const { return strides(key_heads(), keys, packed ? 3 : 1); }

 private:
  [[nodiscard]] Dims strides(std::int64_t count, std::int64_t tokens, std::int64_t parts) const {
    const std::int64_t row = parts * count * depth;
    return {tokens * row, tokens_first ? depth : tokens * depth, tokens_first ? row : depth, 1};
  }
};

/// The operands, or their gradients.
template <class T>
struct AttentionOperands {
  T* query;
  T* key;
  T* value;

  /// Three that lie `apart`, or none.
  static AttentionOperands thirds(T* first, std::int64_t apart) {
    return first != nullptr ? AttentionOperands{first, first + apart, first + 2 * apart} : AttentionOperands{};
  }
};

/// A dense mask or bias [samples, heads, queries, keys], or none. The batch goes round its samples, and along each
/// other axis it may have extent 1, and then has stride 0.
template <class T>
struct PerScore {
  const T* data = nullptr;
  std::int64_t samples = 1;
  std::int64_t first_sample = 0;  ///< The one that the batch starts with.
  std::int64_t sample_stride = 0;
  std::int64_t head_stride = 0;
  std::int64_t query_stride = 0;
  std::int64_t key_stride = 0;

  static PerScore of(const T* data, const Shape<4>& shape, std::int64_t first_sample) {
    const auto stride = [&](int axis, std::int64_t dense) { return shape[axis] > 1 ? dense : 0; };
    const std::int64_t head = shape[2] * shape[3];
    return {data,        shape[0], first_sample % shape[0], shape[1] * head, stride(1, head), stride(2, shape[3]),
            stride(3, 1)};
  }

  [[nodiscard]] std::int64_t size() const { return samples * sample_stride; }

  /// Where a head's starts.
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t offset(std::int64_t sample, std::int64_t head) const {
    return static_cast<unsigned>(first_sample + sample) % static_cast<unsigned>(samples) * sample_stride +
           head * head_stride;
  }
};

/// What confines each query to a run of the keys. Any may be null, and no value takes a kernel out of bounds.
struct KeyLimits {
  const std::int64_t* lengths = nullptr;    ///< [batch]: the keys that count.
  const std::int64_t* documents = nullptr;  ///< [batch, keys]: a query stays in its run of equal numbers.
  const std::int64_t* offsets = nullptr;    ///< [batch]: the position of the first query.

  [[nodiscard]] bool any() const { return lengths != nullptr || documents != nullptr || offsets != nullptr; }
};

template <class T>
struct AttentionMasking {
  KeyLimits limits{};
  PerScore<bool> mask{};
  PerScore<T> bias{};
};

/// What turns a query's scores, with their scale and bias, into weights: `exp(score - largest - log_sum)`. Each is
/// `Wide<T>` [batch, heads, queries], and where `largest` is null it is 0. Their sum is the log-sum-exp, by which
/// results over several stretches of keys combine. It is minus infinity for a query that sees no key.
struct AttentionStatistics {
  std::shared_ptr<Storage> log_sums;
  std::shared_ptr<Storage> largest;

  template <class D, class T>
  static std::shared_ptr<Storage> per_query(const AttentionShape& shape) {
    return make_storage(&D::allocator, static_cast<std::size_t>(shape.batch * shape.heads * shape.queries) * sizeof(T));
  }

  template <class T>
  static T* data(const std::shared_ptr<Storage>& numbers) {
    return numbers ? static_cast<T*>(data_for_caller(numbers)) : nullptr;
  }
};

/// What backward starts from, and what it writes. `dbias` lies as the bias does, or is null.
template <class T>
struct AttentionGradients {
  const T* y;
  const T* dy;
  AttentionOperands<T> dx;
  T* dbias = nullptr;
};

/// Scores exist for one block at a time, and backward computes them again. For every `FloatDtype` T:
///
///     static AttentionStatistics forward(const AttentionShape&, const AttentionOperands<const T>& x,
///                                        const AttentionMasking<T>&, T* y, bool for_backward);
///     static void backward(const AttentionShape&, const AttentionOperands<const T>& x, const AttentionMasking<T>&,
///                          const AttentionStatistics&, const AttentionGradients<T>&);
///
/// A query that sees no key gives zeros. With offsets, keys after the last that any query of their sample sees are
/// never read. A device says `stacks_projections` if one product for query, key and value is worth a copy of their
/// weights.
template <class Device>
struct Attention : MissingKernels<Device> {};

template <class Device>
concept FusedAttention = Attention<Device>::stacks_projections;

}  // namespace tessera::detail
