#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include <tessera/core/error.hpp>
#include <tessera/io/files/open_file.hpp>
#include <tessera/io/safetensors/header.hpp>
#include <tessera/io/safetensors/json.hpp>

// Hugging Face's convention for large models: several safetensors files, and a JSON index beside them.

namespace tessera::detail {

/// For each tensor, the name of the file that has it.
using StoredIndex = std::map<std::string, std::string>;

inline bool is_stored_index(const std::filesystem::path& path) { return path.extension() == ".json"; }

inline StoredIndex parse_stored_index(std::string_view file, std::string_view json) {
  const std::string what = text(file, ": malformed: the index");
  StoredIndex index;
  bool has_map = false;
  walk_json(what, json, [&](JsonPath path, const JsonValue& value) {
    if (path.empty() || path[0] != "weight_map") return;
    if (path.size() == 1) {
      has_map = value.kind == JsonValue::Kind::object;
      return;
    }
    const bool plain = value.string.find_first_of(std::string_view("/\\\0", 3)) == std::string_view::npos;
    require(plain && !value.string.empty(), what, " puts \"", path[1], "\" in \"", value.string,
            "\", which is not the name of a file beside it");
    index[path[1]] = value.string;
  });
  require(has_map, what, " has no weight_map");
  return index;
}

inline StoredIndex read_stored_index(const std::filesystem::path& path) {
  const OpenFile file(path);
  require(file.size() <= longest_header, file.name(), ": malformed: ", file.size(), " bytes are too many for an index");
  return parse_stored_index(file.name(), file.read_text(0, file.size()));
}

inline std::string stored_index_text(const StoredIndex& index, std::int64_t total_bytes) {
  std::string lines;
  for (const auto& [tensor, file] : index)
    lines += text(lines.empty() ? "" : ",", "\n    ", json_string(tensor), ": ", json_string(file));
  return text("{\n  \"metadata\": {\"total_size\": ", total_bytes, "},\n  \"weight_map\": {", lines, "\n  }\n}\n");
}

}  // namespace tessera::detail
