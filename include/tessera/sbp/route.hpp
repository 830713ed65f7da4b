#pragma once

#include <array>
#include <cstddef>

#include <tessera/sbp/collective.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera::detail {

/// How to convert between two SBPs of one mesh: one mesh axis at a time, in the order given.
struct Route {
  MeshSbp from{};
  MeshSbp to{};
  bool found = false;  ///< If not, no order is valid, and the conversion is a box exchange over the whole mesh.
  int steps = 0;
  std::array<int, max_mesh_axes> mesh_axes{};
  std::array<Collective, max_mesh_axes> along{};  ///< The collective of the step along each mesh axis.

  [[nodiscard]] constexpr Collective collective(int mesh_axis) const {
    return along[static_cast<std::size_t>(mesh_axis)];
  }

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

/// Adds the steps from `now` on, and says whether they lead to the route's end.
constexpr bool extend_route(Route& route, const MeshSbp& now) {
  const MeshSbp& to = route.to;
  if (now == to) return true;
  for (int growth = -1; growth <= 2; ++growth) {
    for (int k = 0; k < now.mesh_axes; ++k) {
      if (now[k] == to[k] || shard_growth(now[k], to[k]) != growth || !can_step(now, k, to[k])) continue;
      MeshSbp next = now;
      next[k] = to[k];
      route.mesh_axes[static_cast<std::size_t>(route.steps++)] = k;
      if (extend_route(route, next)) return true;
      --route.steps;
    }
  }
  return false;
}

constexpr Route find_route(const MeshSbp& from, const MeshSbp& to) {
  Route route{from, to};
  route.found = from.mesh_axes == to.mesh_axes && extend_route(route, from);
  for (const int k : route) route.along[static_cast<std::size_t>(k)] = collective_between(from[k], to[k]);
  return route;
}

/// Whether the conversion sends anything, given balanced boundaries.
constexpr bool communicates(const MeshSbp& from, const MeshSbp& to) {
  const Route route = find_route(from, to);
  for (const int k : route)
    if (route.collective(k) != Collective::none) return true;
  return !route.found;
}

}  // namespace tessera::detail
