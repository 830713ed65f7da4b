#pragma once

#include <array>
#include <cstddef>
#include <initializer_list>
#include <type_traits>

#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera {

/// One way to run an op along one mesh axis: with these operands, the local results form this result.
///
/// The axes that a signature splits are cut at matching boundaries. Their extents are equal, or multiples of the least
/// of them, in which case the boundaries are the same multiples.
template <std::size_t Arity, std::size_t Results = 1>
struct Signature {
  /// One SBP, or for an op with several results one for each.
  using Result = std::conditional_t<Results == 1, AxisSbp, std::array<AxisSbp, Results>>;

  std::array<AxisSbp, Arity> operands{};  ///< In the order of `forward`.
  Result result{};                        ///< What the ranks' results form together.
};

/// An op's signatures, in order of preference. All-`Broadcast` is always legal and is not listed.
template <std::size_t Arity, std::size_t Results = 1>
class Signatures {
  using Entry = Signature<Arity, Results>;

 public:
  /// None: every operand is made `Broadcast`.
  constexpr Signatures() = default;
  /// Each is `{{operands...}, result}`, or `{{operands...}, {results...}}`.
  constexpr Signatures(std::initializer_list<Entry> list) {
    for (const Entry& signature : list) add(signature.operands, signature.result);
  }

  /// Appends one. There is room for twice `max_axes`.
  constexpr Signatures& add(const std::array<AxisSbp, Arity>& operands, const typename Entry::Result& result) {
    require(size_ < list_.size(), "an op lists at most ", list_.size(), " signatures");
    list_[size_++] = {operands, result};
    return *this;
  }

  /// A first operand that is split along one of these `axes` stays so, even if moving it would look cheaper than
  /// gathering a weight. By default that holds for axis 0, the batch.
  constexpr Signatures& keep_split(unsigned axes) {
    kept_ = axes;
    return *this;
  }
  /// Those axes.
  [[nodiscard]] constexpr unsigned kept_split() const { return kept_; }

  ///@{
  /// In the order that they were added.
  [[nodiscard]] constexpr const Entry* begin() const { return list_.data(); }
  [[nodiscard]] constexpr const Entry* end() const { return list_.data() + size_; }
  ///@}

 private:
  std::array<Entry, 2 * max_axes> list_{};
  std::size_t size_ = 0;
  unsigned kept_ = 1;
};

/// The signatures of an op that works element by element on operands with `axes` axes each. Axes line up from the
/// back, as in NumPy, and an operand that lacks the split axis is used whole.
template <std::size_t Arity>
constexpr Signatures<Arity> elementwise_signatures(const std::array<int, Arity>& axes) {
  int result_axes = 0;
  for (const int count : axes) result_axes = count > result_axes ? count : result_axes;
  Signatures<Arity> signatures;
  for (int axis = 0; axis < result_axes; ++axis) {
    std::array<AxisSbp, Arity> operands{};
    for (std::size_t i = 0; i < Arity; ++i)
      if (const int own = axis - (result_axes - axes[i]); own >= 0) operands[i] = sbp::split(own);
    signatures.add(operands, sbp::split(axis));
  }
  return signatures;
}

namespace kit {

/// For an op on one operand that is linear in it, and keeps a split of any of its first `axes` axes.
constexpr Signatures<1> linear_signatures(int axes) {
  return elementwise_signatures<1>({axes}).add({sbp::partial_sum}, sbp::partial_sum);
}

/// The same signatures for an op with fewer operands, such as one without its bias.
template <std::size_t Arity, std::size_t Full>
constexpr Signatures<Arity> first_operands(const Signatures<Full>& full) {
  Signatures<Arity> signatures;
  for (const Signature<Full>& signature : full) {
    std::array<AxisSbp, Arity> operands{};
    for (std::size_t i = 0; i < Arity; ++i) operands[i] = signature.operands[i];
    signatures.add(operands, signature.result);
  }
  return signatures.keep_split(full.kept_split());
}

}  // namespace kit
}  // namespace tessera
