#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/device/memory/elements.hpp>

// What the ranks tell each other about a batch, so that all go on, skip or throw alike.

namespace tessera::detail {

/// The shapes of a sample's input and label.
using SampleShapes = std::array<Dims, 2>;

struct Fault {
  bool skippable = false;
  std::string message;
};

/// By position in the global batch.
using Faults = std::map<std::int64_t, Fault>;

/// What must be the same on every rank.
struct LoaderPlan {
  std::int64_t samples = 0;
  std::int64_t epoch = 0;
  std::int64_t position = 0;
  std::int64_t batch = 0;
  std::uint64_t seed = 0;
  std::uint64_t options = 0;  ///< A hash of the others, and of the layout.
  std::uint64_t classes = 0;  ///< A hash of their names, in order.

  friend bool operator==(const LoaderPlan&, const LoaderPlan&) = default;
  friend std::string to_string(const LoaderPlan& plan) {
    return text("at ", plan.position, " of ", plan.samples, " samples in epoch ", plan.epoch, ", with batch ",
                plan.batch, " and seed ", plan.seed);
  }
};

struct Report {
  LoaderPlan plan;
  std::optional<SampleShapes> shapes;  ///< Nothing from a rank that stacked no sample.
  std::int64_t fault_words = 0;
};

/// A hash of a report without faults. It is never 0.
inline std::uint64_t digest_of(const LoaderPlan& plan, const SampleShapes& shapes) {
  std::uint64_t hash = 0;
  const auto add = [&](auto value) { hash = mix_bits(hash_combine(hash, static_cast<std::int64_t>(value))); };
  for (const std::int64_t value : {plan.samples, plan.epoch, plan.position, plan.batch}) add(value);
  for (const std::uint64_t value : {plan.seed, plan.options, plan.classes}) add(value);
  for (const Dims& shape : shapes) {
    add(shape.size());
    for (const std::int64_t extent : shape) add(extent);
  }
  return hash | 1U;
}

/// Whether every rank has this digest, so that their reports need not travel.
inline bool all_have(Communicator& communicator, std::optional<std::uint64_t> digest) {
  const auto own = static_cast<std::int64_t>(digest.value_or(0));
  std::array largest{own, ~own};
  const Segment whole{largest.data(), largest.data(), 2};
  communicator.all_reduce(communicator.world()->group(),
                          {Collective::metadata, "loader", &elements_of<Cpu, std::int64_t>, {2}, ReduceOp::max},
                          {&whole, 1});
  return digest && largest[0] == ~largest[1];
}

/// The ranks' `items`, end to end. All bring equally many.
template <class T>
std::vector<T> gather_from_world(Communicator& communicator, const std::vector<T>& items) {
  static_assert(std::is_trivially_copyable_v<T>);
  const auto bytes = static_cast<std::int64_t>(items.size() * sizeof(T));
  const Call call{
      .kind = Collective::metadata, .origin = "loader", .elements = &elements_of<Cpu, std::uint8_t>, .shape = {bytes}};
  std::vector<T> all(items.size() * static_cast<std::size_t>(communicator.ranks()));
  communicator.all_gather(communicator.world()->group(), call, items.data(), all.data(), bytes);
  return all;
}

/// Each fault is its position, whether it is skippable, its length and its letters.
inline std::vector<std::int64_t> fault_words(const Faults& faults) {
  std::vector<std::int64_t> words;
  for (const auto& [position, fault] : faults) {
    words.insert(words.end(), {position, fault.skippable ? 1 : 0, std::ssize(fault.message)});
    words.insert(words.end(), fault.message.begin(), fault.message.end());
    if (!fault.skippable) break;
  }
  return words;
}

/// Returns every rank's report, and makes `faults` those of all ranks. It takes a second exchange only if there are
/// any.
inline std::vector<Report> exchange_reports(Communicator& communicator, Report mine, Faults& faults) {
  std::vector<std::int64_t> words = fault_words(faults);
  mine.fault_words = std::ssize(words);
  std::vector<Report> reports = gather_from_world(communicator, std::vector{mine});
  std::int64_t most = 0;
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    require(reports[rank].plan.classes == reports[0].plan.classes, "loader: ranks disagree: rank ", rank,
            " has other classes() than rank 0, so their labels differ. Give every rank the same class folders");
    require(reports[rank].plan == reports[0].plan, "loader: ranks disagree: rank 0 is ", reports[0].plan, ", and rank ",
            rank, " is ", reports[rank].plan, ". Give every rank the same data set, placement, options and state");
    most = std::max(most, reports[rank].fault_words);
  }
  if (most == 0) return reports;

  words.resize(static_cast<std::size_t>(most));
  words = gather_from_world(communicator, words);
  faults.clear();
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    const std::int64_t* next = words.data() + static_cast<std::int64_t>(rank) * most;
    for (const std::int64_t* end = next + reports[rank].fault_words; next < end; next += 3 + next[2])
      if (const auto [known, added] = faults.try_emplace(next[0]); added || next[1] == 0)
        known->second = {next[1] != 0, std::string(next + 3, next + 3 + next[2])};
  }
  return reports;
}

}  // namespace tessera::detail
