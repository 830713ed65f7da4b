#pragma once

#include <string_view>
#include <utility>

#include <tessera/array/redistribute.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/list.hpp>

namespace tessera::detail {

/// The stages' copies of parameters that lie on other ranks too, and of which they hold no replica. A copy is fetched
/// once for all of a step's micro-batches, and collects their gradients.
class SharedWeights {
 public:
  /// Null if there is no such copy yet.
  [[nodiscard]] VariablePtr find(const VariablePtr& weight, const Layout& to) const {
    for (const Copy& each : copies_)
      if (each.weight == weight && each.copy->array->layout.same_as(to)) return each.copy;
    return nullptr;
  }

  /// Every rank of both meshes calls it.
  VariablePtr fetch(const VariablePtr& weight, const Layout& to) {
    weight->note_read(op);
    VariablePtr copy = make_variable(convert_array(weight->array, to, op), weight->node ? make_node() : nullptr);
    copy->frozen = weight->frozen;
    copies_.push_back({weight, copy});
    return copy;
  }

  /// Adds each copy's gradient to its parameter's. Every rank calls it, after the schedule.
  void return_gradients() {
    for (const auto& [weight, copy] : std::exchange(copies_, {})) {
      if (!copy->node) continue;
      ArrayPtr gradient = copy->node->gradient.take();
      if (!gradient) gradient = zero_array(copy->array->layout.gradient());
      weight->node->accumulate(convert_array(std::move(gradient), weight->array->layout.gradient(), op));
    }
  }

 private:
  struct Copy {
    VariablePtr weight;
    VariablePtr copy;
  };

  static constexpr std::string_view op = "to_stage";

  List<Copy> copies_;
};

}  // namespace tessera::detail
