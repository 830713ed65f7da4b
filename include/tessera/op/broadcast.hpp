#pragma once

#include <string>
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
template <int N, class... Shapes>
Shape<N> broadcast_or_fail(std::string_view op, const Shapes&... shapes) {
  const auto common = detail::broadcast_shape({Dims(shapes)...});
  if (!common) {
    const std::string all = text(text(" and ", shapes)...);
    fail(op, ": shapes ", all.substr(5), " do not broadcast. From the last axis on, extents must be equal or 1");
  }
  return common->template as_shape<N>();
}

}  // namespace tessera::kit
