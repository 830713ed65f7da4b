#pragma once

#include <string>
#include <utility>
#include <vector>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/mesh.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/sbp/sbp.hpp>

namespace tessera {

/// The ranks that hold a global tensor, as a mesh with `N` axes. `World` makes them.
template <int N>
class Placement {
 public:
  static_assert(N >= 1 && N <= max_mesh_axes, "A mesh has 1 to 3 axes. Merge some of them.");

  /// The extent of each mesh axis.
  [[nodiscard]] Shape<N> shape() const { return mesh_->shape().template as_shape<N>(); }
  /// The number of ranks.
  [[nodiscard]] int size() const { return mesh_->size(); }
  /// In row-major order, which is the order of a split's shards.
  [[nodiscard]] const std::vector<int>& ranks() const { return mesh_->ranks(); }
  /// Whether `rank`, as the world numbers it, is one of them.
  [[nodiscard]] bool contains(int rank) const { return mesh_->position_of(rank) >= 0; }

  /// The ranks at `index` along mesh axis `Axis`: `mesh.slice<0>(1)` is the second row.
  template <int Axis>
    requires(N > 1 && Axis >= 0 && Axis < N)
  [[nodiscard]] Placement<N - 1> slice(int index) const {
    require(index >= 0 && index < shape()[Axis], "slice: no index ", index, " along axis ", Axis, " of ", *this);
    detail::Dims rest;
    for (int k = 0; k < N; ++k)
      if (k != Axis) rest.push_back(shape()[k]);
    std::vector<int> members;
    for (int position = 0; position < size(); ++position)
      if (mesh_->coordinate_at(position)[Axis] == index) members.push_back(mesh_->rank_at(position));
    return Placement<N - 1>(detail::communicator_of(*mesh_, "slice").mesh(rest, std::move(members)));
  }

  /// Whether both have the same ranks in the same grid.
  friend bool operator==(const Placement&, const Placement&) = default;
  /// Such as "ranks [0, 1, 2, 3] as a [2, 2] mesh".
  friend std::string to_string(const Placement& placement) { return to_string(*placement.mesh_); }

  /// @cond detail
  explicit Placement(detail::MeshPtr mesh) : mesh_(std::move(mesh)) {}
  friend const detail::MeshPtr& mesh_of(const Placement& placement) { return placement.mesh_; }
  /// @endcond

 private:
  detail::MeshPtr mesh_;
};

/// The placement that a tensor with SBP `S` lies on.
template <GlobalSbp S>
using PlacementFor = Placement<S::value.mesh_axes>;

}  // namespace tessera
