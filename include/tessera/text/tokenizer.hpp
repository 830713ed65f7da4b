#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/io/read_text.hpp>
#include <tessera/text/tokenizer/decoder.hpp>
#include <tessera/text/tokenizer/pipeline.hpp>
#include <tessera/text/tokenizer/settings.hpp>
#include <tessera/text/tokenizer/utf8.hpp>

namespace tessera {

/// How `Tokenizer::encode` treats special tokens.
struct EncodeOptions {
  bool add_special_tokens = true;     ///< Put the model's own around the text, such as Llama's `<s>`.
  bool split_special_tokens = false;  ///< Take those that the text spells out as plain text.
};

/// How `Tokenizer::decode` treats special tokens.
struct DecodeOptions {
  bool skip_special_tokens = false;  ///< Leave them out.
};

/// Decodes ids as they come, and never splits a character. `Tokenizer::decode_stream` makes one.
class DecodeStream {
 public:
  /// The text that `id` completes, which may be none. An id beyond the vocabulary has none: models pad theirs.
  std::string push(std::int64_t id) {
    require(id >= 0, "decode: ", id, " is no token. Leave out the labels that stand for padding");
    std::string out;
    if (id >= pipeline_->vocabulary().size()) return out;
    const auto token = static_cast<detail::TokenId>(id);
    if (!options_.skip_special_tokens || !pipeline_->is_special(token))
      pipeline_->decoder().push(state_, pipeline_->spelling(token), out);
    return out;
  }

  /// Ends the text, and gives U+FFFD if its last character is cut off. The next id starts a new text.
  std::string finish() {
    std::string out;
    pipeline_->decoder().finish(state_, out);
    return out;
  }

 private:
  friend class Tokenizer;

  DecodeStream(std::shared_ptr<const detail::TokenizerPipeline> pipeline, DecodeOptions options)
      : pipeline_(std::move(pipeline)), options_(options) {}

  std::shared_ptr<const detail::TokenizerPipeline> pipeline_;
  DecodeOptions options_;
  detail::Decoder::State state_;
};

/// Turns text into the ids that Hugging Face's `tokenizers` gives, and back. It needs no `launch`. Copies are cheap,
/// and any number of threads may use one at once.
class Tokenizer {
 public:
  /// Reads a tokenizer.json of byte-level or byte-fallback BPE. Any other kind is an error that names it.
  static Tokenizer from_file(const std::filesystem::path& path) {
    Tokenizer tokenizer;
    read_settings(path, [&](const detail::Settings& file) {
      tokenizer.pipeline_ = std::make_shared<const detail::TokenizerPipeline>(file);
    });
    return tokenizer;
  }

  /// Reads the tokenizer.json in a model's folder, and from the files beside it which tokens begin and end a text.
  static Tokenizer from_pretrained(const std::filesystem::path& folder) {
    require(is_directory(folder), "Tokenizer: ", folder.native(),
            " is no folder. Download the model, and name its folder");
    require(exists(folder / "tokenizer.json"), "Tokenizer: ", folder.native(),
            " has no tokenizer.json. To make one, run ",
            "AutoTokenizer.from_pretrained(folder).save_pretrained(folder) in Python");
    Tokenizer tokenizer = from_file(folder / "tokenizer.json");
    for (const char* name : {"tokenizer_config.json", "special_tokens_map.json", "config.json"}) {
      if (!exists(folder / name)) continue;
      read_settings(folder / name, [&](const detail::Settings& file) {
        if (!tokenizer.bos_) tokenizer.bos_ = tokenizer.named_in(file, "bos_token");
        if (!tokenizer.eos_) tokenizer.eos_ = tokenizer.named_in(file, "eos_token");
      });
    }
    return tokenizer;
  }

  /// The ids of `text`. Bytes that are not UTF-8 are an error.
  [[nodiscard]] std::vector<std::int64_t> encode(std::string_view text, const EncodeOptions& options = {}) const {
    const std::size_t valid = detail::valid_utf8_size(text);
    require(valid == text.size(), "encode: the text is not UTF-8 at byte ", valid + 1, ". Convert it, as iconv does");
    std::vector<std::int64_t> ids;
    ids.reserve(text.size() / 3 + 2);  // Growing would hold the ids twice.
    const auto& [before, after] = pipeline_->frame();
    if (options.add_special_tokens) ids.insert(ids.end(), before.begin(), before.end());
    pipeline_->encode(text, options.split_special_tokens, ids);
    if (options.add_special_tokens) ids.insert(ids.end(), after.begin(), after.end());
    return ids;
  }

  /// The text of `ids`, with U+FFFD for bytes that make no character.
  [[nodiscard]] std::string decode(std::span<const std::int64_t> ids, const DecodeOptions& options = {}) const {
    DecodeStream stream = decode_stream(options);
    std::string out;
    for (const std::int64_t id : ids) out += stream.push(id);
    return out + stream.finish();
  }

  /// Gives what `decode` does, in pieces.
  [[nodiscard]] DecodeStream decode_stream(const DecodeOptions& options = {}) const { return {pipeline_, options}; }

  /// One more than the largest id, with the added tokens.
  [[nodiscard]] std::int64_t size() const { return pipeline_->vocabulary().size(); }

  /// The id of a token as tokenizer.json spells it, such as "<|im_end|>".
  [[nodiscard]] std::optional<std::int64_t> token_to_id(std::string_view token) const {
    const detail::TokenId id = pipeline_->vocabulary().find(token);
    return id < 0 ? std::nullopt : std::optional<std::int64_t>(id);
  }

  /// How tokenizer.json spells a token.
  [[nodiscard]] const std::string& id_to_token(std::int64_t id) const {
    require(id >= 0 && id < size(), "id_to_token: there is no token ", id, " among ", size());
    return pipeline_->vocabulary()[static_cast<detail::TokenId>(id)];
  }

  /// The token that begins a text, if the folder names one.
  [[nodiscard]] std::optional<std::int64_t> bos_token_id() const { return bos_; }
  /// The token that ends a text, if the folder names one.
  [[nodiscard]] std::optional<std::int64_t> eos_token_id() const { return eos_; }

 private:
  Tokenizer() = default;

  /// Puts the file's name before any error.
  static void read_settings(const std::filesystem::path& path, detail::FunctionRef<void(const detail::Settings&)> use) {
    const std::string content = io::read_text(path);
    try {
      use(detail::Settings::parse(content));
    } catch (const nlohmann::json::exception& error) {
      const std::string_view reason = error.what();
      kit::fail("Tokenizer: ", path.native(), " is damaged: ", reason.substr(reason.find(' ') + 1, 200),
                ". Download it again");
    } catch (const Error& error) {
      throw Error(kit::text("Tokenizer: ", path.native(), ": ", error.what()));
    }
  }

  /// A file gives a token as a string, as an object with its "content", or by its id.
  [[nodiscard]] std::optional<std::int64_t> named_in(const detail::Settings& file, const std::string& role) const {
    const detail::Settings& entry = detail::setting(file, role.c_str());
    const detail::Settings& name = entry.is_object() ? detail::setting(entry, "content") : entry;
    if (name.is_string()) return token_to_id(name.get<std::string>());
    const detail::Settings& ids = detail::setting(file, (role + "_id").c_str());
    const detail::Settings& id = ids.is_array() && !ids.empty() ? ids.front() : ids;
    if (!id.is_number_unsigned() || id.get<std::uint64_t>() >= static_cast<std::uint64_t>(size())) return std::nullopt;
    return id.get<std::int64_t>();
  }

  std::shared_ptr<const detail::TokenizerPipeline> pipeline_;
  std::optional<std::int64_t> bos_;
  std::optional<std::int64_t> eos_;
};

}  // namespace tessera
