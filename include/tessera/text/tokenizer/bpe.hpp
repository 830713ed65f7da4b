#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/text/tokenizer/byte_spelling.hpp>
#include <tessera/text/tokenizer/merges.hpp>
#include <tessera/text/tokenizer/settings.hpp>
#include <tessera/text/tokenizer/utf8.hpp>
#include <tessera/text/tokenizer/vocabulary.hpp>

namespace tessera::detail {

/// The model of a tokenizer, which turns one word into tokens. It never changes, so threads share it.
class Bpe {
 public:
  /// The model in a file, unless it is of another kind. Early files name no type.
  static const Settings& model_in(const Settings& file) {
    const Settings& model = setting(file, "model");
    require(model.is_object(), "it has no \"model\", so it is no tokenizer.json");
    const char* guess = model.contains("merges")                     ? "BPE"
                        : model.contains("max_input_chars_per_word") ? "WordPiece"
                        : model.contains("unk_id")                   ? "Unigram"
                                                                     : "WordLevel";
    if (const std::string type = model.value("type", guess); type != "BPE") refuse_setting("the model " + type);
    for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"})
      if (const Settings& value = setting(model, key); !value.is_null() && value != 0 && value != Settings(""))
        refuse_setting(text("BPE with ", key));
    return model;
  }

  Bpe(const Settings& model, bool byte_level) : byte_level_(byte_level), fuses_(model.value("fuse_unk", false)) {
    const bool falls_back = model.value("byte_fallback", false);
    if (!byte_level && !falls_back) refuse_setting("BPE with neither ByteLevel nor byte_fallback");
    for (const auto& [token, id] : model.at("vocab").items()) vocabulary_.add(token, token_id_of(id));
    if (!setting(model, "unk_token").is_null()) unknown_ = vocabulary_.find(string_setting(model, "unk_token"));
    for (std::size_t byte = 0; byte < 256; ++byte) {
      append_character(spelled_[byte], byte_level ? character_of_byte[byte] : static_cast<char32_t>(byte));
      single_[byte] = vocabulary_.find(spelled_[byte]);
      fallback_[byte] = falls_back ? vocabulary_.find(fallback_token(static_cast<unsigned char>(byte))) : -1;
    }
    for (TokenId id = 0; id < vocabulary_.size(); ++id)
      ends_.push_back({code_of(first_character(vocabulary_[id])), code_of(last_character(vocabulary_[id]))});
    for (const Settings& rule : model.at("merges")) add_merge(rule);
    find_whole_words(model.value("ignore_merges", false));
  }

  [[nodiscard]] const Vocabulary& vocabulary() const { return vocabulary_; }

  /// Appends the tokens of `letters` to `ids`. `word` is empty before and after.
  void encode(std::string_view letters, Merges::Word& word, std::vector<std::int64_t>& ids) const {
    if (const TokenId id = whole_words_.find(letters); id >= 0) return ids.push_back(id);
    merge(letters, word, ids);
  }

 private:
  struct Ends {
    std::size_t first;
    std::size_t last;
  };

  static std::size_t code_of(std::string_view character) { return character.empty() ? 0 : utf8_start(character).code; }

  /// A hash of the two characters that meet between two tokens.
  [[nodiscard]] std::size_t seam(TokenId left, TokenId right) const {
    return (ends_[static_cast<std::size_t>(left)].last * 1021 + ends_[static_cast<std::size_t>(right)].first) % seams;
  }

  /// A rule is ["a", "b"], or in older files "a b".
  void add_merge(const Settings& rule) {
    std::string left = (rule.is_string() ? rule : rule.at(0)).get<std::string>(), right;
    if (rule.is_string()) {
      const std::size_t space = left.find(' ');
      require(space != std::string::npos, "the merge \"", left, "\" is not two tokens");
      right = left.substr(space + 1);
      left.resize(space);
    } else {
      right = rule.at(1).get<std::string>();
    }
    const TokenId a = vocabulary_.find(left), b = vocabulary_.find(right), both = vocabulary_.find(left + right);
    require(std::min({a, b, both}) >= 0, "the merge of \"", left, "\" and \"", right, "\" is not in the vocabulary");
    merges_.add(a, b, both);
    joinable_[seam(a, b)] = true;
  }

  /// Most words are one token, and looking those up does what a cache would.
  void find_whole_words(bool ignore_merges) {
    Merges::Word word;
    std::vector<std::int64_t> ids;
    for (TokenId id = 0; id < vocabulary_.size(); ++id) {
      const std::optional<std::string> letters = byte_level_ ? bytes_of_token(vocabulary_[id]) : vocabulary_[id];
      if (!letters) continue;
      ids.clear();
      if (!ignore_merges) merge(*letters, word, ids);
      if (ignore_merges || (ids.size() == 1 && ids[0] == id)) whole_words_.set(*letters, id);
    }
  }

  void merge(std::string_view letters, Merges::Word& word, std::vector<std::int64_t>& ids) const {
    // Llama 2 takes a whole text as one word. Ending it wherever no rule can join the two sides keeps the heap small.
    const auto add = [&](TokenId id) {
      if (word.back() >= 0 && !joinable_[seam(word.back(), id)]) merges_.apply(word, ids);
      word.push_back(id);
    };
    const auto fallback_of = [&](char byte) { return fallback_[static_cast<unsigned char>(byte)]; };
    bool owes_unknown = false;
    for (std::size_t size = 0; !letters.empty(); letters.remove_prefix(size)) {
      size = byte_level_ ? 1 : utf8_start(letters).size;
      const auto lead = static_cast<unsigned char>(letters[0]);
      const std::string_view character = size == 1 ? spelled_[lead] : letters.substr(0, size);
      if (const TokenId id = size == 1 ? single_[lead] : vocabulary_.find(character); id >= 0) {
        if (std::exchange(owes_unknown, false)) add(unknown_);
        add(id);
      } else if (std::all_of(character.begin(), character.end(), [&](char byte) { return fallback_of(byte) >= 0; })) {
        for (const char byte : character) add(fallback_of(byte));
      } else if (unknown_ >= 0 && std::exchange(owes_unknown, true) && !fuses_) {
        add(unknown_);
      }
    }
    if (owes_unknown) add(unknown_);
    merges_.apply(word, ids);
  }

  static constexpr std::size_t seams = std::size_t{1} << 20U;

  bool byte_level_;
  bool fuses_;            // A run of unknown characters is one token.
  TokenId unknown_ = -1;  // Without it they are dropped.
  Vocabulary vocabulary_;
  std::array<std::string, 256> spelled_;  // For each byte: its character in the vocabulary, and that one's id.
  std::array<TokenId, 256> single_{};
  std::array<TokenId, 256> fallback_{};
  std::vector<Ends> ends_;
  std::vector<bool> joinable_ = std::vector<bool>(seams);
  Merges merges_;
  TokenMap whole_words_;
};

}  // namespace tessera::detail
