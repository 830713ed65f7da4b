#pragma once

#include <array>
#include <cstddef>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include <tessera/core/function_ref.hpp>
#include <tessera/text/tokenizer/pattern.hpp>
#include <tessera/text/tokenizer/pre_tokenizer.hpp>
#include <tessera/text/tokenizer/settings.hpp>
#include <tessera/text/tokenizer/utf8.hpp>

namespace tessera::detail {

/// A token that is looked for in the text as it stands, before any merging.
struct AddedToken {
  TokenId id = -1;
  bool special = false;
  bool single_word = false;  ///< It does not count inside a word.
  bool lstrip = false;       ///< It swallows the white space before it.
  bool rstrip = false;
};

/// Finds added tokens: the leftmost, and of those the longest.
class AddedTokens {
 public:
  void add(std::string_view content, const AddedToken& token) {
    if (content.empty()) return;
    starts_[static_cast<unsigned char>(content[0])] = true;
    std::size_t node = 0;
    for (const char byte : content) {
      node = children_.try_emplace(edge(node, byte), nodes_.size()).first->second;
      if (node == nodes_.size()) nodes_.emplace_back();
    }
    nodes_[node] = token;
  }

  /// Hands on the tokens, and the pieces between them. With `special_as_text`, a special token is no token.
  void split(std::string_view letters, bool is_first, bool special_as_text, FunctionRef<void(TokenId)> take_token,
             PieceVisitor take_piece) const {
    std::size_t done = 0;
    const auto piece_until = [&](std::size_t end) {
      if (done < end) take_piece(letters.substr(done, end - done), is_first && done == 0);
    };
    for (std::size_t next = 0; next < letters.size() && !children_.empty();) {
      std::size_t start = next++;
      if (!starts_[static_cast<unsigned char>(letters[start])]) continue;
      auto [token, end] = longest_at(letters, start);
      if (token.id < 0) continue;
      next = end;
      const auto before = [&] { return last_character(letters.substr(0, start)); };
      const auto after = [&] { return first_character(letters.substr(end)); };
      if (token.special && special_as_text) continue;
      if (token.single_word && (word_.occurs_in(before()) || word_.occurs_in(after()))) continue;
      while (token.lstrip && start > done && space_.occurs_in(before())) start -= before().size();
      while (token.rstrip && space_.occurs_in(after())) end += after().size();
      piece_until(start);
      take_token(token.id);
      done = end;
    }
    piece_until(letters.size());
  }

 private:
  static std::size_t edge(std::size_t node, char byte) { return node * 256 + static_cast<unsigned char>(byte); }

  /// The token and its end.
  [[nodiscard]] std::pair<AddedToken, std::size_t> longest_at(std::string_view letters, std::size_t at) const {
    std::pair<AddedToken, std::size_t> longest;
    for (std::size_t node = 0; at < letters.size();) {
      const auto child = children_.find(edge(node, letters[at++]));
      if (child == children_.end()) break;
      node = child->second;
      if (nodes_[node].id >= 0) longest = {nodes_[node], at};
    }
    return longest;
  }

  std::array<bool, 256> starts_{};
  std::vector<AddedToken> nodes_ = std::vector<AddedToken>(1);  // A trie, with its root first.
  std::unordered_map<std::size_t, std::size_t> children_;
  TextPattern space_ = TextPattern::regex("\\s");
  // Unicode's word characters, among which are the joiners and the letters in circles and squares.
  TextPattern word_ = TextPattern::regex(R"([\p{L}\p{Nl}\p{M}\d\p{Pc}\x{200C}\x{200D}\x{24B6}-\x{24E9})"
                                         R"(\x{1F130}-\x{1F149}\x{1F150}-\x{1F169}\x{1F170}-\x{1F189}])");
};

}  // namespace tessera::detail
