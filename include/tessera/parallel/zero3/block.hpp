#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/parallel/buckets/conversions.hpp>

namespace tessera::detail {

/// The split parameters of one block of a model, and their gathered copies until ops take them.
template <class = OnDemand>
class WeightBlock {
 public:
  /// It is block `index` of its mesh.
  explicit WeightBlock(std::size_t index) : index_(index) {}

  /// Returns its index.
  std::size_t add(ArrayPtr shard) {
    members_.push_back({std::move(shard)});
    return members_.size() - 1;
  }

  [[nodiscard]] const ArrayPtr& shard(std::size_t member) const { return members_[member].shard; }
  [[nodiscard]] bool is_on_its_way() const { return !coming_.empty(); }

  /// Whether `take` can give it: it has been gathered so, and has not changed since. A captured step takes only what
  /// it has gathered itself, since a replay would not.
  [[nodiscard]] bool offers(std::size_t member, AxisSet along) const {
    const Member& each = members_[member];
    return each.is_offered && along == along_ && watch_ == watch_id() && each.version == each.shard->storage->version();
  }

  void mark_used(std::size_t member) { members_[member].is_used = true; }

  /// Starts to gather the members `along` those mesh axes: `all`, or those that an op has ever asked for.
  void start(AxisSet along, bool all) {
    clear();
    along_ = along;
    watch_ = watch_id();
    List<BucketItem> items;
    for (std::size_t i = 0; i < members_.size(); ++i) {
      Member& each = members_[i];
      MeshSbp sbp = each.shard->distribution().sbp;
      if (!(all || each.is_used) || (axes_splitting(sbp, ~AxisSet{0}) & along) != along) continue;
      for (int k = 0; k < sbp.mesh_axes; ++k)
        if (contains(along, k)) sbp[k] = sbp::broadcast;
      items.push_back({each.shard, each.shard->layout.with_sbp(sbp), false, nullptr, index_ << 16U | i});
      coming_.push_back(i);
      each.is_offered = true;
      each.version = each.shard->storage->version();
    }
    gathering_ = {std::move(items), "the gathering of ZeRO-3's weights"};
    gathering_.start();
  }

  void wait() {
    const std::size_t* member = coming_.begin();
    for (ArrayPtr& whole : gathering_.finish()) members_[*member++].whole = std::move(whole);
    coming_ = {};
  }

  /// After `wait`. The block keeps no copy, so the memory is free as soon as the op is done with it.
  ArrayPtr take(std::size_t member) {
    members_[member].is_offered = false;
    return std::move(members_[member].whole);
  }

  /// Drops the copies that no op has taken.
  void clear() {
    for (Member& each : members_) {
      each.is_offered = false;
      each.whole = nullptr;
    }
    coming_ = {};
    // A recording cannot wait for work from before it, as dropping a request would.
    if (watch_ == 0 && watch_id() != 0) std::swap(gathering_, outlived_);
    if (watch_id() == 0) outlived_ = {};
    gathering_ = {};
    watch_ = watch_id();
  }

 private:
  struct Member {
    ArrayPtr shard;
    bool is_used = false;
    bool is_offered = false;
    std::uint64_t version = 0;
    ArrayPtr whole{};
  };

  static std::uint64_t watch_id() { return current<StepWatch>() != nullptr ? current<StepWatch>()->id() : 0; }

  std::size_t index_;
  List<Member> members_;
  AxisSet along_ = 0;
  std::uint64_t watch_ = 0;
  BucketedConversions<> gathering_;
  List<std::size_t> coming_;
  BucketedConversions<> outlived_;
};

}  // namespace tessera::detail
