#pragma once

#include <cstddef>
#include <cstdint>
#include <set>
#include <utility>
#include <vector>

#include <tessera/array/jobs.hpp>
#include <tessera/autograd/backward_pass.hpp>
#include <tessera/core/function_ref.hpp>
#include <tessera/core/list.hpp>
#include <tessera/device/cpu/policy.hpp>

namespace tessera::detail {

/// Keeps the gradients of a step's micro-batches apart from what the leaves held before, so that they can be scaled.
template <class D>
class StepGradients {
 public:
  /// Runs a backward whose gradients `scale` will reach.
  void collect(FunctionRef<void()> backward) {
    const auto set_aside = [&](const NodePtr& leaf) {
      if (seen_.insert(leaf.get()).second) leaves_.push_back({leaf, std::exchange(leaf->gradient, {})});
    };
    LeafHook hook(set_aside);
    const Current<LeafHook> listening(hook);
    backward();
  }

  /// Whether this rank holds any part of them.
  [[nodiscard]] bool any_here() const {
    for (const Leaf& leaf : leaves_)
      if (leaf.node->gradient && leaf.node->gradient.unrounded().count() > 0) return true;
    return false;
  }

  /// `factor` is in the device's memory.
  void scale(const double* factor) const {
    if (!D::asynchronous && *factor == 1) return;
    List<const Array*> arrays;
    for (const Leaf& leaf : leaves_) {
      if (!leaf.node->gradient) continue;
      const Array& sum = leaf.node->gradient.unrounded();
      if (sum.elements().device == D::name) {
        arrays.push_back(&sum);
      } else if (sum.elements().dtype == DtypeId::float32) {
        scale_on_host<float>(sum, factor);
      } else {
        scale_on_host<double>(sum, factor);
      }
    }
    scale_arrays<D>(arrays, factor);
  }

  /// Adds them to what the leaves held before.
  void merge() {
    for (Leaf& leaf : std::exchange(leaves_, {})) {
      if (!leaf.earlier) continue;
      if (leaf.node->gradient) leaf.earlier.add(leaf.node->gradient.take());
      leaf.node->gradient = std::move(leaf.earlier);
    }
  }

 private:
  struct Leaf {
    NodePtr node;
    GradientSum earlier;
  };

  /// For a part of the model that is on another device than the loss.
  template <class T>
  static void scale_on_host(const Array& array, const double* factor) {
    double known = 1;
    elements_of<D, double>.download({1}, {&known, {1}}, {factor, {1}});
    if (known == 1 || array.count() == 0) return;
    std::vector<T> values(static_cast<std::size_t>(array.count()));
    array.elements().download({array.count()}, {values.data(), {1}}, {array.data(), {1}});
    for (T& value : values) value *= static_cast<T>(known);
    array.elements().upload({array.count()}, {array.data(), {1}}, {values.data(), {1}});
  }

  std::set<const Node*> seen_;
  List<Leaf> leaves_;
};

}  // namespace tessera::detail
