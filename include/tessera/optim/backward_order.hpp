#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <string_view>
#include <vector>

#include <tessera/comm/call.hpp>
#include <tessera/tensor/autograd.hpp>

namespace tessera::detail {

/// The nodes that a backward will run, known beforehand.
class BackwardOrder {
 public:
  static constexpr std::int64_t unreached = std::numeric_limits<std::int64_t>::max();

  explicit BackwardOrder(const Node* root) {
    std::map<std::uint64_t, const Node*, std::greater<>> queue;
    if (root != nullptr && !root->is_leaf()) queue[root->sequence] = root;
    while (!queue.empty()) {
      for (const NodePtr& operand : nodes_.emplace_back(queue.extract(queue.begin()).mapped())->operands) {
        if (!operand) continue;
        if (operand->is_leaf()) {
          complete_after_[operand.get()] = size();
        } else {
          queue[operand->sequence] = operand.get();
        }
      }
    }
    for (std::int64_t left = 1; left <= size(); ++left) {
      const auto op = static_cast<std::int64_t>(std::hash<std::string_view>{}(next(left)->op));
      tails_.push_back(hash_combine(tails_.back(), op));
    }
  }

  [[nodiscard]] std::int64_t size() const { return std::ssize(nodes_); }

  /// The node that is next when `left` of them, 1 or more, are left.
  [[nodiscard]] const Node* next(std::int64_t left) const { return *(nodes_.end() - left); }

  /// The nodes that are left when a leaf has had its last gradient, or `unreached`.
  [[nodiscard]] std::int64_t left_after(const Node& leaf) const {
    const auto found = complete_after_.find(&leaf);
    return found != complete_after_.end() ? size() - found->second : unreached;
  }

  [[nodiscard]] bool contains(std::string_view op) const {
    return std::any_of(nodes_.begin(), nodes_.end(), [&](const Node* node) { return node->op == op; });
  }

  /// A hash of the last `left` ops.
  [[nodiscard]] std::int64_t tail(std::int64_t left) const {
    return static_cast<std::int64_t>(tails_[static_cast<std::size_t>(left)]);
  }

 private:
  std::vector<const Node*> nodes_;
  std::map<const Node*, std::int64_t> complete_after_;
  std::vector<std::uint64_t> tails_{0};
};

}  // namespace tessera::detail
