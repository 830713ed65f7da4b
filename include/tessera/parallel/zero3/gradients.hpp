#pragma once

#include <cstddef>
#include <utility>

#include <tessera/autograd/backward_pass.hpp>
#include <tessera/autograd/node.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/parallel/buckets/conversions.hpp>

namespace tessera::detail {

/// Takes the gradients of gathered weights back to their shards. One block's are collected while those of the block
/// before travel.
template <class = OnDemand>
class BlockGradients {
 public:
  void add(std::size_t block, const NodePtr& leaf, BucketItem gradient) {
    leave_for(block);
    bool repeats = false;  // As in a loop over time steps, whose gradients must not pile up.
    for (const NodePtr& each : collected_for_) repeats = repeats || each == leaf;
    if (repeats) send();
    collected_.push_back(std::move(gradient)).place = block;
    collected_for_.push_back(leaf);
  }

  /// Backward works on `block` from now on.
  void leave_for(std::size_t block) {
    if (std::exchange(block_, block) != block) send();
  }

  /// Adds all so far to the leaves.
  void deliver() {
    send();
    receive();
  }

 private:
  void send() {
    if (collected_.empty()) return;
    receive();
    travelling_ = {std::exchange(collected_, {}), "the reduction of ZeRO-3's gradients"};
    travelling_for_ = std::exchange(collected_for_, {});
    travelling_.start();
  }

  void receive() {
    const List<NodePtr> leaves = std::exchange(travelling_for_, {});
    List<ArrayPtr> shards = travelling_.finish();
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      if (const LeafHook* hook = current<LeafHook>()) (*hook)(leaves[i]);
      leaves[i]->accumulate(std::move(shards[i]));
    }
  }

  std::size_t block_ = 0;
  List<BucketItem> collected_;
  List<NodePtr> collected_for_;
  BucketedConversions<> travelling_;
  List<NodePtr> travelling_for_;
};

}  // namespace tessera::detail
