#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <string_view>

#include <tessera/core/shape.hpp>

namespace tessera {
namespace detail {

/// 0, 1, 2, ... with the axes from `moved` on rotated left by one, which puts axis `moved` last.
template <int N>
constexpr std::array<int, N> order_with_last(int moved) {
  std::array<int, N> order{};
  for (int i = 0; i < N; ++i) order[static_cast<std::size_t>(i)] = i < moved ? i : (i + 1 < N ? i + 1 : moved);
  return order;
}

template <std::size_t N>
constexpr bool is_permutation(const std::array<int, N>& order) {
  unsigned seen = 0;
  for (const int axis : order)
    if (axis >= 0 && axis < max_axes) seen |= 1U << static_cast<unsigned>(axis);
  return seen + 1 == 1U << N;
}

}  // namespace detail

/// A memory format: a name, the number of axes, and their order in memory from outermost to innermost.
template <class F>
concept FormatPolicy = requires {
  { F::name } -> std::convertible_to<std::string_view>;
  { F::order } -> std::convertible_to<std::array<int, F::axes>>;
} && detail::is_permutation(F::order);

/// Row-major: the last axis is innermost.
template <int N>
struct Contiguous {
  static_assert(N >= 0 && N <= max_axes, "A tensor has at most 8 axes. Flatten some of them.");

  ///@{
  /// As `FormatPolicy` describes it.
  static constexpr std::string_view name = "Contiguous";
  static constexpr int axes = N;
  static constexpr std::array<int, N> order = detail::order_with_last<N>(N - 1);
  ///@}
};

/// Axis 1, the channels, is innermost: NHWC for 4 axes and NDHWC for 5. The fast format for convolutional networks.
template <int N>
struct ChannelsLast {
  static_assert(N >= 2 && N <= max_axes, "ChannelsLast needs 2 to 8 axes. Use Contiguous for fewer.");

  ///@{
  /// As `FormatPolicy` describes it.
  static constexpr std::string_view name = "ChannelsLast";
  static constexpr int axes = N;
  static constexpr std::array<int, N> order = detail::order_with_last<N>(1);
  ///@}
};

namespace detail {

/// A format's order, below the types.
template <FormatPolicy F>
inline constexpr Dims order_of = [] {
  Dims order;
  for (const int axis : F::order) order.push_back(axis);
  return order;
}();

/// The strides, in elements and by logical axis, of dense data of `shape` laid out in `order`.
constexpr Dims dense_strides(const Dims& shape, const Dims& order) {
  Dims strides = shape;
  std::int64_t stride = 1;
  for (int i = order.size() - 1; i >= 0; --i) {
    strides[order[i]] = stride;
    stride *= shape[order[i]];
  }
  return strides;
}

constexpr Dims row_major_strides(const Dims& shape) {
  Dims order;
  for (int axis = 0; axis < shape.size(); ++axis) order.push_back(axis);
  return dense_strides(shape, order);
}

}  // namespace detail
}  // namespace tessera
