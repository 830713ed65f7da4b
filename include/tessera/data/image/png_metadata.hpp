#pragma once

#include <zlib.h>

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <new>
#include <string>
#include <string_view>

#include <tessera/data/dataset.hpp>
#include <tessera/data/image/exif.hpp>

// Finds a PNG's EXIF and XMP data where Pillow does. libpng would unpack every text chunk, and drop one without an
// error if memory ran out.

namespace tessera::detail {

/// What follows the first `count` separators.
inline std::string_view after_separators(std::string_view text, char separator, int count) {
  for (; count > 0 && !text.empty(); --count) text.remove_prefix(std::min(text.find(separator), text.size() - 1) + 1);
  return text;
}

/// Empty if the zlib stream is damaged.
inline std::string unpacked_text(std::string_view packed) {
  constexpr uLong most = 1 << 26;
  for (uLong room = 1 << 14; room <= most; room *= 4) {
    std::string plain(room, '\0');
    uLong size = room;
    const int status = uncompress(reinterpret_cast<Bytef*>(plain.data()), &size,
                                  reinterpret_cast<const Bytef*>(packed.data()), packed.size());
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    if (status != Z_BUF_ERROR) return plain.substr(0, status == Z_OK ? size : 0);
  }
  throw data::BadSample(text("its EXIF or XMP data unpacks to over ", most, " bytes. Save it again without them"));
}

struct PngChunk {
  std::string_view type;
  std::string_view body;

  /// Of a text chunk, its text. Of another, its body.
  [[nodiscard]] std::string value() const {
    const std::string_view rest = after_separators(body, '\0', 1);
    if (type == "zTXt" && !rest.empty()) return unpacked_text(rest.substr(1));
    if (type != "iTXt" || rest.size() < 2) return std::string(type == "tEXt" ? rest : body);
    const std::string_view words = after_separators(rest.substr(2), '\0', 2);  // A language and a translated key.
    return rest[0] != 0 ? unpacked_text(words) : std::string(words);
  }
};

/// ImageMagick writes three lines of heading, then lines of hexadecimal digits.
inline std::string raw_profile_bytes(std::string_view profile) {
  std::string digits(after_separators(profile, '\n', 3)), bytes;
  std::erase_if(digits, [](char letter) { return letter <= ' '; });
  for (std::size_t i = 0; i + 1 < digits.size(); i += 2) {
    std::uint8_t byte = 0;
    std::from_chars(digits.data() + i, digits.data() + i + 2, byte, 16);
    bytes += static_cast<char>(byte);
  }
  return bytes;
}

inline ImageMetadata png_metadata(std::string_view file) {
  PngChunk exif, profile, xmp;  // The last of each kind.
  // After the signature, each chunk is a length, a type, a body and a checksum.
  for (std::size_t at = 8, length = 0; at + 12 <= file.size(); at += 12 + length) {
    length = 0;
    for (const char byte : file.substr(at, 4)) length = (length << 8U) | static_cast<std::uint8_t>(byte);
    const PngChunk chunk{file.substr(at + 4, 4), file.substr(at + 8, length)};
    if (chunk.type == "IEND") break;
    const bool is_text = chunk.type == "tEXt" || chunk.type == "zTXt" || chunk.type == "iTXt";
    const std::string_view key = is_text ? chunk.body.substr(0, chunk.body.find('\0')) : "";
    if (chunk.type == "eXIf" || key == "exif") exif = chunk;
    if (key == "Raw profile type exif") profile = chunk;
    if (key == "XML:com.adobe.xmp") xmp = chunk;
  }
  return {exif.type.empty() ? raw_profile_bytes(profile.value()) : exif.value(), xmp.value()};
}

}  // namespace tessera::detail
