#pragma once

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <iterator>
#include <list>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/text/tokenizer/pattern.hpp>
#include <tessera/text/tokenizer/settings.hpp>
#include <tessera/text/tokenizer/unicode_versions.hpp>
#include <tessera/text/tokenizer/utf8.hpp>

namespace tessera::detail {

/// One of Unicode's normal forms. `utf8proc_map` would sort a long run of marks in quadratic time, and take four bytes
/// for each of the text's.
class NormalForm {
 public:
  /// NFC, NFD, NFKC or NFKD.
  explicit NormalForm(std::string_view name) : composes_(name.ends_with('C')), compatible_(name.starts_with("NFK")) {}

  std::string operator()(std::string_view letters) const {
    std::string out;
    out.reserve(letters.size());
    Codes run;
    while (!letters.empty()) {
      const Utf8Start next = utf8_start(letters);
      // Nothing joins an ASCII character from its left.
      if (const bool plain = next.size == 1; plain || is_left_alone(next.code)) {
        flush(run, out);
        if (plain && letters.size() > 1 && !is_ascii(letters[1])) {
          decompose(next.code, run);
        } else {
          out += letters.substr(0, next.size);
        }
      } else {
        decompose(next.code, run);
      }
      letters.remove_prefix(next.size);
    }
    flush(run, out);
    return out;
  }

 private:
  using Codes = std::vector<utf8proc_int32_t>;

  static bool is_left_alone(char32_t code) {
    const auto* range = std::partition_point(never_normalized.begin(), never_normalized.end(),
                                             [&](const CharacterRange& each) { return each.last < code; });
    // utf8proc 2.8 would drop U+11A7 after a Hangul syllable.
    return code == 0x11A7 || (range != never_normalized.end() && range->first <= code);
  }

  static int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }
  static bool goes_before(utf8proc_int32_t a, utf8proc_int32_t b) { return combining_class(a) < combining_class(b); }

  void decompose(char32_t code, Codes& run) const {
    std::array<utf8proc_int32_t, 32> parts{};  // The longest has 18.
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible_ ? UTF8PROC_COMPAT : 0));
    const auto count =
        utf8proc_decompose_char(static_cast<utf8proc_int32_t>(code), parts.data(), std::ssize(parts), options, nullptr);
    run.insert(run.end(), parts.begin(), parts.begin() + count);
  }

  void flush(Codes& run, std::string& out) const {
    if (run.empty()) return;
    for (auto marks = run.begin(); marks != run.end();) {
      const auto end = std::find_if(marks, run.end(), [](auto code) { return combining_class(code) == 0; });
      if (!std::is_sorted(marks, end, goes_before)) {
        std::list<utf8proc_int32_t> sorted(marks, end);  // clang warns of libstdc++ 12's std::stable_sort.
        sorted.sort(goes_before);
        std::copy(sorted.begin(), sorted.end(), marks);
      }
      marks = end == marks ? end + 1 : end;
    }
    constexpr auto compose = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    if (composes_) run.resize(static_cast<std::size_t>(utf8proc_normalize_utf32(run.data(), std::ssize(run), compose)));
    for (const utf8proc_int32_t code : run) append_character(out, static_cast<char32_t>(code));
    run.clear();
  }

  bool composes_;
  bool compatible_;
};

/// Rewrites a text before it is cut into words.
class Normalizer {
 public:
  explicit Normalizer(const Settings& stage) {
    for_each_step(stage, "normalizers", [&](const std::string& type, const Settings& step) {
      if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
        steps_.emplace_back(NormalForm(type));
      } else if (type == "Prepend") {
        steps_.emplace_back([start = string_setting(step, "prepend")](std::string_view letters) {
          return letters.empty() ? std::string() : std::string(start).append(letters);
        });
      } else if (type == "Replace") {
        steps_.emplace_back([pattern = pattern_setting(step), with = string_setting(step, "content")](
                                std::string_view letters) { return pattern.replaced(letters, with); });
      } else {
        refuse_setting("the normalizer " + type);
      }
    });
  }

  /// The result lies in `letters` or in `buffer`.
  std::string_view operator()(std::string_view letters, std::string& buffer) const {
    for (const auto& step : steps_) letters = buffer = step(letters);
    return letters;
  }

 private:
  std::vector<std::function<std::string(std::string_view)>> steps_;
};

}  // namespace tessera::detail
