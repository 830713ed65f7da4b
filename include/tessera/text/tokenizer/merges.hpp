#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <unordered_map>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/text/tokenizer/settings.hpp>

namespace tessera::detail {

/// The rules of byte-pair encoding: of all neighbours that have one, the pair with the earliest rule becomes one token,
/// the leftmost first, until none is left. A heap makes that n log n.
class Merges {
 public:
  /// The tokens of a word so far, and working memory that the next word can use again.
  class Word {
   public:
    void push_back(TokenId id) {
      require(symbols_.size() < std::numeric_limits<std::int32_t>::max(),
              "Tokenizer: a word has 2^31 characters or more. Encode the text in parts");
      const auto at = static_cast<std::int32_t>(symbols_.size());
      symbols_.push_back({id, at - 1, at + 1});
    }
    /// -1 if there is none.
    [[nodiscard]] TokenId back() const { return symbols_.empty() ? -1 : symbols_.back().id; }

   private:
    friend Merges;

    struct Symbol {
      TokenId id;  ///< -1 once it has joined the one before.
      std::int32_t previous;
      std::int32_t next;
    };
    struct Candidate {
      std::uint64_t order;  ///< The rule's rank, and then the position.
      TokenId result;
      bool operator>(const Candidate& other) const { return order > other.order; }
    };

    Symbol& operator[](std::int32_t at) { return symbols_[static_cast<std::size_t>(at)]; }

    std::vector<Symbol> symbols_;
    std::vector<Candidate> heap_;
  };

  /// Rules come in their order.
  void add(TokenId left, TokenId right, TokenId result) { rules_[pair_of(left, right)] = {count_++, result}; }

  /// Appends what the rules make of `word` to `ids`, and empties it.
  void apply(Word& word, std::vector<std::int64_t>& ids) const {
    const auto size = static_cast<std::int32_t>(word.symbols_.size());
    auto& heap = word.heap_;
    const auto rule_at = [&](std::int32_t at) -> const Rule* {
      if (at < 0 || word[at].id < 0 || word[at].next == size) return nullptr;
      const auto found = rules_.find(pair_of(word[at].id, word[word[at].next].id));
      return found == rules_.end() ? nullptr : &found->second;
    };
    const auto offer = [&](std::int32_t at) {
      if (const Rule* rule = rule_at(at)) {
        heap.push_back({pair_of(rule->rank, at), rule->result});
        std::push_heap(heap.begin(), heap.end(), std::greater());
      }
    };
    for (std::int32_t at = 0; at + 1 < size; ++at) offer(at);
    while (!heap.empty()) {
      std::pop_heap(heap.begin(), heap.end(), std::greater());
      const auto [order, result] = heap.back();
      heap.pop_back();
      const auto at = static_cast<std::int32_t>(order & 0xFFFFFFFFU);
      if (const Rule* rule = rule_at(at); rule == nullptr || rule->result != result) continue;  // It is out of date.
      Word::Symbol& right = word[word[at].next];
      word[at].id = result;
      word[at].next = right.next;
      right.id = -1;
      if (right.next < size) word[right.next].previous = at;
      offer(word[at].previous);
      offer(at);
    }
    for (std::int32_t at = 0; at < size; at = word[at].next) ids.push_back(word[at].id);
    word.symbols_.clear();
  }

 private:
  struct Rule {
    std::int32_t rank;
    TokenId result;
  };

  static std::uint64_t pair_of(std::int32_t high, std::int32_t low) {
    return static_cast<std::uint64_t>(high) << 32U | static_cast<std::uint64_t>(low);
  }

  std::unordered_map<std::uint64_t, Rule> rules_;
  std::int32_t count_ = 0;
};

}  // namespace tessera::detail
