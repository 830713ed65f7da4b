#pragma once

#include <cstdint>

namespace tessera::detail {

/// The first way in which a class departs from the protocol of ops, or a call from the op.
enum class OpFault : std::uint8_t { none, name, forward, signatures, shape, backward, one_result, operands };

/// Stands in for the `Inference` of such an op, so that one sentence is all that the compiler says.
template <OpFault Fault, class First = void, class... Rest>
struct FaultyOp {
  using Result = First;

  static constexpr bool accepts() {
    static_assert(Fault != OpFault::name, "This op has no name. Declare static constexpr std::string_view name.");
    static_assert(
        Fault != OpFault::forward,
        "This op has no forward of the right form. Declare one, not a template: void forward(const "
        "OpContext&, Result&, const Operand&...), with Shard types, or a std::tuple of them for several results.");
    static_assert(Fault != OpFault::signatures,
                  "This op has no signatures for its operands. Declare static constexpr Signatures<N> signatures(), "
                  "where forward takes N operands, or Signatures<N, R> for R results.");
    static_assert(Fault != OpFault::shape,
                  "This op has no shape rule for its operands. Declare Shape<N> shape(const Shape<Ni>&...), with the "
                  "axes of the shards that forward takes. For several results, return a std::tuple of shapes.");
    static_assert(Fault != OpFault::backward,
                  "This op's backward does not match its forward. Declare backward(const OpContext&, const Result&, "
                  "Operand&...) with the same shard types.");
    static_assert(Fault != OpFault::one_result,
                  "An op with several results cannot reshape or shift an axis. Write an op for each result.");
    static_assert(Fault != OpFault::operands, "This op takes another number of operands. See its forward.");
    return false;
  }
};

}  // namespace tessera::detail
