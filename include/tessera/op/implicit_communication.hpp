#pragma once

#include <cstddef>
#include <string_view>

#include <tessera/array/distribution.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/sbp/route.hpp>

namespace tessera {

/// What a `NoImplicitCommunication` lets through.
struct NoImplicitCommunicationOptions {
  /// Let ops reduce across a split inside, as batch norm, softmax, max and a mean loss do, or fetch halos across it.
  bool allow_reductions = false;
};

namespace detail {

/// Throws if it communicates. Balancing does not help an op whose axis is `shifted`, such as `cat`.
inline void refuse_conversion(std::string_view op, std::size_t operand, const Distribution& from,
                              const Distribution& to, bool shifted) {
  require(!communicates(from.sbp, to.sbp), op, ": converting operand ", operand, " from ", from.sbp, " to ", to.sbp,
          " communicates, which NoImplicitCommunication forbids. Write to_global<", to.sbp, ">(x) for it");
  for (int axis = 0; axis < from.shape.size(); ++axis) {
    if (from.splitting(axis) == 0 || to.splitting(axis) == 0 || from.same_boundaries(to, axis)) continue;
    fail(op, ": moving the boundaries of operand ", operand, " along axis ", axis, " from ",
         list_text(from.boundaries(axis)), " to ", list_text(to.boundaries(axis)),
         " communicates, which NoImplicitCommunication forbids. Write to_global<", MeshSbp{{}, to.sbp.mesh_axes},
         ">(x)", shifted ? "" : text(", or to_global<", to.sbp, ">(x, x.placement()) to balance every operand"));
  }
}

/// Throws if it communicates.
inline void refuse_reduction(std::string_view op, MeshSbp operand, AxisSet axes, std::string_view doing) {
  const AxisSet along = axes_splitting(operand, axes);
  if (along == 0) return;
  const MeshSbp given = operand;
  for (int k = 0; k < operand.mesh_axes; ++k)
    if (contains(along, k)) operand[k] = sbp::broadcast;
  fail(op, ": ", doing, " across ", given, " communicates, which NoImplicitCommunication forbids. Write to_global<",
       operand, ">(x) first, or give the guard {.allow_reductions = true}");
}

/// The checks are pointers, so that only a program which makes a guard compiles them.
struct TESSERA_VISIBLE CommunicationGuard {
  decltype(&refuse_conversion) check_conversion;
  decltype(&refuse_reduction) check_reduction;  ///< Null if reductions are allowed.
};

inline void check_conversion_allowed(std::string_view op, std::size_t operand, const Distribution& from,
                                     const Distribution& to, bool shifted) {
  if (const CommunicationGuard* guard = current<CommunicationGuard>())
    guard->check_conversion(op, operand, from, to, shifted);
}

inline void check_reduction_allowed(std::string_view op, const MeshSbp& operand, AxisSet axes,
                                    std::string_view doing = "reducing") {
  const CommunicationGuard* guard = current<CommunicationGuard>();
  if (guard != nullptr && guard->check_reduction != nullptr) guard->check_reduction(op, operand, axes, doing);
}

}  // namespace detail

/// While one lives, an op on this rank that would communicate throws instead, and names the `to_global` to write. It
/// throws on any number of ranks, one too. `to_global`, `comm::` and optimizers are explicit, and go ahead.
class [[nodiscard]] NoImplicitCommunication {
 public:
  /// Guards nest, and the innermost decides.
  explicit NoImplicitCommunication(const NoImplicitCommunicationOptions& options = {})
      : guard_{&detail::refuse_conversion, options.allow_reductions ? nullptr : &detail::refuse_reduction} {}

 private:
  detail::CommunicationGuard guard_;
  detail::Current<detail::CommunicationGuard> current_{guard_};
};

}  // namespace tessera
