#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <cstdlib>
#include <optional>

#include <tessera/comm/placement.hpp>
#include <tessera/nn/init.hpp>
#include <tessera/nn/module.hpp>
#include <tessera/tensor/creation.hpp>

namespace tessera::detail {

/// A tensor that shares `axis` with a weight, as a bias does the outputs, is split where the weight is along that axis.
constexpr MeshSbp split_along(MeshSbp weight, int axis) {
  for (int k = 0; k < weight.mesh_axes; ++k)
    if (!weight[k].splits(axis)) weight[k] = sbp::broadcast;
  return weight;
}

template <class S, int Axis>
using SplitAlong = PolicyOf<encode(split_along(S::value, Axis))>;

template <class S>
using PerOutput = SplitAlong<S, 0>;

/// A layer's result type cannot depend on whether it has a bias, though a bias could tip the choice of signature.
/// It is the type with one, so that a plan counts the bias too.
template <class Y, class X>
Y with_sbp_of(const X& x) {
  if constexpr (std::same_as<X, Y>) {
    return x;
  } else {
    return Y(convert_variable(variable_of(x), array_of(x).layout.with_sbp(sbp_of<Y>), "to_global"));
  }
}

/// For a constructor that takes a layer's sizes alone, as PyTorch's does.
template <class S, class Size>
const PlacementFor<S>& missing_placement() {
  static_assert(!std::integral<Size>, "A layer needs to know its ranks. Pass world.placement() before its sizes.");
  std::abort();
}

/// A layer with a weight [outputs, inputs, ...] and an optional bias. As in PyTorch, both start uniform within
/// 1 / sqrt(fan-in).
template <class D, class T, class F, class S>
class Weighted : public nn::Module<D> {
 public:
  using Weight = Tensor<D, T, F, S>;
  using Bias = Tensor<D, T, Contiguous<1>, PerOutput<S>>;

  Weight weight;
  std::optional<Bias> bias;

  void describe(nn::Members<D>& members) const override {
    members.parameter("weight", weight);
    members.parameter("bias", bias);
  }

 protected:
  Weighted(const PlacementFor<S>& placement, const Shape<F::axes>& shape, bool with_bias, std::int64_t multiple = 1,
           std::optional<int> axis = std::nullopt)
      : weight(in_multiples<Weight>(placement, shape, multiple, axis)) {
    require(!axis || (*axis >= 0 && *axis < F::axes), "split_multiple_axis: the weight ", shape, " has no axis ",
            axis.value_or(0), ". Give 0 for the outputs or 1 for the inputs");
    weight.set_requires_grad(true);
    const double bound = 1 / std::sqrt(fan(weight, nn::init::Fan::in));
    nn::init::uniform_(weight, {-bound, bound});
    if (!with_bias) return;
    bias.emplace(in_multiples<Bias>(placement, {shape[0]}, multiple, axis)).set_requires_grad(true);
    nn::init::uniform_(*bias, {-bound, bound});
  }

 private:
  /// Zeros, with every split, or that of `axis`, at multiples of `multiple`.
  template <class X>
  static X in_multiples(const PlacementFor<S>& placement, const Dims& shape, std::int64_t multiple,
                        std::optional<int> axis) {
    Distribution where = spread<X>(placement, shape);
    check_shape("new tensor", shape);
    for (const AxisSbp each : where.sbp)
      if (each.splits(axis.value_or(each.axis))) where.keep_multiple("split_multiple", each.axis, multiple);
    return filled<X>(where, 0);
  }
};

}  // namespace tessera::detail
