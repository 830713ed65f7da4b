#pragma once

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>
#include <utility>

#include <tessera/device/pooling.hpp>
#include <tessera/ops/detail/window.hpp>
#include <tessera/ops/extrema.hpp>
#include <tessera/ops/sum.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {

/// For `N` spatial axes.
template <int N>
struct MaxPoolOptions {
  PerAxis<N> kernel_size = 2;  ///< The extents of a window.
  PerAxis<N> stride = 0;       ///< 0 means the kernel's size.
  PerAxis<N> padding = 0;      ///< On both sides, at most half the kernel.
  PerAxis<N> dilation = 1;     ///< From one of a window's taps to the next.
  bool ceil_mode = false;      ///< Keep a last window that reaches past the end.
};

/// For `N` spatial axes.
template <int N>
struct AvgPoolOptions {
  PerAxis<N> kernel_size = 2;     ///< The extents of a window.
  PerAxis<N> stride = 0;          ///< 0 means the kernel's size.
  PerAxis<N> padding = 0;         ///< On both sides, at most half the kernel.
  bool ceil_mode = false;         ///< Keep a last window that reaches past the end.
  bool count_include_pad = true;  ///< Count the padding in the divisor.
};

namespace detail {

/// What max and average pooling share: the window, and that images and channels are independent.
template <class D, class T, int N, class F>
class Pool {
 public:
  using X = Shard<D, T, F>;
  static constexpr bool floating_only = true;
  static constexpr AxisSet halo_axes = spatial_axes(N + 2);

  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({N + 2}); }

  [[nodiscard]] Shape<N + 2> shape(const Shape<N + 2>& x) const {
    const Window window = sliding_.over(name_, x, kernel_);
    std::int64_t taps = 1;
    for (const WindowAxis& axis : window) {
      require(2 * axis.padding <= axis.kernel, name_, ": padding ", sliding_.padding, " is over half the kernel ",
              kernel_);
      taps *= axis.kernel;
      require(taps <= std::numeric_limits<std::int32_t>::max(), name_, ": the kernel ", kernel_, " is too large");
    }
    return Sliding<N>::output_shape(x[0], x[1], window);
  }

 protected:
  template <class Options>
  Pool(std::string_view name, const Options& options, const PerAxis<N>& dilation, bool count_include_pad)
      : name_(name),
        kernel_(options.kernel_size),
        sliding_{options.stride == 0 ? options.kernel_size : options.stride, options.padding, dilation,
                 options.ceil_mode},
        count_include_pad_(count_include_pad) {}

  /// Fetches the halo, and gives the pixels that `y` is made from. Padding that counts is zeros among them.
  X begin(const X& y, const X& x) {
    const Window whole = sliding_.over(name_, x.global_shape(), kernel_);
    halo_ = Halo(name_, y, x, halo_axes, [&](int axis, Range outputs) {
      const WindowAxis& w = whole[window_slot(axis, N + 2)];
      const std::int64_t zeros = count_include_pad_ ? w.padding : 0;
      const Range taps = inputs_of(w, outputs);
      return Range{std::max(taps.begin, -zeros), std::min(taps.end, w.input + zeros)};
    });
    const std::optional<Window> own = window_within(whole, halo_, array_ptr_of(y)->box);
    problem_ = {own ? x.shape()[0] : 0, x.shape()[1], own.value_or(whole), count_include_pad_};
    if (std::same_as<F, Contiguous<N + 2>>) problem_.batch *= std::exchange(problem_.channels, 1);
    return halo_.around(x);
  }

  [[nodiscard]] const PoolingShape& problem() const { return problem_; }
  [[nodiscard]] const Halo& halo() const { return halo_; }

 private:
  std::string_view name_;
  PerAxis<N> kernel_;
  Sliding<N> sliding_;
  bool count_include_pad_;
  PoolingShape problem_;
  Halo halo_;
};

template <class D, class T, int N, class F = ChannelsLast<N + 2>>
class MaxPool : public Pool<D, T, N, F> {
  using X = Pool<D, T, N, F>::X;
  using Taps = Shard<D, std::int32_t, F>;

 public:
  static constexpr std::string_view name = N == 1 ? "max_pool1d" : (N == 2 ? "max_pool2d" : "max_pool3d");

  explicit MaxPool(const MaxPoolOptions<N>& options) : Pool<D, T, N, F>(name, options, options.dilation, false) {}

  void forward(const OpContext& context, X& y, const X& x) {
    if (context.needs_gradient()) taps_ = Taps::empty(y.shape());
    const X window = this->begin(y, x);
    Pooling<D>::template max_forward<T>(this->problem(), window.data(), y.data(), data_or_null<std::int32_t>(taps_));
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const {
    this->halo().backward(dx, [&](X& dwindow) {
      Pooling<D>::template max_backward<T>(this->problem(), dy.data(), taps_.data(), dwindow.data());
    });
  }

 private:
  Taps taps_;
};

template <class D, class T, int N, class F = ChannelsLast<N + 2>>
class AvgPool : public Pool<D, T, N, F> {
  using X = Pool<D, T, N, F>::X;

 public:
  static constexpr std::string_view name = N == 1 ? "avg_pool1d" : (N == 2 ? "avg_pool2d" : "avg_pool3d");

  explicit AvgPool(const AvgPoolOptions<N>& options) : Pool<D, T, N, F>(name, options, 1, options.count_include_pad) {}

  static constexpr Signatures<1> signatures() {
    return Pool<D, T, N, F>::signatures().add({sbp::partial_sum}, sbp::partial_sum);
  }

  void forward(const OpContext& /*context*/, X& y, const X& x) {
    const X window = this->begin(y, x);
    Pooling<D>::template average_forward<T>(this->problem(), window.data(), y.data());
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const {
    this->halo().backward(
        dx, [&](X& dwindow) { Pooling<D>::template average_backward<T>(this->problem(), dy.data(), dwindow.data()); });
  }
};

template <template <class, class, int, class> class Op, int N, class X>
using PoolFor =
    Op<typename X::Device, typename X::Dtype, N, KernelFormat<Pooling<typename X::Device>, N, typename X::Format>>;

template <template <class, class, int, class> class Op, int N, class X>
using PoolResult = WithFormat<OpResult<PoolFor<Op, N, X>, X>, typename X::Format>;

template <template <class, class, int, class> class Op, int N, class X, class Options>
PoolResult<Op, N, X> pool(const X& x, const Options& options) {
  return in_format<typename X::Format>(apply(PoolFor<Op, N, X>(options), x));
}

template <class X>
struct Spatial {
  static_assert(X::axes >= 3, "Global pooling needs [N, C] and at least one spatial axis. Use unsqueeze<-1>(x) first.");
  using Axes = ReducedAxes<typename X::Format, spatial_axes(X::axes), false>;
  using Mean = Sum<typename X::Device, typename X::Dtype, Axes, true>;
  using Max = Extremum<ReduceOp::max, typename X::Device, typename X::Dtype, Axes>;
};

}  // namespace detail

///@{
/// The largest value of each window of `x` [N, C, ...], in the format of `x`.
template <AnyTensor X>
detail::PoolResult<detail::MaxPool, 1, X> max_pool1d(const X& x, const MaxPoolOptions<1>& options = {}) {
  return detail::pool<detail::MaxPool, 1>(x, options);
}
template <AnyTensor X>
detail::PoolResult<detail::MaxPool, 2, X> max_pool2d(const X& x, const MaxPoolOptions<2>& options = {}) {
  return detail::pool<detail::MaxPool, 2>(x, options);
}
template <AnyTensor X>
detail::PoolResult<detail::MaxPool, 3, X> max_pool3d(const X& x, const MaxPoolOptions<3>& options = {}) {
  return detail::pool<detail::MaxPool, 3>(x, options);
}
///@}

///@{
/// The mean of each window of `x` [N, C, ...], in the format of `x`.
template <AnyTensor X>
detail::PoolResult<detail::AvgPool, 1, X> avg_pool1d(const X& x, const AvgPoolOptions<1>& options = {}) {
  return detail::pool<detail::AvgPool, 1>(x, options);
}
template <AnyTensor X>
detail::PoolResult<detail::AvgPool, 2, X> avg_pool2d(const X& x, const AvgPoolOptions<2>& options = {}) {
  return detail::pool<detail::AvgPool, 2>(x, options);
}
template <AnyTensor X>
detail::PoolResult<detail::AvgPool, 3, X> avg_pool3d(const X& x, const AvgPoolOptions<3>& options = {}) {
  return detail::pool<detail::AvgPool, 3>(x, options);
}
///@}

/// The mean over all spatial axes of `x` [N, C, ...]; returns [N, C].
template <AnyTensor X>
OpResult<typename detail::Spatial<X>::Mean, X> global_avg_pool(const X& x) {
  return apply(typename detail::Spatial<X>::Mean{}, x);
}

/// The largest value over all spatial axes of `x` [N, C, ...]; returns [N, C].
template <AnyTensor X>
OpResult<typename detail::Spatial<X>::Max, X> global_max_pool(const X& x) {
  return apply(typename detail::Spatial<X>::Max{}, x);
}

}  // namespace tessera
