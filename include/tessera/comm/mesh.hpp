#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <tessera/comm/transport.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera::detail {

/// A rank's position in a mesh.
using Coordinate = std::array<int, max_mesh_axes>;

/// Ranks arranged in a row-major grid, as one rank sees them. Each rank keeps one object for each distinct mesh, so
/// meshes compare by address.
class Mesh {
 public:
  [[gnu::cold]] Mesh(const Dims& shape, std::vector<int> ranks, int self, std::uint64_t owner, int round = 0)
      : shape_(shape), ranks_(std::move(ranks)), owner_(owner), round_(round) {
    int highest = 0;
    for (const int rank : ranks_) highest = std::max(highest, rank);
    positions_ = List<int>(static_cast<std::size_t>(highest) + 1, -1);
    for (int position = 0; position < size(); ++position)
      positions_[static_cast<std::size_t>(rank_at(position))] = position;
    position_ = position_of(self);
    for (const std::int64_t extent : shape_) hash_ = hash_combine(hash_, extent);
    for (const int rank : ranks_) hash_ = hash_combine(hash_, rank);
    if (!has_self()) return;
    coordinate_ = coordinate_at(position_);
    for (AxisSet along = 0; along <= first_axes(axes()); ++along) {
      Group& group = groups_[along];
      for (int position = 0; position < size(); ++position) {
        if (!agree_outside(coordinate_at(position), coordinate_, along)) continue;
        if (position == position_) group.self = group.size();
        group.ranks.push_back(rank_at(position));
      }
    }
  }

  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] int axes() const { return shape_.size(); }
  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }
  [[nodiscard]] int rank_at(int position) const { return ranks_[static_cast<std::size_t>(position)]; }
  /// Identifies the rank and the launch that this view belongs to.
  [[nodiscard]] std::uint64_t owner() const { return owner_; }
  /// The same on every rank.
  [[nodiscard]] std::uint64_t hash() const { return hash_; }

  /// Tells apart the chunks of an interleaved pipeline that have the same ranks.
  [[nodiscard]] int round() const { return round_; }
  /// The same mesh as a rank outside it sees it. See `StandIns`.
  [[nodiscard]] Mesh stand_in() const { return {shape_, ranks_, -1, owner_, -1}; }
  [[nodiscard]] bool is_stand_in() const { return round_ < 0; }

  [[nodiscard]] bool has_self() const { return position_ >= 0; }
  [[nodiscard]] const Coordinate& coordinate() const { return coordinate_; }

  /// The ranks whose coordinates differ from this rank's only `along` the given mesh axes.
  [[nodiscard]] const Group& group(AxisSet along) const { return groups_[along]; }
  [[nodiscard]] const Group& group() const { return group(first_axes(axes())); }

  /// -1 for a rank outside the mesh.
  [[nodiscard]] int position_of(int rank) const {
    const auto index = static_cast<std::size_t>(rank);
    return index < positions_.size() ? positions_[index] : -1;
  }

  [[nodiscard, gnu::noinline]] Coordinate coordinate_at(int position) const {
    Coordinate coordinate{};
    for (int k = axes() - 1; k >= 0; --k) {
      coordinate[static_cast<std::size_t>(k)] = position % static_cast<int>(shape_[k]);
      position /= static_cast<int>(shape_[k]);
    }
    return coordinate;
  }

  /// The row-major index of `coordinate` in the grid that the mesh axes `along` span.
  [[nodiscard, gnu::noinline]] std::int64_t index_along(const Coordinate& coordinate, AxisSet along) const {
    std::int64_t index = 0;
    for (int k = 0; k < axes(); ++k)
      if (contains(along, k)) index = index * shape_[k] + coordinate[static_cast<std::size_t>(k)];
    return index;
  }

  [[nodiscard, gnu::noinline]] std::int64_t size_along(AxisSet along) const {
    std::int64_t size = 1;
    for (int k = 0; k < axes(); ++k)
      if (contains(along, k)) size *= shape_[k];
    return size;
  }

  /// Whether this rank is in the mesh, at coordinate 0 of each mesh axis `along`.
  [[nodiscard]] bool is_first_along(AxisSet along) const { return has_self() && index_along(coordinate_, along) == 0; }

  [[gnu::cold]] friend std::string to_string(const Mesh& mesh) {
    return text(ranks_text(mesh.ranks_), mesh.axes() > 1 ? text(" as a ", mesh.shape_, " mesh") : "",
                mesh.round_ > 0 ? text(" in round ", mesh.round_, " of a pipeline") : "");
  }

 private:
  [[nodiscard]] bool agree_outside(const Coordinate& a, const Coordinate& b, AxisSet along) const {
    return index_along(a, ~along) == index_along(b, ~along);
  }

  Dims shape_;
  std::vector<int> ranks_;
  List<int> positions_;  // By rank.
  int position_ = -1;
  std::uint64_t owner_;
  int round_;
  std::uint64_t hash_ = 0;
  Coordinate coordinate_{};
  std::array<Group, std::size_t{1} << max_mesh_axes> groups_{};
};

using MeshPtr = Shared<const Mesh>;

}  // namespace tessera::detail
