#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

#include <tessera/core/error.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/text/tokenizer/pattern.hpp>

// Reading the parts of tokenizer.json that several stages share.

namespace tessera::detail {

using Settings = nlohmann::json;
using TokenId = std::int32_t;

/// Null where the key is absent.
inline const Settings& setting(const Settings& settings, const char* key) {
  static const Settings absent;
  const auto found = settings.find(key);
  return found == settings.end() ? absent : *found;
}

inline const std::string& string_setting(const Settings& settings, const char* key) {
  require(setting(settings, key).is_string(), "a string \"", key, "\" is missing");
  return settings.at(key).get_ref<const std::string&>();
}

/// Ids index tables, so a damaged one must not ask for gigabytes.
inline TokenId token_id_of(const Settings& id) {
  require(id.is_number_unsigned(), "a token's id is not a whole number from 0");
  require(id.get<std::uint64_t>() < 1U << 22U, "the id ", id.get<std::uint64_t>(), " is too large for a token");
  return id.get<TokenId>();
}

inline TextPattern pattern_setting(const Settings& step) {
  const Settings& pattern = step.at("pattern");
  return pattern.contains("Regex") ? TextPattern::regex(string_setting(pattern, "Regex"))
                                   : TextPattern::literal(string_setting(pattern, "String"));
}

/// Calls `visit(type, step)` for a stage, or for each step of it if it is a `Sequence`, which has them under `list`.
inline void for_each_step(const Settings& stage, const char* list,
                          FunctionRef<void(const std::string&, const Settings&)> visit, int depth = 0) {
  if (stage.is_null()) return;
  require(depth < 16, "its ", list, " are nested too deeply");
  if (const std::string& type = string_setting(stage, "type"); type != "Sequence") return visit(type, stage);
  for (const Settings& step : stage.at(list)) for_each_step(step, list, visit, depth + 1);
}

[[noreturn]] inline void refuse_setting(const std::string& what) {
  fail(what,
       " is not supported. Tessera reads byte-level and byte-fallback BPE, as GPT-2 and Llama have; for others, "
       "make the ids with Hugging Face's tokenizers");
}

/// A `Metaspace` step, which spells spaces as `replacement` and may put one first.
struct Metaspace {
  std::string replacement;
  std::string scheme;  ///< Where it puts one: "always", "first" or "never".

  explicit Metaspace(const Settings& step)
      : replacement(string_setting(step, "replacement")),
        scheme(step.value("prepend_scheme", step.value("add_prefix_space", true) ? "always" : "never")) {
    if (scheme != "always" && scheme != "first" && scheme != "never") refuse_setting("the prepend_scheme " + scheme);
  }
};

}  // namespace tessera::detail
