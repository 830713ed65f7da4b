#pragma once

#include <array>
#include <cstddef>

#include <tessera/sbp/collective.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera::detail {

/// How to convert between two SBPs of one mesh: one mesh axis at a time, in the order given.
struct Route {
  bool found = false;  ///< If not, no order is valid, and the conversion is a box exchange over the whole mesh.
  int steps = 0;
  std::array<int, max_mesh_axes> mesh_axes{};

  [[nodiscard]] constexpr const int* begin() const { return mesh_axes.data(); }
  [[nodiscard]] constexpr const int* end() const { return mesh_axes.data() + steps; }
};

/// Splits nest in the order of the mesh axes. So mesh axis `k` can change on its own exactly when no later mesh axis
/// splits a tensor axis that it splits before or after.
constexpr bool can_step(const MeshSbp& now, int k, AxisSbp to) {
  for (int later = k + 1; later < now.mesh_axes; ++later)
    if (now[later].is_split() && (now[k] == now[later] || to == now[later])) return false;
  return true;
}

/// Steps that shrink the shard go first and steps that grow it last, so that collectives move the least data.
constexpr int shard_growth(AxisSbp from, AxisSbp to) {
  if (from.is_split() && to.is_partial()) return 2;
  return static_cast<int>(from.is_split()) - static_cast<int>(to.is_split());
}

constexpr Route find_route(const MeshSbp& now, const MeshSbp& to, Route so_far = {}) {
  if (now == to) {
    so_far.found = true;
    return so_far;
  }
  for (int growth = -1; growth <= 2; ++growth) {
    for (int k = 0; k < now.mesh_axes; ++k) {
      if (now[k] == to[k] || shard_growth(now[k], to[k]) != growth || !can_step(now, k, to[k])) continue;
      MeshSbp next = now;
      next[k] = to[k];
      Route longer = so_far;
      longer.mesh_axes[static_cast<std::size_t>(longer.steps++)] = k;
      if (const Route route = find_route(next, to, longer); route.found) return route;
    }
  }
  return {};
}

/// Whether the conversion sends anything, given balanced boundaries.
constexpr bool communicates(const MeshSbp& from, const MeshSbp& to) {
  const Route route = find_route(from, to);
  for (const int k : route)
    if (collective_between(from[k], to[k]) != Collective::none) return true;
  return !route.found;
}

}  // namespace tessera::detail
