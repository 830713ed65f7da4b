#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>

#include <tessera/array/array.hpp>
#include <tessera/array/redistribute.hpp>
#include <tessera/autograd/node.hpp>
#include <tessera/autograd/read_log.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/list.hpp>
#include <tessera/core/process_wide.hpp>
#include <tessera/core/shared.hpp>
#include <tessera/core/step_watch.hpp>
#include <tessera/sbp/conversion.hpp>

namespace tessera {
namespace detail {

TESSERA_PROCESS_WIDE inline bool& recording_enabled() {
  static thread_local bool enabled = true;
  return enabled;
}

class TESSERA_VISIBLE BucketedWeight;

/// What a `Tensor` is a handle to.
struct Variable {
  ArrayPtr array;
  NodePtr node;  ///< Null unless the tensor requires a gradient.

  std::uint64_t version = 0;  ///< Of the memory, when `node` last described it.
  bool frozen = false;        ///< Whether it requires no gradient because the user said so.
  bool shares_leaf = false;   ///< Whether its memory is that of a leaf, as after `to_local` of a parameter.
  bool has_optimizer = false;
  bool differs_by_rank = false;  ///< Whether the replicas of this buffer have each been updated from a rank's own data.
  const void* run_time = &creation_count();  ///< Tells apart copies of the library that a linker has not merged.

  // What an optimizer has settled for a parameter.
  bool keeps_width = false;                  ///< Whether ranks add its 16-bit gradients in 16 bits.
  std::shared_ptr<BucketedWeight> bucket{};  ///< Where ops get it from under ZeRO-3.

  [[nodiscard]] bool is_recorded() const { return node && recording_enabled(); }
  [[nodiscard]] bool holds_leaf() const { return shares_leaf || (node && node->is_leaf()); }

  /// Call it wherever an op or a conversion takes this as an operand.
  [[gnu::noinline]] void note_read(std::string_view op, bool overwrites = false) const {
    require(run_time == &creation_count(), op,
            ": this tensor comes from a shared library or program with a run time of its own. Link the program with "
            "-rdynamic, open libraries with RTLD_GLOBAL, and let version scripts export *tessera_0_2*");
    if (!overwrites) array->storage->check_set(op);
    ReadLog::note(array->storage);
    if (StepWatch* watch = current<StepWatch>()) [[unlikely]] {
      for (const char letter : op) watch->note(static_cast<unsigned char>(letter));
      watch->read(*this);
    }
  }

  /// Handles with separate histories can share memory. Once one has changed it, the others' nodes no longer fit.
  void check_history(std::string_view op) const {
    require(!node || node->is_leaf() || version == array->storage->version(), op,
            ": this tensor was changed in place through another that shares its memory, so its gradient would be "
            "wrong. Change a clone(x) instead");
  }
};

using VariablePtr = Shared<Variable>;

[[gnu::noinline]] inline VariablePtr make_variable(ArrayPtr array, NodePtr node = nullptr) {
  const std::uint64_t version = array->storage->version();
  return VariablePtr::make(Variable{std::move(array), std::move(node), version});
}

/// Makes `handle` one to `other`.
[[gnu::noinline]] inline void rebind(VariablePtr& handle, const VariablePtr& other) {
  if (handle == other) return;
  handle->array->storage->count_outer_change();
  handle = other;
}

[[gnu::noinline]] inline void set_requires_grad(Variable& variable, bool wanted) {
  require(wanted || !variable.node || variable.node->is_leaf(),
          "set_requires_grad: this tensor is the result of an op. Use detach(x) to leave the graph");
  variable.frozen = !wanted;
  if (const StepWatch* watch = current<StepWatch>();
      watch != nullptr && variable.array->storage->made_in() != watch->id())
    stay_eager("freezes or unfreezes a tensor");
  if (wanted != (variable.node != nullptr)) {
    variable.node = wanted ? make_node() : nullptr;
    variable.array->storage->count_outer_change();
    variable.array->storage->set_recipe(nullptr);  // Backward stops at a leaf, short of the op that has the recipe.
  }
  if (wanted) variable.node->has_optimizer = variable.has_optimizer;
}

/// The result `array` of a linear op on one operand. `pullback` is null unless the operand `is_recorded()`.
[[gnu::noinline]] inline VariablePtr record_result(std::string_view op, ArrayPtr array, const Variable& operand,
                                                   PullbackPtr pullback) {
  operand.note_read(op);
  if (!pullback) return make_variable(std::move(array));
  operand.check_history(op);
  NodePtr node = make_node(op, List<NodePtr>(1, operand.node), std::move(pullback), array->distribution());
  node->is_linear = true;
  VariablePtr result = make_variable(std::move(array), std::move(node));
  result->shares_leaf = result->array->storage == operand.array->storage && operand.holds_leaf();
  return result;
}

/// The result `array` of a linear op on one operand, whose gradient is `backward(gradient of the result)`.
template <class Backward>
VariablePtr record_unary(std::string_view op, ArrayPtr array, const Variable& operand, Backward backward) {
  struct Unary final : Pullback {
    explicit Unary(Backward function) : function(std::move(function)) {}
    void run(ArrayPtr gradient, std::span<ArrayPtr> out) override { out[0] = function(std::move(gradient)); }
    Backward function;
  };
  return record_result(op, std::move(array), operand,
                       PullbackPtr(operand.is_recorded() ? new Unary(std::move(backward)) : nullptr));
}

/// A copy with memory of its own, through which gradients flow.
[[gnu::noinline]] inline VariablePtr clone_variable(const Variable& from, std::string_view op) {
  return record_unary(op, copy_of(*from.array), from, [](ArrayPtr gradient) { return gradient; });
}

/// Converts differentiably: the backward of A to C is the conversion of gradient(C) to gradient(A).
[[gnu::noinline]] inline VariablePtr convert_variable(const VariablePtr& from, const Layout& to, std::string_view op,
                                                      const Conversion* planned = nullptr) {
  if (from->array->layout.same_as(to)) return from;
  const Route* way_back = planned != nullptr ? &planned->backward : nullptr;
  return record_unary(op, convert_array(from->array, to, op, planned != nullptr ? &planned->forward : nullptr), *from,
                      [back = from->array->layout.gradient(), op, way_back](ArrayPtr gradient) {
                        return convert_array(std::move(gradient), back, op, way_back);
                      });
}

/// Thrown by a saved shard that an in-place op has changed. `run_backward` adds the op's name.
struct TESSERA_VISIBLE SpoiledValue : Error {
  SpoiledValue() : Error("a saved value was changed in place") {}
};

}  // namespace detail

/// While one lives, this rank's ops record nothing for backward.
class [[nodiscard]] NoGrad {
 public:
  NoGrad() : was_enabled_(std::exchange(detail::recording_enabled(), false)) {}
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad() { detail::recording_enabled() = was_enabled_; }

 private:
  bool was_enabled_;
};

}  // namespace tessera
