#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>

namespace tessera {

/// The placements that a model's blocks are dealt to, in order: the stages of a pipeline. A placement is one stage.
template <int N>
class Stages {
 public:
  /// No pipeline: all blocks go to `only`.
  Stages(const Placement<N>& only) : stages_{only} {}

  /// Throws if there are none, or if two share a rank.
  explicit Stages(std::vector<Placement<N>> stages) : stages_(std::move(stages)) {
    require(!stages_.empty(), "Stages: no placements. Give at least one");
    for (int stage = 1; stage < size(); ++stage)
      for (const int rank : (*this)[stage].ranks())
        require(stage_of(rank) == stage, "Stages: rank ", rank, " is in stages ", stage_of(rank), " and ", stage,
                ". Give each stage ranks of its own");
  }

  /// The number of stages.
  [[nodiscard]] int size() const { return static_cast<int>(stages_.size()); }
  ///@{
  /// The placements in order, for loops.
  [[nodiscard]] auto begin() const { return stages_.begin(); }
  [[nodiscard]] auto end() const { return stages_.end(); }
  ///@}
  /// Where the model's input goes.
  [[nodiscard]] const Placement<N>& first() const { return stages_.front(); }
  /// Where the model's output and the loss are.
  [[nodiscard]] const Placement<N>& last() const { return stages_.back(); }

  /// Throws unless `stage` is from 0 to `size() - 1`.
  const Placement<N>& operator[](int stage) const {
    require(stage >= 0 && stage < size(), "Stages: no stage ", stage, " among ", size());
    return stages_[static_cast<std::size_t>(stage)];
  }

  /// The stage that has `rank`, or -1.
  [[nodiscard]] int stage_of(int rank) const {
    for (int stage = 0; stage < size(); ++stage)
      if ((*this)[stage].contains(rank)) return stage;
    return -1;
  }

  /// Where `block` goes when a model's `blocks` are dealt in balanced runs.
  [[nodiscard]] const Placement<N>& of_block(std::int64_t block, std::int64_t blocks) const {
    require(size() <= blocks, "Stages: there are more stages (", size(), ") than blocks (", blocks,
            "), so a stage would have none. Use fewer stages or a deeper model");
    require(block >= 0 && block < blocks, "Stages: no block ", block, " among ", blocks);
    int stage = 0;
    while (detail::balanced_part({0, blocks}, size(), stage).end <= block) ++stage;
    return (*this)[stage];
  }

  /// The first and the last stage together, for a `Broadcast` weight that both use.
  [[nodiscard]] Placement<N> ends() const {
    if (size() == 1) return first();
    std::vector<int> ranks = first().ranks();
    ranks.insert(ranks.end(), last().ranks().begin(), last().ranks().end());
    detail::Dims shape = detail::Dims::filled(N, 1);
    shape[0] = std::ssize(ranks);
    return Placement<N>(detail::communicator_of(*mesh_of(first()), "ends").mesh(shape, std::move(ranks)));
  }

  /// The ranks of all stages, in order, as one row.
  [[nodiscard]] Placement<1> all() const {
    std::vector<int> ranks;
    for (const Placement<N>& stage : stages_) ranks.insert(ranks.end(), stage.ranks().begin(), stage.ranks().end());
    const detail::Dims shape{std::ssize(ranks)};
    return Placement<1>(detail::communicator_of(*mesh_of(first()), "all").mesh(shape, std::move(ranks)));
  }

 private:
  std::vector<Placement<N>> stages_;
};

}  // namespace tessera
