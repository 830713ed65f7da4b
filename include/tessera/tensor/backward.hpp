#pragma once

#include <concepts>

#include <tessera/autograd/backward_pass.hpp>
#include <tessera/autograd/late_gradients.hpp>
#include <tessera/autograd/variable.hpp>
#include <tessera/core/error.hpp>
#include <tessera/tensor/creation.hpp>
#include <tessera/tensor/tensor.hpp>

namespace tessera {

/// For `backward`.
struct BackwardOptions {
  /// Keep what the ops saved, for another backward through the same graph.
  bool retain_graph = false;
};

namespace detail {

[[gnu::noinline]] inline void backward_from(const Variable& root, const ArrayPtr& seed,
                                            const BackwardOptions& options) {
  require(root.node != nullptr,
          "backward: this tensor does not depend on any that requires a gradient. Call set_requires_grad(true) on "
          "one, and compute outside NoGrad");
  require(seed->shape() == root.array->shape(), "backward: the gradient is ", seed->shape(), " but the tensor is ",
          root.array->shape());
  root.note_read("backward");
  root.check_history("backward");
  WholeBackward whole;
  run_backward(root.node, convert_array(seed, root.array->layout.gradient(), "backward"), options.retain_graph);
  whole.deliver();
}

}  // namespace detail

/// Adds the gradient of `sum(y * dy)` to every leaf that `y` depends on. `dy` is converted to `y`'s gradient type.
template <AnyTensor Y, AnyTensor Dy>
void backward(const Y& y, const Dy& dy, const BackwardOptions& options = {}) {
  constexpr bool alike = std::same_as<typename Y::Device, typename Dy::Device> &&
                         std::same_as<typename Y::Dtype, typename Dy::Dtype> && Y::axes == Dy::axes &&
                         LocalTensor<Y> == LocalTensor<Dy>;
  static_assert(alike,
                "backward(y, dy) needs dy with y's device, dtype and axes, and Local only if y is. Convert dy first.");
  detail::backward_from(*variable_of(y), variable_of(dy)->array, options);
}

/// Adds the gradient of a scalar to every leaf that it depends on. `Local` losses add up over the ranks.
template <AnyTensor Y>
void backward(const Y& loss, const BackwardOptions& options = {}) {
  static_assert(Y::axes == 0, "backward(y) needs a scalar. Reduce y with sum or mean, or call backward(y, dy).");
  static_assert(Y::axes != 0 || detail::is_float_tensor<Y>,
                "Only floating-point tensors have gradients. Compute the loss in float, with no integer or bool step.");
  if constexpr (Y::axes == 0 && detail::is_float_tensor<Y>) {
    const auto one = detail::filled<typename Y::Gradient>(detail::array_of(loss).layout.gradient().distribution, 1);
    detail::backward_from(*variable_of(loss), variable_of(one)->array, options);
  }
}

}  // namespace tessera
