#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/ops/reshape.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// Along a split axis the result is balanced, and each operand is first exchanged so that its parts lie where the
/// result's do. `Xs` are all `Y`.
template <int Axis, class Y, class... Xs>
class Cat {
  static constexpr std::size_t arity = sizeof...(Xs);

 public:
  static constexpr std::string_view name = "cat";
  static constexpr int shifted_axis = Axis;

  explicit Cat(const std::array<std::int64_t, arity>& extents) {
    for (std::size_t i = 0; i < arity; ++i) starts_[i + 1] = starts_[i] + extents[i];
  }

  static constexpr Signatures<arity> signatures() {
    std::array<AxisSbp, arity> partial{};
    partial.fill(sbp::partial_sum);
    return elementwise_signatures<arity>({Xs::axes...}).add(partial, sbp::partial_sum);
  }

  [[nodiscard]] Shape<Y::axes> shape(const Shape<Xs::axes>&... operands) const {
    const std::array<Shape<Y::axes>, arity> shapes{operands...};
    Shape<Y::axes> result = shapes[0];
    for (const Shape<Y::axes>& other : shapes) {
      result[Axis] = other[Axis];
      require(result == other, "cat: shapes ", shapes[0], " and ", other, " must agree except along axis ", Axis);
    }
    result[Axis] = starts_[arity];
    return result;
  }

  [[nodiscard]] std::int64_t operand_boundary(std::size_t operand, std::int64_t boundary) const {
    return std::clamp(boundary, starts_[operand], starts_[operand + 1]) - starts_[operand];
  }

  void forward(const OpContext& /*context*/, Y& y, const Xs&... operands) const {
    std::size_t i = 0;
    for (const Y* x : {&operands...}) copy_into(window(y, i++, *x), *x);
  }

  void backward(const OpContext& /*context*/, const Y& dy, Xs&... gradients) const {
    std::size_t i = 0;
    for (Y* dx : {&gradients...}) {
      if (*dx) copy_into(*dx, window(dy, i, *dx));
      ++i;
    }
  }

 private:
  template <class Whole>
  auto window(Whole& whole, std::size_t operand, const Y& part) const {
    const std::int64_t first = starts_[operand] + part.offset()[Axis] - whole.offset()[Axis];
    return whole.view().narrow(Axis, first, part.shape()[Axis]);
  }

  std::array<std::int64_t, arity + 1> starts_{};
};

template <int Axis, class X, class... Xs>
using CatFor = Cat<axis_of<Axis, X::axes>, ShardOf<X>, ShardOf<X>, std::conditional_t<true, ShardOf<X>, Xs>...>;

template <int Axis, class X>
using Unsqueezed = OpResult<Unsqueeze<X, Axis>, X>;

template <class A, class B>
void check_stackable(const A& first, const B& other) {
  require(Dims(first.shape()) == Dims(other.shape()), "stack: shapes ", first.shape(), " and ", other.shape(),
          " differ");
}

}  // namespace detail

/// Joins tensors along `Axis`. The result has the format of the first.
template <int Axis, AnyTensor X, AnyTensor... Xs>
OpResult<detail::CatFor<Axis, X, Xs...>, X, Xs...> cat(const X& first, const Xs&... others) {
  return apply(detail::CatFor<Axis, X, Xs...>({first.shape()[Axis], others.shape()[Axis]...}), first, others...);
}

/// Joins any number of tensors of one type, in rounds of pairs.
template <int Axis, AnyTensor X>
X cat(std::vector<X> tensors) {
  require(!tensors.empty(), "cat: no tensors. Give at least one");
  if (tensors.size() == 1) return clone(tensors[0]);
  for (std::size_t gap = 1; gap < tensors.size(); gap *= 2)
    for (std::size_t i = 0; i + gap < tensors.size(); i += 2 * gap)
      tensors[i] = cat<Axis>(tensors[i], tensors[i + gap]);
  return tensors[0];
}

///@{
/// Joins tensors of one shape along a new axis, which is `Axis` of the result.
template <int Axis, AnyTensor X, AnyTensor... Xs>
OpResult<detail::CatFor<Axis, detail::Unsqueezed<Axis, X>, Xs...>, detail::Unsqueezed<Axis, X>,
         detail::Unsqueezed<Axis, Xs>...>
stack(const X& first, const Xs&... others) {
  (detail::check_stackable(first, others), ...);
  return cat<Axis>(unsqueeze<Axis>(first), unsqueeze<Axis>(others)...);
}

template <int Axis, AnyTensor X>
detail::Unsqueezed<Axis, X> stack(const std::vector<X>& tensors) {
  require(!tensors.empty(), "stack: no tensors. Give at least one");
  std::vector<detail::Unsqueezed<Axis, X>> parts;
  parts.reserve(tensors.size());
  for (const X& x : tensors) {
    detail::check_stackable(tensors[0], x);
    parts.push_back(unsqueeze<Axis>(x));
  }
  return cat<Axis>(std::move(parts));
}
///@}

}  // namespace tessera
