#pragma once

#include <cstdint>
#include <optional>

#include <tessera/array/array.hpp>
#include <tessera/array/distribution.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>

namespace tessera::detail {

/// A block of the source, and the offset at which it lands in the target. Both are global.
struct Piece {
  Box from;
  Dims to;
  AxisSet reversed = 0;

  [[nodiscard]] Box landing() const { return {to, from.shape}; }
  [[nodiscard]] Piece inverse() const { return {landing(), from.offset, reversed}; }

  /// The part of it that starts within `source`.
  [[nodiscard]] std::optional<Piece> taken_from(const Box& source) const {
    const std::optional<Box> part = intersect(from, source);
    if (!part) return std::nullopt;
    Piece cut{*part, to, reversed};
    for (int axis = 0; axis < to.size(); ++axis) {
      const std::int64_t skipped = part->offset[axis] - from.offset[axis];
      cut.to[axis] += contains(reversed, axis) ? from.shape[axis] - skipped - part->shape[axis] : skipped;
    }
    return cut;
  }
};

inline std::int64_t element_count(const List<Piece>& pieces) {
  std::int64_t sum = 0;
  for (const Piece& piece : pieces) sum += piece.from.shape.product();
  return sum;
}

/// Calls `visit(piece, view)` with each piece's place in a message, where they lie end to end as `layout` orders.
inline void for_each_packed(const List<Piece>& pieces, void* message, const Layout& layout,
                            FunctionRef<void(const Piece&, const View<void*>&)> visit) {
  for (const Piece& piece : pieces) {
    visit(piece, {message, dense_strides(piece.from.shape, *layout.order)});
    message = layout.elements->advance(message, piece.from.shape.product());
  }
}

}  // namespace tessera::detail
