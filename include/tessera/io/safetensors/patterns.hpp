#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tessera/core/error.hpp>

// Patterns for names: `*` stands for any run of characters, dots too.

namespace tessera::detail {

/// What each star stands for, the earlier ones for as little as they can, if `pattern` matches all of `name`.
inline std::optional<std::vector<std::string_view>> match_stars(std::string_view pattern, std::string_view name) {
  std::vector<std::string_view> runs;
  for (bool first = true;; first = false) {
    const std::size_t star = pattern.find('*');
    const bool last = star == std::string_view::npos;
    const std::string_view fixed = pattern.substr(0, star);
    const std::size_t at = last ? name.rfind(fixed) : name.find(fixed);
    if (at == std::string_view::npos || (first && at != 0) || (last && at + fixed.size() != name.size()))
      return std::nullopt;
    if (!first) runs.push_back(name.substr(0, at));
    if (last) return runs;
    name.remove_prefix(at + fixed.size());
    pattern.remove_prefix(star + 1);
  }
}

/// `to` with its stars filled in from the match of `from`, or `name` itself if that does not match.
inline std::string rename_by_stars(std::string_view from, std::string_view to, const std::string& name) {
  require(std::count(from.begin(), from.end(), '*') >= std::count(to.begin(), to.end(), '*'), "cannot rename \"", from,
          "\" to \"", to, "\", which has more stars");
  const auto runs = match_stars(from, name);
  if (!runs) return name;
  std::string renamed;
  auto run = runs->begin();
  for (const char& letter : to) renamed += letter == '*' ? *run++ : std::string_view(&letter, 1);
  return renamed;
}

}  // namespace tessera::detail
