#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <tessera/array/distribution.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/data/dataset.hpp>
#include <tessera/data/loader/prefetcher.hpp>
#include <tessera/data/loader/reports.hpp>
#include <tessera/data/random.hpp>
#include <tessera/device/cpu/runtime.hpp>

namespace tessera::data {

/// All but `workers` and `prefetch` are the same on every rank.
struct LoaderOptions {
  std::int64_t batch = 1;  ///< Over all ranks.
  bool shuffle = false;    ///< A new order each epoch.
  bool drop_last = false;  ///< Leave out an epoch's last batch if it is not full.
  /// Reading threads on each rank; by default as many as it has for kernels. With 0, the rank reads a batch when asked.
  std::optional<int> workers{};
  int prefetch = 2;                     ///< Batches that the workers read ahead.
  std::optional<std::uint64_t> seed{};  ///< By default that of the launch.
  bool skip_bad = false;                ///< Leave a `BadSample` out of its batch, and report it, instead of throwing.
  /// Every rank reads all samples and gives them to its collation, which can then make global tensors of any shape.
  bool whole_batch = false;
};

/// A sample that `LoaderOptions::skip_bad` has left out.
struct SkippedSample {
  std::int64_t index = 0;  ///< In the data set.
  std::string reason;      ///< The message of its `BadSample`.
};

}  // namespace tessera::data

namespace tessera::detail {

/// This rank's part of one batch, while it is being read.
class Share {
 public:
  Share() = default;
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  virtual ~Share() = default;

  /// Workers call it at once, each for another slot.
  virtual void read(std::int64_t slot, std::int64_t index, data::Random& random) = 0;
  [[nodiscard]] virtual std::optional<SampleShapes> shapes() const { return std::nullopt; }
};

/// A batch on which the ranks have agreed.
struct Delivery {
  std::unique_ptr<Share> share;
  std::vector<std::int64_t> kept;  ///< The slots of the share that were not skipped.
  Distribution rows;               ///< Of the batch's first axis.
  SampleShapes shapes;
};

/// A data set and a way to batch it, below the types.
struct SampleSource {
  std::int64_t samples = 0;
  std::function<std::unique_ptr<Share>(std::int64_t slots)> make_share;
  std::function<std::string(std::int64_t index)> file_of;
  std::function<std::uint64_t()> hash_of_samples;
  std::uint64_t classes = 0;  ///< A hash of their names.
};

/// All of a loader that does not depend on types: its position, its workers, and the agreement on each batch.
class Feed {
 public:
  Feed(SampleSource source, Distribution rows, const data::LoaderOptions& options)
      : source_(std::move(source)), rows_(std::move(rows)), options_(options) {
    communicator_of(*rows_.mesh, "loader");
    options_.workers = options.workers.value_or(thread_count());
    require(options.batch >= 1, "loader: .batch is ", options.batch, ". Ask for 1 or more");
    require(*options_.workers >= 0, "loader: .workers is ", *options_.workers, ". Ask for 0 or more");
    require(options.prefetch >= 1, "loader: .prefetch is ", options.prefetch, ". Ask for 1 or more");
    require(source_.samples >= 0, "loader: the data set's size is ", source_.samples);
    require(!options.drop_last || options.batch <= source_.samples, "loader: .drop_last leaves no batch of ",
            options.batch, " among ", source_.samples, " samples. Use a smaller batch");
    plan_ = {.samples = source_.samples,
             .batch = options.batch,
             .seed = options.seed.value_or(current<RankContext>()->seed),
             .classes = source_.classes};
    plan_.options = rows_.hash(rows_.splitting(0));
    for (const bool flag : {options.shuffle, options.drop_last, options.skip_bad})
      plan_.options = hash_combine(plan_.options, flag ? 1 : 0);
  }

  [[nodiscard]] const LoaderPlan& plan() const { return plan_; }
  [[nodiscard]] std::uint64_t hash_of_samples() const { return source_.hash_of_samples(); }
  [[nodiscard]] bool shuffles() const { return options_.shuffle; }
  [[nodiscard]] const std::vector<data::SkippedSample>& skipped() const { return skipped_; }
  [[nodiscard]] std::int64_t batches() const {
    return plan_.samples / plan_.batch + (options_.drop_last || plan_.samples % plan_.batch == 0 ? 0 : 1);
  }

  void seek(std::int64_t epoch, std::int64_t position, std::uint64_t seed) {
    ahead_.reset();
    plan_.epoch = epoch;
    plan_.position = queued_ = position;
    plan_.seed = seed;
  }

  /// The next batch that has any samples, or else nothing, and the next epoch begins. An error leaves the position at
  /// the batch that caused it.
  std::optional<Delivery> next() {
    const ScopedEvent event("data", "loader");
    try {
      while (batch_at(plan_.position) > 0)
        if (Delivery delivery = take(); delivery.rows.shape[0] > 0) return delivery;
    } catch (...) {
      seek(plan_.epoch, plan_.position, plan_.seed);
      throw;
    }
    seek(plan_.epoch + 1, 0, plan_.seed);
    return std::nullopt;
  }

 private:
  struct Job {
    const Feed* feed;
    std::int64_t start;  ///< The batch's position in the epoch.
    Distribution rows;
    Box mine;
    std::unique_ptr<Share> share;
    std::mutex mutex;
    Faults faults;

    Job(const Feed& owner, std::int64_t position)
        : feed(&owner),
          start(position),
          rows({owner.batch_at(position)}, owner.rows_.mesh, owner.rows_.sbp),
          mine(rows.own_box()),
          share(owner.source_.make_share(tasks())) {}

    [[nodiscard]] std::int64_t tasks() const { return mine.shape[0]; }

    void run(std::int64_t slot) {
      const std::int64_t row = mine.offset[0] + slot, index = feed->index_at(start + row);
      const auto record = [&](bool skippable, const char* message) {
        const std::scoped_lock lock(mutex);
        faults[row] = {skippable, message};
      };
      try {
        data::Random random(feed->plan_.seed, feed->plan_.epoch, index);
        share->read(slot, index, random);
      } catch (const data::BadSample& error) {
        record(true, error.what());
      } catch (const std::exception& error) {
        record(false, error.what());
      } catch (...) {
        record(false, "an exception of unknown type");
      }
    }
  };

  struct Next final : NextBatch {
    explicit Next(Feed& owner) : feed(&owner) {}

    std::optional<std::uint64_t> digest() override {
      const Job* job = feed->ahead_ ? feed->ahead_->ready() : nullptr;
      return job != nullptr ? feed->digest_of(*job) : std::nullopt;
    }

    Feed* feed;
  };

  /// A rank that has stacked no sample expects the shapes of the last batch.
  [[nodiscard]] std::optional<std::uint64_t> digest_of(const Job& job) const {
    if (!job.faults.empty()) return std::nullopt;
    return detail::digest_of(plan_, job.share->shapes().value_or(shapes_));
  }

  [[nodiscard]] std::int64_t index_at(std::int64_t position) const {
    return options_.shuffle ? shuffled_index(position, plan_.samples, plan_.seed, plan_.epoch) : position;
  }

  /// The size of the batch that starts at `position`: 0 at the end.
  [[nodiscard]] std::int64_t batch_at(std::int64_t position) const {
    const std::int64_t size = std::min(plan_.batch, plan_.samples - position);
    return options_.drop_last && size < plan_.batch ? 0 : size;
  }

  void queue_ahead() {
    if (!ahead_) ahead_.reset(new Prefetcher<Job>(*options_.workers));
    // Where shares are small, it takes more batches to give every worker a sample.
    const std::int64_t share = std::max<std::int64_t>(plan_.batch / rows_.mesh->size_along(rows_.splitting(0)), 1);
    const std::int64_t depth = std::max<std::int64_t>(options_.prefetch, *options_.workers / share);
    for (; ahead_->size() < depth && batch_at(queued_) > 0; queued_ += batch_at(queued_))
      ahead_->push(std::make_unique<Job>(*this, queued_));
  }

  Delivery take() {
    Communicator& communicator = communicator_of(*rows_.mesh, "loader");
    communicator.refuse_forked_child("loader");
    queue_ahead();
    const std::unique_ptr<Job> job = ahead_->pop([&] { communicator.check_alive(); });
    queue_ahead();
    const std::optional<std::uint64_t> digest = digest_of(*job);
    const bool is_agreed = std::exchange(next_->agreed, std::nullopt) == digest && digest;
    communicator.next_batch = next_;
    std::vector<Report> reports{{plan_, job->share->shapes().value_or(shapes_)}};
    if (!is_agreed && !all_have(communicator, digest))
      reports = exchange_reports(communicator, {plan_, job->share->shapes()}, job->faults);
    for (const auto& [row, fault] : job->faults)
      if (!fault.skippable || !options_.skip_bad)
        fail(fault_text(row, fault), fault.skippable ? ". To leave such samples out, set .skip_bad" : "");

    Delivery delivery{std::move(job->share), {}, job->rows, shapes_ = common_shapes(reports)};
    for (std::int64_t slot = 0; slot < job->tasks(); ++slot)
      if (!job->faults.contains(job->mine.offset[0] + slot)) delivery.kept.push_back(slot);
    if (!job->faults.empty()) skip(job->faults, delivery.rows, communicator.rank() == 0);
    plan_.position += job->rows.shape[0];
    return delivery;
  }

  [[nodiscard]] std::string fault_text(std::int64_t row, const Fault& fault) const {
    const std::int64_t index = index_at(plan_.position + row);
    const std::string file = source_.file_of(index);
    const bool named = fault.message.find(file) != std::string::npos;
    return text("loader: sample ", index, ": ", named ? "" : file + ": ", fault.message);
  }

  static SampleShapes common_shapes(const std::vector<Report>& reports) {
    std::optional<SampleShapes> first;
    for (const auto& [plan, shapes, fault_words] : reports) {
      if (!first) first = shapes;
      if (shapes && shapes != first)
        fail("loader: the input and label are ", list_text(*first), " on one rank and ", list_text(*shapes),
             " on another. Resize the samples, or collate them yourself");
    }
    return first.value_or(SampleShapes{});
  }

  /// Takes the rows of `faults` out of the batch. No sample changes ranks, so the split may become uneven.
  void skip(const Faults& faults, Distribution& rows, bool print) {
    Boundaries cuts = rows.boundaries(0);
    for (std::int64_t& cut : cuts) cut -= std::distance(faults.begin(), faults.lower_bound(cut));
    rows.shape[0] = cuts.back();
    rows.set_boundaries(0, std::move(cuts));
    for (const auto& [row, fault] : faults) {
      const std::int64_t index = index_at(plan_.position + row);
      if (!reported_.insert(index).second) continue;
      skipped_.push_back({index, fault.message});
      if (print) std::fputs(text("tessera: skipped by ", fault_text(row, fault), "\n").c_str(), stderr);
    }
    require(std::ssize(skipped_) < plan_.samples, "loader: all ", plan_.samples,
            " samples are bad, and this is the first: ", skipped_.front().reason);
  }

  SampleSource source_;
  Distribution rows_;
  data::LoaderOptions options_;
  LoaderPlan plan_;  // Workers read all but `position`, which alone changes while they run.
  std::int64_t queued_ = 0;
  SampleShapes shapes_{};  // Of the last batch.
  std::shared_ptr<NextBatch> next_ = std::make_shared<Next>(*this);
  std::vector<data::SkippedSample> skipped_;
  std::set<std::int64_t> reported_;
  // Last, so that its workers stop first.
  std::unique_ptr<Prefetcher<Job>, typename Prefetcher<Job>::Deleter> ahead_;
};

}  // namespace tessera::detail
