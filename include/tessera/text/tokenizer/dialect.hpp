#pragma once

#include <array>
#include <cstddef>
#include <cstdio>
#include <span>
#include <string>
#include <string_view>

#include <tessera/core/error.hpp>
#include <tessera/text/tokenizer/unicode_versions.hpp>

// Patterns in tokenizer.json are written for Oniguruma. This rewrites them to mean the same to PCRE2.

namespace tessera::detail {

/// Unicode's White_Space. PCRE2's own \s has U+180E too.
inline constexpr std::string_view white_space = R"(\t-\r \x{85}\x{A0}\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029})"
                                                R"(\x{202F}\x{205F}\x{3000})";

/// Those of `ranges` that are in `category`, such as L or Lu, as members of a class.
inline std::string class_members(std::span<const CharacterRange> ranges, std::string_view category = {}) {
  std::string members;
  for (const CharacterRange& range : ranges) {
    if (!range.category.starts_with(category)) continue;
    std::array<char, 32> member{};
    std::snprintf(member.data(), member.size(), R"(\x{%X}-\x{%X})", unsigned{range.first}, unsigned{range.last});
    members += member.data();
  }
  return members;
}

inline std::string category_members(std::string_view category) {
  return text("\\p{", category, "}", class_members(newer_characters, category));
}

/// Refuses what the two libraries read differently and this cannot rewrite.
inline std::string to_pcre2(std::string_view pattern) {
  std::string out;
  bool in_class = false;
  for (std::size_t size = 0, at = 0; at < pattern.size(); at += size) {
    const std::string_view rest = pattern.substr(at);
    const auto check = [&](bool same) {
      require(same, "the pattern ", pattern, " is not supported: PCRE2 would read its ", rest.substr(0, size),
              " otherwise than Hugging Face does");
    };
    const auto add_class = [&](std::string_view members, bool negated) {
      check(!negated || !in_class);
      out += in_class ? std::string(members) : text(negated ? "[^" : "[", members, "]");
    };
    const auto is_among = [](char letter, std::string_view letters) { return letters.find(letter) != letters.npos; };
    size = 2;
    if (rest.starts_with("\\s") || rest.starts_with("\\S")) {
      add_class(white_space, rest[1] == 'S');
    } else if (rest.starts_with("\\d") || rest.starts_with("\\D")) {
      add_class(category_members("Nd"), rest[1] == 'D');
    } else if (rest.starts_with("\\p{") || rest.starts_with("\\P{")) {
      const std::string_view name = rest.substr(3, rest.find('}') - 3);
      size = name.size() + 4;
      check(!name.empty() && name.size() <= 2 && is_among(name[0], "LMNPSZ"));
      add_class(category_members(name), rest[1] == 'P');
    } else if (rest.size() > 1 && rest[0] == '\\') {
      check(!is_among(rest[1], "wWbBhHvVQEX"));
      out += rest.substr(0, size);
    } else {
      check(in_class ? rest[0] != '[' && !rest.starts_with("&&")
                     : !rest.starts_with("}+") && !rest.starts_with("{,") && !rest.starts_with("?m"));
      in_class = rest[0] == '[' || (in_class && rest[0] != ']');
      out += rest[0];
      size = 1;
    }
  }
  return out;
}

}  // namespace tessera::detail
