#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/io/safetensors/dtypes.hpp>
#include <tessera/io/safetensors/json.hpp>

// A safetensors file is a little-endian 64-bit length, a JSON header of that length, and row-major tensors end to end.

namespace tessera {
namespace io {

/// The texts that a file carries beside its tensors.
using Metadata = std::map<std::string, std::string>;

}  // namespace io

namespace detail {

inline constexpr std::int64_t longest_header = 100'000'000;  // The format's limit.
inline constexpr std::string_view metadata_key = "__metadata__";

struct StoredEntry {
  std::string name;
  const StoredDtype* dtype = nullptr;
  std::vector<std::int64_t> shape{};
  Range bytes{};  ///< From the end of the header.
};

struct StoredHeader {
  std::vector<StoredEntry> entries;
  io::Metadata metadata;
};

/// Accepts only a header whose tensors cover the data exactly, so that no later read needs a check.
class StoredHeaderParser {
 public:
  /// `data_bytes` follow the header in `file`.
  static StoredHeader parse(std::string_view file, std::string_view json, std::int64_t data_bytes) {
    StoredHeaderParser parser(file);
    walk_json(text(file, ": malformed: the header"), json,
              [&](JsonPath path, const JsonValue& value) { parser.take(path, value); });
    parser.finish_entry();
    parser.check_coverage(data_bytes);
    return std::move(parser.header_);
  }

 private:
  using Kind = JsonValue::Kind;
  using Counts = std::optional<std::vector<std::int64_t>>;

  explicit StoredHeaderParser(std::string_view file) : file_(file) {}

  template <class... Parts>
  void expect(bool holds, const Parts&... parts) const {
    require(holds, file_, ": malformed: ", parts...);
  }

  void take(JsonPath path, const JsonValue& value) {
    if (path.empty()) return expect(value.kind == Kind::object, "the header is not a JSON object");
    if (path[0] == metadata_key) {
      expect(path.size() == 1 ? value.kind == Kind::object || value.kind == Kind::null : value.kind == Kind::string,
             metadata_key, " does not map texts to texts");
      if (path.size() == 2) header_.metadata[path[1]] = value.string;
    } else if (path.size() == 1) {
      finish_entry();
      expect(value.kind == Kind::object, "\"", path[0], "\" is not a JSON object");
      entry_ = StoredEntry{path[0]};
      shape_ = offsets_ = std::nullopt;
    } else if (path[1] == "dtype") {
      entry_->dtype = find_stored_dtype(value.string);
      expect(entry_->dtype != nullptr, "\"", path[0], "\" has the unknown dtype \"", value.string, "\"");
    } else if (path[1] == "shape" || path[1] == "data_offsets") {
      expect(value.kind == (path.size() == 2 ? Kind::array : Kind::count), "the ", path[1], " of \"", path[0],
             "\" is not a list of integers from 0");
      Counts& counts = path[1] == "shape" ? shape_ : offsets_;
      if (path.size() == 2) counts.emplace();
      if (path.size() == 3) counts->push_back(value.count);
    }
  }

  void finish_entry() {
    if (!entry_) return;
    StoredEntry& entry = header_.entries.emplace_back(*std::exchange(entry_, std::nullopt));
    expect(entry.dtype != nullptr && shape_ && offsets_ && offsets_->size() == 2, "\"", entry.name,
           "\" needs a dtype, a shape and two data_offsets");
    entry.shape = std::move(*shape_);
    entry.bytes = {offsets_->front(), offsets_->back()};
    std::int64_t bits = entry.dtype->bits;
    for (const std::int64_t extent : entry.shape)  // Even beside a 0, since strides must not overflow either.
      expect(!__builtin_mul_overflow(bits, std::max<std::int64_t>(extent, 1), &bits), "\"", entry.name,
             "\" has too many elements");
    if (std::find(entry.shape.begin(), entry.shape.end(), 0) != entry.shape.end()) bits = 0;
    if (bits % 8 != 0 || bits / 8 != entry.bytes.size())
      expect(false, "\"", entry.name, "\" is ", entry.dtype->name, " ", list_text(entry.shape), ", but has ",
             entry.bytes.size(), " bytes");
  }

  void check_coverage(std::int64_t data_bytes) {
    std::sort(header_.entries.begin(), header_.entries.end(), [](const StoredEntry& a, const StoredEntry& b) {
      return std::pair(a.bytes.begin, a.bytes.end) < std::pair(b.bytes.begin, b.bytes.end);
    });
    std::int64_t end = 0;
    for (const StoredEntry& entry : header_.entries) {
      expect(entry.bytes.begin == end, "\"", entry.name, "\" starts at byte ", entry.bytes.begin,
             " of the data, but what is before it ends at ", end);
      end = entry.bytes.end;
    }
    require(end <= data_bytes, file_, ": cut off: its tensors need ", end, " bytes, but it has ", data_bytes,
            ". Fetch or save it again");
    expect(end == data_bytes, data_bytes - end, " bytes follow the last tensor");
  }

  std::string_view file_;
  StoredHeader header_;
  std::optional<StoredEntry> entry_;
  Counts shape_;
  Counts offsets_;
};

/// The length of the header of a `file` of `size` bytes, which begins with `start`: 8 bytes, unless it has fewer.
inline std::int64_t stored_header_length(std::string_view file, std::string_view start, std::int64_t size) {
  std::uint64_t length = 0;
  require(start.size() == sizeof length, file, ": cut off: it has only ", size, " bytes. Fetch or save it again");
  std::memcpy(&length, start.data(), sizeof length);
  if (length > longest_header) {
    require(!start.starts_with("PK") && !start.starts_with("\x80"), file,
            ": a zip or pickle file, not safetensors. Convert it in Python with safetensors.torch.save_file");
    require(start != "version ", file, ": a Git LFS pointer, not the file itself. Fetch it with git lfs pull");
    fail(file, ": not a safetensors file: its header would have ", length, " bytes, and the limit is ", longest_header);
  }
  require(static_cast<std::int64_t>(length) <= size - 8, file, ": cut off: its header needs ", length,
          " bytes, but it has ", size - 8, ". Fetch or save it again");
  return static_cast<std::int64_t>(length);
}

/// All that comes before the data, padded so that the data is aligned.
inline std::string stored_header_bytes(std::span<const StoredEntry> entries, const io::Metadata& metadata) {
  std::string texts;
  for (const auto& [key, value] : metadata)
    texts += text(texts.empty() ? "" : ",", json_string(key), ":", json_string(value));
  std::string json = text("{\"", metadata_key, "\":{", texts, "}");
  for (const StoredEntry& entry : entries)
    json += text(",", json_string(entry.name), R"(:{"dtype":")", entry.dtype->name, R"(","shape":)",
                 list_text(entry.shape), R"(,"data_offsets":[)", entry.bytes.begin, ", ", entry.bytes.end, "]}");
  json += '}';
  const std::int64_t length = round_up(std::ssize(json), 8);
  require(length <= longest_header, "the names and texts take ", length, " bytes, and the format allows ",
          longest_header);
  json.resize(static_cast<std::size_t>(length), ' ');
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + json;
}

}  // namespace detail
}  // namespace tessera
