#pragma once

#include <utf8proc.h>

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace tessera::detail {

constexpr bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }
constexpr bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80; }

/// The start of some bytes: a character, or else as much as could begin one, and at least one byte.
struct Utf8Start {
  enum class Kind { character, cut_off, invalid };

  Kind kind;
  std::size_t size;
  char32_t code = 0;
};

/// `bytes` is not empty. utf8proc does not tell a character that is cut off from a wrong one, as a stream must.
constexpr Utf8Start utf8_start(std::string_view bytes) {
  using Kind = Utf8Start::Kind;
  const auto lead = static_cast<unsigned char>(bytes[0]);
  if (lead < 0x80) return {Kind::character, 1, lead};
  if (lead < 0xC2 || lead > 0xF4) return {Kind::invalid, 1};
  const std::size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out long forms, surrogates and what lies beyond U+10FFFF.
  const int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  const int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t code = lead & (0x7FU >> size);
  for (std::size_t i = 1; i < size; ++i) {
    if (i == bytes.size()) return {Kind::cut_off, i};
    const auto byte = static_cast<unsigned char>(bytes[i]);
    if (i == 1 ? byte < low || byte > high : !continues_character(bytes[i])) return {Kind::invalid, i};
    code = code << 6U | (byte & 0x3FU);
  }
  return {Kind::character, size, code};
}

/// How many bytes at the start are whole characters.
constexpr std::size_t valid_utf8_size(std::string_view bytes) {
  std::size_t size = 0;
  while (size < bytes.size()) {
    const Utf8Start next = utf8_start(bytes.substr(size));
    if (next.kind != Utf8Start::Kind::character) break;
    size += next.size;
  }
  return size;
}

///@{
/// Of valid UTF-8. Empty if that is.
constexpr std::string_view first_character(std::string_view letters) {
  return letters.empty() ? letters : letters.substr(0, utf8_start(letters).size);
}
constexpr std::string_view last_character(std::string_view letters) {
  std::size_t start = letters.empty() ? 0 : letters.size() - 1;
  while (start > 0 && continues_character(letters[start])) --start;
  return letters.substr(start);
}
///@}

inline void append_character(std::string& out, char32_t code) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(code), bytes.data());
  out.append(reinterpret_cast<const char*>(bytes.data()), static_cast<std::size_t>(size));
}

}  // namespace tessera::detail
