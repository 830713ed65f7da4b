#pragma once

#include <array>
#include <cstdio>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include <tessera/core/kit_namespace.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>

namespace tessera {

/// Every run-time error of the library. The message names the op, the values and the rank.
class TESSERA_VISIBLE Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

namespace detail {

/// One part of a message: text, a number, or anything with a `to_string`. Formatting is deferred and erased, so that a
/// check costs its caller a branch and a few stores.
class TextPart {
 public:
  template <class T>
  TextPart(const T& value) : value_(static_cast<const void*>(&value)), append_(&append<T>) {}
  TextPart(const char* text) : value_(text), append_(&append_letters) {}

  void append_to(std::string& out) const { append_(out, value_); }

 private:
  [[gnu::noinline]] static void append_text(std::string& out, std::string_view text) { out += text; }
  static void append_letters(std::string& out, const void* text) { append_text(out, static_cast<const char*>(text)); }

  template <class T>
  [[gnu::cold]] static void append(std::string& out, const void* erased) {
    const T& value = *static_cast<const T*>(erased);
    if constexpr (std::is_convertible_v<const T&, std::string_view>) {
      append_text(out, value);
    } else if constexpr (std::is_floating_point_v<T>) {
      append_number(out, static_cast<double>(value));
    } else if constexpr (std::is_integral_v<T>) {
      append_number(out, std::conditional_t<std::is_signed_v<T>, long long, unsigned long long>{value});
    } else {
      append_text(out, to_string(value));
    }
  }

  template <class T>
  [[gnu::noinline]] static void append_number(std::string& out, T value) {
    constexpr const char* format = std::is_floating_point_v<T> ? "%g" : std::is_signed_v<T> ? "%lld" : "%llu";
    std::array<char, 32> digits{};
    std::snprintf(digits.data(), digits.size(), format, value);
    append_letters(out, digits.data());
  }

  const void* value_;
  void (*append_)(std::string&, const void*);
};

[[gnu::noinline]] inline void append_all(std::string& out, std::initializer_list<TextPart> parts) {
  for (const TextPart& part : parts) part.append_to(out);
}

[[gnu::noinline]] inline std::string join(std::initializer_list<TextPart> parts) {
  std::string out;
  append_all(out, parts);
  return out;
}

/// " (rank 1 of 4)".
[[gnu::noinline]] inline std::string rank_suffix(const RankContext& context) {
  return join({" (rank ", context.rank, " of ", context.ranks, ")"});
}

[[noreturn, gnu::cold, gnu::noinline]] inline void throw_error(std::initializer_list<TextPart> parts) {
  const RankContext* context = current<RankContext>();
  throw Error(context != nullptr ? join({join(parts), rank_suffix(*context)}) : join(parts));
}

}  // namespace detail

namespace kit {

/// The parts, one after the other: text, numbers, shapes, and anything with a `to_string`.
template <class... Parts>
std::string text(const Parts&... parts) {
  return detail::join({detail::TextPart(parts)...});
}

/// The items of a range, as "[1, 2, 3]".
template <class Range>
[[gnu::noinline]] std::string list_text(const Range& items) {
  std::string out;
  for (const auto& item : items) detail::append_all(out, {out.empty() ? "" : ", ", item});
  return text("[", out, "]");
}

/// Throws an `Error` made of the parts. Messages read "op: cause: values. Remedy".
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  detail::throw_error({detail::TextPart(parts)...});
}

}  // namespace kit

/// Throws an `Error` made of `parts` (text, numbers, shapes) and the rank, unless `holds`. On in every build type.
template <class... Parts>
constexpr void require(bool holds, const Parts&... parts) {
  if (!holds) [[unlikely]]
    detail::throw_error({detail::TextPart(parts)...});
}

}  // namespace tessera
