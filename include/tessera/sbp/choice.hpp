#pragma once

#include <array>
#include <cstddef>

#include <tessera/sbp/collective.hpp>
#include <tessera/sbp/sbp.hpp>
#include <tessera/sbp/signatures.hpp>

namespace tessera::detail {

constexpr int cost_of(Collective collective) {
  switch (collective) {
    case Collective::none: return 0;
    case Collective::all_to_all: return 1;
    case Collective::all_reduce: return 4;
    default: return 2;
  }
}

template <std::size_t Arity, std::size_t Results>
constexpr AxisSbp result_of(const Signature<Arity, Results>& signature, [[maybe_unused]] std::size_t index) {
  if constexpr (Results == 1) {
    return signature.result;
  } else {
    return signature.result[index];
  }
}

/// Conversions never make a split tensor partial, and they add a partial sum or a split only beside one that is there.
template <std::size_t Arity, std::size_t Results>
constexpr bool is_allowed(const Signature<Arity, Results>& signature, const std::array<AxisSbp, Arity>& given) {
  bool any_split = false;
  bool any_partial = false;
  for (const AxisSbp each : given) {
    any_split = any_split || each.is_split();
    any_partial = any_partial || each.is_partial();
  }
  for (std::size_t i = 0; i < Arity; ++i) {
    const AxisSbp wanted = signature.operands[i];
    if (wanted.is_partial() && (given[i].is_split() || !any_partial)) return false;
    if (wanted.is_split() && !any_split) return false;
  }
  for (std::size_t r = 0; r < Results; ++r)
    if (!any_split && result_of(signature, r).is_split()) return false;
  return true;
}

/// Lower is better. First of all a batch stays where it is: by cost alone, activations would move where a weight should
/// be gathered. Then comes the cost, which counts the reduction still owed by a partial result; then the conversions.
template <std::size_t Arity, std::size_t Results>
constexpr std::array<int, 3> penalty(const Signature<Arity, Results>& signature,
                                     const std::array<AxisSbp, Arity>& given, AxisSet kept) {
  int cost = 0;
  int conversions = 0;
  for (std::size_t i = 0; i < Arity; ++i) {
    cost += cost_of(collective_between(given[i], signature.operands[i]));
    conversions += given[i] != signature.operands[i] ? 1 : 0;
  }
  for (std::size_t r = 0; r < Results; ++r)
    if (cost > 0 && result_of(signature, r).is_partial()) cost += 2;
  const bool moves_batch = given[0].is_split() && contains(kept, given[0].axis) && signature.operands[0] != given[0];
  return {moves_batch ? 1 : 0, cost, conversions};
}

/// The signature that an op runs under along one mesh axis. Ties go to the first listed, and all-`Broadcast` is last.
template <std::size_t Arity, std::size_t Results>
constexpr Signature<Arity, Results> choose(const Signatures<Arity, Results>& signatures,
                                           const std::array<AxisSbp, Arity>& given) {
  Signature<Arity, Results> best;
  const AxisSet kept = signatures.kept_split();
  for (const Signature<Arity, Results>* each = signatures.end(); each != signatures.begin();) {
    --each;
    if (is_allowed(*each, given) && penalty(*each, given, kept) <= penalty(best, given, kept)) best = *each;
  }
  return best;
}

/// The SBPs that an op's operands are converted to, and those of its results.
template <std::size_t Arity, std::size_t Results>
struct Choice {
  std::array<MeshSbp, Arity> operands{};
  std::array<MeshSbp, Results> results{};
};

/// Chooses for each mesh axis on its own. Beside a `Local` operand nothing is converted, and the result is `Local`.
template <std::size_t Arity, std::size_t Results>
constexpr Choice<Arity, Results> choose(const Signatures<Arity, Results>& signatures,
                                        const std::array<MeshSbp, Arity>& given) {
  Choice<Arity, Results> choice{given, {}};
  for (const MeshSbp& each : given)
    if (each.is_local()) return choice;
  for (MeshSbp& result : choice.results) result = given[0];
  for (int k = 0; k < given[0].mesh_axes; ++k) {
    std::array<AxisSbp, Arity> along{};
    for (std::size_t i = 0; i < Arity; ++i) along[i] = given[i][k];
    const Signature<Arity, Results> signature = choose(signatures, along);
    for (std::size_t i = 0; i < Arity; ++i) choice.operands[i][k] = signature.operands[i];
    for (std::size_t r = 0; r < Results; ++r) choice.results[r][k] = result_of(signature, r);
  }
  return choice;
}

}  // namespace tessera::detail
