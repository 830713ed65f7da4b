#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include <tessera/core/list.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/nn/parameters.hpp>

namespace tessera::detail {

/// An optimizer's share in a captured step. Its kernels read their options from the device, so schedules go on and
/// options may change.
template <class Optimizer>
class ReplayedSteps final : public StepPart {
 public:
  /// That of the captured step that is running, or null.
  static ReplayedSteps* of(Optimizer& optimizer) {
    StepWatch* watch = current<StepWatch>();
    if (watch == nullptr) return nullptr;
    std::unique_ptr<StepPart>& part = watch->part_of(optimizer.lifetime_.witness().get());
    if (!part) part.reset(new ReplayedSteps(optimizer));
    return static_cast<ReplayedSteps*>(part.get());
  }

  /// Where the kernels of the step that is being taken find a group's options. Null if they take them by value.
  const void* place_options(std::size_t group) {
    const auto options = options_of(group, 0);
    const StepWatch::Numbers place = current<StepWatch>()->reserve(&options, sizeof(options));
    const bool keeps_state = optimizer_->groups_[group].keeps_state(options);
    current<StepWatch>()->note(keeps_state ? 1 : 0);
    slots_.push_back({place.offset, group, steps_, keeps_state});
    if (group + 1 == optimizer_->groups_.size()) ++steps_;
    return place.on_device;
  }

  [[nodiscard]] bool is_unchanged() const override {
    if (!*alive_ || optimizer_->groups_.size() != groups_ || optimizer_->factor_.settings() != factor_) return false;
    for (const auto& group : optimizer_->groups_)
      for (const auto& each : group.parameters())
        if (each.requires_grad() && variable_of(each)->node->gradient) return false;
    for (const Slot& slot : slots_) {
      const auto& group = optimizer_->groups_[slot.group];
      if (!group.keeps_split_option() || group.keeps_state(options_of(slot.group, slot.step)) != slot.keeps_state)
        return false;
    }
    return true;
  }

  [[nodiscard]] std::uint64_t digest() const override {
    return steps_ > 0 && has_peers() ? optimizer_->agreement().digest(optimizer_->writes_) : 0;
  }

  void check() override {
    if (steps_ == 0 || !has_peers()) return;
    auto shared = optimizer_->agreement();
    shared.check(optimizer_->writes_);
    optimizer_->writes_ = shared.writes();
  }

  void fill(std::byte* numbers) const override {
    for (const Slot& slot : slots_) {
      const auto options = options_of(slot.group, slot.step);
      optimizer_->groups_[slot.group].check(options);
      std::memcpy(numbers + slot.offset, &options, sizeof(options));
    }
  }

  void advance() override {
    optimizer_->steps_ += steps_;
    if (steps_ > 0 && has_peers()) optimizer_->writes_ = optimizer_->agreement().writes();
  }

 private:
  struct Slot {
    std::size_t offset;
    std::size_t group;
    std::int64_t step;  ///< Among those of one replay.
    bool keeps_state;
  };

  explicit ReplayedSteps(Optimizer& optimizer) : optimizer_(&optimizer) {}

  static bool has_peers() { return current<RankContext>() != nullptr && current<RankContext>()->ranks > 1; }

  [[nodiscard]] auto options_of(std::size_t group, std::int64_t steps_ahead) const {
    auto options = optimizer_->groups_[group].options;
    options.lr = optimizer_->lr_at(group, optimizer_->steps_ + steps_ahead);
    return options;
  }

  Optimizer* optimizer_;
  Lifetime::Witness alive_ = optimizer_->lifetime_.witness();
  std::size_t groups_ = optimizer_->groups_.size();
  List<double> factor_ = optimizer_->factor_.settings();
  List<Slot> slots_;
  std::int64_t steps_ = 0;
};

}  // namespace tessera::detail
