#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/text/tokenizer/dialect.hpp>
#include <tessera/text/tokenizer/pattern.hpp>
#include <tessera/text/tokenizer/settings.hpp>
#include <tessera/text/tokenizer/unicode_versions.hpp>

namespace tessera::detail {

/// Takes a piece of a text, which is not empty, and whether the whole text starts with it.
using PieceVisitor = FunctionRef<void(std::string_view piece, bool is_first)>;

/// Cuts a piece at the matches of a pattern. `behavior` is Hugging Face's name for what becomes of a match.
class Splitter {
 public:
  Splitter(TextPattern pattern, const std::string& behavior, bool invert = false)
      : pattern_(std::move(pattern)),
        invert_(invert),
        removes_(behavior == "Removed"),
        joins_alike_(behavior == "Contiguous"),
        joins_previous_(behavior == "MergedWithPrevious"),
        joins_next_(behavior == "MergedWithNext") {
    if (behavior != "Isolated" && !removes_ && !joins_alike_ && !joins_previous_ && !joins_next_)
      refuse_setting("the behavior " + behavior);
  }

  void operator()(std::string_view piece, bool is_first, PieceVisitor visit) const {
    std::size_t start = 0, end = 0;
    bool was_match = false;
    const auto flush = [&] {
      if (end > start && !(removes_ && was_match)) visit(piece.substr(start, end - start), is_first && start == 0);
      start = end;
    };
    pattern_.for_each_part(piece, [&](std::string_view part, bool found) {
      const bool is_match = found != invert_;
      if (!(is_match == was_match ? joins_alike_ : is_match ? joins_previous_ : joins_next_)) flush();
      end += part.size();
      was_match = is_match;
    });
    flush();
  }

 private:
  TextPattern pattern_;
  bool invert_;
  bool removes_;
  bool joins_alike_;
  bool joins_previous_;
  bool joins_next_;
};

/// Cuts a text into the words that no token spans. Each is handed on as it is found, so there is no list of them.
class PreTokenizer {
 public:
  explicit PreTokenizer(const Settings& stage) {
    for_each_step(stage, "pretokenizers", [&](const std::string& type, const Settings& step) {
      if (byte_level_) refuse_setting(text("the pre-tokenizer ", type, " after ByteLevel"));
      if (type == "ByteLevel") {
        add_byte_level(step);
      } else if (type == "Metaspace") {
        add_metaspace(step);
      } else if (type == "Split") {
        steps_.emplace_back(
            Splitter(pattern_setting(step), string_setting(step, "behavior"), step.value("invert", false)));
      } else if (type == "Digits") {
        steps_.emplace_back(Splitter(TextPattern::regex(text("[\\p{N}", class_members(newest_digits), "]")),
                                     step.value("individual_digits", false) ? "Isolated" : "Contiguous"));
      } else {
        refuse_setting("the pre-tokenizer " + type);
      }
    });
  }

  /// Whether the vocabulary spells bytes. The words stay plain bytes all the same.
  [[nodiscard]] bool byte_level() const { return byte_level_; }

  void split(std::string_view piece, bool is_first, PieceVisitor visit, std::size_t step = 0) const {
    if (step == steps_.size()) return visit(piece, is_first);
    if (step + 1 == steps_.size()) return steps_[step](piece, is_first, visit);
    steps_[step](piece, is_first, [&](std::string_view part, bool first) { split(part, first, visit, step + 1); });
  }

 private:
  void add_byte_level(const Settings& step) {
    byte_level_ = true;
    if (step.value("add_prefix_space", true))
      steps_.emplace_back([](std::string_view piece, bool is_first, PieceVisitor visit) {
        piece.starts_with(' ') ? visit(piece, is_first) : visit(text(" ", piece), is_first);
      });
    constexpr std::string_view gpt2 = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
    if (step.value("use_regex", true)) steps_.emplace_back(Splitter(TextPattern::regex(gpt2), "Isolated"));
  }

  void add_metaspace(const Settings& step) {
    const Metaspace metaspace(step);
    steps_.emplace_back(
        [metaspace, space = TextPattern::literal(" ")](std::string_view piece, bool is_first, PieceVisitor visit) {
          const auto& [replacement, scheme] = metaspace;
          std::string spelled = space.replaced(piece, replacement);
          if ((scheme == "always" || (scheme == "first" && is_first)) && !spelled.starts_with(replacement))
            spelled.insert(0, replacement);
          visit(spelled, is_first);
        });
    if (step.value("split", true))
      steps_.emplace_back(Splitter(TextPattern::literal(metaspace.replacement), "MergedWithNext"));
  }

  std::vector<std::function<void(std::string_view, bool, PieceVisitor)>> steps_;
  bool byte_level_ = false;
};

}  // namespace tessera::detail
