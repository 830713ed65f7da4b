#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

#include <tessera/ops/detail/adaptive_max.hpp>
#include <tessera/ops/detail/resample.hpp>
#include <tessera/ops/detail/window.hpp>
#include <tessera/tensor/op.hpp>

namespace tessera {
namespace detail {

template <int N>
Shape<N + 2> adaptive_shape(std::string_view op, Shape<N + 2> x, const PerAxis<N>& size) {
  constexpr std::int64_t most = std::numeric_limits<std::int32_t>::max();
  double inputs = 1;
  for (int axis = 0; axis < N; ++axis) inputs *= static_cast<double>(x[axis + 2]);
  require(inputs >= 1 && inputs <= most, op, ": the images of ", x, " must have from 1 to 2^31 - 1 pixels");
  for (int axis = 0; axis < N; ++axis) {
    require(size[axis] >= 1 && size[axis] <= most, op, ": the output size is ", size, ". Give 1 or more, below 2^31");
    x[axis + 2] = size[axis];
  }
  return x;
}

template <class D, class T, int N, class F>
class AdaptiveAvgPool {
  using X = Shard<D, T, F>;

 public:
  static constexpr std::string_view name =
      N == 1 ? "adaptive_avg_pool1d" : (N == 2 ? "adaptive_avg_pool2d" : "adaptive_avg_pool3d");
  static constexpr bool floating_only = true;
  static constexpr AxisSet halo_axes = spatial_axes(N + 2);

  explicit AdaptiveAvgPool(const PerAxis<N>& size) : size_(size) {}

  static constexpr Signatures<1> signatures() { return linear_signatures(N + 2); }

  [[nodiscard]] Shape<N + 2> shape(const Shape<N + 2>& x) const { return adaptive_shape<N>(name, x, size_); }

  void forward(const OpContext& /*context*/, X& y, const X& x) {
    const Shape<N + 2> inputs = x.global_shape();
    resampling_.forward(name, y, x, [&](Taps<Wide<T>>& taps, int axis, std::int64_t output) {
      const Range window = adaptive_window(output, size_[axis - 2], inputs[axis]);
      for (std::int64_t i = window.begin; i < window.end; ++i) taps.add(i, 1 / static_cast<Wide<T>>(window.size()));
    });
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const { resampling_.backward(dy, dx); }

 private:
  PerAxis<N> size_;
  Resampling<X, N> resampling_;
};

template <class D, class T, int N, class F>
class AdaptiveMaxPool {
  using X = Shard<D, T, F>;
  using Winners = Shard<D, std::int32_t, F>;

 public:
  static constexpr std::string_view name =
      N == 1 ? "adaptive_max_pool1d" : (N == 2 ? "adaptive_max_pool2d" : "adaptive_max_pool3d");
  static constexpr bool floating_only = true;
  static constexpr AxisSet halo_axes = spatial_axes(N + 2);

  explicit AdaptiveMaxPool(const PerAxis<N>& size) : size_(size) {}

  static constexpr Signatures<1> signatures() { return elementwise_signatures<1>({N + 2}); }

  [[nodiscard]] Shape<N + 2> shape(const Shape<N + 2>& x) const { return adaptive_shape<N>(name, x, size_); }

  void forward(const OpContext& /*context*/, X& y, const X& x) {
    const bool channels_last = F::order[1] != 1;
    windows_.inner = channels_last ? x.shape()[1] : 1;
    windows_.outer = x.shape()[0] * (channels_last ? 1 : x.shape()[1]);
    const Shape<N + 2> inputs = x.global_shape();
    halo_ = Halo(name, y, x, halo_axes, [&](int axis, Range outputs) {
      return Range{adaptive_window(outputs.begin, size_[axis - 2], inputs[axis]).begin,
                   adaptive_window(outputs.end - 1, size_[axis - 2], inputs[axis]).end};
    });
    for (int axis = 2; axis < N + 2; ++axis) {
      const std::size_t slot = window_slot(axis, N + 2);
      windows_.inputs.set(slot, halo_.range(axis).begin, halo_.range(axis).size(), inputs[axis]);
      windows_.outputs.set(slot, y.offset()[axis], y.shape()[axis], size_[axis - 2]);
    }
    winners_ = Winners::empty(y.shape());
    if (y.size() > 0) adaptive_max<D>(windows_, halo_.around(x).data(), y.data(), winners_.data());
  }

  void backward(const OpContext& /*context*/, const X& dy, X& dx) const {
    halo_.backward(dx, [&](X& dwindow) {
      if (dwindow.size() > 0) adaptive_max_gradient<D>(windows_, dy.data(), winners_.data(), dwindow.data());
    });
  }

 private:
  PerAxis<N> size_;
  AdaptiveWindows windows_;
  Halo halo_;
  Winners winners_;
};

/// The format in which an op on `N` spatial axes takes a tensor whose format is `F`.
template <int N, class F>
using AdaptiveFormat = std::conditional_t<std::same_as<F, Contiguous<N + 2>>, F, ChannelsLast<N + 2>>;

template <template <class, class, int, class> class Op, int N, class X>
using AdaptiveFor = Op<typename X::Device, typename X::Dtype, N, AdaptiveFormat<N, typename X::Format>>;

template <template <class, class, int, class> class Op, int N, class X>
using AdaptiveResult = WithFormat<OpResult<AdaptiveFor<Op, N, X>, X>, typename X::Format>;

template <template <class, class, int, class> class Op, int N, class X>
AdaptiveResult<Op, N, X> adaptive_pool(const X& x, const PerAxis<N>& size) {
  return in_format<typename X::Format>(apply(AdaptiveFor<Op, N, X>(size), x));
}

}  // namespace detail

///@{
/// Cuts each spatial axis of `x` [N, C, ...] into `output_size` windows, which overlap unless that divides the axis,
/// and gives each window's mean.
template <AnyTensor X>
detail::AdaptiveResult<detail::AdaptiveAvgPool, 1, X> adaptive_avg_pool1d(const X& x, const PerAxis<1>& output_size) {
  return detail::adaptive_pool<detail::AdaptiveAvgPool, 1>(x, output_size);
}
template <AnyTensor X>
detail::AdaptiveResult<detail::AdaptiveAvgPool, 2, X> adaptive_avg_pool2d(const X& x, const PerAxis<2>& output_size) {
  return detail::adaptive_pool<detail::AdaptiveAvgPool, 2>(x, output_size);
}
template <AnyTensor X>
detail::AdaptiveResult<detail::AdaptiveAvgPool, 3, X> adaptive_avg_pool3d(const X& x, const PerAxis<3>& output_size) {
  return detail::adaptive_pool<detail::AdaptiveAvgPool, 3>(x, output_size);
}
///@}

///@{
/// The same with each window's largest value. The first of equal ones gets the gradient, and a NaN wins.
template <AnyTensor X>
detail::AdaptiveResult<detail::AdaptiveMaxPool, 1, X> adaptive_max_pool1d(const X& x, const PerAxis<1>& output_size) {
  return detail::adaptive_pool<detail::AdaptiveMaxPool, 1>(x, output_size);
}
template <AnyTensor X>
detail::AdaptiveResult<detail::AdaptiveMaxPool, 2, X> adaptive_max_pool2d(const X& x, const PerAxis<2>& output_size) {
  return detail::adaptive_pool<detail::AdaptiveMaxPool, 2>(x, output_size);
}
template <AnyTensor X>
detail::AdaptiveResult<detail::AdaptiveMaxPool, 3, X> adaptive_max_pool3d(const X& x, const PerAxis<3>& output_size) {
  return detail::adaptive_pool<detail::AdaptiveMaxPool, 3>(x, output_size);
}
///@}

}  // namespace tessera
