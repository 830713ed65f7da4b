#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include <tessera/device/attention.hpp>
#include <tessera/device/gemm.hpp>
#include <tessera/op/kernels.hpp>
#include <tessera/ops/dropout.hpp>
#include <tessera/ops/softmax.hpp>

namespace tessera::detail {

/// `reach` is how far past its own position a query sees.
template <class W>
struct MaskScore {
  W scale;
  std::int64_t reach;
  TESSERA_HOST_DEVICE W operator()(W score, std::int64_t query, std::int64_t key) const {
    constexpr W never = Combine<ReduceOp::max, W>::identity;
    return key <= query + reach ? score * scale : never;
  }
};

template <class W>
struct DropWeight {
  Survives survives;
  W gain;
  TESSERA_HOST_DEVICE W operator()(W weight, std::int64_t position) const {
    return survives.p == 0 || survives(position) ? weight * gain : W{0};
  }
};

template <class W>
struct ScoreGradient {
  W scale;
  TESSERA_HOST_DEVICE W operator()(W dweight, W weight, W sum) const { return scale * weight * (dweight - sum); }
};

/// One block of queries of all heads. The factors of each product are `T`, for a GPU's tensor cores, and all else is
/// `Wide<T>`. Operands and results are dense [batch, heads, tokens, depth].
template <class D, class T>
class QueryBlock {
  using W = Wide<T>;
  template <class E>
  using Heads = Shard<D, E, Contiguous<4>>;
  using Softmax = SoftmaxKernels<false>;

 public:
  static constexpr std::int64_t max_rows = 128;

  QueryBlock(const AttentionShape& shape, std::int64_t first, const Heads<T>& query, const Heads<T>& key)
      : shape_(shape),
        first_(first),
        rows_(std::min(max_rows, shape.queries - first)),
        keys_(shape.keys_seen(first + rows_)),
        weights_(against_keys(query, key)) {
    const MaskScore<W> mask{static_cast<W>(shape.scale), shape.causal ? 0 : shape.keys};
    map_elements(mask, weights_, weights_, counter(first, {0, 0, 1, 0}), counter(0, {0, 0, 0, 1}));
    const Heads<W> largest = along_rows<ReduceOp::max>(Identity{}, weights_);
    Heads<W> scale = along_rows<ReduceOp::sum>(ShiftedExp{}, weights_, largest);
    map_elements(Softmax::Scale{}, scale, scale);
    map_elements(Softmax::Output{}, weights_, weights_, largest, scale);
  }

  void forward(const Heads<T>& value, Heads<W>& y) const { mix_keys(dropped<T>(weights_), value, y); }

  void backward(const AttentionOperands<const Heads<T>>& x, const Heads<T>& dy,
                const AttentionOperands<Heads<W>>& dx) const {
    mix_queries(dropped<T>(weights_), dy, *dx.value);
    Heads<W> dweights = against_keys(dy, *x.value);
    if (shape_.dropout.p > 0) dweights = dropped<W>(dweights);
    auto dscores = Heads<T>::empty(weights_.shape());
    map_elements(ScoreGradient<W>{static_cast<W>(shape_.scale)}, dscores, dweights, weights_,
                 along_rows<ReduceOp::sum>(Softmax::Term{}, dweights, weights_));
    mix_keys(dscores, *x.key, *dx.query);
    mix_queries(dscores, *x.query, *dx.key);
  }

 private:
  [[nodiscard]] std::int64_t count() const { return shape_.batch * shape_.heads; }
  [[nodiscard]] std::int64_t query_stride() const { return shape_.queries * shape_.depth; }
  [[nodiscard]] std::int64_t key_stride() const { return shape_.keys * shape_.depth; }

  /// The dot products of this block's rows of `per_query` with the rows of `per_key` that they see.
  [[nodiscard]] Heads<W> against_keys(const Heads<T>& per_query, const Heads<T>& per_key) const {
    auto products = Heads<W>::empty({shape_.batch, shape_.heads, rows_, keys_});
    Gemm<D>::run_batched({rows_, keys_, shape_.depth, false, true},
                         {count(), query_stride(), key_stride(), rows_ * keys_},
                         per_query.data() + first_ * shape_.depth, per_key.data(), products.data());
    return products;
  }

  /// Sets this block's rows of `per_query` to `weights` times `per_key`.
  void mix_keys(const Heads<T>& weights, const Heads<T>& per_key, Heads<W>& per_query) const {
    Gemm<D>::run_batched({rows_, shape_.depth, keys_}, {count(), rows_ * keys_, key_stride(), query_stride()},
                         weights.data(), per_key.data(), per_query.data() + first_ * shape_.depth);
  }

  /// Adds the transposed `weights` times this block's rows of `per_query` to `per_key`.
  void mix_queries(const Heads<T>& weights, const Heads<T>& per_query, Heads<W>& per_key) const {
    Gemm<D>::run_batched({keys_, shape_.depth, rows_, true},
                         {count(), rows_ * keys_, query_stride(), key_stride(), true}, weights.data(),
                         per_query.data() + first_ * shape_.depth, per_key.data());
  }

  [[nodiscard]] Strided<D, Counter> counter(std::int64_t start, const Dims& strides) const {
    return {weights_.shape(), {{start}, strides}};
  }

  template <ReduceOp Op, class Kernel, class... In>
  [[nodiscard]] Heads<W> along_rows(const Kernel& kernel, const In&... in) const {
    auto totals = Heads<W>::empty({shape_.batch, shape_.heads, rows_, 1});
    reduce_elements<Op>(kernel, totals, in...);
    return totals;
  }

  template <class Out>
  [[nodiscard]] Heads<Out> dropped(const Heads<W>& weights) const {
    const AttentionDropout& dropout = shape_.dropout;
    auto kept = Heads<Out>::empty(weights.shape());
    const DropWeight<W> drop{{dropout.draw, static_cast<float>(dropout.p)}, static_cast<W>(dropout.gain())};
    const Dims strides{dropout.batch_stride, shape_.queries * shape_.keys, shape_.keys, 1};
    map_elements(drop, kept, weights, counter(dropout.first + first_ * shape_.keys, strides));
    return kept;
  }

  const AttentionShape& shape_;
  std::int64_t first_;
  std::int64_t rows_;
  std::int64_t keys_;
  Heads<W> weights_;
};

/// The family `Attention` for any device.
template <class D>
struct ComposedAttention {
  template <FloatDtype T>
  static void forward(const AttentionShape& shape, const AttentionOperands<const T>& x, T* y) {
    const auto query = by_heads(shape, shape.queries, x.query);
    const auto key = by_heads(shape, shape.keys, x.key), value = by_heads(shape, shape.keys, x.value);
    auto result = Heads<Wide<T>>::empty(query.shape());
    for (std::int64_t first = 0; first < shape.queries; first += QueryBlock<D, T>::max_rows)
      QueryBlock<D, T>(shape, first, query, key).forward(value, result);
    copy_into(window(shape, shape.queries, y), result);
  }

  template <FloatDtype T>
  static void backward(const AttentionShape& shape, const AttentionOperands<const T>& x, const T* dy,
                       const AttentionOperands<T>& dx) {
    const auto query = by_heads(shape, shape.queries, x.query), upstream = by_heads(shape, shape.queries, dy);
    const auto key = by_heads(shape, shape.keys, x.key), value = by_heads(shape, shape.keys, x.value);
    using Sums = Heads<Wide<T>>;
    Sums dquery = Sums::empty(query.shape()), dkey = Sums::empty(key.shape()), dvalue = Sums::empty(key.shape());
    zero(dkey);
    zero(dvalue);
    for (std::int64_t first = 0; first < shape.queries; first += QueryBlock<D, T>::max_rows)
      QueryBlock<D, T>(shape, first, query, key).backward({&query, &key, &value}, upstream, {&dquery, &dkey, &dvalue});
    copy_into(window(shape, shape.queries, dx.query), dquery);
    copy_into(window(shape, shape.keys, dx.key), dkey);
    copy_into(window(shape, shape.keys, dx.value), dvalue);
  }

 private:
  template <class T>
  using Heads = Shard<D, T, Contiguous<4>>;

  template <class T>
  static Strided<D, T*> window(const AttentionShape& shape, std::int64_t tokens, T* data) {
    return {{shape.batch, shape.heads, tokens, shape.depth}, {data, shape.strides(tokens)}};
  }

  template <class T>
  static Heads<T> by_heads(const AttentionShape& shape, std::int64_t tokens, const T* data) {
    auto dense = Heads<T>::empty({shape.batch, shape.heads, tokens, shape.depth});
    copy_into(dense, window(shape, tokens, data));
    return dense;
  }
};

template <class D>
using AttentionKernels = std::conditional_t<!Attention<D>::is_tuned, ComposedAttention<D>, Attention<D>>;

}  // namespace tessera::detail
