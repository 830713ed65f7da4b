#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <utility>

#include <tessera/autograd/node.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>

namespace tessera::detail {

/// One summand of a loss.
struct LossTerm {
  List<MeanCount> divisors;  ///< Their product is its count. A plain sum has none.
  bool is_bent = false;      ///< Whether it passes through a nonlinear op, so that no weight makes up for its count.
  bool reads_data = false;   ///< False for a penalty on parameters, which is the same in every micro-batch.
  bool is_whole = false;     ///< False where further means follow on every path.
};

/// The means that a scalar loss adds up, read from its graph. The walk goes back through linear ops, collects what they
/// divide by, and ends at the first nonlinear op on larger tensors, which is where the model begins.
class LossTerms {
 public:
  /// It stops at nodes whose sequence is below `oldest`, where a walk that meets this as `inner_terms` goes on.
  template <class = OnDemand>
  explicit LossTerms(const Node& loss, std::uint64_t oldest = 0) : terms_(1) {
    std::set<std::pair<const Node*, std::size_t>> seen;
    List<Path> open{{&loss}};
    while (!open.empty()) {
      const Path path = open.back();
      open.pop_back();
      // A mean is followed only once, or the paths could multiply.
      if (!seen.emplace(path.node, path.node->count ? 0 : path.term).second) continue;
      if (path.node->sequence < oldest) {
        exits_.push_back(path);
      } else if (const LossTerms* inner = path.node->pullback ? path.node->pullback->inner_terms() : nullptr) {
        pass_through(*inner, path, open);
      } else {
        visit(path, open);
      }
    }
  }

  /// In an order that the graph alone decides.
  [[nodiscard]] List<LossTerm> list() const {
    List<LossTerm> whole;
    for (const LossTerm& term : terms_)
      if (term.is_whole && !(term.is_bent && term.divisors.empty())) whole.push_back(term);
    return whole;
  }

  /// Whether a part of the loss is `Local`, so that each rank may have other counts.
  [[nodiscard]] bool is_per_rank() const { return per_rank_; }

 private:
  struct Path {
    const Node* node;
    std::size_t term = 0;
    bool reads_data = false;
  };

  /// Adds the term that `inner` is within the term `outer`, and returns its index.
  template <class = OnDemand>
  std::size_t nest(std::size_t outer, LossTerm inner) {
    if (!inner.is_bent)
      for (const MeanCount& divisor : terms_[outer].divisors) inner.divisors.push_back(divisor);
    inner.is_bent = inner.is_bent || terms_[outer].is_bent;
    terms_.push_back(std::move(inner));
    return terms_.size() - 1;
  }

  void end(std::size_t term, bool reads_data) {
    terms_[term].is_whole = true;
    terms_[term].reads_data = terms_[term].reads_data || reads_data;
  }

  template <class = OnDemand>
  void visit(Path path, List<Path>& open) {
    const Node& node = *path.node;
    per_rank_ = per_rank_ || node.is_local;
    if (node.count) path.term = nest(path.term, {{*node.count}});
    if (!node.is_linear) {
      end(path.term, path.reads_data || node.reads_data);
      if (!node.is_scalar) return;
      if (!terms_[path.term].is_bent) path.term = nest(path.term, {{}, true});
    }
    for (const NodePtr& operand : node.operands) path.reads_data = path.reads_data || !operand;
    // The first operand is visited first.
    for (std::size_t i = node.operands.size(); i-- > 0;)
      if (const NodePtr& operand = node.operands[i]; operand && (node.is_linear || operand->is_scalar))
        open.push_back({operand.get(), path.term, path.reads_data});
  }

  template <class = OnDemand>
  void pass_through(const LossTerms& inner, const Path& path, List<Path>& open) {
    per_rank_ = per_rank_ || inner.per_rank_;
    List<std::size_t> places;
    for (const LossTerm& term : inner.terms_) {
      const std::size_t place = places.push_back(places.empty() ? path.term : nest(path.term, term));
      if (term.is_whole) end(place, path.reads_data || term.reads_data);
    }
    for (const Path& exit : inner.exits_)
      open.push_back({exit.node, places[exit.term], path.reads_data || exit.reads_data});
  }

  List<LossTerm> terms_;  // The first is the loss itself.
  List<Path> exits_;
  bool per_rank_ = false;
};

}  // namespace tessera::detail
