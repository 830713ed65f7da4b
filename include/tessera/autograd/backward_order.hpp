#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include <tessera/autograd/backward_pass.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/call.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>

namespace tessera::detail {

/// The nodes that a backward will run, known beforehand.
class BackwardOrder {
 public:
  static constexpr std::int64_t unreached = std::numeric_limits<std::int64_t>::max();

  BackwardOrder() = default;
  template <class = OnDemand>
  explicit BackwardOrder(const Node* root) {
    if (root == nullptr || root->is_leaf()) return;
    NodeQueue queue;
    for (const Node* node = root; node != nullptr; node = queue.empty() ? nullptr : queue.take().node.get()) {
      for (const NodePtr& operand : nodes_.push_back(node)->operands) {
        if (!operand) continue;
        if (!operand->is_leaf()) {
          queue.reach(operand);
          continue;
        }
        const std::size_t place = place_of(*operand);
        if (!is_at(place, *operand)) leaves_.insert(place, {operand.get()});
        leaves_[place].complete_after = size();
      }
    }
  }

  [[nodiscard]] std::int64_t size() const { return std::ssize(nodes_); }

  /// The node that is next when `left` of them, 1 or more, are left.
  [[nodiscard]] const Node* next(std::int64_t left) const { return *(nodes_.end() - left); }

  /// The nodes that are left when a leaf has had its last gradient, or `unreached`.
  [[nodiscard]] std::int64_t left_after(const Node& leaf) const {
    const std::size_t place = place_of(leaf);
    return is_at(place, leaf) ? size() - leaves_[place].complete_after : unreached;
  }

  [[nodiscard]] bool contains(std::string_view op) const {
    for (const Node* node : nodes_)
      if (node->op == op) return true;
    return false;
  }

  /// At index `left`, a hash of the last `left` ops.
  [[nodiscard]] List<std::int64_t> tails() const {
    List<std::int64_t> hashes{0};
    std::uint64_t hash = 0;
    for (std::int64_t left = 1; left <= size(); ++left) {
      for (const char letter : next(left)->op) hash = hash_combine(hash, letter);
      hash = hash_combine(hash, -1);
      hashes.push_back(static_cast<std::int64_t>(hash));
    }
    return hashes;
  }

 private:
  struct Leaf {
    const Node* node;
    std::int64_t complete_after = 0;
  };

  static std::uintptr_t address(const Node& node) { return reinterpret_cast<std::uintptr_t>(&node); }

  [[nodiscard]] std::size_t place_of(const Node& leaf) const {
    return leaves_.partition_point([&](const Leaf& each) { return address(*each.node) < address(leaf); });
  }
  [[nodiscard]] bool is_at(std::size_t place, const Node& leaf) const {
    return place < leaves_.size() && leaves_[place].node == &leaf;
  }

  List<const Node*> nodes_;
  List<Leaf> leaves_;  // By address.
};

}  // namespace tessera::detail
