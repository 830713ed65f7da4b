#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <tessera/text/tokenizer/settings.hpp>

namespace tessera::detail {

/// From strings to ids. A lookup makes no string.
class TokenMap {
 public:
  void set(std::string_view token, TokenId id) { ids_[std::string(token)] = id; }

  /// -1 if there is none.
  [[nodiscard]] TokenId find(std::string_view token) const {
    const auto found = ids_.find(token);
    return found == ids_.end() ? -1 : found->second;
  }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  std::unordered_map<std::string, TokenId, Hash, std::equal_to<>> ids_;
};

/// Tokens as tokenizer.json spells them, and their ids. An id that no token has is spelled as nothing.
class Vocabulary {
 public:
  void add(std::string_view token, TokenId id) {
    if (id >= size()) tokens_.resize(static_cast<std::size_t>(id) + 1);
    tokens_[static_cast<std::size_t>(id)] = token;
    ids_.set(token, id);
  }

  [[nodiscard]] TokenId size() const { return static_cast<TokenId>(tokens_.size()); }
  [[nodiscard]] TokenId find(std::string_view token) const { return ids_.find(token); }
  const std::string& operator[](TokenId id) const { return tokens_[static_cast<std::size_t>(id)]; }

 private:
  std::vector<std::string> tokens_;
  TokenMap ids_;
};

}  // namespace tessera::detail
