#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include <tessera/comm/communicator.hpp>
#include <tessera/comm/placement.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/parallel/pipeline/balance.hpp>

namespace tessera {

/// The placements that a model's blocks are dealt to, in order: the stages of a pipeline. A placement is one stage.
/// Each stage gets one run of consecutive blocks, its chunk, unless the stages are `interleaved`.
template <int N>
class Stages {
 public:
  /// No pipeline: all blocks go to `only`.
  Stages(const Placement<N>& only) : chunks_{only} {}

  /// Throws if there are none, or if two share a rank.
  explicit Stages(std::vector<Placement<N>> stages)
      : chunks_(std::move(stages)), size_(static_cast<int>(chunks_.size())) {
    require(size_ > 0, "Stages: no placements. Give at least one");
    for (int stage = 1; stage < size(); ++stage)
      for (const int rank : (*this)[stage].ranks())
        require(stage_of(rank) == stage, "Stages: rank ", rank, " is in stages ", stage_of(rank), " and ", stage,
                ". Give each stage ranks of its own");
  }

  /// The same stages with `chunks` chunks each, so that a micro-batch goes round them that often and they idle less.
  /// A lone stage keeps one chunk.
  [[nodiscard]] Stages interleaved(int chunks) const {
    require(chunks >= 1, "interleaved: there are ", chunks, " chunks for each stage. Give 1 or more");
    Stages more(std::vector<Placement<N>>(begin(), end()));
    for (int round = 1; round < chunks && size() > 1; ++round) {
      for (const Placement<N>& stage : *this) {
        detail::Communicator& communicator = detail::communicator_of(*mesh_of(stage), "interleaved");
        more.chunks_.emplace_back(communicator.mesh(mesh_of(stage)->shape(), stage.ranks(), round));
      }
    }
    return more;
  }

  /// The number of stages.
  [[nodiscard]] int size() const { return size_; }
  ///@{
  /// The stages' placements in order, for loops.
  [[nodiscard]] auto begin() const { return chunks_.begin(); }
  [[nodiscard]] auto end() const { return chunks_.begin() + size_; }
  ///@}
  /// Where each chunk lies, in the model's order. Two chunks of one stage have the same ranks, but differ as
  /// placements.
  [[nodiscard]] const std::vector<Placement<N>>& chunks() const { return chunks_; }
  /// Where the model's input goes.
  [[nodiscard]] const Placement<N>& first() const { return chunks_.front(); }
  /// Where the model's output and the loss are.
  [[nodiscard]] const Placement<N>& last() const { return chunks_.back(); }

  /// Throws unless `stage` is from 0 to `size() - 1`.
  const Placement<N>& operator[](int stage) const {
    require(stage >= 0 && stage < size(), "Stages: no stage ", stage, " among ", size());
    return chunks_[static_cast<std::size_t>(stage)];
  }

  /// The stage that has `rank`, or -1.
  [[nodiscard]] int stage_of(int rank) const {
    for (int stage = 0; stage < size(); ++stage)
      if ((*this)[stage].contains(rank)) return stage;
    return -1;
  }

  /// Where `block` goes when a model's `blocks` are dealt in runs of equal length.
  [[nodiscard]] const Placement<N>& of_block(std::int64_t block, std::int64_t blocks) const {
    check_enough(blocks);
    require(block >= 0 && block < blocks, "Stages: no block ", block, " among ", blocks);
    std::int64_t chunk = 0;
    while (detail::balanced_part({0, blocks}, std::ssize(chunks_), chunk).end <= block) ++chunk;
    return chunks_[static_cast<std::size_t>(chunk)];
  }

  /// Where each block goes so that the dearest chunk costs the least. `costs` has each block's, in any unit. Count what
  /// comes before the blocks with the first, and what follows them, such as an output layer, with the last.
  [[nodiscard]] std::vector<Placement<N>> balance(const std::vector<double>& costs) const {
    check_enough(std::ssize(costs));
    std::vector<Placement<N>> places;
    places.reserve(costs.size());
    for (const std::size_t chunk : detail::balanced_runs(costs, chunks_.size())) places.push_back(chunks_[chunk]);
    return places;
  }

  /// The first and the last stage together, for a weight that both use: the rows of one mesh, then those of the other.
  [[nodiscard]] Placement<N> ends() const {
    if (size() == 1) return first();
    std::vector<int> ranks = first().ranks();
    ranks.insert(ranks.end(), last().ranks().begin(), last().ranks().end());
    detail::Dims shape = mesh_of(first())->shape();
    shape[0] = last().shape()[0];
    if (shape != mesh_of(last())->shape()) shape = detail::Dims::filled(N, 1);
    shape[0] = std::ssize(ranks) / (shape.product() / shape[0]);
    return Placement<N>(detail::communicator_of(*mesh_of(first()), "ends").mesh(shape, std::move(ranks)));
  }

  /// The ranks of all stages, in order, as one row.
  [[nodiscard]] Placement<1> all() const {
    std::vector<int> ranks;
    for (const Placement<N>& stage : *this) ranks.insert(ranks.end(), stage.ranks().begin(), stage.ranks().end());
    const detail::Dims shape{std::ssize(ranks)};
    return Placement<1>(detail::communicator_of(*mesh_of(first()), "all").mesh(shape, std::move(ranks)));
  }

 private:
  void check_enough(std::int64_t blocks) const {
    const bool plain = std::ssize(chunks_) == size();
    require(std::ssize(chunks_) <= blocks, "Stages: there are more ", plain ? "stages (" : "chunks (", chunks_.size(),
            ") than blocks (", blocks, "), so one would have none. Use fewer, or a deeper model");
  }

  std::vector<Placement<N>> chunks_;  // The stages come first.
  int size_ = 1;
};

}  // namespace tessera
