#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/box_exchange.hpp>
#include <tessera/array/distribution.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/list.hpp>
#include <tessera/sbp/collective.hpp>
#include <tessera/sbp/route.hpp>

namespace tessera::detail {

/// The box that rank `sender` gives to rank `receiver`, if any.
///
/// A receiver needs its part of every summand, from one replica: its own if it has one. On one mesh, a target that is
/// partial along a mesh axis lets each coordinate keep what it has; on another mesh, coordinate 0 takes all.
inline std::optional<Box> supplied_box(const Distribution& from, int sender, const Distribution& to, int receiver) {
  const int source_position = from.mesh->position_of(sender);
  const int target_position = to.mesh->position_of(receiver);
  if (source_position < 0 || target_position < 0) return std::nullopt;
  const Coordinate source = from.mesh->coordinate_at(source_position);
  const Coordinate target = to.mesh->coordinate_at(target_position);

  const AxisSet replicas = broadcast_axes(from.sbp);
  const AxisSet kept = from.mesh == to.mesh ? partial_axes(to.sbp) & ~replicas : 0;
  const int own_position = from.mesh->position_of(receiver);
  const std::int64_t replica = own_position >= 0
                                   ? from.mesh->index_along(from.mesh->coordinate_at(own_position), replicas)
                                   : target_position % from.mesh->size_along(replicas);
  const bool supplies = from.mesh->index_along(source, replicas) == replica &&
                        to.mesh->index_along(source, kept) == to.mesh->index_along(target, kept) &&
                        to.mesh->index_along(target, partial_axes(to.sbp) & ~kept) == 0;
  return supplies ? intersect(from.box_at(source), to.box_at(target)) : std::nullopt;
}

inline Call conversion_call(Collective kind, std::string_view origin, const Layout& from, const Distribution& to) {
  std::uint64_t layout = to.hash(from.distribution.hash(0));
  for (const std::int64_t axis : *from.order) layout = hash_combine(layout, axis);
  return {kind, origin, from.elements, to.shape, ReduceOp::sum, from.distribution.sbp, to.sbp, layout};
}

/// One collective of the given kind within `group`, which is null on a rank that has no part in it.
inline ArrayPtr run_collective(const Array& source, const Distribution& to, Collective kind, const Group* group,
                               std::string_view origin) {
  Communicator& communicator = communicator_of(*to.mesh, origin);
  ArrayPtr target = make_array(source.layout.with(to));
  if (group == nullptr) return target;
  const Call call = conversion_call(kind, origin, source.layout, to);
  if (kind == Collective::all_reduce) {
    const Segment whole{source.data(), target->data(), source.count()};
    communicator.all_reduce(*group, call, {&whole, 1});
    return target;
  }
  const Group alone{{communicator.rank()}};
  const Group& peers = kind == Collective::none ? alone : *group;
  List<Link> links(peers.size());
  for (std::size_t i = 0; i < peers.size(); ++i)
    links[i] = {supplied_box(source.distribution(), communicator.rank(), to, peers.ranks[i]),
                supplied_box(source.distribution(), peers.ranks[i], to, communicator.rank())};
  BoxExchange(source, *target).run(communicator, peers, call, links);
  return target;
}

/// The conversion that always works: one exchange among the ranks of both meshes.
[[gnu::noinline]] inline ArrayPtr exchange_boxes(const Array& source, const Distribution& to, Collective kind,
                                                 std::string_view origin) {
  const MeshPtr both = joined(source.distribution().mesh, *to.mesh, origin);
  return run_collective(source, to, kind, both->has_self() ? &both->group() : nullptr, origin);
}

/// Whether the route's steps keep each rank's data within the groups that they run in. Nested balanced boundaries do.
inline bool boundaries_allow(const Route& route, const Distribution& from, const Distribution& to) {
  if (from.sbp.mesh_axes == 1) return true;
  AxisSet stepping = 0;
  for (const int k : route) stepping |= axis_bit(k);
  for (int axis = 0; axis < from.shape.size(); ++axis) {
    const AxisSet splitting = from.splitting(axis) | to.splitting(axis);
    const bool nested = (splitting & (splitting - 1)) != 0;
    const bool allowed = (splitting & stepping) == 0 ? from.same_boundaries(to, axis)
                                                     : !nested || (from.balanced(axis) && to.balanced(axis));
    if (!allowed) return false;
  }
  return true;
}

/// The same global tensor under another distribution, by the route that `find_route` gives for the two SBPs.
inline ArrayPtr redistribute(ArrayPtr array, const Distribution& to, std::string_view origin) {
  const Distribution from = array->distribution();
  if (from == to) return array;
  const Route route = from.mesh == to.mesh ? find_route(from.sbp, to.sbp) : Route{};
  if (route.steps == 0 || !boundaries_allow(route, from, to))
    return exchange_boxes(*array, to, Collective::exchange, origin);
  MeshSbp sbp = from.sbp;
  for (const int k : route) {
    sbp[k] = to.sbp[k];
    Distribution next = array->distribution().with_sbp(sbp);
    if (sbp[k].is_split() && !to.balanced(sbp[k].axis)) next.set_boundaries(sbp[k].axis, to.boundaries(sbp[k].axis));
    const Group* group = to.has_self() ? &to.mesh->group(axis_bit(k)) : nullptr;
    array = run_collective(*array, next, collective_between(from.sbp[k], to.sbp[k]), group, origin);
  }
  return array;
}

/// The same global tensor under another distribution and format. It is `array` itself if neither differs.
[[gnu::noinline]] inline ArrayPtr convert_array(ArrayPtr array, const Layout& to, std::string_view origin) {
  array = redistribute(std::move(array), to.distribution, origin);
  if (*array->layout.order == *to.order) return array;
  ArrayPtr reordered = make_array(to);
  copy_shard(*reordered, *array);
  return reordered;
}

}  // namespace tessera::detail
