#pragma once

#include <cstdint>
#include <optional>

#include <tessera/array/distribution.hpp>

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

}  // namespace tessera::detail
