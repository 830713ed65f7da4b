#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <tessera/ops/detail/indexing.hpp>
#include <tessera/ops/index_select.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `embedding` and `nn::Embedding`.
struct EmbeddingOptions {
  /// A row that gets no gradient. A negative one counts from the end.
  std::optional<std::int64_t> padding_idx{};
};

namespace detail {

/// The padding row of a table with `rows`, or -1 if there is none.
inline std::int64_t padding_row(const EmbeddingOptions& options, std::int64_t rows) {
  if (!options.padding_idx) return -1;
  const std::int64_t row = *options.padding_idx;
  require(row >= -rows && row < rows, "embedding: padding_idx is ", row, ", but the table has ", rows, " rows");
  return row < 0 ? row + rows : row;
}

/// Clears a `row` of the global table, if this rank's row-major shard holds it.
inline void zero_row(const Array& table, std::int64_t row) {
  const std::int64_t own = row - table.box.offset[0], width = table.box.shape[1];
  if (own >= 0 && own < table.box.shape[0])
    table.elements().zero(table.elements().advance(table.data(), own * width), width);
}

/// `index_select` of rows, for indices with `N` axes. They come first, so that a split batch stays where it is.
template <class D, class T, int N>
class Embedding {
  using Indices = Shard<D, std::int64_t, Contiguous<N>>;
  using Table = Shard<D, T, Contiguous<2>>;
  using Y = Shard<D, T, Contiguous<N + 1>>;

 public:
  static constexpr std::string_view name = "embedding";
  static constexpr bool floating_only = true;
  static constexpr bool saves_weights = false;

  explicit Embedding(std::int64_t padding_row = -1) : padding_row_(padding_row) {}

  static constexpr Signatures<2> signatures() {
    using sbp::split, sbp::broadcast, sbp::partial_sum;
    Signatures<2> list;
    for (int axis = 0; axis < N; ++axis) list.add({split(axis), broadcast}, split(axis));
    return list.add({broadcast, split(1)}, split(N))
        .add({broadcast, split(0)}, partial_sum)
        .add({broadcast, partial_sum}, partial_sum);
  }

  [[nodiscard]] Shape<N + 1> shape(Dims indices, const Shape<2>& table) const {
    indices.push_back(table[1]);
    return indices.as_shape<N + 1>();
  }

  void forward(const OpContext& /*context*/, Y& y, const Indices& indices, const Table& table) {
    indices_ = reshaped<1>(indices, {indices.size()});
    check_indices(name, indices, 0, table.global_shape());
    Table rows = reshaped<2>(y, {indices.size(), table.shape()[1]});
    pick_slices(rows, table, 0, indices.data());
  }

  void backward(const OpContext& /*context*/, const Y& dy, Indices& /*none*/, Table& dtable) const {
    sum_selected(dtable, reshaped<2>(dy, {indices_.size(), dtable.shape()[1]}), 0, indices_);
    zero_row(*array_ptr_of(dtable), padding_row_);
  }

 private:
  std::int64_t padding_row_;
  Shard<D, std::int64_t, Contiguous<1>> indices_;
};

template <class I, class W>
using EmbeddingFor = Embedding<typename W::Device, typename W::Dtype, I::axes>;

}  // namespace detail

/// The rows of `weight` [count, width] that the `int64_t` `indices` [...] name; returns [..., width]. With `Broadcast`
/// indices and a split vocabulary, each rank looks up the rows that it holds, and the result is a partial sum.
template <AnyTensor I, AnyTensor W>
OpResult<detail::EmbeddingFor<I, W>, I, W> embedding(const I& indices, const W& weight,
                                                     const EmbeddingOptions& options = {}) {
  const std::int64_t padding = detail::padding_row(options, weight.shape()[0]);
  return apply(detail::EmbeddingFor<I, W>(padding), indices, weight);
}

}  // namespace tessera
