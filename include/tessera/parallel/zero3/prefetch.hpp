#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include <tessera/autograd/late_gradients.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/op/gathered_weight.hpp>
#include <tessera/parallel/zero3/block.hpp>
#include <tessera/parallel/zero3/gradients.hpp>

// ZeRO-3 by blocks. The first op that needs one of a block's weights enters the block: it waits for all of them, and
// starts to gather those of the block that is likely to follow. Forward guesses the next in the model's order, and
// backward retraces forward. A wrong guess only wastes a gather.
//
// Every rank of a mesh runs the ops that gather on it, in one order, however their graphs differ elsewhere. All that is
// decided here follows from that order alone, so the ranks make the same calls.

namespace tessera::detail {

/// The blocks on one mesh.
template <class = OnDemand>
class WeightPrefetcher final : public LateGradients {
 public:
  using Self = std::shared_ptr<WeightPrefetcher>;

  /// Lets ops get `parameter` from `block`, which is a known one or the next.
  static void add(const Self& self, std::size_t block, Variable& parameter) {
    if (block == self->blocks_.size()) self->blocks_.push_back({WeightBlock<>(block)});
    const std::size_t member = self->blocks_[block].weights.add(parameter.array);
    parameter.bucket = std::shared_ptr<BucketedWeight>(new Place(self, block, member));
  }

  void deliver() override { gradients_.deliver(); }

  void end_backward() override {
    gradients_ = {};
    for (const std::size_t block : std::exchange(recent_, {})) blocks_[block].weights.clear();
    knows_uses_ = true;
    entered_ = last_saved_ = none;
  }

 private:
  static constexpr std::size_t none = ~std::size_t{0};
  /// Blocks that may have copies: the one ahead, this one, and one more for ops that alternate between two.
  static constexpr std::size_t most_recent = 3;

  struct Block {
    WeightBlock<> weights;
    std::size_t before = none;  ///< The block that backward needs after this one.
    std::uint64_t pass = 0;     ///< The last forward in which an op saved one of its weights.
  };

  class Place final : public BucketedWeight {
   public:
    Place(Self owner, std::size_t block, std::size_t member)
        : owner_(std::move(owner)), block_(block), member_(member) {}

    VariablePtr gather(const Variable& parameter, AxisSet along, std::string_view op) override {
      // A captured step must leave nothing behind, and only the end of a backward clears away a wrong guess.
      if (parameter.array != owner_->blocks_[block_].weights.shard(member_) ||
          parameter.array->distribution().mesh->size_along(along) == 1 ||
          (current<StepWatch>() != nullptr && !recording_enabled()))
        return nullptr;
      parameter.array->storage->check_set(op);
      if (is_recomputing()) join_backward(owner_);
      const auto backward = [owner = owner_, block = block_, leaf = parameter.node, keeps_width = parameter.keeps_width,
                             back = parameter.array->layout.gradient()](ArrayPtr gradient) {
        owner->gradients_.add(block, leaf, {std::move(gradient), back, keeps_width});
        if (!join_backward(owner)) owner->deliver();
        return ArrayPtr();
      };
      return record_unary(op, owner_->take(block_, member_, along, is_recomputing()), parameter, backward);
    }

    std::uint64_t release_later(const ArrayPtr& copy) override {
      if (!is_recomputing()) owner_->note_saved(block_);
      owner_->saved_.push_back(copy->storage);
      return owner_->entries_;
    }

    ArrayPtr restore(const Array& copy, AxisSet along, std::uint64_t ticket) override {
      join_backward(owner_);
      if (ticket != owner_->entries_) return owner_->take(block_, member_, along, true);
      for (std::weak_ptr<Storage>& each : owner_->saved_)
        if (each.lock() == copy.storage) each.reset();
      owner_->gradients_.leave_for(block_);
      if (!std::exchange(owner_->has_turned_, true)) owner_->prefetch(owner_->blocks_[block_].before, along);
      return nullptr;
    }

   private:
    Self owner_;
    std::size_t block_;
    std::size_t member_;
  };

  /// False if there is none to join.
  static bool join_backward(const Self& self) {
    WholeBackward* backward = current<WholeBackward>();
    if (backward != nullptr) backward->include(self);
    return backward != nullptr;
  }

  ArrayPtr take(std::size_t block, std::size_t member, AxisSet along, bool in_backward) {
    WeightBlock<>& weights = blocks_[block].weights;
    weights.mark_used(member);
    if (weights.is_on_its_way() || !weights.offers(member, along)) enter(block, member, along, in_backward);
    return weights.take(member);
  }

  /// Memory is freed before more is taken, so at most three blocks' worth is whole at a time.
  void enter(std::size_t block, std::size_t member, AxisSet along, bool in_backward) {
    ++entries_;
    for (const std::weak_ptr<Storage>& each : std::exchange(saved_, {}))
      if (const std::shared_ptr<Storage> alive = each.lock()) GatheredWeight::free_memory(*alive);
    if (in_backward) gradients_.leave_for(block);
    WeightBlock<>& weights = blocks_[block].weights;
    if (!weights.offers(member, along)) weights.start(along, !knows_uses_);
    touch(block);
    weights.wait();

    const std::size_t last = std::exchange(entered_, block);
    const bool goes_on = last != none && last < block;
    const bool starts = block == 0 && (last == none || last == 0 || last + 1 < blocks_.size());
    // Within a recomputation of several blocks, there is no telling which is the last.
    has_turned_ = in_backward && !(is_recomputing() && goes_on && last != 0);
    if (has_turned_) prefetch(blocks_[block].before, along);
    if (!in_backward && (goes_on || starts)) prefetch(block + 1, along);
  }

  void prefetch(std::size_t block, AxisSet along) {
    if (block >= blocks_.size() || blocks_[block].weights.is_on_its_way()) return;
    touch(block);
    blocks_[block].weights.start(along, !knows_uses_);
  }

  void touch(std::size_t block) {
    for (std::size_t i = recent_.size(); i-- > 0;)
      if (recent_[i] == block) recent_.erase(i);
    recent_.push_back(block);
    if (recent_.size() <= most_recent) return;
    blocks_[recent_[0]].weights.clear();
    recent_.erase(0);
  }

  /// A block that comes round again begins another forward, such as that of a pipeline's next micro-batch.
  void note_saved(std::size_t block) {
    if (block == last_saved_) return;
    if (blocks_[block].pass == pass_) last_saved_ = none;
    if (last_saved_ == none) ++pass_;
    blocks_[block].pass = pass_;
    blocks_[block].before = std::exchange(last_saved_, block);
  }

  List<Block> blocks_;
  BlockGradients<> gradients_;
  List<std::size_t> recent_;
  List<std::weak_ptr<Storage>> saved_;  // The copies that ops have saved since the last entry.
  std::uint64_t entries_ = 0;
  std::size_t entered_ = none;
  bool has_turned_ = false;  // Whether backward has looked ahead since the last entry.
  bool knows_uses_ = false;  // Whether a backward has ended, so that what no op has asked for is left out.
  std::size_t last_saved_ = none;
  std::uint64_t pass_ = 0;
};

}  // namespace tessera::detail
