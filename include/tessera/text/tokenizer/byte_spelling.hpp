#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include <tessera/text/tokenizer/utf8.hpp>

// The two ways in which a vocabulary spells bytes.

namespace tessera::detail {

/// A byte-level vocabulary has a visible character for each byte: Latin-1's, or else the next from U+0100 on.
inline constexpr std::array<char32_t, 256> character_of_byte = [] {
  std::array<char32_t, 256> characters{};
  for (char32_t byte = 0, spare = 256; byte < 256; ++byte)
    characters[byte] = byte <= ' ' || (byte >= 0x7F && byte <= 0xA0) || byte == 0xAD ? spare++ : byte;
  return characters;
}();

/// The bytes that a byte-level token stands for. Nothing if it has other characters, as an added token may.
inline std::optional<std::string> bytes_of_token(std::string_view token) {
  static constexpr auto byte_of = [] {
    std::array<int, 512> bytes{};
    bytes.fill(-1);
    for (std::size_t byte = 0; byte < 256; ++byte) bytes[character_of_byte[byte]] = static_cast<int>(byte);
    return bytes;
  }();
  std::string bytes;
  while (!token.empty()) {
    const Utf8Start next = utf8_start(token);
    if (next.code >= byte_of.size() || byte_of[next.code] < 0) return std::nullopt;
    bytes += static_cast<char>(byte_of[next.code]);
    token.remove_prefix(next.size);
  }
  return bytes;
}

/// A vocabulary with byte fallback has a token such as <0x0A> for each byte.
inline std::string fallback_token(unsigned char byte) {
  constexpr std::string_view digits = "0123456789ABCDEF";
  return {'<', '0', 'x', digits[byte / 16], digits[byte % 16], '>'};
}

inline std::optional<char> byte_of_fallback(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x")) return std::nullopt;
  for (int byte = 0; byte < 256; ++byte)
    if (token == fallback_token(static_cast<unsigned char>(byte))) return static_cast<char>(byte);
  return std::nullopt;
}

}  // namespace tessera::detail
