#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/comm/payload.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/shape.hpp>

namespace tessera::detail {

/// This rank's shard, divided among the ranks that hold replicas of it, so that each of its bytes is written or read by
/// one of them.
class ReplicaParts {
 public:
  /// The parts follow one another when the axes lie in `order`. This rank must have a shard, and `where` outlive this.
  ReplicaParts(const Distribution& where, const Dims& order) : where_(&where), shard_(where.own_box()) {
    if (!where.mesh || shard_.shape.product() < fewest_elements) return;
    if (const Group& replicas = where.mesh->group(broadcast_axes(where.sbp)); replicas.size() > 1) group_ = &replicas;
    int level = 0;
    while (shard_.shape[order[level]] == 1) ++level;
    axis_ = order[level];
  }

  /// If not, `own` is the whole shard.
  [[nodiscard]] bool is_divided() const { return group_ != nullptr; }

  [[nodiscard]] Box own() const {
    Box part = shard_;
    if (!is_divided()) return part;
    const Range range = range_of(group_->self);
    part.offset[axis_] += range.begin;
    part.shape[axis_] = range.size();
    return part;
  }

  /// Fills the other replicas' parts of `array`, whose axes lie in the order that the parts were made for.
  void all_gather(std::string_view op, const Array& array) const {
    if (!is_divided()) return;
    List<std::int64_t> cuts{0};
    for (std::size_t i = 0; i < group_->size(); ++i) cuts.push_back(range_of(i).end * array.strides[axis_]);
    communicator_of(*where_->mesh, op)
        .run(*group_, {Collective::all_gather, op, &array.elements(), shard_.shape},
             Payload::all_gather(array.data_at(own()), array.data(), Parts::cut_at(std::move(cuts))));
  }

 private:
  /// A smaller shard is a few blocks of the disk, which cost less than a collective.
  static constexpr std::int64_t fewest_elements = 4096;

  [[nodiscard]] Range range_of(std::size_t replica) const {
    return balanced_part({0, shard_.shape[axis_]}, std::ssize(group_->ranks), static_cast<std::int64_t>(replica));
  }

  const Distribution* where_;
  Box shard_;
  const Group* group_ = nullptr;
  std::int64_t axis_ = 0;
};

}  // namespace tessera::detail
