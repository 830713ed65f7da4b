#pragma once

#include <concepts>
#include <string_view>
#include <type_traits>

#include <tessera/core/error.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/op/kernels.hpp>

// The result of an op whose operands broadcast.

namespace tessera::kit {

/// The format of a broadcast result: that of the first operand with the most axes.
template <class F, class... Others>
struct WidestFormat {
  using Type = F;  ///< The format.
};
/// \cond
template <class F, class G, class... Others>
struct WidestFormat<F, G, Others...> : WidestFormat<std::conditional_t<(G::axes > F::axes), G, F>, Others...> {};
/// \endcond

/// The shape that `shapes` broadcast to, as in NumPy. The error for those that do not names `op`.
template <int N, class First, class... Shapes>
Shape<N> broadcast_or_fail(std::string_view op, const First& first, const Shapes&... shapes) {
  if constexpr (std::same_as<First, Shape<N>> && (std::same_as<Shapes, First> && ...)) {
    if (((shapes == first) && ...)) return first;
  }
  const auto common = detail::broadcast_shape({Dims(first), Dims(shapes)...});
  if (!common) {
    fail(op, ": shapes ", first, text(" and ", shapes)...,
         " do not broadcast. From the last axis on, extents must be equal or 1");
  }
  return common->template as_shape<N>();
}

}  // namespace tessera::kit
