#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/box_exchange.hpp>
#include <tessera/array/distribution.hpp>
#include <tessera/array/flat_parts.hpp>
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

/// Fetches this rank's boxes from the ranks of `group`.
inline void fetch_boxes(Communicator& communicator, const Group& group, const Call& call, const Array& source,
                        const Array& target) {
  List<Link> links(group.size());
  for (std::size_t i = 0; i < group.size(); ++i)
    links[i] = {supplied_box(source.distribution(), communicator.rank(), target.distribution(), group.ranks[i]),
                supplied_box(source.distribution(), group.ranks[i], target.distribution(), communicator.rank())};
  BoxExchange(source, target).run(communicator, group, call, links);
}

/// The conversion that always works: one exchange among the ranks of both meshes.
[[gnu::noinline]] inline ArrayPtr exchange_boxes(const Array& source, const Distribution& to, Collective kind,
                                                 std::string_view origin) {
  const MeshPtr both = joined(source.distribution().mesh, *to.mesh, origin);
  Communicator& communicator = communicator_of(*to.mesh, origin);
  ArrayPtr target = make_array(source.layout.with(to));
  if (both->has_self())
    fetch_boxes(communicator, both->group(), conversion_call(kind, origin, source.layout, to), source, *target);
  return target;
}

/// `whole`, cut as the shards of `split` are along mesh axis `k`.
[[gnu::noinline]] inline FlatParts parts_along(int k, const Array& whole, const Distribution& split) {
  const int axis = split.sbp[k].axis;
  Coordinate coordinate = split.mesh->coordinate();
  List<std::int64_t> cuts{0};
  for (int peer = 0; peer < split.mesh->shape()[k]; ++peer) {
    coordinate[static_cast<std::size_t>(k)] = peer;
    cuts.push_back(cuts.back() + split.box_at(coordinate).shape[axis]);
  }
  return {whole, axis, std::move(cuts)};
}

/// This rank's own part goes straight from the one shard to the other.
inline void all_to_all_along(int k, Communicator& communicator, const Group& group, const Call& call,
                             const Array& source, const Array& target) {
  const FlatParts sent = parts_along(k, source, target.distribution());
  const FlatParts received = parts_along(k, target, source.distribution());
  sent.pack(group.self);
  Payload payload = Payload::all_to_all(sent.data(), sent.parts(), received.data(), received.parts());
  payload.needs_own_part = false;
  communicator.run(group, call, std::move(payload));
  received.unpack(group.self);
  if (const std::optional<Box> own = intersect(source.box, target.box))
    source.elements().copy(own->shape, {target.data_at(*own), target.strides}, {source.data_at(*own), source.strides});
}

/// One step of a route: the collective `kind` along mesh axis `k`.
inline ArrayPtr take_step(const Array& source, const Distribution& to, int k, Collective kind,
                          std::string_view origin) {
  Communicator& communicator = communicator_of(*to.mesh, origin);
  ArrayPtr target = make_array(source.layout.with(to));
  if (!to.has_self()) return target;
  const Group& group = to.mesh->group(axis_bit(k));
  const Call call = conversion_call(kind, origin, source.layout, to);
  if (kind == Collective::all_reduce) {
    const Segment whole{source.data(), target->data(), source.count()};
    communicator.all_reduce(group, call, {&whole, 1});
  } else if (kind == Collective::all_gather) {
    all_gather_parts(communicator, group, call, source, parts_along(k, *target, source.distribution()));
  } else if (kind == Collective::reduce_scatter) {
    reduce_scatter_parts(communicator, group, call, parts_along(k, source, to), *target);
  } else if (kind == Collective::all_to_all) {
    all_to_all_along(k, communicator, group, call, source, *target);
  } else {
    fetch_boxes(communicator, {{communicator.rank()}}, call, source, *target);
  }
  return target;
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

/// The same global tensor under another distribution. It follows the route that the compiler has `planned`, and looks
/// for one only where types did not know the two SBPs.
inline ArrayPtr redistribute(ArrayPtr array, const Distribution& to, std::string_view origin,
                             const Route* planned = nullptr) {
  const Distribution from = array->distribution();
  if (from == to) return array;
  const bool is_planned = planned != nullptr && planned->from == from.sbp && planned->to == to.sbp;
  const Route route = is_planned ? *planned : find_route(from.sbp, to.sbp);
  if (from.mesh != to.mesh || route.steps == 0 || !boundaries_allow(route, from, to))
    return exchange_boxes(*array, to, Collective::exchange, origin);
  MeshSbp sbp = from.sbp;
  for (const int k : route) {
    sbp[k] = to.sbp[k];
    Distribution next = array->distribution().with_sbp(sbp);
    if (sbp[k].is_split() && !to.balanced(sbp[k].axis)) next.set_boundaries(sbp[k].axis, to.boundaries(sbp[k].axis));
    array = take_step(*array, next, k, route.collective(k), origin);
  }
  return array;
}

/// The same global tensor under another distribution and format. It is `array` itself if neither differs.
[[gnu::noinline]] inline ArrayPtr convert_array(ArrayPtr array, const Layout& to, std::string_view origin,
                                                const Route* planned = nullptr) {
  array = redistribute(std::move(array), to.distribution, origin, planned);
  if (*array->layout.order == *to.order) return array;
  ArrayPtr reordered = make_array(to);
  copy_shard(*reordered, *array);
  return reordered;
}

}  // namespace tessera::detail
