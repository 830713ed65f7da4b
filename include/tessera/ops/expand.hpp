#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include <tessera/ops/detail/indexing.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// Adds up a few copies that lie end to end. A call keeps `lanes` sums in registers, and so makes one pass.
template <class T>
struct SumCopies {
  static constexpr std::int64_t lanes = 16, most = 32;
  const T* copies;
  std::int64_t count;
  std::int64_t size;
  T* sums;

  TESSERA_HOST_DEVICE void operator()(std::int64_t call) const {
    std::array<Wide<T>, lanes> sum{};
    for (std::int64_t copy = 0; copy < count; ++copy)
      for (std::size_t lane = 0; lane < lanes; ++lane) sum[lane] += widen((copies + copy * size + call * lanes)[lane]);
    for (std::size_t lane = 0; lane < lanes; ++lane) (sums + call * lanes)[lane] = convert<T>(sum[lane]);
  }
};

/// Broadcasts to `M` axes, among which the operand's are those from `First` on.
template <class X, int M, int First>
struct Expand {
  using Y =
      Shard<typename X::Device, typename X::Dtype, std::conditional_t<M == X::axes, typename X::Format, Contiguous<M>>>;
  static constexpr std::string_view name = "expand";
  static constexpr bool broadcasts = true;
  static constexpr AxisSet added = first_axes(M) & ~(first_axes(First + X::axes) & ~first_axes(First));
  Dims extents;

  static constexpr Signatures<1> signatures() {
    Signatures<1> list;
    for (int axis = 0; axis < X::axes; ++axis) list.add({sbp::split(axis)}, sbp::split(First + axis));
    return list.add({sbp::partial_sum}, sbp::partial_sum);
  }

  [[nodiscard]] Shape<M> shape(const Shape<X::axes>& x) const {
    Dims y = extents;
    for (int axis = 0; axis < M; ++axis) {
      const bool is_new = contains(added, axis);
      const std::int64_t own = is_new ? 1 : x[axis - First];
      if (y[axis] == -1 && !is_new) y[axis] = own;
      require(y[axis] >= 0 && (own == 1 || y[axis] == own), "expand: ", x, " cannot become ", extents,
              ". Only new axes and those of extent 1 grow, and -1 keeps an extent. Use repeat for the others");
    }
    return y.as_shape<M>();
  }

  static void forward(const OpContext& /*context*/, Y& y, const X& x) { copy_into(y, x.view().unsqueeze(added)); }

  static void backward(const OpContext& /*context*/, const Y& dy, X& dx) {
    auto sums = dx.view().unsqueeze(added);
    if constexpr (loops_freely<typename X::Device> && is_row_major<typename X::Format>()) {
      using Kernel = SumCopies<typename X::Dtype>;
      int kept = 0;  // Before this axis, all are summed over.
      while (kept < M && sums.dims()[kept] == 1) ++kept;
      bool end_to_end = dx.size() > 0 && dx.size() % Kernel::lanes == 0 && dy.size() / dx.size() <= Kernel::most;
      for (; kept < M; ++kept) end_to_end = end_to_end && sums.dims()[kept] == dy.shape()[kept];
      if (end_to_end)
        return X::Device::for_each(dx.size() / Kernel::lanes,
                                   Kernel{dy.data(), dy.size() / dx.size(), dx.size(), dx.data()},
                                   Kernel::lanes * dy.size() / dx.size());
    }
    map_or_sum(Identity{}, sums, dy);
  }
};

template <int Axes, int M>
constexpr int checked_wider() {
  static_assert(M >= Axes, "This op adds axes in front, and drops none. Give a number for each axis of the tensor.");
  return M >= Axes ? M : Axes;
}

template <class X, int M>
using ExpandFor = Expand<ShardOf<X>, checked_wider<X::axes, M>(), checked_wider<X::axes, M>() - X::axes>;

template <class Indices, class... Xs>
struct Grids;
template <std::size_t... I, class... Xs>
struct Grids<std::index_sequence<I...>, Xs...> {
  template <class X, std::size_t Axis>
  using Op = Expand<Shard<typename X::Device, typename X::Dtype, Contiguous<1>>, sizeof...(Xs), static_cast<int>(Axis)>;
  using Type = std::tuple<OpResult<Op<Xs, I>, Xs>...>;

  static Type of(const Xs&... vectors) {
    const Dims shape{vectors.shape()[0]...};
    return Type{apply(Op<Xs, I>{shape}, vectors)...};
  }
};

template <class... Xs>
using GridsOf = Grids<std::make_index_sequence<sizeof...(Xs)>, Xs...>;

}  // namespace detail

///@{
/// A copy of `x` broadcast to `extents`, as in `expand(x, {8, -1, -1})`. Axes of extent 1 grow, new ones come in front,
/// and -1 keeps an extent. Elementwise ops broadcast by themselves, without the copy.
template <int N, AnyTensor X>
OpResult<detail::ExpandFor<X, N>, X> expand(const X& x, const Shape<N>& extents) {
  return apply(detail::ExpandFor<X, N>{extents}, x);
}

template <AnyTensor X, std::size_t N>
OpResult<detail::ExpandFor<X, N>, X> expand(
    const X& x, const std::int64_t (&extents)[N]) {  // NOLINT(modernize-avoid-c-arrays): it counts a braced list.
  return expand(x, Shape<N>(std::to_array(extents)));
}
///@}

/// A tuple with one grid for each vector, as in `auto [rows, columns] = meshgrid(y, x)`. Grid k repeats vector k along
/// all axes but k, which is PyTorch's `indexing="ij"`.
template <AnyTensor... Xs>
  requires(sizeof...(Xs) > 0)
typename detail::GridsOf<Xs...>::Type meshgrid(const Xs&... vectors) {
  return detail::GridsOf<Xs...>::of(vectors...);
}

}  // namespace tessera
