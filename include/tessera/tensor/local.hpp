#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include <tessera/array/redistribute.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/device/cpu/policy.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>

// The ways between `Local` tensors and global ones.

namespace tessera {

/// For `to_global` of a `Local` tensor.
struct ToGlobalOptions {
  /// Along broadcast mesh axes, give every rank the first rank's data. Without it, the copies must be equal already.
  bool sync_data = true;
  /// Make shapes that do not fit together an error on every rank. With both options off nothing is sent, so every rank
  /// must bring the same shape, and all or none must require a gradient.
  bool check_meta = true;
  /// Never share the argument's memory.
  bool copy = false;
};

namespace detail {

/// What the ranks bring to `to_global`.
struct Contributions {
  List<Dims> shapes;      ///< By rank.
  bool recorded = false;  ///< Whether any rank of the placement wants a gradient.
};

/// All ranks of the world take part, since those outside a placement must learn the global shape too.
template <class = OnDemand>
Contributions gather_contributions(const Variable& local, const Distribution& to) {
  Communicator& communicator = communicator_of(*to.mesh, "to_global");
  const Dims& shape = local.array->shape();
  Call call = conversion_call(Collective::metadata, "to_global", local.array->layout, to)
                  .carried_by(elements_of<Cpu, std::int64_t>);
  call.shape = Dims::filled(shape.size(), any_extent);
  List<std::int64_t> mine;
  for (const std::int64_t extent : shape) mine.push_back(extent);
  mine.push_back(local.is_recorded() && to.has_self() ? 1 : 0);
  List<std::int64_t> all(static_cast<std::size_t>(communicator.ranks()) * mine.size());
  communicator.all_gather(communicator.world()->group(), call, mine.data(), all.data(), std::ssize(mine));
  Contributions found;
  for (const std::int64_t* next = all.begin(); next != all.end();) {
    Dims& theirs = found.shapes.push_back({});
    while (theirs.size() < shape.size()) theirs.push_back(*next++);
    found.recorded = *next++ != 0 || found.recorded;
  }
  return found;
}

/// Sets the global shape and the boundaries of `to` from the shapes of its shards, by rank.
inline void assemble(Distribution& to, const List<Dims>& shapes) {
  const Mesh& mesh = *to.mesh;
  const auto shape_at = [&](int position) { return shapes[static_cast<std::size_t>(mesh.rank_at(position))]; };
  for (int axis = 0; axis < to.shape.size(); ++axis) {
    const AxisSet along = to.splitting(axis);
    List<int> first_holder(static_cast<std::size_t>(mesh.size_along(along)), -1);
    for (int position = 0; position < mesh.size(); ++position) {
      int& holder = first_holder[static_cast<std::size_t>(mesh.index_along(mesh.coordinate_at(position), along))];
      if (holder < 0) holder = position;
      require(shape_at(holder)[axis] == shape_at(position)[axis], "to_global: under ", to.sbp, ", ranks ",
              mesh.rank_at(holder), " and ", mesh.rank_at(position), " must agree along axis ", axis,
              ", but they bring ", shape_at(holder), " and ", shape_at(position));
    }
    Boundaries cuts{0};
    for (const int holder : first_holder) cuts.push_back(cuts.back() + shape_at(holder)[axis]);
    to.shape[axis] = cuts.back();
    if (along != 0) to.set_boundaries(axis, std::move(cuts));
  }
}

/// The ranks of `mesh` at coordinate 0 of the mesh axes `along`, as a mesh whose extents along those are 1.
inline MeshPtr first_ranks(const Mesh& mesh, AxisSet along) {
  Dims shape = mesh.shape();
  for (int k = 0; k < shape.size(); ++k)
    if (contains(along, k)) shape[k] = 1;
  std::vector<int> ranks;
  for (int position = 0; position < mesh.size(); ++position)
    if (mesh.index_along(mesh.coordinate_at(position), along) == 0) ranks.push_back(mesh.rank_at(position));
  return communicator_of(mesh, "to_global").mesh(shape, std::move(ranks));
}

/// A rank's shard under another name. A rank that holds nothing on either side gets zeros.
inline ArrayPtr relabel(const Array& array, const Layout& as) {
  const bool held = array.distribution().has_self() && as.distribution.has_self();
  return held ? make_array(as, array.storage) : zero_array(as);
}

/// Fills every replica of `to` with the shard that the first rank among those replicas has in `from`.
inline void broadcast_first_replica(const Array& from, const Array& to, std::string_view origin) {
  const Distribution& where = to.distribution();
  if (!where.has_self()) return;
  communicator_of(*where.mesh, origin)
      .run(where.mesh->group(broadcast_axes(where.sbp)),
           conversion_call(Collective::broadcast, origin, to.layout, where),
           Payload::broadcast(from.data(), to.data(), to.count(), 0));
}

/// Overwrites replicas that have drifted apart with the first rank's.
inline void adopt_first_replica(const Array& array, std::string_view origin) {
  array.mark_written();
  broadcast_first_replica(array, array, origin);
}

template <class = OnDemand>
VariablePtr globalize(Variable local, Distribution to, const ToGlobalOptions& options) {
  const Array& mine = *local.array;
  const bool is_split = axes_splitting(to.sbp, ~AxisSet{0}) != 0;
  const bool has_outsiders = to.mesh->size() < communicator_of(*to.mesh, "to_global").ranks();
  if (options.check_meta || (options.sync_data && (is_split || has_outsiders))) {
    const Contributions brought = gather_contributions(local, to);
    assemble(to, brought.shapes);
    // Every rank must join the collectives of backward, even one whose own gradient nobody wants.
    if (brought.recorded && !local.node) local.node = make_node();
  } else {
    for (int axis = 0; axis < to.shape.size(); ++axis) to.shape[axis] *= to.mesh->size_along(to.splitting(axis));
  }

  // With `sync_data`, the shards of the first ranks are a global tensor of their own, which is then spread.
  const bool sync = options.sync_data && broadcast_axes(to.sbp) != 0;
  Layout given = mine.layout.with(to);
  if (sync) given.distribution.mesh = first_ranks(*to.mesh, broadcast_axes(to.sbp));
  ArrayPtr global = relabel(mine, given);
  if (sync) {
    const ArrayPtr first = std::exchange(global, make_array(mine.layout.with(to)));
    broadcast_first_replica(*first, *global, "to_global");
  } else if (options.copy) {
    global = copy_of(*global);
  }
  return record_unary("to_global", std::move(global), local,
                      [sync, source = given.gradient().distribution, back = mine.layout](ArrayPtr gradient) {
                        if (sync) gradient = exchange_boxes(*gradient, source, Collective::reduce, "to_global");
                        return relabel(*gradient, back);
                      });
}

template <class = OnDemand>
VariablePtr localize(const Variable& global) {
  const Array& array = *global.array;
  require(!global.is_recorded() || partial_axes(array.distribution().sbp) == 0,
          "to_local: a summand of a partial sum has no gradient of its own. Use to_local(detach(x)), or convert x to "
          "Broadcast or a Split first");
  require(array.distribution().has_self() || array.shape().size() > 0,
          "to_local: this rank holds nothing of the scalar. Call to_global<Broadcast>(x, world.placement()) first");
  return record_unary("to_local", relabel(array, array.layout.with({array.box.shape, nullptr, Local::value})), global,
                      [back = array.layout.gradient()](const ArrayPtr& gradient) { return relabel(*gradient, back); });
}

}  // namespace detail

/// Makes the ranks' own tensors the shards of a global one. Along a split they may have any sizes, 0 too. Every rank of
/// the world calls it; what a rank outside `placement` passes is ignored.
///
/// For `Broadcast` the first rank's data wins. To join the ranks' batches, use `Split<0>`.
template <SbpPolicy S, LocalTensor X, int N>
WithSbp<X, S> to_global(const X& x, const Placement<N>& placement, const ToGlobalOptions& options = {}) {
  return WithSbp<X, S>(
      detail::globalize(*variable_of(x), detail::spread<WithSbp<X, S>>(placement, x.shape()), options));
}

/// This rank's shard, in the same memory. Outside the placement it is empty.
template <GlobalTensor X>
WithSbp<X, Local> to_local(const X& x) {
  return WithSbp<X, Local>(detail::localize(*variable_of(x)));
}

}  // namespace tessera
