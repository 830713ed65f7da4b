#pragma once

#include <cstdint>
#include <string_view>

#include <tessera/tensor/op.hpp>

// What the ops that pick elements along an axis share.

namespace tessera::detail {

/// The lines along one axis of a dense shard, numbered in the order of memory.
struct Lines {
  std::int64_t count = 1;
  std::int64_t length;
  std::int64_t stride;

  template <class S>
  Lines(const S& shard, int axis) : length(shard.shape()[axis]), stride(shard.strides()[axis]) {
    for (int other = 0; other < S::axes; ++other)
      if (other != axis) count *= shard.shape()[other];
  }

  /// The offset of a line's first element.
  [[nodiscard]] TESSERA_HOST_DEVICE std::int64_t start(std::int64_t line) const {
    return line / stride * length * stride + line % stride;
  }
};

/// Picking along the axis `picked` of an operand with `axes` axes, by an index whose axes line up with the operand's or
/// which is a vector. Where that axis itself is split, each rank picks what it holds and leaves zeros elsewhere.
template <class T>
constexpr Signatures<2> picking_signatures(int axes, int picked, bool index_is_vector) {
  using sbp::split, sbp::broadcast, sbp::partial_sum;
  Signatures<2> list;
  for (int axis = 0; axis < axes; ++axis)
    if (axis != picked) list.add({split(axis), index_is_vector ? broadcast : split(axis)}, split(axis));
  list.add({broadcast, split(index_is_vector ? 0 : picked)}, split(picked));
  if (Summable<T>) list.add({split(picked), broadcast}, partial_sum).add({partial_sum, broadcast}, partial_sum);
  return list;
}

inline void check_index(std::string_view op, std::int64_t index, int axis, const Dims& shape) {
  require(index >= 0 && index < shape[axis], op, ": index ", index, " is out of range for axis ", axis, " of ", shape,
          ". Give 0 or more, and less than ", shape[axis]);
}

}  // namespace tessera::detail
