#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <span>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/array/distribution.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/core/error.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/loader.hpp>
#include <tessera/sbp/sbp.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>
#include <tessera/text/batches/rows.hpp>

namespace tessera::detail {

/// The SBP of a vector with a number for each row of a matrix that lies as `S`.
template <class S>
struct SbpOfRows {
  using type = std::conditional_t<std::same_as<S, Split<0>> || std::same_as<S, Local>, S, Broadcast>;
};
template <class... Axes>
struct SbpOfRows<Nd<Axes...>> {
  using type = Nd<typename SbpOfRows<Axes>::type...>;
};

template <class D>
concept TokenLists = DatasetArgument<D> && Numbers<data::SampleOf<std::remove_cvref_t<D>>> &&
                     std::integral<ValueIn<data::SampleOf<std::remove_cvref_t<D>>>>;

}  // namespace tessera::detail

namespace tessera::data {

/// How `text_loader` makes rows of texts. The same on every rank.
struct TextBatchOptions {
  /// The most tokens in a row. A longer text is cut off, or with `pack` goes on in the next row.
  std::optional<std::int64_t> max_length{};
  bool pack = false;                    ///< Lay the texts end to end in rows of `max_length`.
  std::int64_t pad_id = 0;              ///< Any token will do, since padding has no labels.
  std::int64_t pad_to_multiple_of = 1;  ///< Round each batch's length up, so that there are fewer shapes.
};

/// What `text_loader` gives. The matrices are [rows, length], and a row's padding comes last.
template <AnyTensor Tokens>
struct TextBatch {
  Tokens tokens;     ///< The model's input.
  Tokens labels;     ///< The next token of the same text. -100, which the losses ignore, at its end and on padding.
  Tokens documents;  ///< Numbers the texts in each row from 0. Padding has the next number.
  Tokens positions;  ///< Counts from 0 in each of those texts. 0 on padding.
  /// The tokens before the padding in each row. It is split where the rows are, and otherwise whole on each rank.
  Tensor<typename Tokens::Device, std::int64_t, Contiguous<1>, typename detail::SbpOfRows<typename Tokens::Sbp>::type>
      lengths;
  std::int64_t targets = 0;  ///< The labels that count, over all ranks: the weight of this batch's mean loss.
};

}  // namespace tessera::data

namespace tessera::detail {

template <class Tokens, int N>
data::TextBatch<Tokens> collate_text(std::span<const TextRow> rows, const Placement<N>& placement,
                                     const data::TextBatchOptions& options) {
  std::int64_t width = options.pack ? *options.max_length : 1, targets = 0;
  for (const TextRow& row : rows) {
    width = std::max(width, TextTable::length_of(row));
    targets += TextTable::targets_in(row);
  }
  width += (options.pad_to_multiple_of - width % options.pad_to_multiple_of) % options.pad_to_multiple_of;
  if constexpr (LocalTensor<Tokens>) {
    const Box mine = Distribution({std::ssize(rows)}, mesh_of(placement), along_every_axis(sbp::split(0), N)).own_box();
    rows = rows.subspan(static_cast<std::size_t>(mine.offset[0]), static_cast<std::size_t>(mine.shape[0]));
  }
  TextTable table;
  for (const TextRow& row : rows) table.add(row, width, options.pad_id);

  const auto upload = [&]<class X>(const Shape<X::axes>& shape, const std::vector<std::int64_t>& values) {
    if constexpr (LocalTensor<X>) {
      return from_values<X>(shape, values);
    } else {
      return from_values<X>(placement, shape, values);
    }
  };
  const auto matrix = [&](const std::vector<std::int64_t>& values) {
    return upload.template operator()<Tokens>({std::ssize(rows), width}, values);
  };
  return {
    matrix(table.tokens),
    matrix(table.labels),
    matrix(table.documents),
    matrix(table.positions),
    upload.template operator()<decltype(data::TextBatch<Tokens>::lengths)>({std::ssize(rows)}, table.lengths),
    targets
  };
}

}  // namespace tessera::detail

namespace tessera::data {

/// Batches of `options.batch` rows for a language model, padded to the longest row or packed. `texts` is a
/// `TextDataset`, or any data set of lists of ids. `Tokens` may have any SBP, and the batches are the same on any
/// number of ranks. If it is `Local`, each rank gets the rows that it would hold under `Split<0>`.
template <AnyTensor Tokens, detail::TokenLists D, int N>
Loader<TextBatch<Tokens>> text_loader(D&& texts, const Placement<N>& placement, LoaderOptions options = {},
                                      const TextBatchOptions& rows = {}) {
  static_assert(Tokens::axes == 2 && std::same_as<typename Tokens::Dtype, std::int64_t>,
                "A batch of texts is [rows, length]. Ask for a tensor of int64_t with 2 axes.");
  require(rows.max_length.value_or(1) >= 1, "text_loader: .max_length is ", rows.max_length.value_or(1),
          ". Ask for 1 or more");
  require(!rows.pack || rows.max_length, "text_loader: .pack needs the length of a row. Set .max_length");
  require(rows.pad_id >= 0, "text_loader: .pad_id is ", rows.pad_id, ". Give any token of the model's");
  require(rows.pad_to_multiple_of >= 1 && rows.max_length.value_or(0) % rows.pad_to_multiple_of == 0,
          "text_loader: .pad_to_multiple_of is ", rows.pad_to_multiple_of, ". Give a divisor of .max_length, from 1");
  options.whole_batch = true;
  return loader(
      detail::TextRows<std::remove_cvref_t<D>>(detail::hold(std::forward<D>(texts)), rows.max_length, rows.pack),
      placement, options, [placement, rows](const std::vector<detail::TextRow>& batch) {
        return detail::collate_text<Tokens>(batch, placement, rows);
      });
}

}  // namespace tessera::data
