#pragma once

#include <algorithm>
#include <cstdint>

#include <tessera/array/distribution.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/shape.hpp>

namespace tessera::detail {

/// Tensors travel to and from files in pieces of at most this many elements, which bounds the memory on the way.
inline constexpr std::int64_t piece_elements = std::int64_t{1} << 20;

inline Dims row_major_order(int axes) {
  Dims order;
  for (int axis = 0; axis < axes; ++axis) order.push_back(axis);
  return order;
}

/// Cuts `box` into pieces that follow one another when its axes lie in `order`, outermost first.
inline void for_each_piece(const Box& box, const Dims& order, FunctionRef<void(const Box&)> visit, int level = 0) {
  const std::int64_t count = box.shape.product();
  if (count == 0) return;
  if (count <= piece_elements) return visit(box);
  const std::int64_t axis = order[level];
  const std::int64_t step = std::max<std::int64_t>(1, piece_elements / (count / box.shape[axis]));
  for (std::int64_t done = 0; done < box.shape[axis]; done += step) {
    Box part = box;
    part.offset[axis] += done;
    part.shape[axis] = std::min(step, box.shape[axis] - done);
    for_each_piece(part, order, visit, level + 1);
  }
}

}  // namespace tessera::detail
