#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include <tessera/comm/mesh.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera::detail {

/// A block of a tensor, in global coordinates.
struct Box {
  Dims offset;
  Dims shape;

  static Box whole(const Dims& shape) { return {Dims::filled(shape.size(), 0), shape}; }
};

/// Nothing if the boxes share no element.
inline std::optional<Box> intersect(Box a, const Box& b) {
  for (int axis = 0; axis < a.shape.size(); ++axis) {
    const std::int64_t end = std::min(a.offset[axis] + a.shape[axis], b.offset[axis] + b.shape[axis]);
    a.offset[axis] = std::max(a.offset[axis], b.offset[axis]);
    a.shape[axis] = end - a.offset[axis];
    if (a.shape[axis] <= 0) return std::nullopt;
  }
  return a;
}

/// Where the shards of a split axis begin, then the axis's extent. When several mesh axes split it, the shards are in
/// row-major order of those.
using Boundaries = List<std::int64_t>;

/// Which rank holds which part of a tensor. Every rank knows all of it.
class Distribution {
 public:
  Dims shape;
  MeshPtr mesh;  ///< Null for `Local`.
  MeshSbp sbp;

  Distribution() = default;
  /// With balanced boundaries.
  Distribution(const Dims& shape, MeshPtr mesh, const MeshSbp& sbp) : shape(shape), mesh(std::move(mesh)), sbp(sbp) {}
  [[gnu::noinline]] Distribution(const Distribution&) = default;
  Distribution(Distribution&&) = default;
  [[gnu::noinline]] Distribution& operator=(const Distribution&) = default;
  [[gnu::noinline]] Distribution& operator=(Distribution&&) = default;
  [[gnu::noinline]] ~Distribution() = default;

  [[nodiscard]] bool has_self() const { return !mesh || mesh->has_self(); }
  [[nodiscard, gnu::noinline]] AxisSet splitting(int axis) const { return axes_splitting(sbp, axis_bit(axis)); }
  [[nodiscard]] bool balanced(int axis) const { return !custom_ || custom(axis).empty(); }

  [[nodiscard, gnu::noinline]] Box box_at(const Coordinate& coordinate) const {
    Box box = Box::whole(shape);
    for (const AxisSbp each : sbp) {
      if (!each.is_split()) continue;
      const Range range = range_at(each.axis, coordinate);
      box.offset[each.axis] = range.begin;
      box.shape[each.axis] = range.size();
    }
    return box;
  }

  /// This rank's box. Outside the mesh all its extents are 0.
  [[nodiscard]] Box own_box() const {
    if (!has_self()) return Box::whole(Dims::filled(shape.size(), 0));
    return mesh ? box_at(mesh->coordinate()) : Box::whole(shape);
  }

  [[nodiscard, gnu::noinline]] Boundaries boundaries(int axis) const {
    return balanced(axis) ? balanced_boundaries(splitting(axis), shape[axis]) : custom(axis);
  }

  /// Nested: each mesh axis cuts the ranges of the one before, so 10 over 2 x 2 is 3, 2, 3, 2.
  [[nodiscard, gnu::noinline]] Boundaries balanced_boundaries(AxisSet along, std::int64_t extent) const {
    Boundaries cuts{0, extent};
    for (int k = 0; k < sbp.mesh_axes; ++k) {
      if (!contains(along, k)) continue;
      Boundaries finer{0};
      for (std::size_t i = 1; i < cuts.size(); ++i)
        for (std::int64_t part = 0; part < mesh->shape()[k]; ++part)
          finer.push_back(balanced_part({cuts[i - 1], cuts[i]}, mesh->shape()[k], part).end);
      cuts = std::move(finer);
    }
    return cuts;
  }

  [[gnu::noinline]] void set_boundaries(int axis, Boundaries cuts) {
    if (cuts == balanced_boundaries(splitting(axis), shape[axis])) cuts = {};
    if (cuts.empty() && balanced(axis)) return;
    auto changed = custom_ ? Shared<Custom>::make(*custom_) : Shared<Custom>::make();
    (*changed)[static_cast<std::size_t>(axis)] = std::move(cuts);
    custom_ = std::move(changed);
  }

  /// Balances a split of `axis` in whole runs of `multiple` indices.
  void keep_multiple(std::string_view op, int axis, std::int64_t multiple) {
    require(multiple > 0 && shape[axis] % multiple == 0, op, ": axis ", axis, " of ", shape,
            " cannot be cut at multiples of ", multiple, ". Give a positive number that divides ", shape[axis]);
    if (splitting(axis) == 0) return;
    Boundaries cuts = balanced_boundaries(splitting(axis), shape[axis] / multiple);
    for (std::int64_t& cut : cuts) cut *= multiple;
    set_boundaries(axis, std::move(cuts));
  }

  [[nodiscard, gnu::noinline]] bool same_boundaries(const Distribution& other, int axis) const {
    if (balanced(axis) || other.balanced(axis)) return balanced(axis) == other.balanced(axis);
    return custom(axis) == other.custom(axis);
  }

  /// The same tensor under `to`. An axis that stays split in the same way keeps its boundaries.
  [[nodiscard, gnu::noinline]] Distribution with_sbp(const MeshSbp& to) const {
    Distribution changed(shape, mesh, to);
    changed.source_ = source_;
    for (int axis = 0; custom_ && axis < shape.size(); ++axis)
      if (!balanced(axis) && changed.splitting(axis) == splitting(axis)) changed.set_boundaries(axis, custom(axis));
    return changed;
  }

  /// Remembers the global shape of the first split tensor behind this one. If ranks passed different shapes for it,
  /// such as each its own batch size, they then disagree on `hash` even where the shapes that they exchange are equal.
  void descend_from(const Distribution& operand) {
    if (source_ == 0) source_ = operand.source_;
    if (source_ != 0 || axes_splitting(operand.sbp, ~AxisSet{0}) == 0) return;
    for (const std::int64_t extent : operand.shape) source_ = hash_combine(source_, extent);
  }

  /// Equal on ranks that agree on the mesh, the boundaries and the source.
  [[nodiscard, gnu::noinline]] std::uint64_t hash(std::uint64_t seed) const {
    std::uint64_t hash = hash_combine(seed ^ source_, mesh ? static_cast<std::int64_t>(mesh->hash()) : 0);
    for (int axis = 0; custom_ && axis < shape.size(); ++axis)
      for (const std::int64_t cut : custom(axis)) hash = hash_combine(hash, cut);
    return hash;
  }

  [[gnu::noinline]] friend bool operator==(const Distribution& a, const Distribution& b) {
    if (a.mesh != b.mesh || a.sbp != b.sbp || a.shape != b.shape) return false;
    for (int axis = 0; a.custom_ != b.custom_ && axis < a.shape.size(); ++axis)
      if (!a.same_boundaries(b, axis)) return false;
    return true;
  }

 private:
  using Custom = std::array<Boundaries, max_axes>;

  [[nodiscard]] const Boundaries& custom(int axis) const { return (*custom_)[static_cast<std::size_t>(axis)]; }

  [[nodiscard]] Range range_at(int axis, const Coordinate& coordinate) const {
    if (!balanced(axis)) {
      const auto index = static_cast<std::size_t>(mesh->index_along(coordinate, splitting(axis)));
      return {custom(axis)[index], custom(axis)[index + 1]};
    }
    Range range{0, shape[axis]};
    for (int k = 0; k < sbp.mesh_axes; ++k)
      if (sbp[k].splits(axis)) range = balanced_part(range, mesh->shape()[k], coordinate[static_cast<std::size_t>(k)]);
    return range;
  }

  std::uint64_t source_ = 0;
  // Never changed once shared. Balanced axes store nothing, so their cost does not grow with the ranks.
  Shared<Custom> custom_;
};

}  // namespace tessera::detail
