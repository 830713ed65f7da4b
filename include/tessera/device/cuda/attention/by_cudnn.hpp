#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <optional>

#include <tessera/core/dtype.hpp>
#include <tessera/core/host_device.hpp>
#include <tessera/device/attention.hpp>
#include <tessera/device/cuda/cuda.hpp>
#include <tessera/device/cuda/vendor/attention_plans.hpp>
#include <tessera/device/key_spans.hpp>
#include <tessera/device/memory/storage.hpp>

// cuDNN does not promise what it writes for a query that sees no key, or for the gradient of a key beyond its sample's
// length. So where masks allow either, small kernels set them.

namespace tessera::detail {

/// cuDNN's lengths, which are at least 1.
struct NarrowLengths {
  const std::int64_t* lengths;
  std::int64_t queries, keys;
  std::int32_t* of_queries;
  std::int32_t* of_keys;

  TESSERA_HOST_DEVICE void operator()(std::int64_t sample) const {
    of_queries[sample] = static_cast<std::int32_t>(queries);
    of_keys[sample] = static_cast<std::int32_t>(FindKeySpans::within(lengths[sample], 1, keys));
  }
};

/// A tensor [batch, heads, tokens, depth] as numbered rows.
template <class T>
struct HeadRows {
  T* data;
  std::int64_t heads, tokens, depth, sample_stride, head_stride, token_stride;

  static HeadRows of(T* data, std::int64_t heads, std::int64_t tokens, std::int64_t depth, const Dims& strides) {
    return {data, heads, tokens, depth, strides[0], strides[1], strides[2]};
  }

  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t sample(std::int64_t row) const { return row / tokens / heads; }
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t head(std::int64_t row) const { return row / tokens % heads; }

  TESSERA_HOST_DEVICE void clear(std::int64_t row) const {
    T* first = data + sample(row) * sample_stride + head(row) * head_stride + row % tokens * token_stride;
    for (std::int64_t j = 0; j < depth; ++j) first[j] = T{};
  }
};

template <class T>
struct ClearBlindQueries {
  static constexpr float never = -std::numeric_limits<float>::infinity();

  HeadRows<T> y;
  float* log_sums;
  const KeySpan* spans;
  std::int64_t span_stride;
  PerScore<T> bias;

  TESSERA_HOST_DEVICE void operator()(std::int64_t row) const {
    const std::int64_t query = row % y.tokens;
    KeySpan span = spans[y.sample(row) * span_stride + query];
    if (bias.data != nullptr) {
      const T* terms = bias.data + bias.offset(y.sample(row), y.head(row)) + query * bias.query_stride;
      while (span.begin < span.end && widen(terms[span.end - 1]) == never) --span.end;
    }
    if (span.begin < span.end) return;
    y.clear(row);
    log_sums[row] = never;
  }
};

/// Makes all weights of a query that sees no key 0, where minus infinity would make them NaN.
struct RaiseBlindSums {
  const float* log_sums;
  float* raised;

  TESSERA_HOST_DEVICE void operator()(std::int64_t row) const {
    raised[row] = log_sums[row] == ClearBlindQueries<float>::never ? 1e30F : log_sums[row];
  }
};

template <class T>
struct ClearPadding {
  HeadRows<T> dkey, dvalue;
  const std::int64_t* lengths;

  TESSERA_HOST_DEVICE void operator()(std::int64_t row) const {
    if (row % dkey.tokens >= lengths[dkey.sample(row)]) dkey.clear(row), dvalue.clear(row);
  }
};

/// Each pass returns false for a case that is left to our own kernels.
template <Narrow T>
class CudnnAttention {
 public:
  CudnnAttention(const AttentionShape& shape, const AttentionOperands<const T>& x, const AttentionMasking<T>& masking)
      : shape_(shape), x_(x), masking_(masking) {}

  bool forward(T* y, float* log_sums) const {
    if (!suits() || !run({x_.query, x_.key, x_.value, y, log_sums})) return false;
    if (!may_blind()) return true;
    const KeySpans<Cuda> spans(shape_, masking_.limits);
    Cuda::for_each(rows(), ClearBlindQueries<T>{
                               HeadRows<T>::of(y, shape_.heads, shape_.queries, shape_.depth, shape_.result_strides()),
                               log_sums, spans.of(0), spans.stride(), masking_.bias});
    return true;
  }

  /// Our own kernel sums a bias's gradient, in a fixed order and for any shape.
  bool backward(const float* log_sums, const AttentionGradients<T>& gradients) const {
    const auto& [y, dy, dx, dbias] = gradients;
    if (dbias != nullptr || !suits()) return false;
    std::optional<Scratch<Cuda, float>> raised;
    if (may_blind()) Cuda::for_each(rows(), RaiseBlindSums{log_sums, raised.emplace(rows()).data()});
    if (!run({x_.query, x_.key, x_.value, y, raised ? raised->data() : log_sums, dy, dx.query, dx.key, dx.value}))
      return false;
    const auto per_key = [&](T* data) {
      return HeadRows<T>::of(data, shape_.key_heads(), shape_.keys, shape_.depth, shape_.key_strides());
    };
    if (masking_.limits.lengths != nullptr)
      Cuda::for_each(shape_.batch * shape_.key_heads() * shape_.keys,
                     ClearPadding<T>{per_key(dx.key), per_key(dx.value), masking_.limits.lengths});
    return true;
  }

 private:
  [[nodiscard]] std::int64_t rows() const { return shape_.batch * shape_.heads * shape_.queries; }
  [[nodiscard]] bool may_blind() const { return masking_.limits.lengths != nullptr || masking_.bias.data != nullptr; }

  /// cuDNN has no boolean mask, and its bias has whole, aligned matrices for one sample or for each.
  [[nodiscard]] bool suits() const {
    const auto& [limits, mask, bias] = masking_;
    const bool takes_bias = bias.query_stride != 0 && bias.key_stride != 0 && shape_.keys % 8 == 0 &&
                            (bias.samples == 1 || (bias.samples == shape_.batch && bias.first_sample == 0)) &&
                            bias.size() <= std::numeric_limits<std::int32_t>::max();
    return AttentionPlans::suits(shape_) && mask.data == nullptr && limits.documents == nullptr &&
           limits.offsets == nullptr && (bias.data == nullptr || takes_bias);
  }

  [[nodiscard]] bool run(CudnnAttentionMemory memory) const {
    std::optional<Scratch<Cuda, std::int32_t>> lengths;
    if (masking_.limits.lengths != nullptr) {
      const std::int64_t apart = round_up(shape_.batch, 4);
      std::int32_t* first = lengths.emplace(2 * apart).data();
      Cuda::for_each(shape_.batch,
                     NarrowLengths{masking_.limits.lengths, shape_.queries, shape_.keys, first, first + apart});
      memory.query_lengths = first;
      memory.key_lengths = first + apart;
    }
    const PerScore<T>& bias = masking_.bias;
    memory.bias = bias.data;
    return AttentionPlans::run(shape_, std::same_as<T, BFloat16>, memory, bias.samples,
                               bias.head_stride != 0 ? shape_.heads : 1);
  }

  const AttentionShape& shape_;
  const AttentionOperands<const T>& x_;
  const AttentionMasking<T>& masking_;
};

}  // namespace tessera::detail
