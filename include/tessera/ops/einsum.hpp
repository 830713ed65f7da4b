#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include <tessera/ops/detail/contraction.hpp>
#include <tessera/ops/detail/subscripts.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// A string as a template argument.
template <std::size_t N>
struct EinsumText {
  std::array<char, N> letters{};

  constexpr EinsumText(const char (&text)[N]) {  // NOLINT(modernize-avoid-c-arrays): it counts a literal.
    for (std::size_t i = 0; i < N; ++i) letters[i] = text[i];
  }
  /// nvcc hands the argument to the host's compiler in this form.
  constexpr explicit EinsumText(const std::array<char, N>& given) : letters(given) {}
};

template <EinsumText Text, int... Axes>
inline constexpr Equation<sizeof...(Axes)> equation_of{{Text.letters.data(), Text.letters.size() - 1}, {Axes...}};

template <EinsumFault Fault>
constexpr bool check_equation() {
  using enum EinsumFault;
  static_assert(
      Fault != character,
      "This einsum string has a stray character. Use letters, commas, one -> and at most one ... in each term.");
  static_assert(
      Fault != operands,
      "This einsum string has another number of terms than there are tensors. Give one for each, with commas between.");
  static_assert(Fault != axes,
                "An einsum term does not fit its tensor. Give one letter for each axis, or ... for the rest.");
  static_assert(Fault != unknown,
                "The result of this einsum has a letter that no operand has. Use only the operands' letters after ->.");
  static_assert(Fault != repeated, "The result of this einsum has a letter twice. Name each of its axes once.");
  static_assert(Fault != too_many,
                "This einsum would make a tensor of more than 8 axes. Flatten some, or reorder the operands.");
  return Fault == none;
}

template <class X, Subscripts Out, Subscripts... In>
using ContractionFor = Contraction<typename X::Device, typename X::Dtype, Out, In...>;

/// Joins the result so far with the operands from `Step` on.
template <const auto& Given, std::size_t Step, class A, class B, class... Rest>
auto contract_from(const A& a, const B& b, const Rest&... rest) {
  const auto joined =
      apply(ContractionFor<A, Given.results[Step], Given.results[Step - 1], Given.operands[Step]>{}, a, b);
  if constexpr (sizeof...(Rest) == 0) {
    return joined;
  } else {
    return contract_from<Given, Step + 1>(joined, rest...);
  }
}

}  // namespace detail

/// Sums of products of floating-point tensors, in Einstein's notation as PyTorch reads it:
/// `einsum<"bhqd,bhkd->bhqk">(q, k)`. Letters that the result lacks are summed over, `...` stands for further axes, and
/// extents of 1 broadcast. Three or more operands are joined from left to right.
///
/// The compiler reads the string. Any letter may be split, unless an operand has it twice: the result is then split
/// along that letter, or a partial sum if it lacks it.
template <detail::EinsumText Text, AnyTensor X, AnyTensor... Xs>
auto einsum(const X& first, const Xs&... others) {
  constexpr auto equation = detail::equation_of<Text, X::axes, Xs::axes...>;
  if constexpr (!detail::check_equation<equation.fault>()) {
    return first;
  } else if constexpr (sizeof...(Xs) == 0) {
    return apply(detail::ContractionFor<X, equation.result, equation.operands[0]>{}, first);
  } else {
    return detail::contract_from<detail::equation_of<Text, X::axes, Xs::axes...>, 1>(first, others...);
  }
}

}  // namespace tessera
