#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/comm/placement.hpp>
#include <tessera/core/error.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/image.hpp>
#include <tessera/data/loader/feed.hpp>
#include <tessera/data/loader/identity.hpp>
#include <tessera/data/loader/shares.hpp>
#include <tessera/data/loader/stack.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera::data {

/// Batches of type `B`. A loop over it runs through the rest of the current epoch, and at its end the next one begins.
/// Every rank of the world takes each batch: they exchange a few words on it, so that an error is thrown on all.
template <class B>
class Loader {
 public:
  /// An input iterator that owns the batch in hand, and frees it before it takes the next.
  class Iterator {
   public:
    ///@{
    /// As `std::input_iterator` requires.
    using value_type = B;
    using difference_type = std::ptrdiff_t;

    B& operator*() const { return *batch_; }
    B* operator->() const { return batch_.get(); }
    bool operator==(std::default_sentinel_t /*end*/) const { return batch_ == nullptr; }
    void operator++(int) { ++*this; }
    Iterator& operator++() {
      batch_.reset();
      if (const std::optional<detail::Delivery> delivery = feed_->next())
        batch_ = std::make_unique<B>(static_cast<detail::ShareOf<B>&>(*delivery->share).finish(*delivery));
      return *this;
    }
    ///@}

   private:
    friend Loader;

    explicit Iterator(detail::Feed& feed) : feed_(&feed) { ++*this; }

    detail::Feed* feed_;
    std::unique_ptr<B> batch_;
  };

  /// \cond
  explicit Loader(std::unique_ptr<detail::Feed> feed) : feed_(std::move(feed)) {}
  /// \endcond

  /// Takes the next batch.
  Iterator begin() { return Iterator(*feed_); }
  /// The end of the epoch.
  [[nodiscard]] std::default_sentinel_t end() const { return {}; }

  /// The batches in a whole epoch.
  [[nodiscard]] std::int64_t size() const { return feed_->batches(); }
  /// Counts from 0.
  [[nodiscard]] std::int64_t epoch() const { return feed_->plan().epoch; }
  /// What `.skip_bad` has left out so far, each sample once. It is the same on every rank.
  [[nodiscard]] const std::vector<SkippedSample>& skipped() const { return feed_->skipped(); }

  /// The names in `state_dict()` that identify a data set with classes, labels, paths or a fingerprint. A state without
  /// them is taken on trust.
  static constexpr std::array<std::string_view, 2> optional_state{"data.classes", "data.samples"};

  /// The position, which is past the batch in hand, and hashes of the data set. It does not depend on ranks or workers.
  [[nodiscard]] std::map<std::string, std::int64_t> state_dict() const {
    const detail::LoaderPlan& plan = feed_->plan();
    std::map<std::string, std::int64_t> state{{"epoch", plan.epoch},
                                              {"position", plan.position},
                                              {"samples", plan.samples},
                                              {"seed", static_cast<std::int64_t>(plan.seed)},
                                              {"shuffle", feed_->shuffles() ? 1 : 0}};
    if (plan.classes != 0) state["data.classes"] = static_cast<std::int64_t>(plan.classes);
    if (const std::uint64_t hash = feed_->hash_of_samples()) state["data.samples"] = static_cast<std::int64_t>(hash);
    return state;
  }

  /// Goes on from there, without reading what lies before. The batch size may have changed, but not the data set or
  /// `shuffle`.
  void load_state_dict(const std::map<std::string, std::int64_t>& state) {
    for (const char* key : {"epoch", "position", "samples", "seed", "shuffle"})
      require(state.contains(key), "load_state_dict: the loader's state lacks \"", key, "\"");
    const std::int64_t samples = state.at("samples"), epoch = state.at("epoch"), position = state.at("position");
    require(samples == feed_->plan().samples, "load_state_dict: the loader was saved with ", samples,
            " samples, but the data set has ", feed_->plan().samples, ". Resume with the same data");
    const auto check_same = [&](const char* key, std::uint64_t hash, const char* what) {
      require(!state.contains(key) || static_cast<std::uint64_t>(state.at(key)) == hash,
              "load_state_dict: the loader was saved with other ", what,
              " than the data set has. Resume with the same data, or accept the change with .skip = {\"*.", key, "\"}");
    };
    check_same("data.classes", feed_->plan().classes, "class names");
    check_same("data.samples", feed_->hash_of_samples(), "file names or labels, or other tokens,");
    require((state.at("shuffle") != 0) == feed_->shuffles(), "load_state_dict: the loader was saved with .shuffle ",
            feed_->shuffles() ? "off" : "on", ", so its position is in another order. Resume with the same setting");
    require(epoch >= 0 && position >= 0 && position <= samples, "load_state_dict: there is no position ", position,
            " in epoch ", epoch, " of ", samples, " samples");
    feed_->seek(epoch, position, static_cast<std::uint64_t>(state.at("seed")));
  }

 private:
  std::unique_ptr<detail::Feed> feed_;
};

}  // namespace tessera::data

namespace tessera::detail {

template <class D>
concept DatasetArgument = data::Dataset<std::remove_cvref_t<D>>;

template <class X>
inline constexpr bool lies_by_sample = partial_axes(sbp_of<X>) == 0 && axes_splitting(sbp_of<X>, ~axis_bit(0)) == 0;

/// Spread like the inputs, if a vector can be.
template <class Inputs>
using LabelsFor = Tensor<typename Inputs::Device, std::int64_t, Contiguous<1>,
                         std::conditional_t<lies_by_sample<Inputs>, typename Inputs::Sbp, Local>>;

/// Borrows an lvalue and keeps an rvalue.
template <class D>
std::shared_ptr<const std::remove_cvref_t<D>> hold(D&& dataset) {
  using Plain = const std::remove_cvref_t<D>;
  if constexpr (std::is_lvalue_reference_v<D>) {
    return std::shared_ptr<Plain>(std::shared_ptr<Plain>(), &dataset);
  } else {
    return std::make_shared<Plain>(std::forward<D>(dataset));
  }
}

constexpr MeshSbp along_every_axis(AxisSbp each, int mesh_axes) {
  MeshSbp sbp = Local::value;
  for (; sbp.mesh_axes < mesh_axes; ++sbp.mesh_axes) sbp[sbp.mesh_axes] = each;
  return sbp;
}

/// `make_share(dataset, slots)` starts a batch; `Local` ones are split.
template <class D, int N, class MakeShare>
std::unique_ptr<Feed> make_feed(D&& dataset, const Placement<N>& placement, MeshSbp sbp,
                                const data::LoaderOptions& options, MakeShare make_share) {
  const auto held = hold(std::forward<D>(dataset));
  Distribution rows({0}, mesh_of(placement), sbp.is_local() ? along_every_axis(sbp::split(0), N) : sbp);
  // Ranks outside the placement need a batch's shape too.
  if (options.whole_batch) rows = {{0}, communicator_of(*rows.mesh, "loader").world(), Broadcast::value};
  SampleSource source{static_cast<std::int64_t>(held->size()),
                      [held, make = std::move(make_share)](std::int64_t slots) { return make(*held, slots); },
                      [held](std::int64_t index) { return sample_file(*held, index); },
                      [held] { return hash_of_samples(*held); }, hash_of_classes(*held)};
  return std::make_unique<Feed>(std::move(source), std::move(rows), options);
}

}  // namespace tessera::detail

namespace tessera::data {

/// Stacks samples of two members, such as `Sample` or a pair, into the tensors of a `Batch`. Each rank reads only the
/// rows that it holds; with `Local` tensors, those that it would hold under `Split<0>`. Labels are by default an
/// `int64_t` vector that is spread like the inputs.
template <AnyTensor Inputs, AnyTensor Labels = detail::LabelsFor<Inputs>, detail::DatasetArgument D, int N>
Loader<Batch<Inputs, Labels>> loader(D&& dataset, const Placement<N>& placement, const LoaderOptions& options = {}) {
  constexpr MeshSbp sbp = detail::sbp_of<Inputs>;
  static_assert(detail::lies_by_sample<Inputs>,
                "A loader splits batches by sample only. Ask for Split<0>, and convert it with to_global.");
  static_assert(!detail::lies_by_sample<Inputs> || sbp == detail::sbp_of<Labels>,
                "Inputs and labels are spread alike. Give both the same SBP.");
  require(!options.whole_batch, "loader: .whole_batch is for a collation. Ask for Broadcast tensors instead");
  if constexpr (GlobalTensor<Inputs>) detail::spread<Inputs>(placement, {});
  return Loader<Batch<Inputs, Labels>>(detail::make_feed(
      std::forward<D>(dataset), placement, sbp, options, []<class S>(const S& from, std::int64_t slots) {
        return std::make_unique<detail::StackedShare<S, Inputs, Labels>>(from, slots);
      }));
}

/// A batch is `collate(samples)` of this rank's share, which may be empty, or with `.whole_batch` of all samples. It
/// runs on the rank's thread, so it can make tensors.
template <detail::DatasetArgument D, int N, std::invocable<std::vector<SampleOf<std::remove_cvref_t<D>>>> Collate>
Loader<detail::Collated<std::remove_cvref_t<D>, Collate>> loader(D&& dataset, const Placement<N>& placement,
                                                                 const LoaderOptions& options, Collate collate) {
  auto make_share = [kept = std::make_shared<Collate>(std::move(collate))]<class S>(const S& from, std::int64_t slots) {
    return std::make_unique<detail::CollatedShare<S, Collate>>(from, *kept, slots);
  };
  return Loader<detail::Collated<std::remove_cvref_t<D>, Collate>>(
      detail::make_feed(std::forward<D>(dataset), placement, Local::value, options, std::move(make_share)));
}

/// An image's values as [1, C, H, W].
template <LocalTensor X>
X to_tensor(const Image& image) {
  detail::StackOf<X> stack(1);
  stack.write(0, image);
  return X(stack.finish(std::array<std::int64_t, 1>{0}, {{1}, nullptr, Local::value}, *stack.sample_shape()));
}

}  // namespace tessera::data
