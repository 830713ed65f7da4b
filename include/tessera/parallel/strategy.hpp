#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/comm/world.hpp>
#include <tessera/core/error.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/parallel/pipeline/stages.hpp>
#include <tessera/parallel/pipeline/to_stage.hpp>
#include <tessera/sbp/sbp.hpp>
#include <tessera/tensor/to_global.hpp>

namespace tessera::detail {

/// A stage for each index along the first mesh axis.
template <int N>
Stages<N - 1> slices_of(const Placement<N>& mesh) {
  std::vector<Placement<N - 1>> slices;
  slices.reserve(static_cast<std::size_t>(mesh.shape()[0]));
  for (int stage = 0; stage < mesh.shape()[0]; ++stage) slices.push_back(mesh.template slice<0>(stage));
  return Stages<N - 1>(std::move(slices));
}

/// A weight [out, in] on a 2-D mesh. If ops gather it across the rows and keep the parts within a row, both cannot
/// split one axis: splits nest, so the part that a rank computes with would lie in other columns of the mesh. The outer
/// split then takes the other axis, and the gather stays within a column.
template <class Outer, class Inner, class InnerBatch>
struct MatrixOnMesh {
  static constexpr AxisSbp inner = Inner::value[0];
  static constexpr bool clash = Outer::value[0] == inner && inner.is_split() && !InnerBatch::value[0].splits(0);
  using Type = Nd<std::conditional_t<clash, Split<inner.axis == 0 ? 1 : 0>, Outer>, Inner>;
};

/// `batch` with its tokens whole along the mesh axes `along`.
constexpr MeshSbp with_whole_tokens(MeshSbp batch, AxisSet along) {
  for (int k = 0; k < batch.mesh_axes; ++k)
    if (contains(along, k) && batch[k].splits(1)) batch[k] = sbp::broadcast;
  return batch;
}

}  // namespace tessera::detail

namespace tessera::nn {

/// How a model lies on its ranks. A strategy has no code in a step: it names layouts, and the ops do the rest.
///
///     Batch    the inputs, and the activations between blocks
///     Column   a weight [out, in] whose outputs may be split: the first of a pair of layers, or an embedding
///     Row      a weight [out, in] whose inputs may be split: the second of a pair
///     Weight   any other parameter
///
/// With `split_state`, optimizers split the state of a `ParallelModule`'s parameters. Our strategies also have
/// `place(world)`, which gives the stages.
template <class S>
concept Strategy = GlobalSbp<typename S::Batch> && GlobalSbp<typename S::Column> && GlobalSbp<typename S::Row> &&
                   GlobalSbp<typename S::Weight> && std::same_as<decltype(S::split_state), const bool>;

/// The stages that a model with strategy `S` lies on.
template <Strategy S>
using StagesFor = std::type_identity_t<Stages<S::Batch::value.mesh_axes>>;  // Or nvcc tries to deduce from it.

/// `S::Batch` without a split of the tokens.
template <Strategy S>
using SamplesOf = detail::PolicyOf<detail::encode(detail::with_whole_tokens(S::Batch::value, ~0U))>;

/// `x` [batch, tokens, ...] as the `Column` layers of strategy `S` read it: with all tokens wherever those layers are
/// split. Only `SequenceParallel` has anything to gather.
template <Strategy S, AnyTensor X>
auto for_columns(const X& x) {
  constexpr MeshSbp given = X::Sbp::value;
  constexpr MeshSbp wanted = detail::with_whole_tokens(given, kit::axes_splitting(S::Column::value, ~0U));
  if constexpr (wanted == given) {
    return x;
  } else {
    return to_global<detail::PolicyOf<detail::encode(wanted)>>(x);
  }
}

/// The base of a model that takes a strategy. It tells optimizers of `S::split_state`, which no layout shows.
template <DevicePolicy D, Strategy S>
class ParallelModule : public Module<D> {
  [[nodiscard]] bool splits_state() const final { return S::split_state; }
};

/// Each rank has the whole model and a part of the batch.
struct DataParallel {
  using Batch = Split<0>;  ///< By sample.
  ///@{
  /// Whole on every rank.
  using Column = Broadcast;
  using Row = Broadcast;
  using Weight = Broadcast;
  ///@}
  static constexpr bool split_state = false;  ///< Every rank has all of the optimizer's state.

  /// All ranks, as one stage.
  static Stages<1> place(const World& world) { return world.placement(); }
};

/// Data parallelism in which each rank keeps the optimizer's state for a part of each parameter, and updates that part.
struct Zero1 : DataParallel {
  static constexpr bool split_state = true;  ///< All that sets it apart.
};

/// Data parallelism with split parameters, also called FSDP. An op gathers its weight for as long as it runs.
struct Zero3 : DataParallel {
  ///@{
  /// By outputs.
  using Column = Split<0>;
  using Row = Split<0>;
  using Weight = Split<0>;
  ///@}
};

/// Each rank has the whole batch and a part of each pair of layers, as in Megatron-LM.
struct TensorParallel : DataParallel {
  using Batch = Broadcast;  ///< Whole on every rank.
  using Column = Split<0>;  ///< By outputs.
  using Row = Split<1>;     ///< By inputs, so the pair ends in a partial sum.
};

/// Tensor parallelism in which the norms and residuals between the pairs of layers are split along the tokens. It sends
/// as many bytes, and holds fewer activations.
struct SequenceParallel : TensorParallel {
  using Batch = Split<1>;  ///< By token.
};

/// Each rank has the whole model and a part of every sequence. Keys and values pass from rank to rank.
struct ContextParallel : DataParallel {
  using Batch = Split<1>;  ///< By token.
};

/// Each stage has some of the blocks. A stage of several ranks is data parallel.
struct Pipeline : DataParallel {
  /// Runs of consecutive ranks; by default one rank a stage. They serve `Zero1`, `Zero3` and `TensorParallel` too.
  static Stages<1> place(const World& world, std::optional<int> stages = std::nullopt) {
    const int count = stages.value_or(world.size());
    require(count >= 1 && world.size() % count == 0, "Pipeline: ", world.size(), " ranks do not form ", count,
            " equal stages. Use a multiple of the stages");
    return detail::slices_of(world.mesh(count, world.size() / count));
  }
};

/// On a 2-D mesh: `Inner` within each row, whose ranks are neighbours, and `Outer` across the rows.
template <Strategy Outer = DataParallel, Strategy Inner = TensorParallel>
struct Hybrid {
  static_assert(!std::derived_from<Outer, Pipeline> && !std::derived_from<Inner, Pipeline>,
                "Stages are placements, not a mesh axis. Keep the other strategy, and give the model several Stages.");
  ///@{
  /// `Outer`'s on the first mesh axis, and `Inner`'s on the second. Where `Zero3` would split the axis of a matrix that
  /// `TensorParallel` splits within the rows, it splits the other.
  using Batch = Nd<typename Outer::Batch, typename Inner::Batch>;
  using Column =
      typename detail::MatrixOnMesh<typename Outer::Column, typename Inner::Column, typename Inner::Batch>::Type;
  using Row = typename detail::MatrixOnMesh<typename Outer::Row, typename Inner::Row, typename Inner::Batch>::Type;
  using Weight = Nd<typename Outer::Weight, typename Inner::Weight>;
  ///@}
  static constexpr bool split_state = Outer::split_state || Inner::split_state;  ///< If either asks for it.

  /// Rows of `inner` ranks; by default 2, unless there is only one. Each of the `stages` gets consecutive rows.
  static Stages<2> place(const World& world, std::optional<int> inner = std::nullopt, int stages = 1) {
    require(stages >= 1 && world.size() % stages == 0, "Hybrid: ", world.size(), " ranks do not form ", stages,
            " equal stages. Use a multiple of the stages");
    const int ranks = world.size() / stages;
    const int row = inner.value_or(std::min(2, ranks));
    require(row >= 1 && ranks % row == 0, "Hybrid: ", ranks, " ranks do not form a mesh with rows of ", row,
            ". Use a multiple of the row's ranks", stages > 1 ? " for each stage" : "");
    return detail::slices_of(world.mesh(stages, ranks / row, row));
  }
};

}  // namespace tessera::nn
