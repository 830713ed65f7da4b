#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include <tessera/array/distribution.hpp>
#include <tessera/core/error.hpp>
#include <tessera/core/format.hpp>
#include <tessera/core/shape.hpp>
#include <tessera/device/loops/window.hpp>
#include <tessera/op/halo.hpp>
#include <tessera/sbp/signatures.hpp>

namespace tessera {

/// An option for each of `N` spatial axes: `3` for all alike, or `{3, 5}`.
template <int N, class T = std::int64_t>
class PerAxis {
 public:
  /// One value, or `N`.
  template <class... Values>
    requires((sizeof...(Values) == 1 || sizeof...(Values) == N) &&
             ((std::integral<Values> || (std::floating_point<Values> && std::floating_point<T>)) && ...))
  constexpr PerAxis(Values... values) : values_{static_cast<T>(values)...} {
    if (sizeof...(Values) == 1) values_.fill(values_[0]);
  }

  /// Counts spatial axes from 0.
  constexpr T operator[](int axis) const { return values_[static_cast<std::size_t>(axis)]; }
  ///@{
  /// Compares and prints all `N` values, however they were given.
  friend constexpr bool operator==(const PerAxis&, const PerAxis&) = default;
  friend std::string to_string(const PerAxis& option) { return detail::list_text(option.values_); }
  ///@}

 private:
  std::array<T, N> values_;
};

namespace detail {

template <class Kernels>
concept TakesContiguous = Kernels::takes_contiguous;

/// The format in which `Kernels` with `N` spatial axes get a tensor whose format is `F`.
template <class Kernels, int N, class F>
using KernelFormat = std::conditional_t<TakesContiguous<Kernels> && std::same_as<F, Contiguous<N + 2>>,
                                        Contiguous<N + 2>, ChannelsLast<N + 2>>;

/// For kernels that take the two usual formats. Any other is converted.
template <class F>
struct UsualFormat {
  using Type = Contiguous<F::axes>;
};
template <int N>
struct UsualFormat<ChannelsLast<N>> {
  using Type = ChannelsLast<N>;
};

/// Whether the options make sense, and are small enough that their products cannot overflow.
constexpr bool is_sane(const WindowAxis& w) {
  constexpr std::int64_t most = std::int64_t{1} << 30;
  for (const std::int64_t size : {w.kernel, w.stride, w.dilation})
    if (size < 1 || size > most) return false;
  return w.padding >= 0 && w.padding < most;
}

/// How a kernel slides over the last `N` axes of an [N, C, ...] tensor.
template <int N>
struct Sliding {
  PerAxis<N> stride;
  PerAxis<N> padding;
  PerAxis<N> dilation;
  bool ceil_mode = false;

  /// `kernel` is indexed by spatial axis. Refuses options that make no sense, and a kernel that does not fit.
  template <class Kernel>
  [[nodiscard]] Window over(std::string_view op, const Shape<N + 2>& x, const Kernel& kernel) const {
    Window window;
    for (int axis = 0; axis < N; ++axis) {
      WindowAxis& w = window[window.size() - static_cast<std::size_t>(N - axis)];
      w = {x[axis + 2], 0, kernel[axis], stride[axis], padding[axis], dilation[axis]};
      require(is_sane(w), op, ": kernel ", kernel, ", stride ", stride, " and dilation ", dilation,
              " must be from 1, and padding ", padding, " from 0, up to 2^30");
      const std::int64_t room =
          w.input + 2 * w.padding - (w.kernel - 1) * w.dilation - 1 + (ceil_mode ? w.stride - 1 : 0);
      require(w.input > 0 && room >= 0, op, ": the kernel ", kernel, " with dilation ", dilation,
              " does not fit the input ", x, " with padding ", padding);
      w.output = room / w.stride + 1;
      if (ceil_mode && (w.output - 1) * w.stride >= w.input + w.padding) --w.output;  // It would start in the padding.
    }
    return window;
  }

  static Shape<N + 2> output_shape(std::int64_t batch, std::int64_t channels, const Window& window) {
    Dims shape{batch, channels};
    for (std::size_t axis = window.size() - N; axis < window.size(); ++axis) shape.push_back(window[axis].output);
    return shape.as_shape<N + 2>();
  }
};

/// The axes of an [N, C, ...] tensor after its channels.
constexpr AxisSet spatial_axes(int axes) { return first_axes(axes) & ~first_axes(2); }

/// With a signature for each spatial axis, in which the first operand and the result are split and the rest are whole.
template <std::size_t Arity>
constexpr Signatures<Arity> with_split_space(Signatures<Arity> list, int axes) {
  for (int axis = 2; axis < axes; ++axis) list.add({sbp::split(axis)}, sbp::split(axis));
  return list.keep_split(axis_bit(0) | spatial_axes(axes));
}

/// The place in a `Window` of `axis` of a tensor with `axes` axes.
constexpr std::size_t window_slot(int axis, int axes) {
  return Window{}.size() - static_cast<std::size_t>(axes - axis);
}

/// How the kernel slides over the window of `halo` to give the shard `y`. Nothing if that has no pixels.
[[gnu::noinline]] inline std::optional<Window> window_within(Window whole, const Halo& halo, const Box& y) {
  for (int axis = 2; axis < y.shape.size(); ++axis) {
    if (!halo.cuts(axis)) continue;
    if (y.shape[axis] == 0) return std::nullopt;
    WindowAxis& w = whole[window_slot(axis, y.shape.size())];
    w.padding += halo.range(axis).begin - y.offset[axis] * w.stride;
    w.input = halo.range(axis).size();
    w.output = y.shape[axis];
  }
  return whole;
}

/// Whether several ranks hold the same part of a result, or of its gradient.
inline bool has_replicas(const Distribution& result) {
  return result.mesh && result.mesh->size_along(broadcast_axes(result.sbp) | partial_axes(result.sbp)) > 1;
}

}  // namespace detail
}  // namespace tessera
