#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/text/tokenizer/byte_spelling.hpp>
#include <tessera/text/tokenizer/pattern.hpp>
#include <tessera/text/tokenizer/settings.hpp>
#include <tessera/text/tokenizer/utf8.hpp>

namespace tessera::detail {

/// Turns tokens back into text, one at a time.
class Decoder {
 public:
  /// How far one text has come.
  struct State {
    bool started = false;
    std::size_t stripped = 0;
    std::string held;  ///< The start of a character.
  };

  explicit Decoder(const Settings& stage) {
    if (stage.is_null()) refuse_setting("a tokenizer without a decoder");
    std::string last;  // The last step that joined tokens: after it, few steps can take them one at a time.
    for_each_step(stage, "decoders", [&](const std::string& type, const Settings& step) {
      const bool fused = !last.empty() && last != "ByteFallback";
      if (type == "Strip" && fused && strip_count_ == 0 && step.at("stop") == 0) {
        strip_ = string_setting(step, "content");
        strip_count_ = step.at("start").get<std::size_t>();
      } else if (type == "Fuse") {
        last = type;
      } else if (!last.empty()) {
        refuse_setting(text("the decoder ", type, " after ", last));
      } else {
        add_step(type, step);
        if (type == "ByteLevel" || type == "ByteFallback") last = type;
      }
    });
  }

  /// Appends the whole characters that `token` completes.
  void push(State& state, std::string token, std::string& out) const {
    for (const auto& step : steps_) token = step(token, !state.started);
    state.started = true;
    state.held += token;
    drain(state, false, out);
  }

  /// Appends U+FFFD for a character that was begun, and starts over.
  void finish(State& state, std::string& out) const {
    drain(state, true, out);
    state = {};
  }

 private:
  void add_step(const std::string& type, const Settings& step) {
    if (type == "ByteLevel") {
      steps_.emplace_back(
          [](const std::string& token, bool /*first*/) { return bytes_of_token(token).value_or(token); });
    } else if (type == "ByteFallback") {
      marks_each_byte_ = true;
      steps_.emplace_back([](const std::string& token, bool /*first*/) {
        const std::optional<char> byte = byte_of_fallback(token);
        return byte ? std::string(1, *byte) : token;
      });
    } else if (type == "Replace") {
      steps_.emplace_back([pattern = pattern_setting(step), with = string_setting(step, "content")](
                              const std::string& token, bool /*first*/) { return pattern.replaced(token, with); });
    } else if (type == "Metaspace") {
      const Metaspace metaspace(step);
      steps_.emplace_back(
          [pattern = TextPattern::literal(metaspace.replacement), drops = metaspace.scheme != "never"](
              const std::string& token, bool first) { return pattern.replaced(token, first && drops ? "" : " "); });
    } else {
      refuse_setting("the decoder " + type);
    }
  }

  void drain(State& state, bool at_end, std::string& out) const {
    using Kind = Utf8Start::Kind;
    std::string_view rest = state.held;
    while (!rest.empty()) {
      auto [kind, size, code] = utf8_start(rest);
      if (kind == Kind::cut_off && !at_end) break;
      if (kind != Kind::character && marks_each_byte_) size = 1;
      const std::string_view character = kind == Kind::character ? rest.substr(0, size) : "\xEF\xBF\xBD";
      if (state.stripped < strip_count_ && character == strip_) {
        ++state.stripped;
      } else {
        state.stripped = strip_count_;
        out += character;
      }
      rest.remove_prefix(size);
    }
    state.held.erase(0, state.held.size() - rest.size());
  }

  std::vector<std::function<std::string(const std::string& token, bool is_first)>> steps_;
  bool marks_each_byte_ = false;  // One U+FFFD for each bad byte, and not for each bad character.
  std::string strip_;             // Up to `strip_count_` of this are taken from the start of a text.
  std::size_t strip_count_ = 0;
};

}  // namespace tessera::detail
