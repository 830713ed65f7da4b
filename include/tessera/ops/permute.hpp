#pragma once

#include <array>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include <tessera/ops/detail/axes.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

/// A permutation as a template argument: hexadecimal digit k is the operand's axis that becomes axis k.
template <int N, int... Axes>
constexpr unsigned checked_permutation() {
  constexpr bool valid = sizeof...(Axes) == N && (has_axis(Axes, N) && ...) &&
                         is_permutation(std::array<int, sizeof...(Axes)>{wrap_axis(Axes, N)...});
  static_assert(valid,
                "permute takes each axis of the tensor once. Name them in their new order: permute<0, 2, 1>(x).");
  unsigned code = 0;
  [[maybe_unused]] unsigned digit = 0;
  if constexpr (valid) ((code |= static_cast<unsigned>(wrap_axis(Axes, N)) << 4 * digit++), ...);
  return valid ? code : 0x76543210U;
}

template <class D, class T, class F, unsigned Code>
class Permute {
  static constexpr std::array<int, F::axes> source = [] {
    std::array<int, F::axes> axes{};
    for (std::size_t k = 0; k < axes.size(); ++k) axes[k] = static_cast<int>(Code >> 4 * k & 0xfU);
    return axes;
  }();

  /// Whether the operand's memory is the result's in format `G`.
  template <class G>
  static constexpr bool lies_as() {
    for (std::size_t i = 0; i < source.size(); ++i)
      if (source[static_cast<std::size_t>(G::order[i])] != F::order[i]) return false;
    return true;
  }

  using Last = std::conditional_t<(F::axes > 2), ChannelsLast<(F::axes > 2 ? F::axes : 2)>, Contiguous<F::axes>>;
  using X = Shard<D, T, F>;
  using Y = Shard<D, T, std::conditional_t<lies_as<Last>(), Last, Contiguous<F::axes>>>;

 public:
  static constexpr std::string_view name = "permute";
  static constexpr bool reshapes = lies_as<typename Y::Format>();

  static constexpr Signatures<1> signatures() {
    Signatures<1> list;
    int axis = 0;
    for (const int from : source) list.add({sbp::split(from)}, sbp::split(axis++));
    return list.add({sbp::partial_sum}, sbp::partial_sum);
  }

  static Shape<F::axes> shape(const Shape<F::axes>& x) { return permuted(x).template as_shape<F::axes>(); }

  static void forward(const OpContext& /*context*/, Y& y, const X& x) {
    if constexpr (!reshapes) copy_into(y, window(x));
  }
  static void backward(const OpContext& /*context*/, const Y& dy, X& dx) {
    if constexpr (!reshapes) copy_into(window(dx), dy);
  }

 private:
  static Dims permuted(const Dims& values) {
    Dims result;
    for (const int from : source) result.push_back(values[from]);
    return result;
  }

  template <class S>
  static auto window(S& x) {
    return Strided<D, decltype(x.data())>(permuted(x.shape()), {x.data(), permuted(x.strides())});
  }
};

template <class X, int... Axes>
using PermuteFor =
    Permute<typename X::Device, typename X::Dtype, typename X::Format, checked_permutation<X::axes, Axes...>()>;

}  // namespace detail

/// `x` with its axes in the given order. A split follows its axis. If the memory of `x` is the result's in `Contiguous`
/// or `ChannelsLast`, the result has that format and shares it until one is written. Otherwise it is a `Contiguous`
/// copy.
template <int... Axes, AnyTensor X>
OpResult<detail::PermuteFor<X, Axes...>, X> permute(const X& x) {
  return apply(detail::PermuteFor<X, Axes...>{}, x);
}

}  // namespace tessera
