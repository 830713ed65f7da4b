#pragma once

#include <cstdint>

#include <tessera/array/array.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/sbp/sbp.hpp>

// ZeRO-1 is no more than this layout: the all-reduce of a gradient is a reduce-scatter into it and an all-gather out of
// it, and the update happens between the two.

namespace tessera::detail {

/// A parameter's layout with its replicas divided among their ranks. Each such mesh axis splits the tensor axis that
/// it divides most evenly, the outermost in memory among equals. With none left to split, as for a scalar, it stays.
inline Layout divided_layout(const Layout& parameter) {
  const Distribution& where = parameter.distribution;
  MeshSbp sbp = where.sbp;
  Dims longest = where.shape;  // Of the parts so far.
  for (int k = 0; k < sbp.mesh_axes; ++k) {
    const std::int64_t ranks = where.mesh->shape()[k];
    if (!sbp[k].is_broadcast() || ranks == 1) continue;
    double least = 1;
    for (const std::int64_t each : *parameter.order) {
      const int axis = static_cast<int>(each);
      if (where.splitting(axis) != 0 || longest[axis] == 0) continue;
      const double share = static_cast<double>(ceil_div(longest[axis], ranks)) / static_cast<double>(longest[axis]);
      if (share >= least) continue;
      least = share;
      sbp[k] = sbp::split(axis);
    }
    if (sbp[k].is_split()) longest[sbp[k].axis] = ceil_div(longest[sbp[k].axis], ranks);
  }
  return parameter.with_sbp(sbp);
}

}  // namespace tessera::detail
