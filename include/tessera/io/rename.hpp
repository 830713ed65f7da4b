#pragma once

#include <string>
#include <string_view>

#include <tessera/io/safetensors/patterns.hpp>

namespace tessera::io {

/// Turns each name in the file that matches `from` into `to`, whose stars stand for what those of `from` matched.
struct Rename {
  std::string from;  ///< Such as `"module.*"`.
  std::string to;    ///< With no more stars than `from`.
};

/// Whether `pattern` matches all of `name`. A `*` stands for any run of characters, dots too.
inline bool matches(std::string_view pattern, std::string_view name) {
  return detail::match_stars(pattern, name).has_value();
}

/// What `rule` makes of `name`, which is `name` itself if it does not match.
inline std::string renamed(const std::string& name, const Rename& rule) {
  return detail::rename_by_stars(rule.from, rule.to, name);
}

}  // namespace tessera::io
