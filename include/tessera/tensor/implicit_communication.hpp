#pragma once

#include <cstddef>
#include <string_view>

#include <tessera/core/error.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/sbp/route.hpp>
#include <tessera/tensor/distribution.hpp>

namespace tessera {

/// What a `NoImplicitCommunication` lets through.
struct NoImplicitCommunicationOptions {
  /// Let ops reduce across a split inside, as batch norm, softmax, max and a mean loss do.
  bool allow_reductions = false;
};

/// While one lives, an op on this rank that would communicate throws instead, and names the `to_global` to write. It
/// throws on any number of ranks, one too. `to_global`, `comm::` and optimizers are explicit, and go ahead.
class [[nodiscard]] NoImplicitCommunication {
 public:
  /// Guards nest, and the innermost decides.
  explicit NoImplicitCommunication(const NoImplicitCommunicationOptions& options = {}) : options_(options) {}

 private:
  NoImplicitCommunicationOptions options_;
  detail::Current<NoImplicitCommunicationOptions> current_{options_};
};

namespace detail {

/// Balancing does not help an op whose axis is `shifted`, such as `cat`.
[[gnu::noinline]] inline void check_conversion_allowed(std::string_view op, std::size_t operand,
                                                       const Distribution& from, const Distribution& to, bool shifted) {
  if (current<NoImplicitCommunicationOptions>() == nullptr) return;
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

[[gnu::noinline]] inline void check_reduction_allowed(std::string_view op, MeshSbp operand, AxisSet axes) {
  const NoImplicitCommunicationOptions* guard = current<NoImplicitCommunicationOptions>();
  const AxisSet along = axes_splitting(operand, axes);
  if (guard == nullptr || guard->allow_reductions || along == 0) return;
  const MeshSbp given = operand;
  for (int k = 0; k < operand.mesh_axes; ++k)
    if (contains(along, k)) operand[k] = sbp::broadcast;
  fail(op, ": reducing across ", given, " communicates, which NoImplicitCommunication forbids. Write to_global<",
       operand, ">(x) first, or give the guard {.allow_reductions = true}");
}

}  // namespace detail
}  // namespace tessera
