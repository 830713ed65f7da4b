#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/core/error.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/loader/identity.hpp>
#include <tessera/data/random.hpp>

namespace tessera::detail {

/// The part of one text that lies in one row.
struct TextRun {
  std::vector<std::int64_t> ids;
  std::optional<std::int64_t> next{};  ///< The token after it, if the text goes on in the next row.
};

using TextRow = std::vector<TextRun>;

/// A data set of texts as a data set of rows: a text in each, or with `pack` all texts end to end, cut into rows.
template <class D>
class TextRows {
 public:
  TextRows(std::shared_ptr<const D> texts, std::optional<std::int64_t> max_length, bool pack)
      : texts_(std::move(texts)), max_length_(max_length.value_or(std::numeric_limits<std::int64_t>::max())) {
    if (!pack) return;
    starts_.push_back(0);
    for (std::int64_t index = 0; index < static_cast<std::int64_t>(texts_->size()); ++index)
      starts_.push_back(starts_.back() + length(index));
  }

  [[nodiscard]] std::int64_t size() const {
    if (!packs()) return static_cast<std::int64_t>(texts_->size());
    return starts_.back() / max_length_ + (starts_.back() % max_length_ == 0 ? 0 : 1);
  }

  TextRow read(std::int64_t row, data::Random& random) const {
    if (!packs()) return {{ids(row, 0, max_length_, random)}};
    TextRow runs;
    const std::int64_t end = row * max_length_ + std::min(max_length_, starts_.back() - row * max_length_);
    for (std::int64_t at = row * max_length_; at < end;) {
      const auto after = std::upper_bound(starts_.begin(), starts_.end(), at);
      const std::int64_t index = after - starts_.begin() - 1, count = std::min(*after, end) - at;
      const std::int64_t wanted = count + (*after > end ? 1 : 0);
      data::Random same = random_for(index);
      TextRun& run = runs.emplace_back(TextRun{ids(index, at - after[-1], wanted, same)});
      require(std::ssize(run.ids) == wanted, "text ", index, " has become shorter since the loader was made");
      if (wanted > count) {
        run.next = run.ids.back();
        run.ids.pop_back();
      }
      at += count;
    }
    return runs;
  }

  /// Packed rows are other samples when their length changes.
  [[nodiscard]] std::uint64_t fingerprint() const {
    const std::uint64_t hash = hash_of_samples(*texts_);
    return packs() ? hash_combine(hash_combine(hash, max_length_), starts_.back()) : hash;
  }

 private:
  /// A `TextDataset` need not read a whole book for each row of it.
  static constexpr bool reads_parts = requires(const D& texts, std::int64_t n) {
    { texts.length(n) } -> std::same_as<std::int64_t>;
    { texts.ids(n, n, n) } -> std::same_as<std::vector<std::int64_t>>;
  };

  /// A packed text is read several times, and must be the same each time.
  static data::Random random_for(std::int64_t index) { return data::Random(0, 0, index); }

  [[nodiscard]] bool packs() const { return !starts_.empty(); }

  [[nodiscard]] std::int64_t length(std::int64_t index) const {
    if constexpr (reads_parts) {
      return texts_->length(index);
    } else {
      data::Random same = random_for(index);
      return std::ssize(read_sample(*texts_, index, same));
    }
  }

  /// Up to `count` of them.
  std::vector<std::int64_t> ids(std::int64_t index, std::int64_t first, std::int64_t count,
                                data::Random& random) const {
    if constexpr (reads_parts) {
      return texts_->ids(index, first, std::min(count, length(index) - first));
    } else {
      const auto& all = read_sample(*texts_, index, random);
      const auto from = std::next(std::begin(all), std::min<std::int64_t>(first, std::ssize(all)));
      return {from, std::next(from, std::min<std::int64_t>(count, std::distance(from, std::end(all))))};
    }
  }

  std::shared_ptr<const D> texts_;
  std::int64_t max_length_;
  std::vector<std::int64_t> starts_;  // Of each text among all tokens, and their end. Only when packing.
};

/// The members of a batch on the host, each in row-major order.
struct TextTable {
  static constexpr std::int64_t ignored = -100;

  std::vector<std::int64_t> tokens, labels, documents, positions, lengths;

  static std::int64_t length_of(const TextRow& row) {
    std::int64_t length = 0;
    for (const TextRun& run : row) length += std::ssize(run.ids);
    return length;
  }

  static std::int64_t targets_in(const TextRow& row) {
    std::int64_t count = 0;
    for (const auto& [ids, next] : row) count += std::ssize(ids) - (next || ids.empty() ? 0 : 1);
    return count;
  }

  void add(const TextRow& row, std::int64_t width, std::int64_t pad_id) {
    const std::size_t end = tokens.size() + static_cast<std::size_t>(width);
    for (std::int64_t document = 0; const auto& [ids, next] : row) {
      for (std::size_t i = 0; i < ids.size(); ++i) {
        tokens.push_back(ids[i]);
        labels.push_back(i + 1 < ids.size() ? ids[i + 1] : next.value_or(ignored));
        documents.push_back(document);
        positions.push_back(static_cast<std::int64_t>(i));
      }
      ++document;
    }
    lengths.push_back(length_of(row));
    tokens.resize(end, pad_id);
    labels.resize(end, ignored);
    documents.resize(end, std::ssize(row));
    positions.resize(end, 0);
  }
};

}  // namespace tessera::detail
