#pragma once

#include <cstddef>
#include <string_view>
#include <utility>

#include <tessera/array/redistribute.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/confinement.hpp>
#include <tessera/comm/mesh.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/parallel/pipeline/shared_weights.hpp>

namespace tessera::detail {

/// A pipeline as one rank sees it.
struct PipelineShape {
  List<MeshPtr> chunks;  ///< In the model's order. Chunk `c` is on stage `c % stages`.
  int stages;
  int stage;  ///< This rank's, or -1.
};

/// What `to_stage` sees of a schedule, which is the rank's `current` one while it runs.
class TESSERA_VISIBLE StageLinks {
 public:
  StageLinks(const StageLinks&) = delete;
  StageLinks& operator=(const StageLinks&) = delete;
  virtual ~StageLinks() = default;

  /// The chunk that `mesh` stands in for, or else `mesh` itself.
  [[nodiscard]] virtual MeshPtr original(const MeshPtr& mesh) const { return mesh; }

  /// Takes a tensor to another mesh, differentiably: an activation to the next chunk, or a parameter to any.
  VariablePtr cross(const VariablePtr& x, const Layout& to) {
    const MeshPtr from = original(x->array->distribution().mesh);
    const int source = chunk_of(from);
    const int target = chunk_of(to.distribution.mesh);
    const bool is_parameter = x->frozen || (x->node && x->node->is_leaf());
    if (is_parameter && source < 0 && target >= 0) return share(x, to);
    require(forward_ >= 0, op, ": a backward cannot move tensors between stages. Call it outside recompute");
    require(source >= 0 && target == source + 1, op, ": among micro-batches a tensor moves from one stage to ",
            "the next, not from ", *from, " to ", *to.distribution.mesh,
            ". Hand it on stage by stage, or make it Broadcast on ranks that include the stage");
    return hand_on(source, x, to);
  }

 protected:
  static constexpr std::string_view op = "to_stage";

  StageLinks(PipelineShape shape, SharedWeights& shared) : shape_(std::move(shape)), shared_(&shared) {}

  [[nodiscard]] const PipelineShape& shape() const { return shape_; }
  /// The micro-batch whose forward is running, or -1.
  [[nodiscard]] int forward() const { return forward_; }
  void set_forward(int micro_batch) { forward_ = micro_batch; }

  [[nodiscard]] int chunk_of(const MeshPtr& mesh) const {
    for (std::size_t chunk = 0; chunk < shape_.chunks.size(); ++chunk)
      if (shape_.chunks[chunk] == mesh) return static_cast<int>(chunk);
    return -1;
  }

  static ArrayPtr exchange(const ArrayPtr& array, const Layout& to) {
    Confinement none;
    const Current<Confinement> lifted(none);
    return convert_array(array, to, op);
  }

 private:
  virtual VariablePtr hand_on(int from_chunk, const VariablePtr& x, const Layout& to) = 0;

  /// All stages begin with the first micro-batch's forward, so only there can any two of them meet.
  VariablePtr share(const VariablePtr& weight, const Layout& to) {
    if (VariablePtr copy = shared_->find(weight, to)) return copy;
    require(forward_ == 0, op, ": the first micro-batch has not taken this weight to ", *to.distribution.mesh,
            ", and a later one cannot fetch it. Call to_stage on it in every micro-batch");
    Confinement none;
    const Current<Confinement> lifted(none);
    return shared_->fetch(weight, to);
  }

  PipelineShape shape_;
  SharedWeights* shared_;
  int forward_ = -1;
  Confinement confinement_{shape_.stage >= 0 ? shape_.chunks[static_cast<std::size_t>(shape_.stage)].get() : nullptr};
  Current<Confinement> confined_{confinement_};
  Current<StageLinks> linked_{*this};
};

}  // namespace tessera::detail
