#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/data/dataset.hpp>
#include <tessera/data/loader/feed.hpp>
#include <tessera/data/loader/stack.hpp>
#include <tessera/tensor/tensor.hpp>

// The two ways in which samples become a batch.

namespace tessera::data {

/// What a loader gives. Both tensors have a row for each sample.
template <AnyTensor Inputs, AnyTensor Labels>
struct Batch {
  Inputs inputs;  ///< The samples' first members.
  Labels labels;  ///< Their second members.
};

}  // namespace tessera::data

namespace tessera::detail {

template <class B>
class ShareOf : public Share {
 public:
  /// Runs on the rank's thread.
  virtual B finish(const Delivery& delivery) = 0;
};

/// Workers write each sample straight into the batch's two tensors.
template <class D, class X, class Y>
class StackedShare final : public ShareOf<data::Batch<X, Y>> {
 public:
  StackedShare(const D& dataset, std::int64_t slots) : dataset_(&dataset), inputs_(slots), labels_(slots) {}

  void read(std::int64_t slot, std::int64_t index, data::Random& random) override {
    const auto& [input, label] = read_sample(*dataset_, index, random);
    inputs_.write(slot, input);
    labels_.write(slot, label);
  }

  [[nodiscard]] std::optional<SampleShapes> shapes() const override {
    if (!labels_.sample_shape()) return std::nullopt;
    return SampleShapes{*inputs_.sample_shape(), *labels_.sample_shape()};
  }

  data::Batch<X, Y> finish(const Delivery& delivery) override {
    const Distribution rows =
        GlobalTensor<X> ? delivery.rows : Distribution({std::ssize(delivery.kept)}, nullptr, Local::value);
    return {X(inputs_.finish(delivery.kept, rows, delivery.shapes[0])),
            Y(labels_.finish(delivery.kept, rows, delivery.shapes[1]))};
  }

 private:
  const D* dataset_;
  StackOf<X> inputs_;
  StackOf<Y> labels_;
};

template <class D, class Collate>
using Collated = std::remove_cvref_t<std::invoke_result_t<const Collate&, std::vector<data::SampleOf<D>>>>;

/// Workers keep the samples as they are, for the user's function.
template <class D, class Collate>
class CollatedShare final : public ShareOf<Collated<D, Collate>> {
 public:
  CollatedShare(const D& dataset, const Collate& collate, std::int64_t slots)
      : dataset_(&dataset), collate_(&collate), samples_(static_cast<std::size_t>(slots)) {}

  void read(std::int64_t slot, std::int64_t index, data::Random& random) override {
    samples_[static_cast<std::size_t>(slot)].emplace(read_sample(*dataset_, index, random));
  }

  Collated<D, Collate> finish(const Delivery& delivery) override {
    std::vector<data::SampleOf<D>> kept;
    kept.reserve(delivery.kept.size());
    for (const std::int64_t slot : delivery.kept) kept.push_back(std::move(*samples_[static_cast<std::size_t>(slot)]));
    return std::invoke(*collate_, std::move(kept));
  }

 private:
  const D* dataset_;
  const Collate* collate_;
  std::vector<std::optional<data::SampleOf<D>>> samples_;
};

}  // namespace tessera::detail
