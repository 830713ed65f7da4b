#pragma once

#ifndef PCRE2_CODE_UNIT_WIDTH
#define PCRE2_CODE_UNIT_WIDTH 8
#endif
#include <pcre2.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <utility>

#include <tessera/core/error.hpp>
#include <tessera/text/tokenizer/dialect.hpp>

namespace tessera::detail {

/// A string or a regular expression to look for in valid UTF-8, from any thread. No match is empty.
class TextPattern {
 public:
  static TextPattern literal(std::string letters) {
    require(!letters.empty(), "an empty pattern is not supported");
    TextPattern pattern;
    pattern.literal_ = std::move(letters);
    return pattern;
  }

  /// `source` is in Oniguruma's dialect.
  static TextPattern regex(std::string_view source) {
    const std::string ours = "(*LF)" + to_pcre2(source);
    int error = 0;
    std::size_t offset = 0;
    TextPattern pattern;
    pattern.code_.reset(
        pcre2_compile_8(bytes_of(ours), ours.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &offset, nullptr),
        pcre2_code_free_8);
    if (!pattern.code_) fail("the pattern ", source, " does not compile: ", reason(error));
    std::uint32_t may_be_empty = 0;
    pcre2_pattern_info_8(pattern.code_.get(), PCRE2_INFO_MATCHEMPTY, &may_be_empty);
    require(may_be_empty == 0, "the pattern ", source, " is not supported: it can match an empty text");
    pcre2_jit_compile_8(pattern.code_.get(), PCRE2_JIT_COMPLETE);  // Where this fails, PCRE2 interprets.
    return pattern;
  }

  /// Calls `visit(part, is_match)` for the matches and what lies between them, in order. No part is empty.
  template <class Visit>
  void for_each_part(std::string_view letters, const Visit& visit) const {
    for (std::size_t done = 0; done < letters.size();) {
      const auto [start, end] = find(letters, done);
      if (start > done) visit(letters.substr(done, start - done), false);
      if (end > start) visit(letters.substr(start, end - start), true);
      done = end;
    }
  }

  [[nodiscard]] bool occurs_in(std::string_view letters) const {
    return !letters.empty() && find(letters, 0).first < letters.size();
  }

  [[nodiscard]] std::string replaced(std::string_view letters, std::string_view with) const {
    std::string out;
    out.reserve(letters.size());
    for_each_part(letters, [&](std::string_view part, bool is_match) { out += is_match ? with : part; });
    return out;
  }

 private:
  /// What PCRE2 writes to while it matches.
  struct Scratch {
    std::unique_ptr<pcre2_match_data_8, void (*)(pcre2_match_data_8*)> match{pcre2_match_data_create_8(1, nullptr),
                                                                             pcre2_match_data_free_8};
    std::unique_ptr<pcre2_match_context_8, void (*)(pcre2_match_context_8*)> context{
        pcre2_match_context_create_8(nullptr), pcre2_match_context_free_8};

    Scratch() {
      if (!match || !context) throw std::bad_alloc();
      // The default stops at a run of a few million spaces.
      pcre2_set_match_limit_8(context.get(), std::numeric_limits<std::uint32_t>::max());
    }
  };

  static PCRE2_SPTR8 bytes_of(std::string_view letters) { return reinterpret_cast<PCRE2_SPTR8>(letters.data()); }

  static std::string reason(int error) {
    std::array<PCRE2_UCHAR8, 200> message{};
    pcre2_get_error_message_8(error, message.data(), message.size());
    return reinterpret_cast<const char*>(message.data());
  }

  /// The start and end of the first match from `from` on. Both are the size if there is none.
  [[nodiscard]] std::pair<std::size_t, std::size_t> find(std::string_view letters, std::size_t from) const {
    const std::pair none(letters.size(), letters.size());
    if (!code_) {
      const std::size_t start = letters.find(literal_, from);
      return start == std::string_view::npos ? none : std::pair(start, start + literal_.size());
    }
    static thread_local const Scratch scratch;
    const int status = pcre2_match_8(code_.get(), bytes_of(letters), letters.size(), from, PCRE2_NO_UTF_CHECK,
                                     scratch.match.get(), scratch.context.get());
    if (status == PCRE2_ERROR_NOMATCH) return none;
    if (status < 0) fail("Tokenizer: its pattern fails on this text: ", reason(status), ". Encode it in parts");
    const std::size_t* bounds = pcre2_get_ovector_pointer_8(scratch.match.get());
    return {bounds[0], bounds[1]};
  }

  std::string literal_;
  std::shared_ptr<pcre2_code_8> code_;
};

}  // namespace tessera::detail
