#pragma once

#include <array>
#include <cstddef>
#include <map>
#include <span>
#include <utility>

#include <tessera/autograd/backward_order.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/on_demand.hpp>
#include <tessera/core/rank_context.hpp>
#include <tessera/op/stand_ins.hpp>
#include <tessera/parallel/pipeline/links.hpp>

// The schedule of stages with several chunks each (Narayanan et al., 2021).
//
// A rank must leave a micro-batch between two of its chunks, and a C++ function cannot be left and resumed. So the rank
// calls the model once for each chunk, and its other chunks then lie on stand-ins: meshes that it is not in, where ops
// only work out shapes. A first call, in which all chunks do, tells it what will cross between them.
//
// Time passes in ticks. In each, a stage runs at most one chunk forward and one backward, and then trades the results
// with its neighbours. All ranks take the links in one order, so blocking exchanges cannot deadlock.

namespace tessera::detail {

/// Which micro-batch a chunk works on in each tick. They enter in groups of as many as there are stages, and each moves
/// on by one chunk a tick, so a group comes back to the first stage just as that has finished with it.
struct InterleavedTicks {
  int stages;
  int chunks;  ///< Of all stages.
  int micro_batches;

  /// Or -1.
  [[nodiscard]] constexpr int entering(int tick) const {
    const int index = tick / chunks * stages + tick % chunks;
    return tick >= 0 && tick % chunks < stages && index < micro_batches ? index : -1;
  }
  [[nodiscard]] constexpr int forward(int tick, int chunk) const { return entering(tick - chunk); }
  [[nodiscard]] constexpr int backward(int tick, int chunk) const { return entering(tick - 2 * (chunks - 1) + chunk); }
  [[nodiscard]] constexpr int size() const {
    return (micro_batches - 1) / stages * chunks + (micro_batches - 1) % stages + 2 * chunks - 1;
  }
};

template <class = OnDemand>
class InterleavedSchedule final : public StageLinks, StandIns {
 public:
  struct Calls {
    FunctionRef<VariablePtr(int)> loss_of;
    /// Gets each micro-batch's loss, in order. On the last stage the loss's backward follows at once.
    FunctionRef<void(const Variable& loss)> weigh;
    /// Runs backward from a loss, or from what takes its place after an earlier chunk.
    FunctionRef<void(const Variable& root, bool is_loss)> backward;
  };

  InterleavedSchedule(PipelineShape pipeline, SharedWeights& shared, int count)
      : StageLinks(std::move(pipeline), shared),
        ticks_{shape().stages, static_cast<int>(shape().chunks.size()), count},
        batches_(static_cast<std::size_t>(count)) {
    for (const MeshPtr& chunk : shape().chunks)
      stand_ins_.push_back(chunk->has_self() ? MeshPtr::make(chunk->stand_in()) : chunk);
  }

  void run(const Calls& calls) {
    const int stage = shape().stage;
    for (int tick = 0; tick < ticks_.size(); ++tick) {
      if (const int i = ticks_.entering(tick); i >= 0) survey(i, calls);
      if (stage < 0) continue;
      for (int chunk = stage; chunk < ticks_.chunks; chunk += ticks_.stages)
        if (const int i = ticks_.forward(tick, chunk); i >= 0) run_forward(i, chunk, calls);
      for (int chunk = stage; chunk < ticks_.chunks; chunk += ticks_.stages)
        if (const int i = ticks_.backward(tick, chunk); i >= 0) run_backward(i, chunk, calls);
      // The links from even stages go first, and all at once.
      const int before = (stage + ticks_.stages - 1) % ticks_.stages;
      const bool own_first = std::pair(stage % 2, stage) < std::pair(before % 2, before);
      for (const int from : own_first ? std::array{stage, before} : std::array{before, stage})
        for (int chunk = from; chunk + 1 < ticks_.chunks; chunk += ticks_.stages) trade(tick, chunk);
    }
    // No backward goes through other stages' chunks, and yet a parameter has a gradient on all ranks or on none.
    for (const auto& [leaf, parameter] : elsewhere_)
      if (!leaf->gradient) leaf->gradient = make_array(parameter->array->layout.gradient());
  }

  [[nodiscard]] MeshPtr original(const MeshPtr& mesh) const override {
    for (std::size_t chunk = 0; chunk < stand_ins_.size(); ++chunk)
      if (stand_ins_[chunk] == mesh) return shape().chunks[chunk];
    return mesh;
  }

 private:
  /// A tensor that goes from a chunk to the next.
  struct Crossing {
    Layout from;
    Layout to;
    bool returns = false;  ///< Whether a gradient comes back for it.
    NodePtr node{};        ///< This rank's end of it in the graph.
    ArrayPtr array{};      ///< The value, and later the gradient, while this rank has it.
  };

  struct MicroBatch {
    RankContext context;         ///< Before the first call, so that the others take the same random numbers.
    Layout loss;                 ///< As the first call gave it.
    List<List<Crossing>> links;  ///< By the chunk that they leave.
  };

  struct Returned final : Pullback {
    void run(ArrayPtr /*seed*/, std::span<ArrayPtr> out) override {
      for (std::size_t i = 0; i < out.size(); ++i) out[i] = std::move(gradients[i]);
    }
    List<ArrayPtr> gradients;
  };

  MicroBatch& batch(int i) { return batches_[static_cast<std::size_t>(i)]; }
  List<Crossing>& leaving(int i, int chunk) { return batch(i).links[static_cast<std::size_t>(chunk)]; }

  /// Calls the model, and computes the chunk `active`, or with -1 none.
  VariablePtr call(int i, int active, const Calls& calls) {
    set_forward(i);
    active_ = active;
    crossed_ = List<std::size_t>(stand_ins_.size());
    const Current<StandIns> standing_in(*this);
    VariablePtr loss = calls.loss_of(i);
    for (std::size_t chunk = 0; chunk < crossed_.size(); ++chunk)
      check_repeated(crossed_[chunk] == batch(i).links[chunk].size());
    replaced_.clear();
    set_forward(-1);
    return loss;
  }

  void survey(int i, const Calls& calls) {
    batch(i) = {*current<RankContext>(), {}, List<List<Crossing>>(stand_ins_.size())};
    const VariablePtr loss = call(i, -1, calls);
    require(original(loss->array->distribution().mesh) == shape().chunks.back(),
            "micro-batches: the loss of interleaved stages is not on their last chunk. Compute it on stages.last()");
    batch(i).loss = loss->array->layout;
    if (shape().stage + 1 != ticks_.stages) calls.weigh(*loss);
    if (shape().stage < 0) return calls.backward(*root_of(i, {}), false);
    const BackwardOrder order(loss->node.get());
    for (List<Crossing>& link : batch(i).links) {
      for (Crossing& crossing : link) {
        const NodePtr node = std::exchange(crossing.node, nullptr);
        for (auto left = order.size(); left > 0 && !crossing.returns; --left)
          crossing.returns = order.next(left) == node.get();
      }
    }
  }

  void run_forward(int i, int chunk, const Calls& calls) {
    RankContext context = batch(i).context;
    const Current<RankContext> rewound(context);
    VariablePtr loss = call(i, chunk, calls);
    if (chunk + 1 == ticks_.chunks) loss_ = std::move(loss);
  }

  void run_backward(int i, int chunk, const Calls& calls) {
    const bool is_last = chunk + 1 == ticks_.chunks;
    if (is_last) calls.weigh(*loss_);
    List<Crossing> none;
    List<Crossing>& arrived = chunk > 0 ? leaving(i, chunk - 1) : none;
    for (Crossing& crossing : arrived)
      if (crossing.node) std::exchange(crossing.node, nullptr)->operands[0] = nullptr;  // Backward ends there.
    if (is_last) return calls.backward(*std::exchange(loss_, nullptr), true);
    calls.backward(*root_of(i, std::exchange(leaving(i, chunk), {})), false);
  }

  /// A scalar like the loss, whose backward starts from the gradients that have come back.
  VariablePtr root_of(int i, List<Crossing> crossings) {
    auto* returned = new Returned;
    PullbackPtr pullback(returned);
    List<NodePtr> sent;
    for (Crossing& crossing : crossings) {
      if (!crossing.returns) continue;
      sent.push_back(std::move(crossing.node));
      returned->gradients.push_back(std::move(crossing.array));
    }
    const Layout& loss = batch(i).loss;
    return make_variable(make_array(loss), make_node(op, std::move(sent), std::move(pullback), loss.distribution));
  }

  /// What is due after `tick` between `chunk` and the next.
  void trade(int tick, int chunk) {
    const auto send = [](ArrayPtr& array, const Layout& from, const Layout& to) {
      const ArrayPtr arrived = exchange(array ? make_array(from, array->storage) : zero_array(from), to);
      array = to.distribution.has_self() ? arrived : nullptr;
    };
    if (const int i = ticks_.forward(tick, chunk); i >= 0)
      for (Crossing& each : leaving(i, chunk)) send(each.array, each.from, each.to);
    if (const int i = ticks_.backward(tick, chunk + 1); i >= 0)
      for (Crossing& each : leaving(i, chunk))
        if (each.returns) send(each.array, each.to.gradient(), each.from.gradient());
  }

  VariablePtr hand_on(int from_chunk, const VariablePtr& x, const Layout& to) override {
    List<Crossing>& link = leaving(forward(), from_chunk);
    const std::size_t index = crossed_[static_cast<std::size_t>(from_chunk)]++;
    const Layout from = on(x->array->layout, original(x->array->distribution().mesh));
    if (active_ < 0) link.push_back({from, to});
    check_repeated(index < link.size() && link[index].from.elements == from.elements &&
                   link[index].from.same_as(from) && link[index].to.same_as(to) &&
                   (x->is_recorded() || !link[index].returns));
    Crossing& crossing = link[index];
    if (from_chunk == active_) {
      crossing.array = lazy_copy(*x->array, from);
      if (crossing.returns) crossing.node = x->node;
    }
    const bool arrives = from_chunk + 1 == active_;
    const ArrayPtr value = arrives ? std::move(crossing.array) : make_array(on(to, mesh_for(to.distribution.mesh)));
    VariablePtr y = record_unary(op, value, *x, [&crossing](ArrayPtr gradient) {
      require(current<StageLinks>() != nullptr,
              "backward: this tensor is left from a pipeline's step. Compute it again");
      crossing.array = std::move(gradient);
      return ArrayPtr();
    });
    if (arrives || active_ < 0) crossing.node = y->node;
    return y;
  }

  [[nodiscard]] const MeshPtr& mesh_for(const MeshPtr& mesh) const {
    const int chunk = chunk_of(mesh);
    return chunk < 0 || chunk == active_ ? mesh : stand_ins_[static_cast<std::size_t>(chunk)];
  }

  /// Within a call a tensor has one stand-in, which an op in place may give another history.
  void replace(VariablePtr& x) override {
    if (!x->array->distribution().has_self() && x->is_recorded() && x->node->is_leaf())
      elsewhere_.try_emplace(x->node.get(), x);
    const MeshPtr& mesh = mesh_for(x->array->distribution().mesh);
    if (mesh == x->array->distribution().mesh) return;
    auto& [kept, stand_in] = replaced_[x.get()];
    if (!kept) stand_in = make_variable(make_array(on(x->array->layout, mesh)), x->node);
    kept = std::exchange(x, stand_in);
  }

  static Layout on(Layout layout, const MeshPtr& mesh) {
    layout.distribution.mesh = mesh;
    return layout;
  }

  static void check_repeated(bool same) {
    require(
        same,
        "micro-batches: interleaved stages ask for a micro-batch's loss once for each chunk, and two of those calls "
        "moved different tensors. Let the loss depend on the micro-batch's number alone");
  }

  InterleavedTicks ticks_;
  List<MicroBatch> batches_;
  List<MeshPtr> stand_ins_;                 // By chunk.
  VariablePtr loss_;                        // On the last stage, between forward and backward.
  std::map<Node*, VariablePtr> elsewhere_;  // The parameters of other stages.

  // Of the call that is running.
  int active_ = -1;
  List<std::size_t> crossed_;
  std::map<const Variable*, std::pair<VariablePtr, VariablePtr>> replaced_;
};

}  // namespace tessera::detail
