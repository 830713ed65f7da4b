#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/text/tokenizer/added_tokens.hpp>
#include <tessera/text/tokenizer/bpe.hpp>
#include <tessera/text/tokenizer/decoder.hpp>
#include <tessera/text/tokenizer/merges.hpp>
#include <tessera/text/tokenizer/normalizer.hpp>
#include <tessera/text/tokenizer/pre_tokenizer.hpp>
#include <tessera/text/tokenizer/settings.hpp>
#include <tessera/text/tokenizer/vocabulary.hpp>

namespace tessera::detail {

/// The special tokens that the post-processor puts around a text.
struct TokenFrame {
  std::vector<std::int64_t> before;
  std::vector<std::int64_t> after;

  explicit TokenFrame(const Settings& stage) {
    for_each_step(stage, "processors", [&](const std::string& type, const Settings& step) {
      if (type == "TemplateProcessing") {
        add_template(step);
      } else if (type == "RobertaProcessing") {
        before.insert(before.begin(), token_id_of(step.at("cls").at(1)));
        after.push_back(token_id_of(step.at("sep").at(1)));
      } else if (type != "ByteLevel") {  // That one only moves offsets.
        refuse_setting("the post-processor " + type);
      }
    });
  }

 private:
  void add_template(const Settings& step) {
    int texts = 0;
    std::ptrdiff_t added_before = 0;
    for (const Settings& part : step.at("single")) {
      if (part.contains("Sequence")) {
        ++texts;
        continue;
      }
      for (const Settings& id : step.at("special_tokens").at(string_setting(part.at("SpecialToken"), "id")).at("ids")) {
        if (texts == 0) before.insert(before.begin() + added_before++, token_id_of(id));
        if (texts > 0) after.push_back(token_id_of(id));
      }
    }
    if (texts != 1) refuse_setting(text("a template with ", texts, " texts"));
  }
};

/// All that a tokenizer.json describes, with its stages in the order in which a text passes them.
class TokenizerPipeline {
 public:
  explicit TokenizerPipeline(const Settings& file) : TokenizerPipeline(file, Bpe::model_in(file)) {}

  [[nodiscard]] const Vocabulary& vocabulary() const { return vocabulary_; }
  [[nodiscard]] const TokenFrame& frame() const { return frame_; }
  [[nodiscard]] const Decoder& decoder() const { return decoder_; }
  [[nodiscard]] bool is_special(TokenId id) const { return special_.contains(id); }

  /// What the decoder gets. An added token that took in the space before it, as under Llama 2's normalizer, gives it
  /// back.
  [[nodiscard]] const std::string& spelling(TokenId id) const {
    const auto found = decoded_as_.find(id);
    return found == decoded_as_.end() ? vocabulary_[id] : found->second;
  }

  /// Appends the tokens of valid UTF-8 to `ids`.
  void encode(std::string_view letters, bool special_as_text, std::vector<std::int64_t>& ids) const {
    Merges::Word scratch;
    std::string buffer;
    const auto take_token = [&](TokenId id) { ids.push_back(id); };
    const auto take_word = [&](std::string_view word, bool /*is_first*/) { model_.encode(word, scratch, ids); };
    const auto take_normalized = [&](std::string_view piece, bool is_first) {
      pre_tokenizer_.split(piece, is_first, take_word);
    };
    raw_tokens_.split(letters, true, special_as_text, take_token, [&](std::string_view piece, bool is_first) {
      normalized_tokens_.split(normalizer_(piece, buffer), is_first, special_as_text, take_token, take_normalized);
    });
  }

 private:
  TokenizerPipeline(const Settings& file, const Settings& model)
      : normalizer_(setting(file, "normalizer")),
        pre_tokenizer_(setting(file, "pre_tokenizer")),
        model_(model, pre_tokenizer_.byte_level()),
        frame_(setting(file, "post_processor")),
        decoder_(setting(file, "decoder")),
        vocabulary_(model_.vocabulary()) {
    for (const Settings& entry : setting(file, "added_tokens")) {
      const std::string& content = string_setting(entry, "content");
      const TokenId known = vocabulary_.find(content);
      const AddedToken token{known >= 0 ? known : token_id_of(entry.at("id")), entry.value("special", false),
                             entry.value("single_word", false), entry.value("lstrip", false),
                             entry.value("rstrip", false)};
      vocabulary_.add(content, token.id);
      if (token.special) special_.insert(token.id);
      if (std::string buffer; entry.value("normalized", !token.special)) {
        const std::string_view normalized = normalizer_(content, buffer);
        normalized_tokens_.add(normalized, token);
        decoded_as_[token.id] = normalized;
      } else {
        raw_tokens_.add(content, token);
      }
    }
  }

  AddedTokens raw_tokens_;
  Normalizer normalizer_;
  AddedTokens normalized_tokens_;
  PreTokenizer pre_tokenizer_;
  Bpe model_;
  TokenFrame frame_;
  Decoder decoder_;
  Vocabulary vocabulary_;  // The model's, and the added tokens.
  std::set<TokenId> special_;
  std::map<TokenId, std::string> decoded_as_;
};

}  // namespace tessera::detail
