#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/array/array.hpp>
#include <tessera/array/replicas.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>

namespace tessera::detail {

/// What the ranks of an optimizer must have in common before a step, or their replicas would drift apart. Checking it
/// takes one all-reduce of four numbers.
template <class = OnDemand>
class StepAgreement {
 public:
  explicit StepAgreement(std::string_view optimizer) : op_(optimizer) {}

  /// A `Local` one is each rank's own, and then this returns false.
  bool add_parameter(std::string_view name, const Array& array) {
    const MeshPtr& mesh = array.distribution().mesh;
    if (!mesh) return false;
    ranks_ = ranks_ ? joined(ranks_, *mesh, op_) : mesh;
    if (has_replicas(array)) replicated_.push_back({name, &array});
    return true;
  }

  /// `group` is negative for an option of the whole optimizer.
  void add_option(std::string_view name, double value, int group = -1) {
    options_.push_back({name, group});
    values_.push_back(std::bit_cast<std::int64_t>(value + 0.0));
  }

  /// The in-place writes that replicated parameters have had on this rank.
  [[nodiscard]] std::int64_t writes() const {
    std::uint64_t sum = 0;
    for (const NamedArray& each : replicated_) sum += each.array->storage->version();
    return static_cast<std::int64_t>(sum);
  }

  /// `earlier_writes` is `writes()` after the last step. Values are compared only if some rank has written more often.
  void check(std::int64_t earlier_writes) const {
    if (!ranks_ || ranks_->size() == 1 || !ranks_->has_self()) return;
    std::uint64_t hash = 0;
    for (const std::int64_t value : values_) hash = std::rotl(hash_combine(hash, value), 23);
    const auto options = static_cast<std::int64_t>(hash);
    const std::int64_t written = writes() - earlier_writes;
    std::array largest{options, ~options, written, ~written};
    const Segment whole{largest.data(), largest.data(), std::ssize(largest)};
    communicator_of(*ranks_, op_).all_reduce(ranks_->group(), call(whole.count), {&whole, 1});
    if (largest[0] != ~largest[1]) report_options();
    if (largest[2] != ~largest[3]) check_replicas(op_, *ranks_, replicated_);
  }

 private:
  struct Option {
    std::string_view name;
    int group;
  };

  [[nodiscard]] Call call(std::int64_t count) const {
    return {Collective::metadata, op_, &elements_of<Cpu, std::int64_t>, {count}, ReduceOp::max};
  }

  [[gnu::cold]] void report_options() const {
    const std::size_t count = values_.size();
    List<std::int64_t> all(count * ranks_->group().size());
    communicator_of(*ranks_, op_)
        .all_gather(ranks_->group(), call(std::ssize(values_)), values_.data(), all.data(), std::ssize(values_));
    for (std::size_t i = count; i < all.size(); ++i) {
      const Option& option = options_[i % count];
      require(all[i] == all[i % count], op_, ": ", option.name,
              option.group < 0 ? "" : text(" of group ", option.group), " is ", std::bit_cast<double>(all[i % count]),
              " on rank ", ranks_->rank_at(0), " but ", std::bit_cast<double>(all[i]), " on rank ",
              ranks_->rank_at(static_cast<int>(i / count)),
              ", so the ranks would train different models. Set options and schedules alike on every rank");
    }
  }

  std::string_view op_;
  MeshPtr ranks_;
  List<NamedArray> replicated_;
  List<Option> options_;
  List<std::int64_t> values_;
};

}  // namespace tessera::detail
