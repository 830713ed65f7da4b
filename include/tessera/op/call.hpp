#pragma once

#include <bit>
#include <cstddef>
#include <span>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/comm/communicator.hpp>
#include <tessera/core/event.hpp>
#include <tessera/core/list.hpp>
#include <tessera/op/alignment.hpp>
#include <tessera/op/context.hpp>
#include <tessera/op/gathered_weight.hpp>
#include <tessera/op/stand_ins.hpp>
#include <tessera/sbp/conversion.hpp>
#include <tessera/sbp/signatures.hpp>

// All that calling an op involves apart from its own kernels, below the types and compiled once.

namespace tessera::detail {

/// The operands that an op is linear in, which are those that its signatures let be partial sums.
struct LinearOperands {
  unsigned each = 0;      ///< With the others fixed.
  bool together = false;  ///< Also in several of those at once, as a sum is and a product is not.

  template <std::size_t Arity, std::size_t Results>
  static constexpr LinearOperands of(const Signatures<Arity, Results>& signatures) {
    LinearOperands linear;
    for (const Signature<Arity, Results>& signature : signatures) {
      unsigned partial = 0;
      for (std::size_t i = 0; i < Arity; ++i)
        if (signature.operands[i] == sbp::partial_sum) partial |= axis_bit(static_cast<int>(i));
      linear.each |= partial;
      linear.together = linear.together || std::popcount(partial) > 1;
    }
    return linear;
  }

  [[nodiscard]] bool covers(unsigned operands) const {
    return (operands & ~each) == 0 && (together || std::popcount(operands) <= 1);
  }
};

/// What an op's type says about it.
struct OpInfo {
  std::string_view name;
  bool broadcasts;
  bool differentiable;
  bool saves_weights;
  bool reshapes;
  bool overwrites;
  AxisSet halo_axes;
  LinearOperands linear;
  const Elements* result_elements;
  const Dims* result_order;
  std::span<const Dims* const> operand_orders;
};

/// What the compiler chose for one call.
struct ChosenSbps {
  std::span<const MeshSbp> operands;
  std::span<const Conversion* const> conversions;  ///< To those. If there are none, routes are found at run time.
  MeshSbp result;
  std::span<Layout> further{};  ///< The results after the first. The call gives them their mesh and boundaries.

  [[nodiscard]] const Conversion* conversion(std::size_t i) const {
    return conversions.empty() ? nullptr : conversions[i];
  }
};

/// The mesh that the global operands share, or null if all are `Local`.
inline const MeshPtr& common_mesh(std::string_view op, std::span<const VariablePtr> operands) {
  const MeshPtr* common = &operands[0]->array->distribution().mesh;
  for (const VariablePtr& operand : operands) {
    const MeshPtr& mesh = operand->array->distribution().mesh;
    if (!mesh) continue;
    communicator_of(*mesh, op);
    if (*common && mesh != *common)
      fail(op, ": the operands are on ", **common, " and on ", *mesh, ". Move one with to_global<Sbp>(x, placement)");
    common = &mesh;
  }
  return *common;
}

/// One call of an op. Constructing it replaces the operands with their conversions and allocates the result.
class OpCall {
 public:
  /// With `in_place`, the result takes the first operand's memory.
  [[gnu::noinline]] OpCall(const OpInfo& info, const ChosenSbps& sbps, const Dims& shape, const BoundaryRule& rule,
                           std::span<VariablePtr> operands, bool in_place)
      : event_("op", info.name), name_(info.name), linear_(info.linear), reshapes_(info.reshapes), operands_(operands) {
    if (const Communicator* communicator = current<Communicator>()) communicator->poll();
    check_shape(name_, shape);
    StandIns::replace_all(operands);
    for (std::size_t i = 0; i < operands.size(); ++i) operands[i]->note_read(name_, info.overwrites && i == 0);
    const MeshPtr& mesh = common_mesh(name_, operands);
    const bool local = sbps.result.is_local();
    if (local && mesh && !mesh->has_self())
      fail(name_, ": a Local operand meets one on ", *mesh, ", of which this rank holds nothing");

    Layout result{info.result_elements, info.result_order, {shape, local ? nullptr : mesh, sbps.result}};
    bool all_lie_like_result = rule.axis < 0 && sbps.further.empty();  // Then nothing is aligned or converted.
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const Layout& given = operands[i]->array->layout;
      all_lie_like_result = all_lie_like_result && given.order == info.operand_orders[i] &&
                            given.distribution.sbp == sbps.operands[i] && given.distribution == result.distribution;
      if (!local) result.distribution.descend_from(given.distribution);
      if (!info.differentiable || !operands[i]->is_recorded()) continue;
      operands[i]->check_history(name_);
      needed_ |= axis_bit(static_cast<int>(i));
    }
    List<Layout> layouts;
    if (!all_lie_like_result) layouts = aligned_layouts(info, sbps, rule, result.distribution);
    note_summand(0, result.distribution);

    if (in_place) claim_first_operand(result);
    for (std::size_t i = 0; i < layouts.size(); ++i)
      convert(operands[i], layouts[i], sbps.conversion(i), layouts[0].distribution, info.saves_weights);
    if (in_place) {
      result_ = overwritten_->array;
    } else {
      result_ = info.reshapes ? lazy_copy(*operands[0]->array, std::move(result)) : make_array(std::move(result));
      result_->note_use();  // A captured step knows its tensors by the order of their first uses.
    }
  }

  OpCall(const OpCall&) = delete;
  OpCall& operator=(const OpCall&) = delete;
  [[gnu::noinline]] ~OpCall() = default;

  /// False on a rank outside the placement, which runs no kernel.
  [[nodiscard]] bool runs_here() const { return result_->distribution().has_self(); }
  [[nodiscard]] bool needs_gradient() const { return needed_ != 0; }
  [[nodiscard]] const ArrayPtr& result() const { return result_; }
  [[nodiscard]] OpContext context() const {
    return {name_, operands_[0]->array->distribution(), later_summands_, needed_};
  }

  /// Says that the op divides a sum over samples by `count`.
  [[gnu::noinline]] void set_count(double count) { count_ = Shared<const MeanCount>::make(MeanCount{count, nullptr}); }

  /// The same for a scalar of the elements `doubles`, which is null where the op has not run.
  [[gnu::noinline]] void set_count(const Elements& doubles, const ArrayPtr& count) {
    const Distribution& where = result_->distribution();
    const MeshSbp whole = where.mesh ? MeshSbp{{}, where.sbp.mesh_axes} : Local::value;
    const Layout layout{&doubles, &order_of<Contiguous<0>>, {{}, where.mesh, whole}};
    count_ = Shared<const MeanCount>::make(MeanCount{1, make_array(layout, count ? count->storage : nullptr)});
  }

  /// The result as a tensor. `pullback` is null unless `needs_gradient()`.
  [[gnu::noinline]] VariablePtr finish(PullbackPtr pullback) {
    NodePtr node;
    if (pullback) {
      List<NodePtr> sources(operands_.size());
      for (std::size_t i = 0; i < sources.size(); ++i) sources[i] = operands_[i]->node;
      node = make_node(name_, std::move(sources), std::move(pullback), result_->distribution());
      node->is_linear = is_linear();
      node->count = std::move(count_);
    }
    if (!overwritten_) return make_variable(std::move(result_), std::move(node));
    if (node) overwritten_->node = std::move(node);
    return overwritten_;
  }

 private:
  friend class OpPullback;

  /// A cast only rounds. A scalar that parameters alone decide, such as a learned temperature, counts as a constant.
  [[nodiscard]] bool is_linear() const {
    unsigned with_data = 0;
    for (std::size_t i = 0; i < operands_.size(); ++i)
      if (operands_[i]->node && operands_[i]->node->reads_data) with_data |= axis_bit(static_cast<int>(i));
    return name_ == "cast" || linear_.covers(result_->shape().size() == 0 && with_data != 0 ? with_data : needed_);
  }

  /// What the operands must be converted to. It also settles the boundaries of the results.
  List<Layout> aligned_layouts(const OpInfo& info, const ChosenSbps& sbps, const BoundaryRule& rule,
                               Distribution& result) {
    List<Layout> layouts;
    layouts.reserve(operands_.size());
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      const Layout& given = operands_[i]->array->layout;
      layouts.push_back({given.elements, info.operand_orders[i], given.distribution.with_sbp(sbps.operands[i])});
    }
    if (info.broadcasts) use_unit_axes_whole(layouts, result);
    for (Layout& further : sbps.further) {
      further.distribution.mesh = result.mesh;
      if (result.mesh) further.distribution.descend_from(result);
      layouts.push_back(further);
    }
    align(name_, rule, info.halo_axes, operands_, layouts, result);
    for (std::size_t r = sbps.further.size(); r > 0; --r, layouts.pop_back()) {
      sbps.further[r - 1].distribution = layouts.back().distribution;
      note_summand(static_cast<int>(r), layouts.back().distribution);
    }
    for (std::size_t i = 0; i < operands_.size(); ++i)
      check_conversion_allowed(name_, i, operands_[i]->array->distribution(), layouts[i].distribution, rule.axis >= 0);
    return layouts;
  }

  void convert(VariablePtr& operand, const Layout& to, const Conversion* planned, const Distribution& batch,
               bool saves_weights) {
    const VariablePtr given = operand;
    const AxisSet along = gathered_for_batch(*given, to.distribution, batch);
    const VariablePtr gathered = along != 0 && given->bucket ? given->bucket->gather(*given, along, name_) : nullptr;
    operand = convert_variable(gathered ? gathered : given, to, name_, planned);
    if (saves_weights && along != 0 && to.distribution.shape.size() > 1)
      weights_.push_back({given->array, operand->array, gathered ? given->bucket : nullptr, along});
  }

  void note_summand(int result, const Distribution& where) {
    const AxisSet partial = partial_axes(where.sbp);
    if (partial != 0 && where.has_self() && !where.mesh->is_first_along(partial)) later_summands_ |= axis_bit(result);
  }

  /// If gradients flow, the op reads a copy of the first operand, which backward may need after it is overwritten.
  void claim_first_operand(const Layout& result) {
    overwritten_ = operands_[0];
    const Variable& target = *overwritten_;
    require(target.array->layout.same_as(result), name_, ": in place, the result ", result.distribution.shape,
            " must have the first operand's shape ", target.array->shape(), ". Use the op without the underscore");
    require(!target.is_recorded() || !target.holds_leaf(), name_,
            ": a leaf that requires a gradient cannot change in place. Do it under NoGrad");
    if (target.array->storage->is_unset()) target.array->mark_written();  // Only an op that overwrites it gets here.
    if (needs_gradient()) {
      const VariablePtr before = clone_variable(target, name_);
      for (VariablePtr& operand : operands_)
        if (operand == overwritten_) operand = before;
    }
    target.array->mark_written();
    overwritten_->version = target.array->storage->version();
  }

  ScopedEvent event_;
  std::string_view name_;
  LinearOperands linear_;
  bool reshapes_;
  Shared<const MeanCount> count_;
  std::span<VariablePtr> operands_;
  unsigned needed_ = 0;
  unsigned later_summands_ = 0;
  ArrayPtr result_;
  VariablePtr overwritten_;
  List<GatheredWeight> weights_;
};

/// A pullback that runs an op's local backward. Under the gradient types it needs no conversion.
class OpPullback : public Pullback {
 public:
  [[gnu::noinline]] explicit OpPullback(OpCall& call)
      : context_(call.context()), op_(call.name_), reshapes_(call.reshapes_), weights_(std::move(call.weights_)) {
    for (GatheredWeight& weight : weights_) weight.release();
    layouts_.reserve(call.operands_.size());
    for (const VariablePtr& operand : call.operands_) layouts_.push_back(operand->array->layout.gradient());
  }
  [[gnu::noinline]] ~OpPullback() override = default;

  void offer(std::size_t operand, GradientSum& sum, bool is_last) final {
    if (sums_.empty()) sums_ = List<const Array*>(layouts_.size());
    sums_[operand] = sum.target_for(layouts_[operand], is_last);
    context_.sums_ = {sums_.begin(), sums_.size()};
  }

  void run(ArrayPtr gradient, std::span<ArrayPtr> operand_gradients) override {
    if (reshapes_) {
      operand_gradients[0] = lazy_copy(*gradient, layouts_[0]);
      return;
    }
    for (const GatheredWeight& weight : weights_) weight.gather(op_);
    weights_ = {};
    for (std::size_t i = 0; i < layouts_.size(); ++i)
      if (context_.needs_gradient(static_cast<int>(i)) && context_.gradient_sum(i) == nullptr)
        operand_gradients[i] = make_array(layouts_[i]);
    if (gradient->distribution().has_self()) backward(context_, gradient, operand_gradients);
  }

 private:
  virtual void backward(const OpContext& context, const ArrayPtr& gradient, std::span<ArrayPtr> operand_gradients) = 0;

  OpContext context_;
  std::string_view op_;
  bool reshapes_;
  List<Layout> layouts_;
  List<GatheredWeight> weights_;
  List<const Array*> sums_;
};

}  // namespace tessera::detail
