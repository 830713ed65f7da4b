#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <tessera/core/shape.hpp>

// The letters of `einsum`, and the reading of its string by the compiler.

namespace tessera::detail {

/// A letter for each axis of a tensor, the first in the lowest byte. The axes of an ellipsis are digits that count down
/// to 0.
using Subscripts = std::uint64_t;

constexpr int length_of(Subscripts all) { return (static_cast<int>(std::bit_width(all)) + 7) / 8; }
constexpr char letter_at(Subscripts all, int axis) { return static_cast<char>(all >> (8 * axis) & 0xffU); }
constexpr Subscripts with_letter(Subscripts all, char letter) {
  return all | static_cast<Subscripts>(letter) << (8 * length_of(all));
}

constexpr int count_of(Subscripts all, char letter) {
  int count = 0;
  for (; all != 0; all >>= 8U) count += letter_at(all, 0) == letter ? 1 : 0;
  return count;
}

/// The first axis with that letter, which is there.
constexpr int axis_with(Subscripts all, char letter) {
  int axis = 0;
  while (letter_at(all, axis) != letter) ++axis;
  return axis;
}

constexpr Subscripts ellipsis_of(int axes, Subscripts before = 0) {
  while (axes > 0) before = with_letter(before, static_cast<char>('0' + --axes));
  return before;
}

enum class EinsumFault : std::uint8_t { none, character, operands, axes, unknown, repeated, too_many };

/// An equation for `N` operands.
template <std::size_t N>
struct Equation {
  std::array<Subscripts, N> operands{};
  /// Operand i + 1 joins `results[i]`, which gives `results[i + 1]`. The first is operand 0, and the last the result.
  std::array<Subscripts, N> results{};
  Subscripts result = 0;
  EinsumFault fault = EinsumFault::none;

  constexpr Equation(std::string_view text, const std::array<int, N>& axes) {
    const std::size_t arrow = text.find("->");
    std::string_view rest = text.substr(0, arrow);
    for (std::size_t i = 0; i < N; ++i) {
      const std::size_t comma = rest.find(',');
      if ((comma == std::string_view::npos) != (i + 1 == N)) refuse(EinsumFault::operands);
      const std::string_view term = rest.substr(0, comma);
      const int unnamed = axes[i] - count_letters(term);
      if (unnamed < 0 || (unnamed > 0 && term.find("...") == std::string_view::npos)) refuse(EinsumFault::axes);
      if (fault != EinsumFault::none) return;
      operands[i] = read(term, unnamed);
      widest_ = unnamed > widest_ ? unnamed : widest_;
      rest = rest.substr(comma + 1);
    }
    if (arrow == std::string_view::npos) {
      imply_result();
    } else {
      read_result(text.substr(arrow + 2));
    }
    plan_steps();
  }

 private:
  constexpr void refuse(EinsumFault found) { fault = fault == EinsumFault::none ? found : fault; }

  static constexpr bool is_letter(char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); }

  constexpr int count_letters(std::string_view term) {
    const std::size_t dots = term.find("...");
    int count = 0;
    for (std::size_t i = 0; i < term.size(); i += i == dots ? 3 : 1) {
      if (i != dots && !is_letter(term[i]) && term[i] != ' ') refuse(EinsumFault::character);
      count += is_letter(term[i]) ? 1 : 0;
    }
    return count;
  }

  constexpr void append(Subscripts& all, char letter) {
    if (length_of(all) == max_axes) return refuse(EinsumFault::too_many);
    all = with_letter(all, letter);
  }

  constexpr Subscripts read(std::string_view term, int unnamed) {
    Subscripts all = 0;
    for (const char c : term) {
      if (is_letter(c)) append(all, c);
      while (c == '.' && unnamed > 0) append(all, static_cast<char>('0' + --unnamed));
    }
    return all;
  }

  [[nodiscard]] constexpr int uses(char letter, std::size_t from = 0) const {
    int count = 0;
    for (std::size_t i = from; i < N; ++i) count += count_of(operands[i], letter);
    return count;
  }

  constexpr void read_result(std::string_view term) {
    count_letters(term);
    result = read(term, widest_);
    for (int axis = 0; axis < length_of(result); ++axis) {
      if (uses(letter_at(result, axis)) == 0) refuse(EinsumFault::unknown);
      if (count_of(result, letter_at(result, axis)) > 1) refuse(EinsumFault::repeated);
    }
  }

  /// The ellipsis, then the letters that occur once, in alphabetical order.
  constexpr void imply_result() {
    result = ellipsis_of(widest_);
    for (char letter = 'A'; letter <= 'z'; ++letter)
      if (uses(letter) == 1) append(result, letter);
  }

  /// From left to right. A step keeps the letters that the result or a later operand has.
  constexpr void plan_steps() {
    results[0] = operands[0];
    for (std::size_t i = 1; i + 1 < N; ++i) {
      for (Subscripts each : {results[i - 1], operands[i]}) {
        for (; each != 0; each >>= 8U) {
          const char letter = letter_at(each, 0);
          if (count_of(results[i], letter) == 0 && count_of(result, letter) + uses(letter, i + 1) > 0)
            append(results[i], letter);
        }
      }
    }
    results[N - 1] = result;
  }

  int widest_ = 0;
};

}  // namespace tessera::detail
