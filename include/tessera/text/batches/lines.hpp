#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/io/files/open_file.hpp>
#include <tessera/io/safetensors/json.hpp>

// Files with a text on each line, which ends in LF, CRLF or CR.

namespace tessera::detail {

/// Reads a file in blocks of whole lines.
class LineBlocks {
 public:
  explicit LineBlocks(const std::filesystem::path& path) : file_(path) {
    const std::string start = file_.read_text(0, std::min<std::int64_t>(file_.size(), 2));
    // Without a byte-order mark, UTF-16 of Latin letters would pass for UTF-8 with zeros.
    require(start != "\xFF\xFE" && start != "\xFE\xFF" && start.find('\0') == start.npos, file_.name(),
            " is UTF-16, or no text. Save it as UTF-8");
    require(start != "\x1F\x8B", file_.name(), " is compressed. Unpack it with gunzip");
  }

  [[nodiscard]] bool done() const { return read_ == file_.size(); }

  std::string next() {
    constexpr std::int64_t block = 1 << 18;
    std::string lines = std::exchange(rest_, {});
    while (!done()) {
      const std::string more = file_.read_text(read_, std::min(block, file_.size() - read_));
      read_ += static_cast<std::int64_t>(more.size());
      // A CR at the very end may be half of a CRLF.
      const std::size_t end =
          done() ? more.npos : more.find_last_of("\r\n", more.size() - (more.ends_with('\r') ? 2 : 1));
      if (end != more.npos) {
        rest_ = more.substr(end + 1);
        return lines.append(more, 0, end + 1);
      }
      lines += more;
    }
    return lines;
  }

 private:
  OpenFile file_;
  std::int64_t read_ = 0;
  std::string rest_;
};

/// Removes the first line, and returns it without its end and without a byte-order mark. Files that were joined have
/// those on later lines too.
inline std::string_view take_line(std::string_view& lines) {
  const auto* const end = std::find_if(lines.begin(), lines.end(), [](char c) { return c == '\n' || c == '\r'; });
  const std::string_view line(lines.begin(), end);
  lines.remove_prefix(line.size());
  lines.remove_prefix(lines.starts_with("\r\n") ? 2 : lines.empty() ? 0 : 1);
  return line.substr(line.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

/// The string under `field` in a line of JSON Lines.
inline std::string field_of_line(std::string_view line, const std::string& field) {
  std::optional<std::string> found;
  walk_json("it", line, [&](JsonPath path, const JsonValue& value) {
    require(!path.empty() || value.kind == JsonValue::Kind::object, "it is no JSON object. Write one on each line");
    if (path.size() != 1 || path[0] != field) return;
    require(value.kind == JsonValue::Kind::string, "its \"", field, "\" is no string");
    found = value.string;
  });
  require(found.has_value(), "it has no \"", field, "\". Name the key of the text in .field");
  return *std::move(found);
}

}  // namespace tessera::detail
